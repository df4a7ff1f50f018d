# The order in which a job's operands take their axes. An operand that is not dense in that order is copied to scratch.
from dtype cimport item_size
from libc.stdlib cimport llabs
from steps.job cimport MAX_LINE, Job
from steps.operands cimport View, is_dense

cdef enum:
    LEAST_AREA = 1024  # smaller matrices have kernels that want them end to end
    LEAST_SIDE = 16
    MAX_INTERLEAVED = 512


cdef inline bint order_by_memory(const View* view, int* order) noexcept:
    """Sorts the axes by falling stride. Returns False if the view is already in that order."""
    cdef int axis, place
    cdef bint moved = False
    for axis in range(view.rank):
        place = axis
        while place and llabs(view.strides[order[place - 1]]) < llabs(view.strides[axis]):
            moved |= view.shape[axis] > 1 and view.shape[order[place - 1]] > 1
            order[place] = order[place - 1]
            place -= 1
        order[place] = axis
    return moved


cdef inline bint factor_in(Job* job, const View* weights, const int* order, int row_axis, int column_axis) noexcept:
    """Sets the job's shape for an order of axes. Returns whether the kernels can take it."""
    cdef Py_ssize_t lengths[5]
    cdef int part = 0, place, axis
    lengths[:] = [1, 1, 1, 1, 1]
    for place in range(weights.rank):
        axis = order[place] if order else place
        if axis == row_axis or axis == column_axis:
            lengths[part + 1], job.transposed = weights.shape[axis], axis == row_axis
            part += 2
        else:
            lengths[part] *= weights.shape[axis]
    job.slices, job.rows, job.between = lengths[0], lengths[1], lengths[2]
    job.columns, job.inner, job.whole_rows, job.whole_columns = lengths[3], lengths[4], lengths[1], lengths[3]
    return job.between * job.inner == 1 or (
        1 < job.between * job.inner <= MAX_INTERLEAVED and job.rows * job.columns >= LEAST_AREA
        and min(job.rows, job.columns * job.inner) >= LEAST_SIDE
    )


cdef inline bint lies_abreast(Job* job) noexcept:
    """Takes small slices whose elements lie a row of slices apart, as a channels_last convolution's do."""
    if job.between == 1 and job.inner >= LEAST_SIDE and 1 < job.rows * job.columns <= MAX_LINE and not job.transposed:
        job.slices, job.abreast, job.inner = job.slices * job.inner, job.inner, 1
    return job.abreast != 0


cdef inline void put_last(const int* order, int rank, int row_axis, int column_axis, int* result) noexcept:
    cdef int place, axis, count = 0
    for place in range(rank):
        axis = order[place] if order else place
        if axis != row_axis and axis != column_axis:
            result[count] = axis
            count += 1
    result[count], result[count + 1] = row_axis, column_axis


cdef inline bint order_factored(
    Job* job, const View* weights, int row_axis, int column_axis, int* order, bint must_come_last
) noexcept:
    """Returns whether it has set `order`. Only the first choice makes the result's rounding depend on the strides."""
    cdef bint is_large = weights.shape[row_axis] * weights.shape[column_axis] >= LEAST_AREA
    if job.given_weights.axes and not must_come_last and order_by_memory(weights, order):
        if is_dense(weights, order, item_size(weights.dtype)):
            if (factor_in(job, weights, order, row_axis, column_axis) and is_large) or lies_abreast(job):
                return True
    if (row_axis == weights.rank - 2 or not must_come_last) and factor_in(job, weights, NULL, row_axis, column_axis):
        return False
    put_last(NULL, weights.rank, row_axis, column_axis, order)
    return factor_in(job, weights, order, row_axis, column_axis)
