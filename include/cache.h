/* How much of the cache a thread can count on. It steers the schedule, and never a result. */
#ifndef FASTADAFACTOR_CACHE_H
#define FASTADAFACTOR_CACHE_H

#include <stddef.h>
#include <unistd.h>

/* In bytes: a core's own cache, and its part of half the shared one. Asking is slow in a virtual machine. */
static inline ptrdiff_t cache_share(int threads) {
    static ptrdiff_t own, shared;
    if (!shared) {
#ifdef _SC_LEVEL3_CACHE_SIZE
        own = sysconf(_SC_LEVEL2_CACHE_SIZE), shared = sysconf(_SC_LEVEL3_CACHE_SIZE);
#endif
        if (own <= 0) own = 1 << 20;
        if (shared <= 0) shared = 32 << 20;
    }
    /* A virtual machine is told of the whole chip's cache, however few of its cores it has. */
    return own + (shared / 2 / threads < 8 << 20 ? shared / 2 / threads : 8 << 20);
}

#endif
