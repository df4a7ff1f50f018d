/* Masks stored as one bit an element, lowest bit first. `index` is a multiple of LANES. */
#ifndef FASTADAFACTOR_BITMASK_H
#define FASTADAFACTOR_BITMASK_H

#include "vec.h"

#define MASK_BYTES ((LANES + 7) / 8)

INLINE ivec load_bits(const void *base, size_t index) {
    uint16_t bits = 0;
    memcpy(&bits, (const char *)base + index / 8, MASK_BYTES);
#if LANES == 16
    return (ivec)_mm512_movm_epi32(bits);
#else
    return (splat_bits(bits >> (LANES < 8 ? index % 8 : 0)) & splat_bits(1) << lane_numbers()) != 0;
#endif
}

/* With four lanes, a byte's low half must be stored before its high half. */
INLINE void store_bits(void *base, size_t index, ivec mask) {
    uint8_t *to = (uint8_t *)base + index / 8;
#if LANES == 16
    uint16_t bits = _mm512_movepi32_mask((__m512i)mask);
#elif defined(X86)
    uint16_t bits = X86(movemask_ps)((vec)mask);
#else
    uint16_t bits = vaddvq_u32((uint32x4_t)((uvec)mask & splat_bits(1) << lane_numbers()));
#endif
    if (LANES < 8 && index % 8) bits = bits << 4 | *to;
    memcpy(to, &bits, MASK_BYTES);
}

#endif
