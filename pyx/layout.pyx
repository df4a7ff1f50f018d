"""C-contiguous copies of transposed arrays, made in tiles. NumPy's misses the cache on every element."""
cimport numpy as cnp
from arrays cimport dtype_tag
from axes cimport Axes, append_axis, clear_axes, inner_size, inner_stride, run_at
from dtype cimport BF16, F16, F32
from libc.string cimport memcpy
from new_arrays cimport new_array
from vec cimport prefetch_far

include "tasks.pxi"

cnp.import_array()

cdef extern from "square.h" nogil:
    enum: SQUARE_BYTES
    void transpose_square(char* to, Py_ssize_t to_stride, const char** source, Py_ssize_t offset, int size)

cdef enum:
    SIDE = 64
    TILE = SIDE * SIDE

# The copy has shape (outer, rows, columns). Along `rows`, the source is densest.
cdef struct Job:
    const char* source
    char* copy
    int item_size
    Axes outer, rows, columns
    Py_ssize_t rows_per_tile, columns_per_tile, row_tiles, column_tiles


cdef inline void copy_tile(const Job* job, int size, Py_ssize_t index) noexcept nogil:
    # The tile passes through a buffer, since lines a power of two apart evict one another.
    cdef char tile[4 * TILE]
    cdef const char* lines[SQUARE_BYTES]
    cdef Py_ssize_t outer = index // job.column_tiles // job.row_tiles, width = job.columns.elements
    cdef Range rows = nth_range(index // job.column_tiles % job.row_tiles, job.rows_per_tile, job.rows.elements)
    cdef Range columns = nth_range(index % job.column_tiles, job.columns_per_tile, width)
    cdef Py_ssize_t height = rows.stop - rows.start, count = columns.stop - columns.start, pitch = count * size
    cdef Py_ssize_t step = inner_stride(&job.rows), side = SQUARE_BYTES // size, squared, i, j, k
    cdef Py_ssize_t next_tile = job.columns_per_tile * inner_stride(&job.columns)
    cdef const char* corner = job.source + run_at(&job.outer, outer, outer + 1).offset + rows.start * step
    for j from 0 <= j < count by side:
        for k in range(min(side, count - j)):
            lines[k] = corner + run_at(&job.columns, columns.start + j + k, width).offset
            for i from 0 <= i < height * size by 64:
                prefetch_far(lines[k] + next_tile + i)
        squared = height - height % side if step == size and j + side <= count else 0
        for i from 0 <= i < squared by side:
            transpose_square(tile + i * pitch + j * size, pitch, lines, i * size, size)
        for k in range(min(side, count - j)):
            for i in range(squared, height):
                memcpy(tile + i * pitch + (j + k) * size, lines[k] + i * step, size)
    cdef char* copy = job.copy + ((outer * job.rows.elements + rows.start) * width + columns.start) * size
    if count == width:
        memcpy(copy, tile, height * pitch)
    else:
        for i in range(height):
            memcpy(copy + i * width * size, tile + i * pitch, pitch)


cdef void copy_task(const void* shared, Py_ssize_t index) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    if job.item_size == 2:
        copy_tile(job, 2, index)
    else:
        copy_tile(job, 4, index)


def untransposed(cnp.ndarray x not None, int threads):
    """A C-contiguous copy of x, if it is transposed and has a storage dtype. Otherwise x itself."""
    cdef Job job
    cdef Axes axes
    cdef int axis, densest
    job.item_size = cnp.PyArray_ITEMSIZE(x)
    if dtype_tag(x) not in (F32, F16, BF16) or cnp.PyArray_SIZE(x) < TILE:
        return x
    clear_axes(&axes)
    for axis in range(cnp.PyArray_NDIM(x)):
        append_axis(&axes, cnp.PyArray_DIM(x, axis), cnp.PyArray_STRIDE(x, axis))
    densest = axes.count - 1
    for axis in range(axes.count):
        if 0 < abs(axes.stride[axis]) < abs(axes.stride[densest]):
            densest = axis
    if densest == axes.count - 1:
        return x
    clear_axes(&job.outer)
    clear_axes(&job.rows)
    clear_axes(&job.columns)
    for axis in range(axes.count):
        append_axis(
            &job.outer if axis < densest else &job.rows if axis == densest else &job.columns,
            axes.size[axis], axes.stride[axis],
        )
    job.rows_per_tile = min(inner_size(&job.rows), TILE // min(job.columns.elements, SIDE))
    job.columns_per_tile = TILE // job.rows_per_tile
    job.row_tiles = ceil_div(job.rows.elements, job.rows_per_tile)
    job.column_tiles = ceil_div(job.columns.elements, job.columns_per_tile)
    cdef cnp.ndarray copy = new_array(x.descr, cnp.PyArray_NDIM(x), cnp.PyArray_DIMS(x), NULL)
    job.source, job.copy = <const char*>cnp.PyArray_DATA(x), <char*>cnp.PyArray_DATA(copy)
    threads = threads_worth_using(threads, axes.elements, 4 * TILE)
    with nogil:
        run_tasks(copy_task, &job, job.outer.elements * job.row_tiles * job.column_tiles, threads)
    return copy
