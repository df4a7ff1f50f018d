# A traversal, and how it runs a rule's loop over whole arrays or rows.
from drivers.kinds cimport INPUT, RESULT
from dtype cimport F32
from libc.stdint cimport int64_t, uintptr_t
from rules.vocabulary cimport Frame, Loop
from vec cimport element

cdef enum:
    MAX_OPERANDS = 12
    CACHE_LINE = 64
    PIECE = 4096  # elements of an operand that the driver makes at a time
    LONG_SPAN = 384  # elements from which aligning the stores pays
    LONG_ROW = 2048  # elements from which a row is prefetched from itself, and not from a later row
    BYTES_AHEAD = 1024  # how far ahead consecutive elements are prefetched
    STREAMED_BYTES = 24 << 20  # an output that, with its input, outgrows a last-level cache


cdef struct Operand:
    int slot, kind  # an input and a result may share a slot
    char* data
    Py_ssize_t stride, gap  # bytes from a row's start, and from its end, to the next row
    Py_ssize_t ahead  # bytes from an element to the one that is prefetched


cdef struct Traversal:
    Loop loop
    int kind
    Frame frame
    Operand operands[MAX_OPERANDS]
    int operand_count, parts
    int aligned_slot  # the output whose stores should not straddle cache lines, or -1
    bint streaming
    Py_ssize_t size, width
    Py_ssize_t channels, channel_width
    const int64_t* keys  # row << key_shift | position among the indices, sorted
    Py_ssize_t key_count
    int key_shift
    float* zeros  # PIECE of them


cdef inline Py_ssize_t to_next_line(const Frame* frame, int slot, Py_ssize_t index) noexcept nogil:
    cdef uintptr_t gap = -<uintptr_t>element(frame.target[slot], frame.dtype[slot], index) % CACHE_LINE
    return gap // 4 if frame.dtype[slot] == F32 else gap // 2


cdef inline void run_span(const Traversal* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t head
    frame.streaming = False
    if job.aligned_slot >= 0 and stop - start >= LONG_SPAN:
        head = to_next_line(frame, job.aligned_slot, start)
        if head:
            job.loop(frame, start, start + head)
        start += head
        frame.streaming = job.streaming
    job.loop(frame, start, stop)


cdef inline void point(Frame* frame, const Operand* operand, char* address, char* upcoming) noexcept nogil:
    if operand.kind != RESULT:
        frame.source[operand.slot] = address
    if operand.kind != INPUT:
        frame.target[operand.slot] = address
    frame.upcoming[operand.slot] = upcoming


cdef inline void run_rows(const Traversal* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Indices run on from row to row. Only an operand with gaps moves, so masks and channels need no rows."""
    cdef Py_ssize_t row = start // job.width
    cdef const Operand* operand
    cdef char* address
    cdef int i
    while start < stop:
        for i in range(job.operand_count):
            operand = &job.operands[i]
            if operand.gap:
                address = operand.data + row * operand.gap
                point(frame, operand, address, address + operand.ahead)
        row += 1
        run_span(job, frame, start, min(stop, row * job.width))
        start = row * job.width
