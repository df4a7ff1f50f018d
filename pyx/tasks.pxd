# Runs numbered tasks on threads. Tasks are cut by shape alone, so the thread count never changes a result.
from apart cimport apart
from cython.parallel cimport prange
from libc.stdint cimport uint64_t


cdef extern from "crowding.h" nogil:
    void team_starts()
    void member_starts()
    bint faster_alone(Py_ssize_t elements)

cdef extern from "float_mode.h" nogil:
    uint64_t float_mode()
    uint64_t flushing(uint64_t mode)
    uint64_t swap_float_mode(uint64_t mode)

ctypedef void (*Task)(const void* job, Py_ssize_t index) noexcept nogil
ctypedef void (*Worker)(void* tasks, int worker) noexcept nogil

cdef struct Range:
    Py_ssize_t start, stop

cdef struct Shares:
    Task task
    const void* job
    Py_ssize_t count
    int workers


cdef inline Range nth_range(Py_ssize_t index, Py_ssize_t length, Py_ssize_t total) noexcept nogil:
    return Range(index * length, min(index * length + length, total))


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline int threads_worth_using(int threads, Py_ssize_t elements, Py_ssize_t least_each) noexcept nogil:
    """All or one: libgomp ends the threads that a smaller team leaves out, and must then start them again."""
    return threads if elements >= 2 * least_each and not faster_alone(elements) else 1


cdef inline void work_in_mode(uint64_t mode, Worker work, void* tasks, int worker) noexcept nogil:
    cdef uint64_t own_mode = swap_float_mode(mode)
    apart(work, tasks, worker)
    swap_float_mode(own_mode)


cdef inline void start_workers(Worker work, void* tasks, int workers, bint flushes) noexcept nogil:
    """Each works in the caller's floating-point mode, and then gets its own back, since torch shares these threads.

    The caller's must not change before the team has formed: a new thread inherits it for good.
    """
    cdef uint64_t mode = flushing(float_mode()) if flushes else float_mode()
    cdef int worker
    if workers == 1:
        work_in_mode(mode, work, tasks, 0)
        return
    team_starts()
    for worker in prange(workers, num_threads=workers, schedule="static"):
        member_starts()
        work_in_mode(mode, work, tasks, worker)


cdef inline void run_share(void* tasks, int worker) noexcept nogil:
    cdef Shares shares = (<Shares*>tasks)[0]
    cdef Py_ssize_t start = ceil_div(shares.count * worker, shares.workers), index
    cdef Py_ssize_t stop = ceil_div(shares.count * (worker + 1), shares.workers)
    for index in range(start, stop):
        shares.task(shares.job, index)


cdef inline void run_tasks(Task task, const void* job, Py_ssize_t count, int threads) noexcept nogil:
    """Each thread gets the same tasks in every pass."""
    cdef Shares shares = Shares(task, job, count, threads if count > 1 else 1)
    start_workers(run_share, &shares, shares.workers, False)
