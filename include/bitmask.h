/* Masks stored as one bit an element, lowest bit first. No byte past the `count` elements left is touched. */
#ifndef FASTADAFACTOR_BITMASK_H
#define FASTADAFACTOR_BITMASK_H

#include "vec.h"

INLINE size_t last_bit(size_t index, ptrdiff_t count) { return index + (count < LANES ? count : LANES) - 1; }
INLINE int fills_bytes(size_t index, ptrdiff_t count) { return LANES >= 8 && count >= LANES && index % 8 == 0; }

INLINE ivec load_bits(const void *base, size_t index, ptrdiff_t count) {
    const uint32_t *words = base;
    uint16_t bits = 0;
    if (fills_bytes(index, count)) memcpy(&bits, (const char *)base + index / 8, LANES / 8);
    else bits = ((uint64_t)words[last_bit(index, count) / 32] << 32 | words[index / 32]) >> index % 32;
#if LANES == 16
    return (ivec)_mm512_movm_epi32(bits);
#else
    return (splat_bits(bits) & splat_bits(1) << lane_numbers()) != 0;
#endif
}

/* The bits must be 0 beforehand, and so must the mask's lanes past `count`. */
INLINE void store_bits(void *base, size_t index, ptrdiff_t count, ivec mask) {
    uint8_t *bytes = base;
#if LANES == 16
    uint16_t bits = _mm512_movepi32_mask((__m512i)mask);
#elif defined(X86)
    uint16_t bits = X86(movemask_ps)((vec)mask);
#else
    uint16_t bits = vaddvq_u32((uint32x4_t)((uvec)mask & splat_bits(1) << lane_numbers()));
#endif
    uint32_t shifted = (uint32_t)bits << index % 8;
    if (fills_bytes(index, count)) memcpy(bytes + index / 8, &bits, LANES / 8);
    else for (size_t i = index / 8; i <= last_bit(index, count) / 8; i++, shifted >>= 8) bytes[i] |= shifted;
}

#endif
