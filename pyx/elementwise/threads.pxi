# Shares a job among threads. An element's result depends on its own operands alone, so no split changes it.

cdef enum:
    THREADED_WORK = 1 << 17  # elements of all operands; below it, waking the pool costs more than it saves
    ROW_COST = 64  # what starting a row costs, in elements


cdef Py_ssize_t boundary(const Job* job, int part, int parts) noexcept nogil:
    """Where a thread's part starts: an element, or in an indexed traversal a row, which one thread then owns."""
    if job.traversal < IN_TURN:
        return job.size if part == parts else job.size // (parts * CACHE_LINE) * part * CACHE_LINE
    if part == parts or job.traversal == ALL_ROWS:
        return job.size // job.width * part // parts
    return row_of(job, job.key_count * part // parts)


cdef void run_part(const void* shared, Py_ssize_t part) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t start = boundary(job, part, job.parts), stop = boundary(job, part + 1, job.parts)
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


cdef void run_job(Job* job, int threads) noexcept nogil:
    cdef Py_ssize_t work = job.size
    if job.size == 0:
        return
    if job.traversal == IN_TURN or job.traversal == SUMMED:
        work = job.key_count * (job.width + ROW_COST)
    elif job.traversal == ROWS:
        work += job.size // job.width * ROW_COST
    job.parts = threads if work * job.operand_count >= THREADED_WORK and not faster_alone(work) else 1
    if work:
        run_tasks(run_part, job, job.parts, job.parts)
