/* LANES float64 values: the accumulator of long sums. GCC keeps a vector wider than a register in memory, hence halves. */
#ifndef FASTADAFACTOR_WIDE_H
#define FASTADAFACTOR_WIDE_H

#include "storage.h"

typedef double half_wide __attribute__((vector_size(4 * LANES), may_alias, aligned(8)));
typedef struct {
    half_wide low, high;
} wide;

INLINE wide to_wide(vec x) {
#if LANES == 16
    return (wide){_mm512_cvtps_pd(_mm512_castps512_ps256(x)), _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1))};
#elif LANES == 8
    return (wide){_mm256_cvtps_pd(_mm256_castps256_ps128(x)), _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1))};
#elif defined(X86)
    return (wide){_mm_cvtps_pd(x), _mm_cvtps_pd(_mm_movehl_ps(x, x))};
#else
    return (wide){vcvt_f64_f32(vget_low_f32(x)), vcvt_high_f64_f32(x)};
#endif
}

/* As to_wide of a load, but each half is converted straight from memory. */
INLINE wide load_widened(const void *from) {
#if LANES == 16
    return (wide){_mm512_cvtps_pd(_mm256_loadu_ps(from)), _mm512_cvtps_pd(_mm256_loadu_ps((const float *)from + 8))};
#elif LANES == 8
    return (wide){_mm256_cvtps_pd(_mm_loadu_ps(from)), _mm256_cvtps_pd(_mm_loadu_ps((const float *)from + 4))};
#else
    return to_wide(load_floats(from, LANES));
#endif
}

INLINE wide wide_zero(void) { return (wide){{0}, {0}}; }
INLINE wide wide_add(wide a, wide b) { return (wide){a.low + b.low, a.high + b.high}; }
INLINE wide load_wide(const double *from) { return (wide){((half_wide *)from)[0], ((half_wide *)from)[1]}; }
INLINE void store_wide(double *to, wide a) { ((half_wide *)to)[0] = a.low, ((half_wide *)to)[1] = a.high; }

INLINE double wide_total(wide a) {
    half_wide sum = a.low + a.high;
#if LANES == 16
    return _mm512_reduce_add_pd(sum);
#elif LANES == 8
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
#else
    return sum[0] + sum[1];
#endif
}

#endif
