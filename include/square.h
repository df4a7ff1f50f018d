/* Transposes a square whose side is 16 bytes, of 2-byte or 4-byte elements. */
#ifndef FASTADAFACTOR_SQUARE_H
#define FASTADAFACTOR_SQUARE_H

#include "vec.h"

enum { SQUARE_BYTES = 16 };

#ifdef X86
typedef __m128i square_row;
INLINE square_row zip_low(square_row a, square_row b, int size) {
    return size == 2 ? _mm_unpacklo_epi16(a, b) : _mm_unpacklo_epi32(a, b);
}
INLINE square_row zip_high(square_row a, square_row b, int size) {
    return size == 2 ? _mm_unpackhi_epi16(a, b) : _mm_unpackhi_epi32(a, b);
}
#else
typedef uint32x4_t square_row;
INLINE square_row zip_low(square_row a, square_row b, int size) {
    return size == 2 ? (square_row)vzip1q_u16((uint16x8_t)a, (uint16x8_t)b) : vzip1q_u32(a, b);
}
INLINE square_row zip_high(square_row a, square_row b, int size) {
    return size == 2 ? (square_row)vzip2q_u16((uint16x8_t)a, (uint16x8_t)b) : vzip2q_u32(a, b);
}
#endif

/* Row i starts `offset` bytes after from[i]. Each round interleaves the upper rows with the lower. */
INLINE void transpose_square(char **to, ptrdiff_t to_offset, char **from, ptrdiff_t offset, int size) {
    const int side = SQUARE_BYTES / size;
    square_row rows[8], zipped[8];
    for (int i = 0; i < side; i++) memcpy(&rows[i], from[i] + offset, SQUARE_BYTES);
    _Pragma("GCC unroll 3") for (int round = 1; round < side; round *= 2) {
        for (int i = 0; i < side / 2; i++) {
            zipped[2 * i] = zip_low(rows[i], rows[i + side / 2], size);
            zipped[2 * i + 1] = zip_high(rows[i], rows[i + side / 2], size);
        }
        for (int i = 0; i < side; i++) rows[i] = zipped[i];
    }
    for (int i = 0; i < side; i++) memcpy(to[i] + to_offset, &rows[i], SQUARE_BYTES);
}

#endif
