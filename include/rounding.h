/* Stochastic rounding to 16 bits. The noise hashes a key, the element's index and its data, so no order of work changes it. */
#ifndef FASTADAFACTOR_ROUNDING_H
#define FASTADAFACTOR_ROUNDING_H

#include "storage.h"

#define GOLDEN_RATIO 0x9e3779b9u

/* For the elements whose indices rise from `index` by `stride`. */
INLINE uvec noise_counter(uint32_t key, ptrdiff_t index, ptrdiff_t stride) {
    return lane_numbers() * ((uint32_t)stride * GOLDEN_RATIO) + (key + (uint32_t)index * GOLDEN_RATIO);
}

INLINE uvec next_counter(uvec counter, ptrdiff_t stride) { return counter + LANES * (uint32_t)stride * GOLDEN_RATIO; }

/* A bijection of the counter, so a uniform key gives uniform noise and no bias. Only the high bits are well mixed. */
INLINE uvec noise_from(uvec counter, vec data) { return (counter ^ counter >> 15 ^ (uvec)data) * 0x2c1b3c6du; }

INLINE uint32_t sum_bits(uvec bits) {
    uint32_t sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += bits[lane];
    return sum;
}

/* Stores one of the two neighbours of x, so that the expected value is x, and returns it. */
INLINE vec store_stochastic(void *base, int dtype, ptrdiff_t index, ptrdiff_t count, vec x, uvec noise) {
    if (dtype == BF16) {
        uvec dithered = (uvec)x + (noise >> 16);
        store_halves(element(base, BF16, index), count, high_halves(dithered));
        return (vec)(dithered & 0xffff0000u);
    }
    if (dtype == F16) {
        /* Noise added to the bits would be too weak below 2^-14, where float16's spacing stops shrinking. */
        uvec binade = (uvec)vmax((vec)((uvec)x & 0x7f800000u), splat(0x1p-14f));
        vec unit = (vec)((binade - (23u << 23)) | ((uvec)x & 0x80000000u)); /* 2^-13 of the spacing, away from 0 */
        hvec rounded = truncate_to_float16(madd(__builtin_convertvector((ivec)(noise >> 19), vec), unit, x));
        store_halves(element(base, F16, index), count, rounded);
        return from_float16(rounded);
    }
    store(base, F32, index, count, x);
    return x;
}

#endif
