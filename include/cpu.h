/* What the CPU offers, and the few OpenMP calls that must also exist in a build without it. */
#ifndef FASTADAFACTOR_CPU_H
#define FASTADAFACTOR_CPU_H

#ifdef __x86_64__
#include <cpuid.h>

/* The builtins also check that the operating system saves the wide registers. */
static inline int has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
           (c & bit_F16C);
}

static inline int has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#else
static inline int has_avx2(void) { return 0; }
static inline int has_avx512(void) { return 0; }
#endif

#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
static inline int pool_size(void) { return omp_get_max_threads(); }
static inline int team_size(void) { return omp_get_num_threads(); }
static inline int processor_count(void) { return omp_get_num_procs(); }
#else
#define HAS_OPENMP 0
static inline int pool_size(void) { return 1; }
static inline int team_size(void) { return 1; }
static inline int processor_count(void) { return 1; }
#endif

/* libgomp's workers do not survive a fork, and the child waits for them for ever. LLVM's runtime handles forks itself. */
static inline void stop_pool(void) {
#if defined(_OPENMP) && !defined(KMP_VERSION_MAJOR)
    omp_pause_resource_all(omp_pause_soft);
#endif
}

#endif
