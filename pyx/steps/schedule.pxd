# Shares jobs among threads, with no barrier between them.
#
# A job that fits a thread's share of the cache is best done by that thread alone, so such jobs are handed out in runs.
# A large job is best finished soon, while its gradient is still cached. So a free thread does the first of these that
# it can: help with a large job, start a large job, wait a little for either, go on with a run, help with any job.
from apart cimport apart
from atomics cimport PATIENCE, atomic_add, atomic_read, atomic_write, take_one, wait_a_turn
from dtype cimport item_size
from libc.stdlib cimport qsort
from steps.blocks cimport BLOCK, CACHE_LINE, reserve, round_up
from steps.board cimport JOB_ENDS, JOB_STARTS, LARGE_JOB_STARTS, LEAST_BITE, RUN_STARTS, Board, Log, help_at, note
from steps.course cimport job_scratch, run_job
from steps.elementwise cimport measures_update
from steps.job cimport Job
from tasks cimport threads_worth_using


cdef extern from "cache.h" nogil:
    Py_ssize_t cache_share(int threads)

cdef enum:
    JOB_OVERHEAD = 2048  # in elements
    THREAD_SCRATCH = 1 << 18  # floats. A job that needs more counts as large, so that few such are in flight.


cdef struct Desk:
    # Room for one job in flight.
    Board board
    float* scratch
    Job* job  # at a desk for large jobs: the next, which may start while `ready` is 1
    int ready


cdef struct Schedule:
    int phases, threads
    Job** large  # by falling need of scratch, so that each fits any desk that an earlier one has used
    Job** runs  # the first job of each
    int large_count, run_count, large_desks, run_desks
    Py_ssize_t run_scratch
    Desk** desks  # those for large jobs first
    Board** boards  # of those desks
    Log* log
    char apart_from_the_counters[64]
    int next_large, next_run, next_desk
    int unfinished  # jobs that could use help


cdef inline bint wants_help(const Job* job, int threads) noexcept nogil:
    return threads > 1 and job.size >= 2 * LEAST_BITE


cdef inline bint is_large(const Job* job, int threads) noexcept nogil:
    if not wants_help(job, threads):
        return False
    cdef Py_ssize_t bytes = job.size * (2 * item_size(job.given_weights.dtype) + 8 * measures_update(job))
    return job.scratch_floats > THREAD_SCRATCH or (job.size > 8 * BLOCK and bytes > cache_share(threads))


cdef inline int by_falling_scratch(const void* a, const void* b) noexcept nogil:
    cdef Py_ssize_t first = (<Job**>a)[0].scratch_floats, second = (<Job**>b)[0].scratch_floats
    return (first < second) - (first > second)


