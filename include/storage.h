/* Loads and stores between float32 vectors and stored elements, at any alignment.
 *
 * Each takes the number of elements left. Lanes past it load as 0 and are not stored, so one loop body serves the tail
 * too. Pass constants for `dtype` and `count` in hot loops, and the branches fold away. */
#ifndef FASTADAFACTOR_STORAGE_H
#define FASTADAFACTOR_STORAGE_H

#include "dtype.h"
#include "vec.h"

typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));

#if LANES == 16
INLINE __mmask16 first_mask(ptrdiff_t count) { return (__mmask16)((1u << count) - 1); }
#else
/* Copies an even number of bytes, fewer than `limit`, without calling memcpy, which would spill every vector register. */
INLINE void copy_short(char *to, const char *from, size_t bytes, size_t limit) {
    _Pragma("GCC unroll 4") for (size_t piece = limit / 2; piece >= 2; piece /= 2) {
        if (bytes & piece) {
            memcpy(to, from, piece);
            to += piece, from += piece;
        }
    }
}
#endif

INLINE vec load_floats(const void *from, ptrdiff_t count) {
    vec value = {0};
    if (count >= LANES) {
        memcpy(&value, from, sizeof value);
        return value;
    }
#if LANES == 16
    value = _mm512_maskz_loadu_ps(first_mask(count), from);
#elif LANES == 8
    value = _mm256_maskload_ps(from, (__m256i)((ivec)lane_numbers() < (int32_t)count));
#else
    copy_short((char *)&value, from, 4 * count, sizeof value);
#endif
    return value;
}

INLINE void store_floats(void *to, ptrdiff_t count, vec value) {
    if (count >= LANES) memcpy(to, &value, sizeof value);
#if LANES == 16
    else _mm512_mask_storeu_ps(to, first_mask(count), value);
#else
    else copy_short(to, (const char *)&value, 4 * count, sizeof value);
#endif
}

INLINE hvec load_halves(const void *from, ptrdiff_t count) {
    hvec value = {0};
    if (count >= LANES) memcpy(&value, from, sizeof value);
#if LANES == 16
    else value = (hvec)_mm256_maskz_loadu_epi16(first_mask(count), from);
#elif LANES == 8
    else { /* in registers: a vector put together in memory cannot be loaded until those stores retire */
        value = (hvec)_mm_maskload_epi32(from, _mm_cmpgt_epi32(_mm_set1_epi32(count), _mm_setr_epi32(1, 3, 5, 7)));
        if (count & 1) {
            uint16_t last;
            memcpy(&last, (const char *)from + 2 * (count - 1), sizeof last);
            value |= (hvec)((hvec){1, 2, 3, 4, 5, 6, 7, 8} == (uint16_t)count) & last;
        }
    }
#else
    else copy_short((char *)&value, from, 2 * count, sizeof value);
#endif
    return value;
}

INLINE void store_halves(void *to, ptrdiff_t count, hvec value) {
    if (count >= LANES) memcpy(to, &value, sizeof value);
#if LANES == 16
    else _mm256_mask_storeu_epi16(to, first_mask(count), (__m256i)value);
#else
    else copy_short(to, (const char *)&value, 2 * count, sizeof value);
#endif
}

INLINE vec load_doubles(const void *from, ptrdiff_t count) {
    typedef double dvec __attribute__((vector_size(8 * LANES)));
    union { vec half[2]; dvec whole; } value = {{load_floats(from, 2 * count)}};
    value.half[1] = 2 * count > LANES ? load_floats((const char *)from + sizeof(vec), 2 * count - LANES) : splat(0);
    return __builtin_convertvector(value.whole, vec);
}

/* One shuffle, where widening and shifting would be two operations. */
INLINE vec from_bfloat16(hvec h) {
#if LANES == 16
    __m512i words = (__m512i)(lane_numbers() << 16);
    return (vec)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, words, _mm512_castsi256_si512((__m256i)h));
#elif LANES == 8
    __m256i bytes = (__m256i)(lane_numbers() * 0x02020000u + 0x01008080u);
    return (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)h), bytes);
#elif defined(X86)
    return (vec)_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_cvtsi64_si128((long long)h));
#else
    return (vec)((uvec)vmovl_u16((uint16x4_t)h) << 16);
#endif
}

