/* Each thread's buffers for the factored kernels. On the stack, they would overflow musl's 128 KiB. */
#ifndef FASTADAFACTOR_TILES_H
#define FASTADAFACTOR_TILES_H

#include "vec.h"

enum { TILE = 4096 }; /* floats. Each buffer has LANES vectors more, and the next one follows it. */

static _Thread_local vec thread_tiles[7][TILE / LANES + LANES] __attribute__((aligned(64), unused));

INLINE vec *thread_tile(int number) {
    vec *tile = thread_tiles[number];
    __asm__("" : "+r"(tile)); /* or the compiler looks the address up again within loops */
    return tile;
}

#endif
