# Runs a loop over whole arrays, over rows, or over the rows that indices name, on threads.
# An element's result depends on nothing but its own operands, so it is the same however the work is split.
from cython.parallel cimport prange
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memset

cdef enum:
    MAX_OPERANDS = 12
    CACHE_LINE = 64
    TILE = 512  # elements of a row that are summed at a time
    THREADED_WORK = 1 << 17  # elements of all operands; below it, waking the pool costs more than it saves
    ROW_COST = 64  # what starting a row costs, in elements
    ROWS_AHEAD = 8  # how early an indexed row is prefetched


cpdef enum:
    DENSE
    ROWS
    IN_TURN  # indexed rows; a repeated index steps again
    SUMMED  # indexed rows; the gradients of a repeated index are summed
    ALL_ROWS  # as SUMMED, and the other rows step with a zero gradient


cdef struct Operand:
    int slot
    char* data
    Py_ssize_t stride  # bytes from row to row


cdef struct Job:
    Loop loop
    int traversal
    Frame frame
    Operand operands[MAX_OPERANDS]
    int operand_count
    int aligned_slot  # the output whose stores should not straddle cache lines, or -1
    Py_ssize_t size, width
    Py_ssize_t period  # rows after which slot W starts again
    const int64_t* keys  # row << key_shift | position among the indices, sorted
    Py_ssize_t key_count
    int key_shift


cdef const float[TILE] ZEROS


