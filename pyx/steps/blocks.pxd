# Scratch, and the totals of the blocks that a job is cut into. They are added in order, whatever the threads.
from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport fabs, sqrt
from steps.job cimport Job, Totals
from steps.names cimport BAD_GRADIENT, BAD_UPDATE, BAD_WEIGHTS, STEPPED
from tasks cimport ceil_div

cdef enum:
    CACHE_LINE = 16  # floats
    BLOCK = 32768  # elements


cdef inline Py_ssize_t round_up(Py_ssize_t value, Py_ssize_t unit) noexcept nogil:
    return ceil_div(value, unit) * unit


cdef inline Py_ssize_t clamp(Py_ssize_t value, Py_ssize_t low, Py_ssize_t high) noexcept nogil:
    return min(max(value, low), high)


cdef inline float* aligned(float* address) noexcept nogil:
    return <float*>((<size_t>address + 63) & ~<size_t>63)


cdef inline float* reserve(float* scratch, Py_ssize_t* used, Py_ssize_t floats) noexcept nogil:
    """The next part of `scratch`, which is NULL when only its size is wanted."""
    cdef Py_ssize_t start = used[0]
    used[0] += round_up(floats, CACHE_LINE)
    return scratch + start if scratch else NULL


cdef inline Totals add_totals(const Totals* totals, Py_ssize_t count) noexcept nogil:
    cdef Totals result = Totals(0, 0, 0)
    cdef Py_ssize_t index
    for index in range(count):
        result.grad_squares += totals[index].grad_squares
        result.param_squares += totals[index].param_squares
        result.update_squares += totals[index].update_squares
    return result


cdef inline bint may_step(Job* job) noexcept nogil:
    """Judges the job by its totals, to which any NaN, infinity or overflow has spread."""
    if not job.totals.grad_squares <= FLT_MAX:
        job.outcome = BAD_GRADIENT
    elif job.settings.needs_weight_norm and not job.totals.param_squares <= DBL_MAX:
        job.outcome = BAD_WEIGHTS
    elif not sqrt(job.totals.update_squares) <= FLT_MAX * fabs(job.grad_scale):  # the scale is applied last
        job.outcome = BAD_UPDATE
    return job.outcome == STEPPED
