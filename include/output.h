/* Stores of whole vectors to an output that is not read.
 *
 * `streaming` goes round the cache, so that an output too large to stay there is not fetched first. The address must
 * then be a multiple of the size stored. `exact` says that the dtype can hold x, which saves rounding it. */
#ifndef FASTADAFACTOR_OUTPUT_H
#define FASTADAFACTOR_OUTPUT_H

#include "storage.h"

#ifdef X86
INLINE void stream_floats(void *to, vec x) { X86(stream_ps)(to, x); }
INLINE void finish_streaming(void) { _mm_sfence(); }

INLINE void stream_halves(void *to, hvec halves) {
#if LANES == 16
    _mm256_stream_si256(to, (__m256i)halves);
#elif LANES == 8
    _mm_stream_si128(to, (__m128i)halves);
#else
    _mm_stream_si64(to, (long long)halves);
#endif
}
#else
INLINE void stream_floats(void *to, vec x) { store_floats(to, LANES, x); }
INLINE void stream_halves(void *to, hvec halves) { store_halves(to, LANES, halves); }
INLINE void finish_streaming(void) {}
#endif

INLINE void store_output(void *to, int dtype, vec x, int exact, int streaming) {
    if (dtype == F32) {
        if (streaming) stream_floats(to, x);
        else store_floats(to, LANES, x);
        return;
    }
    hvec halves = dtype == F16 ? to_float16(x) : exact ? high_halves((uvec)x) : to_bfloat16(x);
    if (streaming) stream_halves(to, halves);
    else store_halves(to, LANES, halves);
}

#endif
