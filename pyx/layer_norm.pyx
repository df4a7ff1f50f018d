"""LayerNorm and its gradient. x is a matrix of rows, each normalised alone, and flat element i takes gamma[i % period].

Both entry points are gates: they return None unless every argument is plainly right and in the layout that they read.
"""
cimport numpy as cnp
from apart cimport apart
from arrays cimport dtype_tag, is_plain, overlap
from drivers.layer_norm_backward cimport (
    Backward, Projection, cut_into_tiles, in_step_with_dx, lost_its_scale, run_backward,
)
from drivers.layer_norm_forward cimport Forward, Moments, Scaling, run_forward
from drivers.layer_norm_rows cimport GROUP_ROWS, LEAST_PER_THREAD, LINE, LONG_SPAN, SEGMENT, Shape, outgrows_cache
from dtype cimport F32
from libc.float cimport FLT_MAX
from libc.stdint cimport uint16_t
from libc.string cimport memcpy
from new_arrays cimport new_array, new_like
from tasks cimport ceil_div, threads_worth_using
from views cimport flat, stored

cnp.import_array()

ctypedef fused stored_gamma:
    float
    uint16_t


cdef bint fits(object value, int dtype, cnp.ndarray x, int first_axis, int stop_axis) noexcept:
    """Whether `value` is a plain array of that dtype, with shape x.shape[first_axis:stop_axis]."""
    cdef int rank = stop_axis - first_axis
    return (
        is_plain(value, False)
        and dtype_tag(<cnp.ndarray>value) == dtype
        and cnp.PyArray_NDIM(<cnp.ndarray>value) == rank
        and cnp.PyArray_CompareLists(cnp.PyArray_DIMS(<cnp.ndarray>value), cnp.PyArray_DIMS(x) + first_axis, rank)
    )


cdef int plain_axis(object axis, cnp.ndarray x) except -2:
    """The axis counted from the front, or -1."""
    cdef int rank = cnp.PyArray_NDIM(x)
    return axis % rank if type(axis) is int and -rank <= axis < rank else -1


cdef Py_ssize_t largest_divisor(Py_ssize_t number, Py_ssize_t limit) noexcept:
    cdef Py_ssize_t divisor = min(number, limit)
    while number % divisor:
        divisor -= 1
    return divisor


