# Rows too short to repay starting a loop each. A piece of them is packed end to end, and run as one.
from apart cimport apart
from drivers.kinds cimport INPUT, RESULT
from drivers.spans cimport BYTES_AHEAD, MAX_OPERANDS, Operand, Traversal, point, run_rows, run_span
from libc.string cimport memcpy
from rules.vocabulary cimport Frame
from tasks cimport ceil_div

cdef enum:
    SHORT_ROW = 48  # elements; fewer than this
    PACKED = 512  # elements of each operand


cdef struct Rows:
    char* data
    Py_ssize_t stride


cdef inline void copy_ends(Rows to, Rows source, Py_ssize_t count, Py_ssize_t size, int end) noexcept nogil:
    """Copies rows of `size` bytes, which two moves of the constant length `end` cover."""
    cdef Py_ssize_t row
    for row in range(count):
        memcpy(to.data + row * to.stride, source.data + row * source.stride, end)
        if size != end:
            memcpy(to.data + row * to.stride + size - end, source.data + row * source.stride + size - end, end)


cdef inline void copy_short_rows(Rows to, Rows source, Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    if size < 4:
        copy_ends(to, source, count, size, 2)
    elif size < 8:
        copy_ends(to, source, count, size, 4)
    elif size < 16:
        copy_ends(to, source, count, size, 8)
    elif size < 32:
        copy_ends(to, source, count, size, 16)
    elif size < 64:
        copy_ends(to, source, count, size, 32)
    elif size < 128:
        copy_ends(to, source, count, size, 64)
    else:
        copy_ends(to, source, count, size, 128)


cdef inline void run_packed(const Traversal* job, Frame* frame, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    cdef float buffers[MAX_OPERANDS][PACKED]
    cdef Rows given[MAX_OPERANDS]
    cdef Rows packed[MAX_OPERANDS]
    cdef const Operand* operand
    cdef Py_ssize_t size
    cdef char* origin
    cdef int i
    for i in range(job.operand_count):
        operand = &job.operands[i]
        if operand.gap:
            size = operand.stride - operand.gap
            given[i] = Rows(operand.data + first * operand.stride, operand.stride)
            packed[i] = Rows(<char*>&buffers[i][0], size)
            origin = <char*>(<size_t>packed[i].data - first * size)
            point(frame, operand, origin, operand.data + first * operand.gap + BYTES_AHEAD)
            if operand.kind != RESULT:
                apart(copy_short_rows, packed[i], given[i], count, size)
    frame.streaming = False
    job.loop(frame, first * job.width, (first + count) * job.width)
    for i in range(job.operand_count):
        if job.operands[i].gap and job.operands[i].kind != INPUT:
            apart(copy_short_rows, given[i], packed[i], count, packed[i].stride)


cdef inline void run_short_rows(const Traversal* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t first = ceil_div(start, job.width), end = stop // job.width, row
    cdef Py_ssize_t each = PACKED // job.width
    if end - first < 2:
        run_rows(job, frame, start, stop)
        return
    if start < first * job.width:
        run_rows(job, frame, start, first * job.width)
    for row from first <= row < end by each:
        run_packed(job, frame, row, min(each, end - row))
    run_rows(job, frame, end * job.width, stop)


cdef inline void run_range(const Traversal* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    if job.width == job.size:
        run_span(job, frame, start, stop)
    elif job.width < SHORT_ROW:
        apart(run_short_rows, job, frame, start, stop)
    else:
        run_rows(job, frame, start, stop)
