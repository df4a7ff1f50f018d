/* The shuffles from which transposes are built. */
#ifndef FASTADAFACTOR_SHUFFLE_H
#define FASTADAFACTOR_SHUFFLE_H

#include "vec.h"

#define HALF (LANES / 2)
#define DEFINE_SHUFFLE(name, source) INLINE vec name(vec a, vec b) { return SHUFFLE(a, b, source); }

/* Alternate lanes from one half of a and one half of b. */
#define ZIP(i, a_half, b_half) ((i) / 2 + ((i) % 2 ? LANES + b_half * HALF : a_half * HALF))
#define ZIP_00(i) ZIP(i, 0, 0)
#define ZIP_01(i) ZIP(i, 0, 1)
#define ZIP_10(i) ZIP(i, 1, 0)
#define ZIP_11(i) ZIP(i, 1, 1)
DEFINE_SHUFFLE(zip_low_low, ZIP_00)
DEFINE_SHUFFLE(zip_low_high, ZIP_01)
DEFINE_SHUFFLE(zip_high_low, ZIP_10)
DEFINE_SHUFFLE(zip_high_high, ZIP_11)

/* Every other lane of a, then every other lane of b. */
#define UNZIP_00(i) (2 * (i))
#define UNZIP_01(i) (2 * (i) + ((i) >= HALF))
#define UNZIP_11(i) (2 * (i) + 1)
DEFINE_SHUFFLE(unzip_even_even, UNZIP_00)
DEFINE_SHUFFLE(unzip_even_odd, UNZIP_01)
DEFINE_SHUFFLE(unzip_odd_odd, UNZIP_11)

#endif
