# Transposes between LANES lines of `width` elements and `width` vectors that hold one line in each lane.
#
# A perfect shuffle of n elements sends index i to 2i mod (n - 1). So log2(LANES) of them send it to LANES * i, which is
# the transpose, for any width. Where a vector has two groups of lanes, the first shuffle is of whole groups. It gives
# each group lines of its own, and the others stay within it.
from vec cimport LANES, vec


cdef extern from "shuffle.h" nogil:
    enum: GROUPS
    vec zip_low_low(vec a, vec b, bint across)
    vec zip_low_high(vec a, vec b, bint across)
    vec zip_high_low(vec a, vec b, bint across)
    vec zip_high_high(vec a, vec b, bint across)
    vec unzip_even_even(vec a, vec b, bint across)
    vec unzip_even_odd(vec a, vec b, bint across)
    vec unzip_odd_odd(vec a, vec b, bint across)


cdef inline void shuffle(vec* out, const vec* source, Py_ssize_t width, bint across) noexcept nogil:
    cdef Py_ssize_t half = width >> 1, i
    if width & 1:
        for i in range(half):
            out[2 * i] = zip_low_high(source[i], source[i + half], across)
            out[2 * i + 1] = zip_high_low(source[i], source[i + half + 1], across)
        out[width - 1] = zip_low_high(source[half], source[width - 1], across)
    else:
        for i in range(half):
            out[2 * i] = zip_low_low(source[i], source[i + half], across)
            out[2 * i + 1] = zip_high_high(source[i], source[i + half], across)


cdef inline void unshuffle(vec* out, const vec* source, Py_ssize_t width, bint across) noexcept nogil:
    cdef Py_ssize_t half = width >> 1, odd = width & 1, i
    for i in range(half):
        out[i] = unzip_even_even(source[2 * i], source[2 * i + 1], across)
        out[half + odd + i] = unzip_odd_odd(source[2 * i + odd], source[2 * i + odd + 1], across)
    if odd:
        out[half] = unzip_even_odd(source[width - 1], source[0], across)


cdef inline void riffle(vec* out, const vec* source, Py_ssize_t width, bint to_lanes, int turn) noexcept nogil:
    if to_lanes:
        shuffle(out, source, width, GROUPS == 2 and turn == 0)
    else:
        unshuffle(out, source, width, GROUPS == 2 and turn == 2)


cdef inline vec* transpose(vec* tile, vec* spare, Py_ssize_t width, bint to_lanes) noexcept nogil:
    """Overwrites both buffers, and returns the one that holds the result."""
    if width == 1:
        return tile
    riffle(spare, tile, width, to_lanes, 0)
    riffle(tile, spare, width, to_lanes, 1)
    if LANES > 4:
        riffle(spare, tile, width, to_lanes, 2)
    if LANES > 8:
        riffle(tile, spare, width, to_lanes, 3)
    return spare if LANES == 8 else tile


cdef inline void add_pairs(vec* tile, int count) noexcept nogil:
    cdef bint across = GROUPS == 2 and count == 1
    cdef int i
    for i in range(count):
        tile[i] = (
            unzip_even_even(tile[2 * i], tile[2 * i + 1], across) + unzip_odd_odd(tile[2 * i], tile[2 * i + 1], across)
        )


cdef inline vec sum_each(vec* tile) noexcept nogil:
    """Lane i of the result is the sum of tile[i], for LANES vectors, which are overwritten."""
    if LANES > 8:
        add_pairs(tile, 8)
    if LANES > 4:
        add_pairs(tile, 4)
    add_pairs(tile, 2)
    add_pairs(tile, 1)
    return tile[0]
