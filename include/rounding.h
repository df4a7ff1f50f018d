/* Stochastic rounding to 16 bits. The noise is a hash of a key and the element's index, so no order of work changes it. */
#ifndef FASTADAFACTOR_ROUNDING_H
#define FASTADAFACTOR_ROUNDING_H

#include "storage.h"

#define GOLDEN_RATIO 0x9e3779b9u

INLINE uvec noise_counter(uint32_t key, ptrdiff_t index) {
    return lane_numbers() * GOLDEN_RATIO + (key + (uint32_t)index * GOLDEN_RATIO + (uint32_t)(index >> 32) * 0x85ebca6bu);
}

INLINE uvec next_counter(uvec counter) { return counter + LANES * GOLDEN_RATIO; }

/* Stores one of the two neighbours of x, so that the expected value is x, and returns it. */
INLINE vec store_stochastic(void *base, int dtype, ptrdiff_t index, ptrdiff_t count, vec x, uvec counter) {
    /* A bijection, so a uniform key gives uniform noise and no bias. Only the high bits are well mixed. */
    uvec noise = (counter ^ counter >> 15) * 0x2c1b3c6du;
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
