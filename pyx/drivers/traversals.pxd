# Shares a traversal among threads. An element's result depends on its own operands alone, so no split changes it.
cimport numpy as cnp
from axes cimport Axes, append_axis, clear_axes, inner_size, inner_stride
from drivers.channels cimport run_channels
from drivers.indexed cimport row_of, run_indexed
from drivers.kinds cimport ALL_ROWS, CHANNELS, DENSE, INPUT, IN_TURN, SUMMED
from drivers.short_rows cimport SHORT_ROW, run_range
from drivers.spans cimport BYTES_AHEAD, CACHE_LINE, LONG_ROW, STREAMED_BYTES, Operand, Traversal, point
from dtype cimport F32, item_size
from output cimport finish_streaming
from rules.vocabulary cimport MIXED, Frame, Loop, usual_dtype
from slots cimport M, OUT
from tasks cimport ceil_div, faster_alone, run_tasks

cdef enum:
    THREADED_WORK = 1 << 17  # elements of all operands; below it, waking the pool costs more than it saves
    ROW_COST = 64  # what starting a row costs, in elements


cdef inline void start_traversal(Traversal* job, Loop loop, int kind, Py_ssize_t size) noexcept nogil:
    job.loop, job.kind, job.operand_count, job.aligned_slot, job.size, job.width = loop, kind, 0, -1, size, size


cdef inline bint fit_rows(Traversal* job, cnp.ndarray array, const cnp.npy_intp* shape, Py_ssize_t* gap) noexcept:
    """Whether the array's corner of this shape lies in evenly spaced rows, as wide as those of any earlier operand."""
    cdef Axes axes
    cdef int size = cnp.PyArray_ITEMSIZE(array), axis
    gap[0] = 0
    clear_axes(&axes)
    for axis in range(cnp.PyArray_NDIM(array)):
        append_axis(&axes, shape[axis], cnp.PyArray_STRIDE(array, axis))
    cdef inline bint adjoining = inner_stride(&axes) == size
    cdef Py_ssize_t width = inner_size(&axes) if adjoining else 1
    if job.size <= width:
        return True
    if axes.count > 1 + adjoining or job.width != job.size and job.width != width:
        return False
    job.width, gap[0] = width, axes.stride[0] - width * size
    return True


cdef inline void bind(Traversal* job, int slot, int kind, char* data, int dtype, Py_ssize_t gap) noexcept nogil:
    """The job's width must be set."""
    cdef Py_ssize_t row = job.width * item_size(dtype), ahead = BYTES_AHEAD
    if gap and job.width < LONG_ROW:
        ahead = ceil_div(BYTES_AHEAD, row) * (row + gap)
    job.operands[job.operand_count] = Operand(slot, kind, data, row + gap, gap, ahead)
    job.operand_count += 1
    job.frame.dtype[slot] = dtype
    point(&job.frame, &job.operands[job.operand_count - 1], data, data + BYTES_AHEAD)
    if kind != INPUT and (job.aligned_slot < 0 or dtype == F32 != job.frame.dtype[job.aligned_slot]):
        job.aligned_slot = slot


cdef inline void choose_layout(Traversal* job) noexcept nogil:
    cdef Operand* operand
    job.frame.layout = F32
    for operand in job.operands[:job.operand_count]:
        if operand.slot < M:
            job.frame.layout = job.frame.dtype[operand.slot]
    for operand in job.operands[:job.operand_count]:
        if job.frame.dtype[operand.slot] != usual_dtype(operand.slot, job.frame.layout):
            job.frame.layout = MIXED
            break
    job.streaming = job.aligned_slot == OUT and job.size * item_size(job.frame.dtype[OUT]) >= STREAMED_BYTES
    for operand in job.operands[:job.operand_count]:
        if job.streaming and operand.slot != OUT and operand.data == job.frame.target[OUT]:
            job.streaming = False


cdef inline Py_ssize_t boundary(const Traversal* job, int part, int parts) noexcept nogil:
    """Where a thread's part starts: an element, or in an indexed traversal a row, which one thread then owns."""
    if job.kind < IN_TURN:
        return job.size if part == parts else job.size // (parts * CACHE_LINE) * part * CACHE_LINE
    if part == parts or job.kind == ALL_ROWS:
        return job.size // job.width * part // parts
    return row_of(job, job.key_count * part // parts)


cdef inline void run_part(const void* shared, Py_ssize_t part) noexcept nogil:
    cdef const Traversal* job = <const Traversal*>shared
    cdef Py_ssize_t start = boundary(job, part, job.parts), stop = boundary(job, part + 1, job.parts)
    cdef Frame frame = job.frame
    if job.kind == DENSE:
        run_range(job, &frame, start, stop)
    elif job.kind == CHANNELS:
        run_channels(job, &frame, start, stop)
    else:
        run_indexed(job, &frame, start, stop)
    if job.streaming:
        finish_streaming()


cdef inline void traverse(Traversal* job, int threads) noexcept nogil:
    cdef Py_ssize_t work = job.size
    if job.size == 0:
        return
    choose_layout(job)
    if job.kind == IN_TURN or job.kind == SUMMED:
        work = job.key_count * (job.width + ROW_COST)
    elif job.kind != ALL_ROWS:
        work += job.size // job.width * (ROW_COST if job.width >= SHORT_ROW else 2)
    job.parts = threads if work * job.operand_count >= THREADED_WORK and not faster_alone(work) else 1
    if work:
        run_tasks(run_part, job, job.parts, job.parts)
