# Runs numbered tasks on threads. Tasks are cut by shape alone, so the thread count never changes a result.
from cython.parallel cimport prange

ctypedef void (*Task)(const void* job, Py_ssize_t index) noexcept nogil

cdef struct Range:
    Py_ssize_t start, stop


cdef inline Range nth_range(Py_ssize_t index, Py_ssize_t length, Py_ssize_t total) noexcept nogil:
    return Range(index * length, min(index * length + length, total))


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline int threads_worth_using(int threads, Py_ssize_t elements, Py_ssize_t least_each) noexcept nogil:
    return max(1, min(threads, elements // least_each))


cdef void run_tasks(Task task, const void* job, Py_ssize_t count, int threads) noexcept nogil:
    cdef Py_ssize_t index
    if threads == 1 or count == 1:
        for index in range(count):
            task(job, index)
    else:
        for index in prange(count, num_threads=threads, schedule="static"):
            task(job, index)
