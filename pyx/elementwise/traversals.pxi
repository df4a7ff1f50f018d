# Runs a loop over whole arrays, over rows, or over the rows that indices name, on threads.
# An element's result depends on nothing but its own operands, so it is the same however the work is split.
from cython.parallel cimport parallel, threadid
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memset


cdef extern from "cpu.h" nogil:
    int team_size()

cdef enum:
    MAX_OPERANDS = 12
    CACHE_LINE = 64
    PIECE = 4096  # elements of an operand that the driver makes at a time
    THREADED_WORK = 1 << 17  # elements of all operands; below it, waking the pool costs more than it saves
    ROW_COST = 64  # what starting a row costs, in elements
    LONG_SPAN = 384  # elements from which aligning the stores pays
    LONG_ROW = 2048  # elements from which a row is prefetched from itself
    BYTES_AHEAD = 1024  # how far ahead consecutive elements are prefetched
    INDEXED_AHEAD = 768  # the same for indexed rows, in elements
    STREAMED_BYTES = 24 << 20  # an output that, with its input, outgrows a last-level cache


cpdef enum:
    DENSE
    ROWS
    CHANNELS  # dense, but slot W has one value for each row, and starts again after `channels` rows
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
    bint streaming
    Py_ssize_t size, width
    Py_ssize_t channels
    const int64_t* keys  # row << key_shift | position among the indices, sorted
    Py_ssize_t key_count
    int key_shift


cdef float[PIECE] ZEROS


cdef inline Py_ssize_t to_next_line(const Frame* frame, int slot, Py_ssize_t index) noexcept nogil:
    cdef uintptr_t gap = -<uintptr_t>element(frame.target[slot], frame.dtype[slot], index) % CACHE_LINE
    return gap // 4 if frame.dtype[slot] == F32 else gap // 2


