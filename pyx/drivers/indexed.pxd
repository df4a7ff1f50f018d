# The traversals of the rows that indices name. Sorted keys bring the repeats of a row together, in their order.
from apart cimport apart
from drivers.kinds cimport ALL_ROWS, IN_TURN
from drivers.spans cimport BYTES_AHEAD, CACHE_LINE, LONG_ROW, PIECE, Operand, Traversal, point, run_span
from dtype cimport F32
from libc.string cimport memset
from rules.vocabulary cimport MIXED, Frame
from slots cimport GRAD
from vec cimport LANES, element, load, prefetch, store

cdef enum:
    INDEXED_AHEAD = 768  # elements by which the prefetched row leads


cdef inline Py_ssize_t row_of(const Traversal* job, Py_ssize_t key) noexcept nogil:
    return job.keys[key] >> job.key_shift


cdef inline Py_ssize_t position_of(const Traversal* job, Py_ssize_t key) noexcept nogil:
    return job.keys[key] - (row_of(job, key) << job.key_shift)


cdef inline Py_ssize_t first_key(const Traversal* job, Py_ssize_t row) noexcept nogil:
    """The first key of this row or a later one."""
    cdef Py_ssize_t low = 0, high = job.key_count, middle
    while low < high:
        middle = (low + high) // 2
        if row_of(job, middle) < row:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline void seek_key(const Traversal* job, Frame* frame, Py_ssize_t key, Py_ssize_t later) noexcept nogil:
    """While this key's rows are stepped, a later key's are prefetched."""
    cdef Py_ssize_t row = row_of(job, key), position = position_of(job, key)
    cdef Py_ssize_t later_row = row_of(job, later), later_position = position_of(job, later)
    cdef const Operand* operand
    cdef char* address
    cdef char* upcoming
    cdef int i
    for i in range(job.operand_count):
        operand = &job.operands[i]
        address = operand.data + (position if operand.slot == GRAD else row) * operand.stride
        upcoming = operand.data + (later_position if operand.slot == GRAD else later_row) * operand.stride
        prefetch(upcoming + operand.stride - 1)
        point(frame, operand, address, upcoming if job.width < LONG_ROW else address + BYTES_AHEAD)


cdef inline void step_piece(
    const Traversal* job, Frame* frame, Py_ssize_t start, Py_ssize_t count, float* gradient
) noexcept nogil:
    """Runs on `count` elements from `start`, with a gradient made by the driver."""
    cdef char* address
    cdef int i
    for i in range(job.operand_count):
        address = element(job.operands[i].data, frame.dtype[job.operands[i].slot], start)
        point(frame, &job.operands[i], address, address + BYTES_AHEAD)
    frame.source[GRAD] = frame.upcoming[GRAD] = <char*>gradient
    run_span(job, frame, 0, count)


cdef inline void step_summed(const Traversal* job, Frame* frame, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    """One step of the row that these keys share. The sum is float64, so that its error does not grow with repeats."""
    cdef double[PIECE] total
    cdef float[PIECE] tile
    cdef Py_ssize_t column, count, key, start, i
    cdef int dtype = job.frame.dtype[GRAD]
    frame.dtype[GRAD], frame.layout = F32, F32 if job.frame.layout == F32 else MIXED
    for column from 0 <= column < job.width by PIECE:
        count = min(<Py_ssize_t>PIECE, job.width - column)
        memset(total, 0, count * sizeof(double))
        for key in range(first, last):
            start = position_of(job, key) * job.width + column
            for i from 0 <= i < count by LANES:
                store(tile, F32, i, LANES, load(job.frame.source[GRAD], dtype, start + i, count - i))
            for i in range(count):
                total[i] += tile[i]
        for i in range(count):
            tile[i] = <float>total[i]
        step_piece(job, frame, row_of(job, first) * job.width + column, count, tile)
    frame.dtype[GRAD], frame.layout = dtype, job.frame.layout


cdef inline void step_without_gradient(
    const Traversal* job, Frame* frame, Py_ssize_t first, Py_ssize_t last
) noexcept nogil:
    cdef Py_ssize_t start, stop = last * job.width
    for start from first * job.width <= start < stop by PIECE:
        step_piece(job, frame, start, min(<Py_ssize_t>PIECE, stop - start), job.zeros)


cdef inline void run_indexed(
    const Traversal* job, Frame* frame, Py_ssize_t first_row, Py_ssize_t last_row
) noexcept nogil:
    cdef Py_ssize_t key = first_key(job, first_row), last = first_key(job, last_row), following, row
    cdef Py_ssize_t keys_ahead = 1 + INDEXED_AHEAD // (job.width + CACHE_LINE // 2)
    while key < last:
        row, following = row_of(job, key), key + 1
        while job.kind != IN_TURN and following < last and row_of(job, following) == row:
            following += 1
        if job.kind == ALL_ROWS:
            step_without_gradient(job, frame, first_row, row)
        if following > key + 1:
            apart(step_summed, job, frame, key, following)
        else:
            seek_key(job, frame, key, min(key + keys_ahead, last - 1))
            run_span(job, frame, 0, job.width)
        key, first_row = following, row + 1
    if job.kind == ALL_ROWS:
        step_without_gradient(job, frame, first_row, last_row)
