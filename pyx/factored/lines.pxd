# Turns many short lines into a few long rows and back, so that each line has a lane to itself.
from apart cimport apart
from dtype cimport F32
from factored.tiles cimport thread_tile
from transpose cimport transpose
from vec cimport LANES, load, splat, store, vec

cdef enum:
    MAX_FIXED = 25  # the greatest width with a loop of its own


cdef struct Lines:
    # `count` lines of `width` elements lie end to end at `flat`. Element j of line i is rows[j * stride + i].
    char* flat
    int dtype
    Py_ssize_t count, width  # the latter is at most MAX_LINE
    float* rows
    Py_ssize_t stride  # a multiple of LANES, so the lanes past `count` exist
    Py_ssize_t abreast  # unless 0, the lines lie side by side instead: element j of line i is flat[j * abreast + i]


cdef inline void move_tile(Lines lines, Py_ssize_t first, Py_ssize_t left, bint to_rows, bint fixed) noexcept nogil:
    """`left` is the number of elements from line `first` on, or 0 for a whole tile."""
    cdef vec fixed_tile[MAX_FIXED]
    cdef vec fixed_spare[MAX_FIXED]
    cdef vec* tile = &fixed_tile[0] if fixed else thread_tile(5)
    cdef vec* spare = &fixed_spare[0] if fixed else thread_tile(6)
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


cdef inline void move_tiles(Lines lines, Py_ssize_t width, bint to_rows, bint fixed=True) noexcept nogil:
    cdef Py_ssize_t first
    lines.width = width
    for first from 0 <= first <= lines.count - LANES by LANES:
        move_tile(lines, first, 0, to_rows, fixed)


cdef inline void move_abreast(Lines lines, bint to_rows) noexcept nogil:
    cdef Py_ssize_t i, j, flat, row
    for j in range(lines.width):
        for i from 0 <= i < lines.count by LANES:
            flat, row = j * lines.abreast + i, j * lines.stride + i
            if to_rows:
                store(lines.rows, F32, row, LANES, load(lines.flat, lines.dtype, flat, lines.count - i))
            else:
                store(lines.flat, lines.dtype, flat, lines.count - i, load(lines.rows, F32, row, LANES))


cdef inline void move_lines(Lines lines, bint to_rows) noexcept nogil:
    cdef Py_ssize_t rest = 0 if lines.abreast else lines.count % LANES
    if lines.abreast:
        move_abreast(lines, to_rows)
    elif lines.width == 1:  # a tile of constant width stays in registers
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
        move_tiles(lines, lines.width, to_rows, False)
    if rest:
        move_tile(lines, lines.count - rest, rest * lines.width, to_rows, False)


cdef inline void move_to_rows(const Lines* lines) noexcept nogil:
    move_lines(lines[0], True)


cdef inline void move_to_lines(const Lines* lines) noexcept nogil:
    move_lines(lines[0], False)


cdef inline void lines_to_rows(Lines lines) noexcept nogil:
    apart(move_to_rows, &lines)


cdef inline void rows_to_lines(Lines lines) noexcept nogil:
    apart(move_to_lines, &lines)