cdef inline void run_span(const Job* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t head
    frame.streaming = False
    if job.aligned_slot >= 0 and stop - start >= LONG_SPAN:
        head = to_next_line(frame, job.aligned_slot, start)
        if head:
            job.loop(frame, start, start + head)
        start += head
        frame.streaming = job.streaming
    job.loop(frame, start, stop)


cdef inline void point(Frame* frame, int slot, char* address, char* upcoming) noexcept nogil:
    frame.source[slot] = frame.target[slot] = address
    frame.upcoming[slot] = upcoming


cdef inline void step_piece(
    const Job* job, Frame* frame, Py_ssize_t start, Py_ssize_t count, int made_slot, float* made
) noexcept nogil:
    """Runs on `count` elements from `start`, with one operand's values made by the driver."""
    cdef char* address
    cdef int i, slot
    for i in range(job.operand_count):
        slot = job.operands[i].slot
        if slot != made_slot:
            address = element(job.operands[i].data, frame.dtype[slot], start)
            point(frame, slot, address, address + BYTES_AHEAD)
    point(frame, made_slot, <char*>made, <char*>made)
    run_span(job, frame, 0, count)


cdef void run_rows(const Job* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t row = start // job.width
    cdef char* address
    cdef int i
    start -= row * job.width
    stop -= row * job.width
    while stop > 0:
        for i in range(job.operand_count):
            address = job.operands[i].data + row * job.operands[i].stride
            point(frame, job.operands[i].slot, address, address + BYTES_AHEAD)
        run_span(job, frame, start, min(stop, job.width))
        row, start, stop = row + 1, 0, stop - job.width


cdef void run_long_channels(const Job* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t channel = start // job.width % job.channels, count = job.width - start % job.width
    cdef vec value
    frame.w_index_mask = 0
    while start < stop:
        value = splat((<float*>job.frame.source[W])[channel])
        step_piece(job, frame, start, min(count, stop - start), W, <float*>&value)
        start, count = start + count, job.width
        channel = 0 if channel + 1 == job.channels else channel + 1


cdef void spread_channels(const Job* job, float* values, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    """Slot W's value for each of `count` elements. Writes up to a vector more."""
    cdef const float* w = <float*>job.frame.source[W]
    cdef Py_ssize_t channel = start // job.width % job.channels, first = -(start % job.width), run, i
    while first < count:
        if job.width == 1:
            run = min(job.channels - channel, count - first)
            for i from 0 <= i < run by LANES:
                store(values, F32, first + i, LANES, load(w, F32, channel + i, run - i))
        else:
            run = 1
            for i from max(first, 0) <= i < min(first + job.width, count) by LANES:
                store(values, F32, i, LANES, splat(w[channel]))
        first += run * job.width
        channel = 0 if channel + run == job.channels else channel + run


cdef void run_short_channels(const Job* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Spreads W over a piece of a sample, or over several small samples, and uses that wherever it recurs."""
    cdef float[PIECE + CACHE_LINE] buffer
    cdef float* values = buffer + -<uintptr_t>buffer % CACHE_LINE // sizeof(float)
    cdef Py_ssize_t period = job.width * job.channels, first, count, recurrence
    cdef Py_ssize_t head = to_next_line(&job.frame, OUT, start)
    if head and stop - start > LONG_SPAN:
        run_short_channels(job, frame, start, start + head)
        start += head
    period *= max(PIECE // period, 1)
    frame.w_index_mask = -1
    for first from start <= first < min(start + period, stop) by PIECE:
        count = min(<Py_ssize_t>PIECE, start + period - first, stop - first)
        spread_channels(job, values, first, count)
        for recurrence from first <= recurrence < stop by period:
            step_piece(job, frame, recurrence, min(count, stop - recurrence), W, values)


cdef inline Py_ssize_t row_of(const Job* job, Py_ssize_t key) noexcept nogil:
    return job.keys[key] >> job.key_shift


cdef inline Py_ssize_t position_of(const Job* job, Py_ssize_t key) noexcept nogil:
    return job.keys[key] - (row_of(job, key) << job.key_shift)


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


cdef inline void seek_key(const Job* job, Frame* frame, Py_ssize_t key, Py_ssize_t later) noexcept nogil:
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
        point(frame, operand.slot, address, upcoming if job.width < LONG_ROW else address + BYTES_AHEAD)


cdef void step_summed(const Job* job, Frame* frame, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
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
        step_piece(job, frame, row_of(job, first) * job.width + column, count, GRAD, tile)
    frame.dtype[GRAD], frame.layout = dtype, job.frame.layout


cdef inline void step_without_gradient(const Job* job, Frame* frame, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef Py_ssize_t start, stop = last * job.width
    for start from first * job.width <= start < stop by PIECE:
        step_piece(job, frame, start, min(<Py_ssize_t>PIECE, stop - start), GRAD, ZEROS)


cdef void run_indexed(const Job* job, Frame* frame, Py_ssize_t first_row, Py_ssize_t last_row) noexcept nogil:
    cdef Py_ssize_t key = first_key(job, first_row), last = first_key(job, last_row), following, row
    cdef Py_ssize_t keys_ahead = 1 + INDEXED_AHEAD // (job.width + CACHE_LINE // 2)
    while key < last:
        row, following = row_of(job, key), key + 1
        while job.traversal != IN_TURN and following < last and row_of(job, following) == row:
            following += 1
        if job.traversal == ALL_ROWS:
            step_without_gradient(job, frame, first_row, row)
        if following > key + 1:
            step_summed(job, frame, key, following)
        else:
            seek_key(job, frame, key, min(key + keys_ahead, last - 1))
            run_span(job, frame, 0, job.width)
        key, first_row = following, row + 1
    if job.traversal == ALL_ROWS:
        step_without_gradient(job, frame, first_row, last_row)


cdef Py_ssize_t boundary(const Job* job, int part, int parts) noexcept nogil:
    """Where a thread's part starts: an element, or in an indexed traversal a row, which one thread then owns."""
    if job.traversal < IN_TURN:
        return job.size if part == parts else job.size // (parts * CACHE_LINE) * part * CACHE_LINE
    if part == parts or job.traversal == ALL_ROWS:
        return job.size // job.width * part // parts
    return row_of(job, job.key_count * part // parts)


cdef void run_part(const Job* job, int part, int parts) noexcept nogil:
    cdef Py_ssize_t start = boundary(job, part, parts), stop = boundary(job, part + 1, parts)
    cdef Frame frame = job.frame
    if job.traversal == DENSE:
        run_span(job, &frame, start, stop)
    elif job.traversal == ROWS:
        run_rows(job, &frame, start, stop)
    elif job.traversal == CHANNELS and job.width >= LONG_SPAN:
        run_long_channels(job, &frame, start, stop)
    elif job.traversal == CHANNELS:
        run_short_channels(job, &frame, start, stop)
    else:
        run_indexed(job, &frame, start, stop)
    if job.streaming:
        finish_streaming()


cdef void run_job(const Job* job, int threads) noexcept nogil:
    cdef Py_ssize_t work = job.size
    if job.size == 0:
        return
    if job.traversal == IN_TURN or job.traversal == SUMMED:
        work = job.key_count * (job.width + ROW_COST)
    elif job.traversal == ROWS:
        work += job.size // job.width * ROW_COST
    if threads > 1 and work * job.operand_count >= THREADED_WORK:
        # prange would add a second barrier, which costs as much as a small array's arithmetic.
        with parallel(num_threads=threads):
            run_part(job, threadid(), team_size())
    elif work:
        run_part(job, 0, 1)
