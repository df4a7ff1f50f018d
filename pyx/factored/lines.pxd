# Turns many short lines into a few long rows and back, so that each line has a lane to itself.
from apart cimport apart
from dtype cimport F32
from transpose cimport transpose
from vec cimport LANES, load, splat, store, vec

cdef enum:
    MAX_LINE = 256  # elements


cdef struct Lines:
    # `count` lines of `width` elements lie end to end at `flat`. Element j of line i is rows[j * stride + i].
    char* flat
    int dtype
    Py_ssize_t count, width
    float* rows
    Py_ssize_t stride  # a multiple of LANES, so the lanes past `count` exist


cdef inline void move_tile(Lines lines, Py_ssize_t first, Py_ssize_t left, bint to_rows) noexcept nogil:
    """`left` is the number of elements from line `first` on, or 0 for a whole tile."""
    cdef vec tile[MAX_LINE]
    cdef vec spare[MAX_LINE]
    cdef Py_ssize_t start = first * lines.width, j
    for j in range(lines.width):
        if not to_rows:
            tile[j] = load(lines.rows, F32, j * lines.stride + first, LANES)
        elif left and left <= j * LANES:
            tile[j] = splat(0)
        else:
            tile[j] = load(lines.flat, lines.dtype, start + j * LANES, left - j * LANES if left else LANES)
    cdef const vec* result = transpose(tile, spare, lines.width, to_rows)
    for j in range(lines.width):
        if to_rows:
            store(lines.rows, F32, j * lines.stride + first, LANES, result[j])
        elif not left or left > j * LANES:
            store(lines.flat, lines.dtype, start + j * LANES, left - j * LANES if left else LANES, result[j])


cdef inline void move_tiles(Lines lines, Py_ssize_t width, bint to_rows) noexcept nogil:
    cdef Py_ssize_t first
    lines.width = width
    for first from 0 <= first <= lines.count - LANES by LANES:
        move_tile(lines, first, 0, to_rows)


cdef inline void move_lines(Lines lines, bint to_rows) noexcept nogil:
    cdef Py_ssize_t rest = lines.count % LANES
    # A tile of constant width stays in registers.
    if lines.width == 1:
        move_tiles(lines, 1, to_rows)
    elif lines.width == 2:
        move_tiles(lines, 2, to_rows)
    elif lines.width == 3:
        move_tiles(lines, 3, to_rows)
    elif lines.width == 4:
        move_tiles(lines, 4, to_rows)
    elif lines.width == 5:
        move_tiles(lines, 5, to_rows)
    elif lines.width == 7:
        move_tiles(lines, 7, to_rows)
    elif lines.width == 8:
        move_tiles(lines, 8, to_rows)
    elif lines.width == 9:
        move_tiles(lines, 9, to_rows)
    elif lines.width == 16:
        move_tiles(lines, 16, to_rows)
    elif lines.width == 25:
        move_tiles(lines, 25, to_rows)
    else:
        move_tiles(lines, lines.width, to_rows)
    if rest:
        move_tile(lines, lines.count - rest, rest * lines.width, to_rows)


cdef inline void move_to_rows(const Lines* lines) noexcept nogil:
    move_lines(lines[0], True)


cdef inline void move_to_lines(const Lines* lines) noexcept nogil:
    move_lines(lines[0], False)


cdef inline void lines_to_rows(Lines lines) noexcept nogil:
    apart(move_to_rows, &lines)


cdef inline void rows_to_lines(Lines lines) noexcept nogil:
    apart(move_to_lines, &lines)