cdef int describe(Shape* shape, object x, object gamma, object norm_axis, object params_axis, object epsilon) except -2:
    """Fills in the shape and returns the first normalised axis, or -1 if these arguments are not plain."""
    if not (is_plain(x, False) and is_plain(gamma, False) and type(epsilon) is float and 0 <= epsilon <= FLT_MAX):
        return -1
    cdef cnp.ndarray array = <cnp.ndarray>x
    cdef int norm = plain_axis(norm_axis, array), params = plain_axis(params_axis, array)
    shape.dtype = dtype_tag(array)
    shape.gamma_dtype = F32 if dtype_tag(<cnp.ndarray>gamma) == F32 else shape.dtype
    if norm < 0 or params < 0 or cnp.PyArray_SIZE(array) == 0:
        return -1
    if not fits(gamma, shape.gamma_dtype, array, params, cnp.PyArray_NDIM(array)):
        return -1
    shape.rows = cnp.PyArray_MultiplyList(cnp.PyArray_DIMS(array), norm)
    shape.width = cnp.PyArray_SIZE(array) // shape.rows
    shape.period = cnp.PyArray_SIZE(<cnp.ndarray>gamma)
    shape.segments = ceil_div(shape.width, SEGMENT)
    shape.group = max(1, min(SEGMENT // shape.width, GROUP_ROWS))
    if shape.period < min(shape.width, LONG_SPAN):
        shape.period *= largest_divisor(shape.width // shape.period, 4 * LONG_SPAN // shape.period)
    return norm


cdef inline char* data(object array) noexcept:
    return <char*>cnp.PyArray_DATA(<cnp.ndarray>array)


cdef inline cnp.ndarray new_scratch(cnp.npy_intp size):
    return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)


cdef cnp.ndarray repeated(cnp.ndarray values, Py_ssize_t period):
    """A gamma or beta that recurs within a row, repeated to the period, so that spans fill their vectors."""
    cdef Py_ssize_t size = cnp.PyArray_NBYTES(values), i
    if cnp.PyArray_SIZE(values) == period:
        return values
    cdef cnp.ndarray result = new_array(values.descr, 1, <cnp.npy_intp*>&period, NULL)
    for i in range(period // cnp.PyArray_SIZE(values)):
        memcpy(data(result) + i * size, data(values), size)
    return result


cdef void normalize(
    Forward* job, const stored[::1] x, const stored_gamma[::1] gamma, const stored_gamma[::1] beta, stored[::1] y,
    int threads,
) noexcept:
    job.x, job.gamma, job.beta, job.y = <char*>&x[0], <char*>&gamma[0], <char*>&beta[0], <char*>&y[0]
    with nogil:
        apart(run_forward, job, threads)


def forward(x, gamma, beta, norm_axis, params_axis, epsilon, out, return_stats, int threads):
    """y, or (y, mean, variance)."""
    cdef Forward job
    cdef int axis = describe(&job.shape, x, gamma, norm_axis, params_axis, epsilon)
    if axis < 0 or type(return_stats) is not bool:
        return None
    if not fits(beta, job.shape.gamma_dtype, gamma, 0, cnp.PyArray_NDIM(gamma)):
        return None
    job.streams = False
    if out is None:
        out = new_like(x)
    elif not fits(out, job.shape.dtype, x, 0, cnp.PyArray_NDIM(x)) or not cnp.PyArray_ISWRITEABLE(out):
        return None
    elif overlap(out, gamma) or overlap(out, beta) or (overlap(out, x) and data(out) != data(x)):
        return None
    elif data(out) != data(x):
        job.streams = outgrows_cache(&job.shape, 2)
    gamma, beta = repeated(gamma, job.shape.period), repeated(beta, job.shape.period)
    job.epsilon, job.mean, job.measured = epsilon, NULL, NULL
    cdef float[::1] means, variances
    if return_stats:
        mean = cnp.PyArray_EMPTY(axis, cnp.PyArray_DIMS(x), cnp.NPY_FLOAT32, False)
        variance = new_like(mean)
        means, variances = flat(mean), flat(variance)
        job.mean, job.variance = &means[0], &variances[0]
    threads = threads_worth_using(threads, cnp.PyArray_SIZE(x), LEAST_PER_THREAD)
    if job.shape.segments > 16 and (job.shape.rows < 4 * threads or job.shape.period > 256 * SEGMENT):
        scratch = new_scratch(job.shape.rows * (job.shape.segments + 1) * sizeof(Moments))
        job.measured = <Moments*>data(scratch)
    job.ahead = job.shape.group * job.shape.width if outgrows_cache(&job.shape, 2) else 0
    if job.shape.dtype == F32:
        normalize[float, float](&job, flat(x), flat(gamma), flat(beta), flat(out), threads)
    elif job.shape.gamma_dtype == F32:
        normalize[uint16_t, float](&job, flat(x), flat(gamma), flat(beta), flat(out), threads)
    else:
        normalize[uint16_t, uint16_t](&job, flat(x), flat(gamma), flat(beta), flat(out), threads)
    return (out, mean, variance) if return_stats else out


cdef void differentiate(
    Backward* job, const stored[::1] dy, const stored[::1] x, const stored_gamma[::1] gamma, stored[::1] dx,
    stored_gamma[::1] dgamma, stored_gamma[::1] dbeta, int threads,
) noexcept:
    job.dy, job.x, job.gamma = <char*>&dy[0], <char*>&x[0], <char*>&gamma[0]
    job.dx, job.dgamma, job.dbeta = <char*>&dx[0], <char*>&dgamma[0], <char*>&dbeta[0]
    job.partial = in_step_with_dx(job, job.partial)
    with nogil:
        apart(run_backward, job, threads)


def backward(dy, x, gamma, mean, variance, norm_axis, params_axis, epsilon, int threads):
    """(dx, dgamma, dbeta)."""
    cdef Backward job
    cdef int axis = describe(&job.shape, x, gamma, norm_axis, params_axis, epsilon)
    if axis < 0 or not fits(dy, job.shape.dtype, x, 0, cnp.PyArray_NDIM(x)):
        return None
    if not fits(mean, F32, x, 0, axis) or not fits(variance, F32, x, 0, axis):
        return None
    cdef const float[::1] means = flat(mean), variances = flat(variance)
    cdef Py_ssize_t row
    cdef bint any_lost = False
    job.mean, job.variance, job.epsilon = &means[0], &variances[0], epsilon
    job.parameters, job.projections, job.rescaled = cnp.PyArray_SIZE(gamma), NULL, NULL
    for row in range(job.shape.rows):
        any_lost |= lost_its_scale(variances[row], job.epsilon)
    if any_lost:
        scalings = new_scratch(job.shape.rows * sizeof(Scaling))
        job.rescaled = <Scaling*>data(scalings)
    if cut_into_tiles(&job):
        scratch = new_scratch(job.shape.rows * (job.shape.segments + 1) * sizeof(Projection))
        job.projections = <Projection*>data(scratch)
    results = dx, dgamma, dbeta = new_like(x), new_like(gamma), new_like(gamma)
    partial = new_scratch((0 if job.one_block else job.blocks * 2 * job.padded) * sizeof(float) + LINE)
    job.partial, job.streams = <float*>data(partial), outgrows_cache(&job.shape, 3)
    job.ahead = job.shape.period if job.projections else job.shape.group * job.shape.width
    threads = threads_worth_using(threads, cnp.PyArray_SIZE(x), LEAST_PER_THREAD)
    dy, x, gamma = flat(dy), flat(x), flat(repeated(gamma, job.shape.period))
    dx, dgamma, dbeta = flat(dx), flat(dgamma), flat(dbeta)
    if job.shape.dtype == F32:
        differentiate[float, float](&job, dy, x, gamma, dx, dgamma, dbeta, threads)
    elif job.shape.gamma_dtype == F32:
        differentiate[uint16_t, float](&job, dy, x, gamma, dx, dgamma, dbeta, threads)
    else:
        differentiate[uint16_t, uint16_t](&job, dy, x, gamma, dx, dgamma, dbeta, threads)
    return results
