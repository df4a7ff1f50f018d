# What LayerNorm's two passes share: the shape of their work, and the walk along its rows.
from dtype cimport item_size
from output cimport store_output
from tasks cimport Range, nth_range
from vec cimport LANES, element, store, vec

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


cdef inline Span first_span(const Shape* shape, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    return next_span(shape, Span(start, 0, 0, start % shape.width, start % shape.period), stop)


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
