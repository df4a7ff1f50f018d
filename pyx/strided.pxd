# Copies between a strided array and a C-contiguous one. A transposed array goes in tiles; NumPy's copy of one misses
# the cache on every element.
from apart cimport apart
from axes cimport Axes, Run, append_axis, clear_axes, inner_size, inner_stride, run_at
from libc.stdlib cimport llabs
from libc.string cimport memcpy
from tasks cimport Range, ceil_div, nth_range, run_tasks, threads_worth_using
from vec cimport prefetch_far


cdef extern from "square.h" nogil:
    enum: SQUARE_BYTES
    void transpose_square(char** to, Py_ssize_t to_offset, char** source, Py_ssize_t offset, int size)

cdef enum:
    COPY_SIDE = 64
    COPY_TILE = COPY_SIDE * COPY_SIDE


# The dense array has shape (outer, rows, columns). Along `rows`, the strided one is densest.
cdef struct Copy:
    char* strided
    char* dense
    int item_size
    bint back  # from the dense array to the strided one
    Axes outer, rows, columns
    Py_ssize_t rows_per_tile, columns_per_tile, row_tiles, column_tiles


cdef inline void copy_bytes(char* strided, char* dense, Py_ssize_t count, bint back) noexcept nogil:
    memcpy(strided if back else dense, dense if back else strided, count)


cdef inline void copy_items(
    char* strided, Py_ssize_t stride, char* dense, Py_ssize_t dense_stride, Py_ssize_t count, int size, bint back
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        copy_bytes(strided + i * stride, dense + i * dense_stride, size, back)


cdef inline void copy_runs(const Copy* copy, int size, Py_ssize_t index) noexcept nogil:
    cdef Range part = nth_range(index, COPY_TILE, copy.columns.elements)
    cdef Py_ssize_t stride = inner_stride(&copy.columns)
    cdef char* dense
    cdef Run run
    while part.start < part.stop:
        run = run_at(&copy.columns, part.start, part.stop)
        dense = copy.dense + part.start * size
        if stride == size:
            copy_bytes(copy.strided + run.offset, dense, run.length * size, copy.back)
        else:
            copy_items(copy.strided + run.offset, stride, dense, size, run.length, size, copy.back)
        part.start += run.length


cdef inline void copy_rows(
    char* dense, Py_ssize_t dense_pitch, char* tile, Py_ssize_t pitch, Py_ssize_t height, bint to_dense
) noexcept nogil:
    cdef Py_ssize_t i
    if dense_pitch == pitch:
        height, pitch = 1, height * pitch
    for i in range(height):
        copy_bytes(dense + i * dense_pitch, tile + i * pitch, pitch, to_dense)


cdef inline void copy_tile(const Copy* copy, int size, char* tile, Py_ssize_t index) noexcept nogil:
    # The tile passes through a buffer, since lines a power of two apart evict one another.
    cdef char* lines[SQUARE_BYTES]
    cdef char* tile_rows[SQUARE_BYTES]
    cdef Py_ssize_t outer = index // copy.column_tiles // copy.row_tiles, width = copy.columns.elements
    cdef Range rows = nth_range(index // copy.column_tiles % copy.row_tiles, copy.rows_per_tile, copy.rows.elements)
    cdef Range columns = nth_range(index % copy.column_tiles, copy.columns_per_tile, width)
    cdef Py_ssize_t height = rows.stop - rows.start, count = columns.stop - columns.start, pitch = count * size
    cdef Py_ssize_t step = inner_stride(&copy.rows), side = SQUARE_BYTES // size, squared, i, j, k
    cdef Py_ssize_t next_tile = copy.columns_per_tile * inner_stride(&copy.columns)
    cdef char* corner = copy.strided + run_at(&copy.outer, outer, outer + 1).offset + rows.start * step
    cdef char* dense = copy.dense + ((outer * copy.rows.elements + rows.start) * width + columns.start) * size
    cdef bint back = copy.back
    for k in range(side):
        tile_rows[k] = &tile[k * pitch]
    if back:
        copy_rows(dense, width * size, tile, pitch, height, False)
    for j from 0 <= j < count by side:
        for k in range(min(side, count - j)):
            lines[k] = corner + run_at(&copy.columns, columns.start + j + k, width).offset
            for i from 0 <= i < height * size by 64:
                prefetch_far(lines[k] + next_tile + i)
        squared = height - height % side if step == size and size < 8 and j + side <= count else 0
        for i from 0 <= i < squared by side:
            if back:
                transpose_square(lines, i * size, tile_rows, i * pitch + j * size, size)
            else:
                transpose_square(tile_rows, i * pitch + j * size, lines, i * size, size)
        for k in range(min(side, count - j)):
            copy_items(
                lines[k] + squared * step, step, &tile[squared * pitch + (j + k) * size], pitch, height - squared, size,
                back,
            )
    if not back:
        copy_rows(dense, width * size, tile, pitch, height, True)


cdef inline void copy_part(const Copy* copy, int size, char* tile, Py_ssize_t index) noexcept nogil:
    if copy.rows.elements == 1:
        copy_runs(copy, size, index)
    else:
        copy_tile(copy, size, tile, index)


cdef inline void copy_task(const void* job, Py_ssize_t index) noexcept nogil:
    cdef const Copy* copy = <const Copy*>job
    cdef char tile[8 * COPY_TILE]
    if copy.item_size == 2:
        copy_part(copy, 2, tile, index)
    elif copy.item_size == 4:
        copy_part(copy, 4, tile, index)
    else:
        copy_part(copy, 8, tile, index)


cdef inline void plan_copy(
    Copy* copy, char* strided, const Axes* axes, char* dense, int size, bint back
) noexcept nogil:
    cdef int densest = axes.count - 1, axis
    for axis in range(axes.count):
        if 0 < llabs(axes.stride[axis]) < llabs(axes.stride[densest]):
            densest = axis
    if densest == axes.count - 1:
        densest = -1
    copy.strided, copy.dense, copy.item_size, copy.back = strided, dense, size, back
    clear_axes(&copy.outer)
    clear_axes(&copy.rows)
    clear_axes(&copy.columns)
    for axis in range(axes.count):
        append_axis(
            &copy.outer if axis < densest else &copy.rows if axis == densest else &copy.columns,
            axes.size[axis], axes.stride[axis],
        )
    copy.rows_per_tile = min(inner_size(&copy.rows), COPY_TILE // min(copy.columns.elements, COPY_SIDE))
    copy.columns_per_tile = COPY_TILE // copy.rows_per_tile
    copy.row_tiles = ceil_div(copy.rows.elements, copy.rows_per_tile)
    copy.column_tiles = ceil_div(copy.columns.elements, copy.columns_per_tile)


cdef inline Py_ssize_t copy_tasks(const Copy* copy) noexcept nogil:
    return copy.outer.elements * copy.row_tiles * copy.column_tiles


cdef inline void copy_in_tiles(
    char* strided, const Axes* axes, char* dense, int size, bint back, int threads
) noexcept nogil:
    cdef Copy copy
    plan_copy(&copy, strided, axes, dense, size, back)
    run_tasks(copy_task, &copy, copy_tasks(&copy), threads_worth_using(threads, axes.elements, 4 * COPY_TILE))


cdef inline void copy_strided(
    char* strided, const Axes* axes, char* dense, int size, bint back, int threads
) noexcept nogil:
    apart(copy_in_tiles, strided, axes, dense, size, back, threads)
