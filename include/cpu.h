/* What the CPU offers. */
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

#endif
