/* Elementary functions on vectors. All pass NaN on and take their limits at the infinities.
 *
 * They work in base 2, so that a caller folds log2(e) into its own constants. tanh is not among them: GELU needs
 * (1 + tanh u) / 2, which cancels for negative u, whereas the equal 1 / (1 + exp(-2u)) does not. */
#ifndef FASTADAFACTOR_VECMATH_H
#define FASTADAFACTOR_VECMATH_H

#include "vec.h"

#define LOG2_E 1.44269504f

INLINE ivec is_zero(vec x) { return x == 0; }
INLINE ivec is_nan(vec x) { return x != x; }
INLINE vec vclamp(vec x, vec limit) { return vmin(limit, vmax(-limit, x)); }

INLINE vec vsign(vec x) {
#if LANES == 16
    /* A digit for each class of x: 1 keeps NaN and 0, 9 gives -1, and A gives 1. */
    return _mm512_fixupimm_ps(x, x, _mm512_set1_epi32(0xA9A9A111), 0);
#else
    return where(vabs(x) > 0, (vec)(((uvec)x & 0x80000000u) | (uvec)splat(1)), x);
#endif
}

/* (2^f - 1) / f for |f| <= 1/2, interpolated at the Chebyshev points. */
INLINE vec exp2_slope(vec f) {
    /* In pairs, since the loops that use it wait on latency more than on throughput. */
    vec low = madd(f, splat(0.2402265f), splat(0.6931472f));
    vec middle = madd(f, splat(0.009618083f), splat(0.05550357f));
    vec high = madd(f, splat(0.00015453163f), splat(0.0013390863f));
    return madd(f * f, madd(f * f, high, middle), low);
}

/* Sets *fraction to t - n for the nearest integer n, and returns 2^(n + shift), for n + shift in [-127, 128]. */
INLINE vec split_power(vec t, int shift, vec *fraction) {
    /* Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits. */
    vec rounder = splat(0x1.8p23f + 127 + shift), rounded = t + rounder;
    *fraction = t - (rounded - rounder);
    return (vec)((uvec)rounded << 23);
}

/* 2^t to about 1 ulp. Without AVX-512 it is 0 below 2^-126.5 and infinite above 2^127.5. */
INLINE vec vexp2(vec t) {
#if LANES == 16
    vec f = _mm512_reduce_ps(t, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(madd(f, exp2_slope(f), splat(1)), t - f);
#else
    vec f, power = split_power(vmin(splat(128), vmax(splat(-127), t)), 0, &f);
    return madd(f, exp2_slope(f), splat(1)) * power;
#endif
}

/* 2^t - 1, without cancellation near 0. */
INLINE vec vexp2m1(vec t) {
    /* Half the power is finite even where the result overflows, so no inf - inf arises. */
    vec f, half = split_power(vmin(splat(128.25f), vmax(splat(-64), t)), -1, &f);
    return madd(half * f, exp2_slope(f), half - 0.5f) * 2.0f;
}

INLINE vec vlog2(vec x) {
    ivec subnormal = x < 0x1p-126f;
    uvec bits = (uvec)where(subnormal, x * 0x1p23f, x);
    /* x = 2^exponent * m with m in [sqrt(1/2), sqrt(2)), and ln m = 2 atanh s. */
    ivec exponent = (ivec)(bits - 0x3f3504f3u) >> 23;
    vec m = (vec)(bits - ((uvec)exponent << 23)), s = (m - 1.0f) / (m + 1.0f), z = s * s;
    vec series = madd(z, madd(z, splat(1.0f / 9), splat(1.0f / 7)), splat(1.0f / 5));
    series = madd(z, madd(z, series, splat(1.0f / 3)), splat(1));
    vec result = madd(s * (2 * LOG2_E), series, __builtin_convertvector(exponent - (subnormal & 23), vec));
    vec limit = where(x == 0, splat(-__builtin_inff()), where(x < 0, splat(__builtin_nanf("")), x));
    return where((x > 0) & (x < __builtin_inff()), result, limit);
}

/* log2(1 + x) for x >= 0, without cancellation near 0. */
INLINE vec vlog2p1(vec x) {
    vec sum = 1.0f + x, lost = x - (sum - 1.0f);
    return vlog2(sum) + where(x < 1, lost * LOG2_E / sum, splat(0));
}

#endif