INLINE hvec high_halves(uvec bits) {
#if LANES == 16
    __m512i odd_words = (__m512i)(lane_numbers() * 0x00040004u + 0x00030001u);
    return (hvec)_mm512_castsi512_si256(_mm512_permutexvar_epi16(odd_words, (__m512i)bits));
#elif LANES == 8
    __m256i low = (__m256i)(bits >> 16);
    return (hvec)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
#elif defined(X86)
    __m128i low = (__m128i)((ivec)bits >> 16);
    return (hvec)_mm_cvtsi128_si64(_mm_packs_epi32(low, low));
#else
    return (hvec)vshrn_n_u32((uint32x4_t)bits, 16);
#endif
}

INLINE hvec to_bfloat16(vec x) {
    uvec bits = (uvec)x;
#if LANES == 16
    __m512i in = (__m512i)bits;
    __mmask16 odd = _mm512_test_epi32_mask(in, _mm512_set1_epi32(0x10000));
    __mmask16 nan = _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q);
    __m512i rounded = _mm512_mask_add_epi32((__m512i)(bits + 0x7fffu), odd, in, _mm512_set1_epi32(0x8000));
    return high_halves((uvec)_mm512_mask_or_epi32(rounded, nan, in, _mm512_set1_epi32(0x00400000)));
#else
    uvec rounded = bits + 0x7fffu + (bits >> 16 & 1);
    return high_halves((uvec)where(x == x, (vec)rounded, (vec)(bits | 0x00400000u)));
#endif
}

#if LANES == 16
INLINE vec from_float16(hvec h) { return _mm512_cvtph_ps((__m256i)h); }
INLINE hvec to_float16(vec x) { return (hvec)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif LANES == 8
INLINE vec from_float16(hvec h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE hvec to_float16(vec x) { return (hvec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
INLINE vec from_float16(hvec h) { return vcvt_f32_f16((float16x4_t)h); }
INLINE hvec to_float16(vec x) { return (hvec)vcvt_f16_f32(x); }
#else
/* SSE2 has no conversions. Neither of these makes a float32 subnormal, which the caller may have set to flush. */
INLINE vec from_float16(hvec h) {
    uvec bits = (uvec)from_bfloat16(h) >> 16;
    ivec magnitude = (ivec)(bits & 0x7fffu);
    ivec rebias = (112 << 23) + ((magnitude >= 0x7c00) & (112 << 23));
    vec subnormal = __builtin_convertvector(magnitude, vec) * 0x1p-24f;
    return (vec)((uvec)where(magnitude < 0x400, subnormal, (vec)((magnitude << 13) + rebias)) | (bits >> 15 << 31));
}

INLINE hvec to_float16(vec x) {
    vec magnitude = vmin(vabs(x), splat(65536.0f));
    /* Adding 2^13 times the leading power of two leaves the rounded 11-bit significand in the low bits. */
    uvec exponent = (uvec)vmax(magnitude, splat(0x1p-14f)) & 0x7f800000u;
    uvec shifter = exponent + (13u << 23);
    uvec bits = (uvec)(magnitude + (vec)shifter) - shifter + ((exponent - (113u << 23)) >> 13);
    return high_halves((bits | ((uvec)(x != x) & 0x200u)) << 16 | ((uvec)x & 0x80000000u));
}
#endif

INLINE hvec truncate_to_float16(vec x) {
#if LANES > 4
    return (hvec)X86(cvtps_ph)(x, _MM_FROUND_TO_ZERO);
#else
    hvec nearest = to_float16(x);
    return nearest + high_halves((uvec)(vabs(from_float16(nearest)) > vabs(x)));
#endif
}

INLINE char *element(const void *base, int dtype, ptrdiff_t index) { return (char *)base + index * item_size(dtype); }

INLINE vec load(const void *base, int dtype, ptrdiff_t index, ptrdiff_t count) {
    if (dtype == F32) return load_floats(element(base, F32, index), count);
    if (dtype == F64) return load_doubles(element(base, F64, index), count);
    hvec h = load_halves(element(base, F16, index), count);
    return dtype == F16 ? from_float16(h) : from_bfloat16(h);
}

/* Rounds to nearest, ties to even. */
INLINE void store(void *base, int dtype, ptrdiff_t index, ptrdiff_t count, vec x) {
    if (dtype == F32) store_floats(element(base, F32, index), count, x);
    else store_halves(element(base, F16, index), count, dtype == F16 ? to_float16(x) : to_bfloat16(x));
}

INLINE float largest_finite(int dtype) { return dtype == F16 ? 65504.0f : dtype == BF16 ? 0x1.fep127f : 0x1.fffffep127f; }

#endif
