/* The shuffles from which transposes are built.
 *
 * Each works on the lanes within every group, or, given `across`, on whole groups. Only AVX2 has more than one group: it
 * takes three instructions to move lanes between its two halves, and one to move them within each, or to move a half. */
#ifndef FASTADAFACTOR_SHUFFLE_H
#define FASTADAFACTOR_SHUFFLE_H

#include "vec.h"

#define GROUP (LANES == 8 ? 4 : LANES)
#define GROUPS (LANES / GROUP)

/* `pick(i, n)` numbers the source of unit i, among n units of a and then n of b. */
#define WITHIN(pick, i) ((i) / GROUP * GROUP + pick((i) % GROUP, GROUP) / GROUP * LANES + pick((i) % GROUP, GROUP) % GROUP)
#define ACROSS(pick, i) (pick((i) / GROUP, 2) % (2 * GROUPS) * GROUP + (i) % GROUP)
#define DEFINE_SHUFFLE(name, pick) \
    INLINE vec name(vec a, vec b, int across) { return across ? SHUFFLE(a, b, ACROSS, pick) : SHUFFLE(a, b, WITHIN, pick); }

/* Alternate units from one half of a and one half of b. */
#define ZIP(i, n, a_half, b_half) ((i) / 2 + ((i) % 2 ? n + b_half * n / 2 : a_half * n / 2))
#define ZIP_00(i, n) ZIP(i, n, 0, 0)
#define ZIP_01(i, n) ZIP(i, n, 0, 1)
#define ZIP_10(i, n) ZIP(i, n, 1, 0)
#define ZIP_11(i, n) ZIP(i, n, 1, 1)
DEFINE_SHUFFLE(zip_low_low, ZIP_00)
DEFINE_SHUFFLE(zip_low_high, ZIP_01)
DEFINE_SHUFFLE(zip_high_low, ZIP_10)
DEFINE_SHUFFLE(zip_high_high, ZIP_11)

/* Every other unit of a, then every other unit of b. */
#define UNZIP_00(i, n) (2 * (i))
#define UNZIP_01(i, n) (2 * (i) + ((i) >= n / 2))
#define UNZIP_11(i, n) (2 * (i) + 1)
DEFINE_SHUFFLE(unzip_even_even, UNZIP_00)
DEFINE_SHUFFLE(unzip_even_odd, UNZIP_01)
DEFINE_SHUFFLE(unzip_odd_odd, UNZIP_11)

#endif