cdef inline void count_desks(Schedule* schedule) noexcept nogil:
    cdef Py_ssize_t allowance = schedule.threads * THREAD_SCRATCH
    cdef int desks = min(schedule.large_count, 1)
    while desks < min(schedule.large_count, (schedule.threads + 3) // 4):
        allowance -= schedule.large[desks].scratch_floats
        if allowance < 0:
            break
        desks += 1
    schedule.large_desks = schedule.next_large = schedule.next_desk = desks
    schedule.run_desks = min(schedule.run_count, schedule.threads)


cdef inline void share_out(
    Schedule* schedule, Job* jobs, Py_ssize_t count, Job** lists, int phases, int threads
) noexcept nogil:
    """Sets the large jobs apart, and cuts the rest into runs that shrink towards the end. Both go in `lists`."""
    cdef Py_ssize_t left = 0, run = 0
    cdef Job* job
    cdef Job* previous = NULL
    for job in jobs[:count]:
        left += job.size + JOB_OVERHEAD
    threads = threads_worth_using(threads, left, LEAST_BITE)
    schedule.phases, schedule.threads, schedule.large, schedule.log = phases, threads, lists, NULL
    schedule.large_count = schedule.run_count = schedule.next_run = schedule.unfinished = schedule.run_scratch = 0
    for job in jobs[:count]:
        job.scratch_floats, job.following = job_scratch(job, phases), NULL
        schedule.unfinished += wants_help(job, threads)
        if is_large(job, threads):
            lists[schedule.large_count] = job
            schedule.large_count += 1
            left -= job.size + JOB_OVERHEAD
    if schedule.large_count > 1:
        qsort(lists, schedule.large_count, sizeof(Job*), by_falling_scratch)
    schedule.runs = lists + schedule.large_count
    for job in jobs[:count]:
        if is_large(job, threads):
            continue
        if run <= 0:
            run = max(left // (2 * threads), <Py_ssize_t>LEAST_BITE) if threads > 1 else left
            schedule.runs[schedule.run_count] = job
            schedule.run_count += 1
        else:
            previous.following = job
        schedule.run_scratch = max(schedule.run_scratch, job.scratch_floats)
        previous, run, left = job, run - job.size - JOB_OVERHEAD, left - job.size - JOB_OVERHEAD
    count_desks(schedule)


cdef inline Py_ssize_t set_desks(Schedule* schedule, float* scratch) noexcept nogil:
    """Returns the floats that they take. With NULL for `scratch`, it only counts them."""
    cdef Py_ssize_t used = 0
    cdef int count = schedule.large_desks + schedule.run_desks, number
    cdef Desk* desk
    cdef Job* job
    cdef float* own
    schedule.desks = <Desk**>reserve(scratch, &used, count * sizeof(Desk*) // 4)
    schedule.boards = <Board**>reserve(scratch, &used, count * sizeof(Board*) // 4)
    # Together, so that this thread touches few new pages.
    cdef Py_ssize_t pitch = round_up(sizeof(Desk) // 4, CACHE_LINE)
    cdef float* desks = reserve(scratch, &used, count * pitch)
    for number in range(count):
        job = schedule.large[number] if number < schedule.large_desks else NULL
        own = reserve(scratch, &used, job.scratch_floats if job else schedule.run_scratch)
        if scratch:
            desk = <Desk*>(desks + number * pitch)
            schedule.desks[number], desk.scratch, desk.job, desk.ready = desk, own, job, job != NULL
            desk.board.offered, desk.board.threads, desk.board.log = 0, schedule.threads, schedule.log
            schedule.boards[number] = &desk.board
            desk.board.urgent, desk.board.urgent_count = schedule.boards, schedule.large_desks
    return used


cdef inline void own_job(Schedule* schedule, Desk* desk, Job* job, int worker) noexcept nogil:
    if wants_help(job, schedule.threads):
        desk.board.owner = worker
        apart(run_job, job, schedule.phases, desk.scratch, &desk.board)
        atomic_add(&schedule.unfinished, -1)
    else:
        apart(run_job, job, schedule.phases, desk.scratch, NULL)
    note(schedule.log, JOB_ENDS)


cdef inline bint start_large_job(Schedule* schedule, int worker) noexcept nogil:
    cdef Desk* desk
    cdef int number
    for desk in schedule.desks[:schedule.large_desks]:
        if take_one(&desk.ready):
            note(schedule.log, LARGE_JOB_STARTS)
            own_job(schedule, desk, desk.job, worker)
            number = atomic_add(&schedule.next_large, 1)
            if number < schedule.large_count:
                desk.job = schedule.large[number]
                atomic_write(&desk.ready, 1)
            return True
    return False


cdef inline Job* start_run(Schedule* schedule) noexcept nogil:
    if atomic_read(&schedule.next_run) >= schedule.run_count:
        return NULL
    cdef int number = atomic_add(&schedule.next_run, 1)
    if number >= schedule.run_count:
        return NULL
    note(schedule.log, RUN_STARTS)
    return schedule.runs[number]


cdef inline void work(void* shared, int worker) noexcept nogil:
    """No thread waits for one that has not begun a task, so one thread alone can finish."""
    cdef Schedule* schedule = <Schedule*>shared
    cdef Desk* desk = NULL
    cdef Job* job = NULL
    cdef int turns = 0
    while True:
        if help_at(schedule.boards, schedule.large_desks, worker) or start_large_job(schedule, worker):
            turns = 0
            continue
        # A large job's next pass is moments away, and other work would push its data out of the cache.
        if turns < PATIENCE and 0 < atomic_read(&schedule.next_large) <= schedule.large_count:
            wait_a_turn(&turns)
            continue
        if not job:
            job = start_run(schedule)
        if job:
            if not desk:
                desk = schedule.desks[atomic_add(&schedule.next_desk, 1)]
            note(schedule.log, JOB_STARTS)
            own_job(schedule, desk, job, worker)
            job = job.following
        elif not atomic_read(&schedule.unfinished):
            return
        elif help_at(schedule.boards + schedule.large_desks, schedule.run_desks, worker):
            turns = 0
        else:
            wait_a_turn(&turns)
