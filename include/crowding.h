/* Notices when a team's threads have to share a core, as they do while a BLAS library's threads spin after a matmul.
 *
 * Each barrier then costs tens of microseconds, and a small job is several times faster on one thread. So small jobs go
 * alone for a while, twice as long each time that it is seen again. The thread count never changes a result, and
 * so neither does a race on these values. */
#ifndef FASTADAFACTOR_CROWDING_H
#define FASTADAFACTOR_CROWDING_H

#include <stddef.h>

#if defined(_OPENMP) && defined(__linux__)
#include <omp.h>
#include <sched.h>

static struct {
    volatile int leader_core, seen, cores;
    volatile double pause, until; /* seconds */
} crowding;

static inline void team_starts(void) {
    /* Written only when they change, so that the members keep them in their caches. */
    int core = sched_getcpu();
    if (crowding.seen) crowding.seen = 0;
    else if (crowding.pause) crowding.pause = 0;
    if (!crowding.cores) crowding.cores = omp_get_num_procs();
    if (crowding.leader_core != core) crowding.leader_core = core;
}

static inline void member_starts(void) {
    if (omp_get_thread_num() == 0 || sched_getcpu() != crowding.leader_core) return;
    if (omp_get_num_threads() > crowding.cores) return; /* the caller asked for that */
    crowding.seen = 1;
    crowding.pause = crowding.pause < 0.05 ? 2 * crowding.pause + 1e-4 : 0.1;
    crowding.until = omp_get_wtime() + crowding.pause;
}

static inline int faster_alone(ptrdiff_t elements) {
    return crowding.seen && elements < 1 << 21 && omp_get_wtime() < crowding.until;
}
#else
static inline void team_starts(void) {}
static inline void member_starts(void) {}
static inline int faster_alone(ptrdiff_t elements) { return 0; }
#endif

#endif
