# Shares jobs among threads. A small job goes whole to one thread, whose cache then serves the second pass. A large one
# is split among them all.

cdef enum:
    MIN_THREAD_WORK = 16384  # elements; less does not repay waking a thread
    JOB_OVERHEAD = 2048  # in elements
    CACHE_BYTES = 16 << 20  # of last-level cache that all threads together can count on


cdef int share_out(Job* jobs, Py_ssize_t count, int threads) noexcept nogil:
    """Marks the jobs to split, and cuts the rest into runs that shrink towards the end. Returns the threads to use."""
    cdef Py_ssize_t total = 0, left = 0, run = 0, bytes, index
    cdef Job* job
    cdef Job* previous = NULL
    for index in range(count):
        total += jobs[index].size + JOB_OVERHEAD
    threads = threads_worth_using(threads, total, MIN_THREAD_WORK)
    for index in range(count):
        job = &jobs[index]
        bytes = job.size * (2 * item_size(job.operands[<int>PARAM].dtype) + 8 * (job.settings.algorithm == LAMB))
        job.split = threads > 1 and job.size >= BLOCK and (
            job.size * 2 * threads > total or (bytes * threads > CACHE_BYTES and job.size >= 4 * BLOCK * threads)
        )
        left += 0 if job.split else job.size + JOB_OVERHEAD
    for index in range(count):
        job = &jobs[index]
        job.starts_run, job.following = not job.split and run <= 0, NULL
        if job.split:
            continue
        if job.starts_run:
            run = max(left // (2 * threads), <Py_ssize_t>MIN_THREAD_WORK) if threads > 1 else left
        else:
            previous.following = job
        previous, run, left = job, run - job.size - JOB_OVERHEAD, left - job.size - JOB_OVERHEAD
    return threads


cdef Py_ssize_t algorithm_scratch(Job* job) noexcept nogil:
    return max(totals_scratch(job), adafactor_scratch(job) if job.settings.algorithm == ADAFACTOR else 0)


cdef inline bint is_staged(const Job* job, int operand, int phases) noexcept nogil:
    """The steps only ever see dense arrays. Any other is copied to scratch and back."""
    return job.operands[operand].axes and (operand == GRAD or phases != NORM)


cdef inline Py_ssize_t staged_floats(const Operand* operand) noexcept nogil:
    return ceil_div(operand.size * item_size(operand.dtype), 4)


cdef inline void copy_operand(const Operand* original, char* staged, bint back, int threads) noexcept nogil:
    copy_strided(original.data, original.axes, staged, item_size(original.dtype), back, threads)


cdef Py_ssize_t job_scratch(Job* job, int phases) noexcept nogil:
    cdef Py_ssize_t used = 0 if job.kept else algorithm_scratch(job)
    cdef int operand
    for operand in range(OPERANDS):
        if is_staged(job, operand, phases):
            reserve(NULL, &used, staged_floats(&job.operands[operand]))
    return used


cdef void run_job(Job* job, int phases, float* scratch, int threads) noexcept nogil:
    cdef Operand[<int>OPERANDS] originals = job.operands
    cdef Py_ssize_t used = 0
    cdef bint writes = False
    cdef int operand
    for operand in range(OPERANDS):
        if is_staged(job, operand, phases):
            job.operands[operand].data = <char*>reserve(scratch, &used, staged_floats(&originals[operand]))
            copy_operand(&originals[operand], job.operands[operand].data, False, threads)
    scratch = job.kept if job.kept else scratch + used
    if phases == NORM:
        measure_gradient(job, scratch, threads)
    elif job.settings.algorithm == ADAFACTOR:
        writes = step_adafactor(job, phases, scratch, threads)
    else:
        writes = step_adam(job, phases, scratch, threads)
    for operand in range(OPERANDS):
        if is_staged(job, operand, phases):
            if writes and operand != GRAD:
                copy_operand(&originals[operand], job.operands[operand].data, True, threads)
            job.operands[operand].data = originals[operand].data


cdef void run_from(Job* job, int phases, float* scratch) noexcept nogil:
    while job:
        run_job(job, phases, scratch, 1)
        job = job.following


cdef void run_jobs(
    Job* jobs, Py_ssize_t count, int phases, float* scratch, Py_ssize_t per_thread, int threads
) noexcept nogil:
    cdef Py_ssize_t runs = 0, last_run = 0, index
    for index in range(count):
        if jobs[index].split:
            run_job(&jobs[index], phases, scratch, threads)
        elif jobs[index].starts_run:
            runs, last_run = runs + 1, index
    if runs == 1:
        run_from(&jobs[last_run], phases, scratch)
    elif runs:
        team_starts()
        with parallel(num_threads=threads):
            member_starts()
            for index in prange(last_run + 1, schedule="dynamic"):
                if jobs[index].starts_run:
                    run_from(&jobs[index], phases, scratch + threadid() * per_thread)