cdef inline void run_span(const Job* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t itemsize, head
    if job.aligned_slot >= 0 and stop - start >= TILE:
        itemsize = item_size(frame.dtype[job.aligned_slot])
        head = -<uintptr_t>(frame.target[job.aligned_slot] + start * itemsize) % CACHE_LINE // itemsize
        job.loop(frame, start, start + head)
        start += head
    job.loop(frame, start, stop)


cdef inline void seek(const Job* job, Frame* frame, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    cdef const Operand* operand
    cdef int i
    cdef char* address
    for i in range(job.operand_count):
        operand = &job.operands[i]
        if operand.slot != GRAD:
            address = operand.data + (row % job.period if operand.slot == W else row) * operand.stride
            address += column * item_size(job.frame.dtype[operand.slot])
            frame.source[operand.slot] = frame.target[operand.slot] = address


cdef void run_rows(const Job* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Frame frame = job.frame
    cdef Py_ssize_t row = start // job.width
    start -= row * job.width
    stop -= row * job.width
    while stop > 0:
        seek(job, &frame, row, 0)
        run_span(job, &frame, start, min(stop, job.width))
        row, start, stop = row + 1, 0, stop - job.width


cdef inline Py_ssize_t row_of(const Job* job, Py_ssize_t key) noexcept nogil:
    return job.keys[key] >> job.key_shift


cdef inline char* gradient_of(const Job* job, Py_ssize_t key) noexcept nogil:
    cdef Py_ssize_t position = job.keys[key] - (row_of(job, key) << job.key_shift)
    return job.frame.source[GRAD] + position * job.width * item_size(job.frame.dtype[GRAD])


cdef Py_ssize_t first_key(const Job* job, Py_ssize_t row) noexcept nogil:
    """The first key of this row or a later one."""
    cdef Py_ssize_t low = 0, high = job.key_count, middle
    while low < high:
        middle = (low + high) // 2
        if row_of(job, middle) < row:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline void prefetch_row(const Job* job, Py_ssize_t key) noexcept nogil:
    cdef const Operand* operand
    cdef int i
    cdef const char* row
    cdef Py_ssize_t offset, length
    for i in range(job.operand_count):
        operand = &job.operands[i]
        row = gradient_of(job, key) if operand.slot == GRAD else operand.data + row_of(job, key) * operand.stride
        length = min(operand.stride, 8 * CACHE_LINE)
        for offset from 0 <= offset < length by CACHE_LINE:
            prefetch(row + offset)
        prefetch(row + length - 1)


cdef void step_summed(const Job* job, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    """One step of the row that these keys share. The sum is float64, so that its error does not grow with repeats."""
    cdef double[TILE] total
    cdef float[TILE] tile
    cdef Frame frame = job.frame
    cdef Py_ssize_t column, count, key, i
    cdef int dtype = frame.dtype[GRAD]
    frame.source[GRAD], frame.dtype[GRAD] = <char*>tile, F32
    frame.layout = F32 if frame.layout == F32 else MIXED
    for column from 0 <= column < job.width by TILE:
        count = min(<Py_ssize_t>TILE, job.width - column)
        memset(total, 0, count * sizeof(double))
        for key in range(first, last):
            for i from 0 <= i < count by LANES:
                store(tile, F32, i, LANES, load(gradient_of(job, key), dtype, column + i, count - i))
            for i in range(count):
                total[i] += tile[i]
        for i in range(count):
            tile[i] = <float>total[i]
        seek(job, &frame, row_of(job, first), column)
        job.loop(&frame, 0, count)


cdef void step_without_gradient(const Job* job, Frame* frame, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef Py_ssize_t start, stop = last * job.width
    frame.source[GRAD] = <char*>ZEROS
    for start from first * job.width <= start < stop by TILE:
        seek(job, frame, 0, start)
        job.loop(frame, 0, min(<Py_ssize_t>TILE, stop - start))


cdef void run_indexed(const Job* job, Py_ssize_t first_row, Py_ssize_t last_row) noexcept nogil:
    cdef Frame frame = job.frame
    cdef Py_ssize_t key = first_key(job, first_row), last = first_key(job, last_row), following, row
    while key < last:
        row, following = row_of(job, key), key + 1
        while job.traversal != IN_TURN and following < last and row_of(job, following) == row:
            following += 1
        if key + ROWS_AHEAD < last:
            prefetch_row(job, key + ROWS_AHEAD)
        if job.traversal == ALL_ROWS:
            step_without_gradient(job, &frame, first_row, row)
        if following > key + 1:
            step_summed(job, key, following)
        else:
            seek(job, &frame, row, 0)
            frame.source[GRAD] = gradient_of(job, key)
            run_span(job, &frame, 0, job.width)
        key, first_row = following, row + 1
    if job.traversal == ALL_ROWS:
        step_without_gradient(job, &frame, first_row, last_row)


cdef Py_ssize_t boundary(const Job* job, int part, int parts) noexcept nogil:
    """Where a thread's part starts: an element, or in an indexed traversal a row, which one thread then owns."""
    if job.traversal == DENSE or job.traversal == ROWS:
        return job.size if part == parts else job.size // (parts * CACHE_LINE) * part * CACHE_LINE
    if part == parts or job.traversal == ALL_ROWS:
        return job.size // job.width * part // parts
    return row_of(job, job.key_count * part // parts)


cdef void run_part(Job* job, int part, int parts) noexcept nogil:
    cdef Py_ssize_t start = boundary(job, part, parts), stop = boundary(job, part + 1, parts)
    if job.traversal == DENSE:
        run_span(job, &job.frame, start, stop)
    elif job.traversal == ROWS:
        run_rows(job, start, stop)
    else:
        run_indexed(job, start, stop)


cdef void run_job(Job* job, int threads) noexcept nogil:
    cdef int part
    cdef Py_ssize_t work = job.size
    if job.size == 0:
        return
    if job.traversal == IN_TURN or job.traversal == SUMMED:
        work = job.key_count * (job.width + ROW_COST)
    elif job.traversal == ROWS:
        work += job.size // job.width * ROW_COST
    if threads > 1 and work * job.operand_count >= THREADED_WORK:
        for part in prange(threads, num_threads=threads, schedule="static"):
            run_part(job, part, threads)
    elif work:
        run_part(job, 0, 1)
