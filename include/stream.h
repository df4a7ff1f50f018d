/* Stores that go past the cache, which saves reading the lines that they overwrite. */
#ifndef FASTADAFACTOR_STREAM_H
#define FASTADAFACTOR_STREAM_H

#include "storage.h"

/* As `store` of a whole vector, at an address that is a multiple of the bytes stored. */
INLINE void stream(void *base, int dtype, ptrdiff_t index, vec x) {
#if LANES > 4
    if (dtype == F32) {
        X86(stream_ps)((float *)element(base, F32, index), x);
        return;
    }
    hvec h = dtype == F16 ? to_float16(x) : to_bfloat16(x);
#if LANES == 16
    _mm256_stream_si256((__m256i *)element(base, F16, index), (__m256i)h);
#else
    _mm_stream_si128((__m128i *)element(base, F16, index), (__m128i)h);
#endif
#else
    store(base, dtype, index, LANES, x);
#endif
}

/* Makes this thread's streamed stores visible to the others. */
INLINE void finish_streams(void) {
#if LANES > 4
    _mm_sfence();
#endif
}

#endif
