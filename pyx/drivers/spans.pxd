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
    BYTES_AHEAD = 1024  # how far ahead consecutive elements are prefetched
    STREAMED_BYTES = 24 << 20  # an output that, with its input, outgrows a last-level cache


cdef struct Operand:
    int slot, kind  # an input and a result may share a slot
    char* data
    Py_ssize_t stride  # bytes from row to row


cdef struct Traversal:
    Loop loop
    int kind
    Frame frame
    Operand operands[MAX_OPERANDS]
    int operand_count, parts
    int aligned_slot  # the output whose stores should not straddle cache lines, or -1
    bint streaming
    Py_ssize_t size, width
    Py_ssize_t channels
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


cdef inline void step_piece(
    const Traversal* job, Frame* frame, Py_ssize_t start, Py_ssize_t count, int made_slot, float* made
) noexcept nogil:
    """Runs on `count` elements from `start`, with one operand's values made by the driver."""
    cdef char* address
    cdef int i, slot
    for i in range(job.operand_count):
        slot = job.operands[i].slot
        if slot != made_slot:
            address = element(job.operands[i].data, frame.dtype[slot], start)
            point(frame, &job.operands[i], address, address + BYTES_AHEAD)
    frame.source[made_slot] = frame.upcoming[made_slot] = <char*>made
    run_span(job, frame, 0, count)


cdef inline void run_rows(const Traversal* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t row = start // job.width
    cdef char* address
    cdef int i
    start -= row * job.width
    stop -= row * job.width
    while stop > 0:
        for i in range(job.operand_count):
            address = job.operands[i].data + row * job.operands[i].stride
            point(frame, &job.operands[i], address, address + BYTES_AHEAD)
        run_span(job, frame, start, min(stop, job.width))
        row, start, stop = row + 1, 0, stop - job.width
