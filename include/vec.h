/* The vector type and its arithmetic. A kernel never names a lane count or an instruction set. */
#ifndef FASTADAFACTOR_VEC_H
#define FASTADAFACTOR_VEC_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define X86(name) _mm256_##name
#elif defined(__SSE2__)
#include <emmintrin.h>
#define LANES 4
#define X86(name) _mm_##name
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#else
#error "fastadafactor needs x86-64 or aarch64"
#endif

#ifndef __clang__
/* GCC cannot see that a loop of run-time length has filled the tile that the next one reads. */
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#define INLINE static inline __attribute__((always_inline, unused))

/* A `cdef inline` function called with a constant dtype must be specialised for it, whatever its size. */
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))

typedef float vec __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), may_alias)); /* also a mask: 0 or -1 in each lane */

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE uvec splat_bits(uint32_t x) { return x + (uvec){0}; }

INLINE uvec lane_numbers(void) {
    static const uint32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    uvec result;
    memcpy(&result, numbers, sizeof result);
    return result;
}

INLINE ivec less(vec a, vec b) { return a < b; }
INLINE vec where(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec vabs(vec a) { return (vec)((uvec)a & 0x7fffffffu); }

/* The first `count` lanes of a, and the rest of b. */
INLINE vec first_lanes(ptrdiff_t count, vec a, vec b) {
    return count >= LANES ? a : where((ivec)lane_numbers() < (int32_t)count, a, b);
}

/* vmin and vmax return b when either operand is NaN. */
#ifdef X86
INLINE vec vmin(vec a, vec b) { return X86(min_ps)(a, b); }
INLINE vec vmax(vec a, vec b) { return X86(max_ps)(a, b); }
INLINE vec vsqrt(vec a) { return X86(sqrt_ps)(a); }
#else
INLINE vec vmin(vec a, vec b) { return where(a < b, a, b); }
INLINE vec vmax(vec a, vec b) { return where(a > b, a, b); }
INLINE vec vsqrt(vec a) { return vsqrtq_f32(a); }
#endif

/* `old` where it equals `fresh`. While subnormals are flushed, one equals 0, and so survives having nothing added. */
INLINE vec unless_equal(vec fresh, vec old) {
#if LANES == 16
    return _mm512_mask_mov_ps(old, _mm512_cmp_ps_mask(fresh, old, _CMP_NEQ_UQ), fresh);
#else
    return where(fresh == old, old, fresh);
#endif
}

/* Unrolled, so that a caller's own arrays turn into registers, and only the values that it uses are converted. */
INLINE void splat_each(vec *values, int *nonzero, const double *from, int count) {
    _Pragma("GCC unroll 128") for (int i = 0; i < count; i++) {
        int flag = from[i] != 0;
        __asm__("" : "+r"(flag)); /* or a loop compares the doubles again at each use */
        values[i] = splat(from[i]), nonzero[i] = flag;
    }
}

/* Keeps GCC from loading a vector again at each use, which costs most where it straddles two cache lines. */
INLINE vec in_register(vec a) {
#ifdef X86
    __asm__("" : "+v"(a));
#endif
    return a;
}

/* a * b + c. The build turns contraction off, so a loop's body and its tail round alike. */
INLINE vec madd(vec a, vec b, vec c) {
#if defined(__FMA__)
    return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

/* 1 / sqrt(a) to 2 ulp, with the limits at 0 and infinity. */
INLINE vec vrsqrt(vec a) {
#if LANES == 16
    vec estimate = _mm512_rsqrt14_ps(a);
    vec error = madd(a * estimate, estimate * -0.5f, splat(0.5f));
    return _mm512_mask_fmadd_ps(estimate, _mm512_cmp_ps_mask(error, error, _CMP_ORD_Q), error, estimate);
#else
    return 1.0f / vsqrt(a);
#endif
}

/* Shuffles of the 2 * LANES lanes of (a, b); `source(with, lane)` is a constant expression. */
#define LANES_4(f, with, i) f(with, i), f(with, i + 1), f(with, i + 2), f(with, i + 3)
#if LANES == 16
#define EACH_LANE(f, with) LANES_4(f, with, 0), LANES_4(f, with, 4), LANES_4(f, with, 8), LANES_4(f, with, 12)
#elif LANES == 8
#define EACH_LANE(f, with) LANES_4(f, with, 0), LANES_4(f, with, 4)
#else
#define EACH_LANE(f, with) LANES_4(f, with, 0)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, source, with) __builtin_shufflevector(a, b, EACH_LANE(source, with))
#else
#define SHUFFLE(a, b, source, with) __builtin_shuffle(a, b, (ivec){EACH_LANE(source, with)})
#endif

#define PARTNER(gap, i) (((i) ^ gap) % LANES)
#define FOLD_LANES(a, combine)                                \
    if (LANES > 8) a = combine(a, SHUFFLE(a, a, PARTNER, 8)); \
    if (LANES > 4) a = combine(a, SHUFFLE(a, a, PARTNER, 4)); \
    a = combine(a, SHUFFLE(a, a, PARTNER, 2));                \
    return combine(a, SHUFFLE(a, a, PARTNER, 1))[0]

INLINE vec vadd(vec a, vec b) { return a + b; }
INLINE float sum_lanes(vec a) { FOLD_LANES(a, vadd); }
INLINE float max_lanes(vec a) { FOLD_LANES(a, vmax); }

INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 3); }
INLINE void prefetch_far(const void *address) { __builtin_prefetch(address, 0, 2); }

#endif
