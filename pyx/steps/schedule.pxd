# Shares jobs among threads. A small job goes whole to one thread, whose cache then serves the second pass. A large one
# is split among them all.
from apart cimport apart
from dtype cimport item_size
from factored.step cimport adafactor_scratch, step_adafactor
from steps.blocks cimport BLOCK, CACHE_LINE, round_up
from steps.elementwise cimport measures_update, step_elementwise
from steps.job cimport APPLY, NORM, Job, Operand
from steps.names cimport ADAFACTOR, GRADIENT, OPERANDS, STEPPED
from steps.noise cimport key_noise
from steps.norm cimport measure_gradient, totals_scratch
from strided cimport copy_strided
from tasks cimport ceil_div, run_queued_tasks, threads_worth_using

cdef enum:
    MIN_THREAD_WORK = 16384  # elements; less does not repay waking a thread
    JOB_OVERHEAD = 2048  # in elements
    CACHE_BYTES = 16 << 20  # of last-level cache that all threads together can count on


cdef struct Schedule:
    int phases, threads
    Job** runs  # the first job of each
    Py_ssize_t run_count
    float* scratch
    Py_ssize_t scratch_each


cdef inline Schedule share_out(Job* jobs, Py_ssize_t count, Job** runs, int phases, int threads) noexcept nogil:
    """Marks the jobs to split, and cuts the rest into runs that shrink towards the end."""
    cdef Py_ssize_t total = 0, left = 0, run = 0, run_count = 0, bytes, index
    cdef Job* job
    cdef Job* previous = NULL
    for index in range(count):
        total += jobs[index].size + JOB_OVERHEAD
    threads = threads_worth_using(threads, total, MIN_THREAD_WORK)
    for index in range(count):
        job = &jobs[index]
        bytes = job.size * (2 * item_size(job.given_weights.dtype) + 8 * measures_update(job))
        job.split = threads > 1 and job.size >= BLOCK and (
            job.size * 2 * threads > total or (bytes * threads > CACHE_BYTES and job.size >= 4 * BLOCK * threads)
        )
        left += 0 if job.split else job.size + JOB_OVERHEAD
    for index in range(count):
        job = &jobs[index]
        job.following = NULL
        if job.split:
            continue
        if run <= 0:
            run = max(left // (2 * threads), <Py_ssize_t>MIN_THREAD_WORK) if threads > 1 else left
            runs[run_count] = job
            run_count += 1
        else:
            previous.following = job
        previous, run, left = job, run - job.size - JOB_OVERHEAD, left - job.size - JOB_OVERHEAD
    return Schedule(phases, threads, runs, run_count, NULL, 0)


cdef inline Py_ssize_t algorithm_scratch(Job* job) noexcept nogil:
    return max(totals_scratch(job), adafactor_scratch(job) if job.settings.rule == ADAFACTOR else 0)


cdef inline Py_ssize_t staged_floats(const Operand* operand) noexcept nogil:
    """The steps only ever see dense arrays. Any other is copied to scratch and back."""
    return round_up(ceil_div(operand.size * item_size(operand.dtype), 4), CACHE_LINE) if operand.axes else 0


cdef inline float* stage(Operand* operand, float* scratch, int threads) noexcept nogil:
    """Returns the scratch that is left."""
    if operand.axes:
        copy_strided(operand.data, operand.axes, <char*>scratch, item_size(operand.dtype), False, threads)
        operand.data = <char*>scratch
    return scratch + staged_floats(operand)


cdef inline Py_ssize_t job_scratch(Job* job, int phases) noexcept nogil:
    if phases == NORM:
        return totals_scratch(job) + staged_floats(&job.given_gradient)
    cdef Py_ssize_t used = 0 if job.kept else algorithm_scratch(job)
    cdef int operand
    for operand in range(OPERANDS):
        used += staged_floats(&job.operands[operand])
    return used


cdef inline void run_job(Job* job, int phases, float* scratch, int threads) noexcept nogil:
    cdef Operand gradient = job.given_gradient
    cdef Operand* operand
    cdef char* originals[<int>OPERANDS]
    cdef bint wrote
    cdef int index
    if job.whole_size == 0 or job.outcome != STEPPED:
        return
    if phases == NORM:
        scratch = stage(&gradient, scratch, threads)
        job.totals = measure_gradient(&gradient, scratch, threads)
        return
    if phases & APPLY:
        key_noise(job)
    for index in range(OPERANDS):
        originals[index] = job.operands[index].data
        scratch = stage(&job.operands[index], scratch, threads)
    if job.settings.rule == ADAFACTOR:
        wrote = step_adafactor(job, phases, job.kept if job.kept else scratch, threads)
    else:
        wrote = step_elementwise(job, phases, job.kept if job.kept else scratch, threads)
    for index in range(OPERANDS):
        operand = &job.operands[index]
        if operand.axes and wrote and index != GRADIENT:
            copy_strided(originals[index], operand.axes, operand.data, item_size(operand.dtype), True, threads)
        operand.data = originals[index]


cdef inline void run_in_turn(const void* context, Py_ssize_t run, int worker) noexcept nogil:
    cdef const Schedule* schedule = <Schedule*>context
    cdef Job* job = schedule.runs[run]
    while job:
        apart(run_job, job, schedule.phases, schedule.scratch + worker * schedule.scratch_each, 1)
        job = job.following


cdef inline void run_jobs(Job* jobs, Py_ssize_t count, const Schedule* schedule) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(count):
        if jobs[index].split:
            apart(run_job, &jobs[index], schedule.phases, schedule.scratch, schedule.threads)
    run_queued_tasks(run_in_turn, schedule, schedule.run_count, schedule.threads)
