/* A thread's floating-point mode: its rounding, and whether it flushes subnormals. */
#ifndef FASTADAFACTOR_FLOAT_MODE_H
#define FASTADAFACTOR_FLOAT_MODE_H

#include <stdint.h>

#ifdef __aarch64__
static inline uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void write_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
static inline uint64_t flushing(uint64_t mode) { return mode | 1 << 24; }
#else
#include <xmmintrin.h>
/* Without the six flags that record exceptions. */
static inline uint64_t float_mode(void) { return _mm_getcsr() & ~0x3fu; }
static inline void write_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
static inline uint64_t flushing(uint64_t mode) { return mode | 0x8040; } /* both results and inputs */
#endif

/* Returns the mode that it replaces. Writing the register is slow, and seldom needed. */
static inline uint64_t swap_float_mode(uint64_t mode) {
    uint64_t before = float_mode();
    if (before != mode) write_float_mode(mode);
    return before;
}

#endif
