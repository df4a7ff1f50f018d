/* What threads that share tasks need. Every access orders the memory around it. */
#ifndef FASTADAFACTOR_ATOMICS_H
#define FASTADAFACTOR_ATOMICS_H

#include <sched.h>

#define atomic_read(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
#define atomic_write(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
#define atomic_add(place, amount) __atomic_fetch_add(place, amount, __ATOMIC_ACQ_REL)

/* Takes one from the count, unless it is 0. */
static inline int take_one(int *count) {
    int seen = atomic_read(count);
    while (seen > 0 && !__atomic_compare_exchange_n(count, &seen, seen - 1, 1, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) {}
    return seen > 0;
}

enum { PATIENCE = 2048 }; /* turns, which take some tens of microseconds */

/* One turn of a wait. A long wait gives way, since the thread waited for may need this core. */
static inline void wait_a_turn(int *turns) {
    if (*turns >= PATIENCE) {
        sched_yield();
        return;
    }
    ++*turns;
#ifdef __aarch64__
    __asm__ volatile("isb");
#else
    __builtin_ia32_pause();
#endif
}

#endif
