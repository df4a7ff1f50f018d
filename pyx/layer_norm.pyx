"""LayerNorm and its gradient. x is a matrix of rows, each normalised alone, and flat element i takes gamma[i % period].

Both entry points are gates: they return None unless every argument is plainly right and in the layout that they read.
"""
cimport numpy as cnp
from arrays cimport dtype_tag, overlap
from dtype cimport BF16, F16, F32, item_size
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, sqrt, sqrtf
from libc.string cimport memcpy, memset
from new_arrays cimport new_array
from output cimport finish_streaming, store_output
from tasks cimport Range, ceil_div, nth_range, run_tasks, threads_worth_using
from vec cimport LANES, element, first_lanes, load, madd, prefetch, splat, store, sum_lanes, vec

cnp.import_array()

cdef enum:
    SEGMENT = 4096  # elements summed in float32, and the size of a group of rows: it is read twice from the L1 cache
    GROUP_ROWS = 64
    LEAST_PER_THREAD = 8192
    LONG_SPAN = 256  # elements that repay aligning the stores
    CACHE_BYTES = 32 << 20
    LINE = 64  # bytes

cdef struct Shape:
    Py_ssize_t rows, width, period
    Py_ssize_t segments  # in a row
    Py_ssize_t group  # rows
    int dtype, gamma_dtype

cdef struct Sums:
    vec plain, products

cdef struct Span:  # elements of one row that take consecutive gammas
    Py_ssize_t start, length, row, column, parameter


cdef inline Span first_span(const Shape* shape, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    return next_span(shape, Span(start, 0, 0, start % shape.width, start % shape.period), stop)


cdef inline Span next_span(const Shape* shape, Span span, Py_ssize_t stop) noexcept nogil:
    """Rows are counted from the first span's. The length is 0 after the last span."""
    span.start += span.length
    span.column += span.length
    span.parameter += span.length
    if span.column == shape.width:
        span.row, span.column = span.row + 1, 0
    if span.parameter == shape.period:
        span.parameter = 0
    span.length = min(stop - span.start, shape.width - span.column, shape.period - span.parameter)
    return span


cdef inline Range nth_segment(const Shape* shape, Py_ssize_t row, Py_ssize_t index) noexcept nogil:
    cdef Range columns = nth_range(index, SEGMENT, shape.width)
    return Range(row * shape.width + columns.start, row * shape.width + columns.stop)


cdef inline Range whole_lines(const char* out, int dtype, Span span) noexcept nogil:
    """The part of a span that fills cache lines of `out`. Stores that straddle lines are slow, streamed ones most."""
    if span.length < LONG_SPAN:
        return Range(0, span.length & -LANES)
    cdef Py_ssize_t head = -<size_t>element(out, dtype, span.start) % LINE // item_size(dtype)
    return Range(head, head + ((span.length - head) & -(LINE // item_size(dtype))))


cdef inline void write(char* out, int dtype, Py_ssize_t index, Py_ssize_t count, vec x, bint streams) noexcept nogil:
    if streams:
        store_output(element(out, dtype, index), dtype, x, False, True)
    else:
        store(out, dtype, index, count, x)


cdef inline bint outgrows_cache(const Shape* shape, int arrays) noexcept:
    """Whether a result should be streamed: with that many arrays of its size in play, it would be evicted anyway."""
    cdef Py_ssize_t size = shape.rows * shape.width * item_size(shape.dtype)
    return arrays * size >= CACHE_BYTES and min(shape.width, shape.period) >= LONG_SPAN


cdef inline bint is_plain(object value) noexcept:
    return (
        cnp.PyArray_CheckExact(value)
        and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value)
        and dtype_tag(<cnp.ndarray>value) in (F32, F16, BF16)
    )


cdef bint fits(object value, int dtype, cnp.ndarray x, int first_axis, int stop_axis) noexcept:
    """Whether `value` is a plain array of that dtype, with shape x.shape[first_axis:stop_axis]."""
    cdef int rank = stop_axis - first_axis
    return (
        is_plain(value)
        and dtype_tag(<cnp.ndarray>value) == dtype
        and cnp.PyArray_NDIM(<cnp.ndarray>value) == rank
        and cnp.PyArray_CompareLists(cnp.PyArray_DIMS(<cnp.ndarray>value), cnp.PyArray_DIMS(x) + first_axis, rank)
    )


cdef int plain_axis(object axis, cnp.ndarray x) except -2:
    """The axis counted from the front, or -1."""
    cdef int rank = cnp.PyArray_NDIM(x)
    return axis % rank if type(axis) is int and -rank <= axis < rank else -1


cdef Py_ssize_t largest_divisor(Py_ssize_t number, Py_ssize_t limit) noexcept:
    cdef Py_ssize_t divisor = min(number, limit)
    while number % divisor:
        divisor -= 1
    return divisor


cdef int describe(Shape* shape, object x, object gamma, object norm_axis, object params_axis, object epsilon) except -2:
    """Fills in the shape and returns the first normalised axis, or -1 if these arguments are not plain."""
    if not (is_plain(x) and is_plain(gamma) and type(epsilon) is float and 0 <= <double>epsilon <= FLT_MAX):
        return -1
    cdef cnp.ndarray array = <cnp.ndarray>x
    cdef int norm = plain_axis(norm_axis, array), params = plain_axis(params_axis, array)
    shape.dtype = dtype_tag(array)
    shape.gamma_dtype = F32 if dtype_tag(<cnp.ndarray>gamma) == F32 else shape.dtype
    if norm < 0 or params < 0 or cnp.PyArray_SIZE(array) == 0:
        return -1
    if not fits(gamma, shape.gamma_dtype, array, params, cnp.PyArray_NDIM(array)):
        return -1
    shape.rows = cnp.PyArray_MultiplyList(cnp.PyArray_DIMS(array), norm)
    shape.width = cnp.PyArray_SIZE(array) // shape.rows
    shape.period = cnp.PyArray_SIZE(<cnp.ndarray>gamma)
    shape.segments = ceil_div(shape.width, SEGMENT)
    shape.group = max(1, min(SEGMENT // shape.width, GROUP_ROWS))
    if shape.period < min(shape.width, LONG_SPAN):
        shape.period *= largest_divisor(shape.width // shape.period, 4 * LONG_SPAN // shape.period)
    return norm


cdef inline char* data(object array) noexcept:
    return <char*>cnp.PyArray_DATA(<cnp.ndarray>array)


cdef inline cnp.ndarray new_like(cnp.ndarray x):
    return new_array(x.descr, cnp.PyArray_NDIM(x), cnp.PyArray_DIMS(x), NULL)


cdef inline cnp.ndarray new_scratch(cnp.npy_intp size):
    return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)


cdef cnp.ndarray repeated(cnp.ndarray values, Py_ssize_t period):
    """A gamma or beta that recurs within a row, repeated to the period, so that spans fill their vectors."""
    cdef Py_ssize_t size = cnp.PyArray_NBYTES(values), i
    if cnp.PyArray_SIZE(values) == period:
        return values
    cdef cnp.ndarray result = new_array(values.descr, 1, <cnp.npy_intp*>&period, NULL)
    for i in range(period // cnp.PyArray_SIZE(values)):
        memcpy(data(result) + i * size, data(values), size)
    return result


include "layer_norm/forward.pxi"
include "layer_norm/backward.pxi"
