# Rows too short to repay starting a loop each. A piece of them is packed end to end, and run as one.
from apart cimport apart
from drivers.kinds cimport INPUT, RESULT
from drivers.spans cimport BYTES_AHEAD, MAX_OPERANDS, Operand, Traversal, point, run_rows
from dtype cimport item_size
from libc.string cimport memcpy
from rules.vocabulary cimport Frame
from tasks cimport ceil_div

cdef enum:
    SHORT_ROW = 32  # elements; fewer than this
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
    else:
        copy_ends(to, source, count, size, 64)


cdef inline void run_packed(const Traversal* job, Frame* frame, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    cdef float buffers[MAX_OPERANDS][PACKED]
    cdef Rows given[MAX_OPERANDS]
    cdef Rows packed[MAX_OPERANDS]
    cdef const Operand* operand
    cdef Py_ssize_t size
    cdef int i
    for i in range(job.operand_count):
        operand = &job.operands[i]
        size = job.width * item_size(frame.dtype[operand.slot])
        given[i] = Rows(operand.data + first * operand.stride, operand.stride)
        packed[i] = given[i]
        if operand.stride != size:
            packed[i].data, packed[i].stride = <char*>&buffers[i][0], size
        point(frame, operand, packed[i].data, given[i].data + BYTES_AHEAD)
        if operand.stride != size and operand.kind != RESULT:
            apart(copy_short_rows, packed[i], given[i], count, size)
    frame.streaming = False
    job.loop(frame, 0, count * job.width)
    for i in range(job.operand_count):
        if given[i].stride != packed[i].stride and job.operands[i].kind != INPUT:
            apart(copy_short_rows, given[i], packed[i], count, packed[i].stride)


cdef inline void run_short_rows(const Traversal* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t first = ceil_div(start, job.width), end = stop // job.width, row
    cdef Py_ssize_t each = PACKED // job.width // 16 * 16  # whole vectors
    if end - first < 2:
        run_rows(job, frame, start, stop)
        return
    if start < first * job.width:
        run_rows(job, frame, start, first * job.width)
    for row from first <= row < end by each:
        run_packed(job, frame, row, min(each, end - row))
    run_rows(job, frame, end * job.width, stop)
