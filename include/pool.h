/* The few OpenMP calls that must also exist in a build without it. */
#ifndef FASTADAFACTOR_POOL_H
#define FASTADAFACTOR_POOL_H

#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
static inline int pool_size(void) { return omp_get_max_threads(); }
static inline int processor_count(void) { return omp_get_num_procs(); }
#else
#define HAS_OPENMP 0
static inline int pool_size(void) { return 1; }
static inline int processor_count(void) { return 1; }
#endif

/* libgomp's workers do not survive a fork, and the child waits for them for ever. LLVM's runtime handles forks itself. */
static inline void stop_pool(void) {
#if defined(_OPENMP) && !defined(KMP_VERSION_MAJOR)
    omp_pause_resource_all(omp_pause_soft);
#endif
}

#endif
