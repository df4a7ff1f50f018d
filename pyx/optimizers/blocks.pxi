# Cuts a job into blocks. Their sizes follow from its shape alone, and their sums are added in order, so the thread
# count never changes a result.

cdef enum:
    CACHE_LINE = 16  # floats
    BLOCK = 32768  # elements
    ANY = -1  # a dtype that is known only at run time

ctypedef void (*BlockTask)(void* context, Py_ssize_t block) noexcept nogil


cdef inline Py_ssize_t pieces(Py_ssize_t total, Py_ssize_t piece) noexcept nogil:
    return (total + piece - 1) // piece


cdef inline Py_ssize_t round_up(Py_ssize_t value, Py_ssize_t unit) noexcept nogil:
    return pieces(value, unit) * unit


cdef inline Py_ssize_t clamp(Py_ssize_t value, Py_ssize_t low, Py_ssize_t high) noexcept nogil:
    return min(max(value, low), high)


cdef inline float* aligned(float* address) noexcept nogil:
    return <float*>((<size_t>address + 63) & ~<size_t>63)


cdef inline float* reserve(float* scratch, Py_ssize_t* used, Py_ssize_t floats) noexcept nogil:
    """The next part of `scratch`, which is NULL when only its size is wanted."""
    cdef Py_ssize_t start = used[0]
    used[0] += round_up(floats, CACHE_LINE)
    return scratch + start if scratch else NULL


cdef void run_blocks(BlockTask task, void* context, Py_ssize_t first, Py_ssize_t end, bint backwards) noexcept nogil:
    cdef Py_ssize_t block
    for block in range(first, end):
        task(context, first + end - 1 - block if backwards else block)


cdef void for_blocks(BlockTask task, void* context, Py_ssize_t count, int threads, bint backwards) noexcept nogil:
    """Each thread gets the same blocks in every pass. Going backwards, it starts with those still in its cache."""
    cdef int part
    if threads == 1 or count <= 1:
        run_blocks(task, context, 0, count, backwards)
        return
    # Always the whole team: libgomp ends the threads that a smaller one leaves out, and must start them again.
    for part in prange(threads, num_threads=threads, schedule="static"):
        run_blocks(task, context, pieces(count * part, threads), pieces(count * (part + 1), threads), backwards)


cdef Totals add_totals(const Totals* totals, Py_ssize_t count) noexcept nogil:
    cdef Totals result = Totals(0, 0, 0)
    cdef Py_ssize_t index
    for index in range(count):
        result.grad_squares += totals[index].grad_squares
        result.param_squares += totals[index].param_squares
        result.update_squares += totals[index].update_squares
    return result


cdef bint may_step(Job* job) noexcept nogil:
    """Judges the job by its totals, to which any NaN, infinity or overflow has spread."""
    if not job.totals.grad_squares <= FLT_MAX:
        job.outcome = BAD_GRADIENT
    elif not job.totals.param_squares <= DBL_MAX:
        job.outcome = BAD_WEIGHTS
    elif not sqrt(job.totals.update_squares) <= FLT_MAX * fabs(job.grad_scale):  # the scale is applied last
        job.outcome = BAD_UPDATE
    return job.outcome == STEPPED
