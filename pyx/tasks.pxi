# Runs numbered tasks on threads. Tasks are cut by shape alone, so the thread count never changes a result.
from crowding cimport faster_alone, member_starts, team_starts
from cython.parallel cimport prange

ctypedef void (*Task)(const void* job, Py_ssize_t index) noexcept nogil

cdef struct Range:
    Py_ssize_t start, stop


cdef inline Range nth_range(Py_ssize_t index, Py_ssize_t length, Py_ssize_t total) noexcept nogil:
    return Range(index * length, min(index * length + length, total))


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline int threads_worth_using(int threads, Py_ssize_t elements, Py_ssize_t least_each) noexcept nogil:
    """All or one: libgomp ends the threads that a smaller team leaves out, and must then start them again."""
    return threads if elements >= 2 * least_each and not faster_alone(elements) else 1


cdef void run_range(Task task, const void* job, Py_ssize_t start, Py_ssize_t stop, bint backwards) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(start, stop):
        task(job, start + stop - 1 - index if backwards else index)


cdef void run_tasks(Task task, const void* job, Py_ssize_t count, int threads, bint backwards=False) noexcept nogil:
    """Each thread gets the same tasks in every pass. Going backwards, it starts with those still in its cache."""
    cdef int part
    if threads == 1 or count <= 1:
        run_range(task, job, 0, count, backwards)
        return
    team_starts()
    for part in prange(threads, num_threads=threads, schedule="static"):
        member_starts()
        run_range(task, job, ceil_div(count * part, threads), ceil_div(count * (part + 1), threads), backwards)
