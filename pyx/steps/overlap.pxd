# Finds the operands that might share memory, in n log n time. Python settles the few that interleave.
cimport numpy as cnp
from axes cimport Axes
from dtype cimport item_size
from extents cimport Extent, dense_extent, meet, strided_extent
from libc.stdlib cimport llabs, qsort
from steps.job cimport Job, Operand
from steps.names cimport GRADIENT, OPERANDS

cdef struct Place:
    Extent extent
    Py_ssize_t job
    int operand


cdef inline int by_address(const void* a, const void* b) noexcept nogil:
    cdef size_t first = (<Place*>a).extent.low, second = (<Place*>b).extent.low
    return (first > second) - (first < second)


cdef inline int axis_count(const Operand* operand) noexcept:
    return operand.axes.count if operand.axes else 0


cdef inline Place place_of(const Job* jobs, Py_ssize_t job, int index) noexcept:
    cdef const Operand* operand = &jobs[job].operands[index]
    cdef const Axes* axes = operand.axes
    cdef int size = item_size(operand.dtype)
    if axes:
        return Place(strided_extent(operand.data, size, axes.count, axes.size, axes.stride), job, index)
    return Place(dense_extent(operand.data, operand.size * size), job, index)


cdef inline bint may_repeat(const Operand* operand) noexcept:
    """False if each stride clears all that the smaller ones reach, as it does after any slicing or transposing."""
    cdef Py_ssize_t reach, stride
    cdef int axis, other
    for axis in range(axis_count(operand)):
        reach = item_size(operand.dtype)
        for other in range(axis_count(operand)):
            stride = llabs(operand.axes.stride[other])
            if other != axis and stride <= llabs(operand.axes.stride[axis]):
                reach += stride * (operand.axes.size[other] - 1)
        if llabs(operand.axes.stride[axis]) < reach:
            return True
    return False


cdef inline tuple report(const Job* jobs, const Place* found):
    cdef const Operand* operand = &jobs[found.job].operands[found.operand]
    cdef int itemsize = item_size(operand.dtype)
    axes = [(operand.axes.size[axis], operand.axes.stride[axis]) for axis in range(axis_count(operand))]
    shape, strides = zip(*axes or [(operand.size, itemsize)])
    return found.job, found.operand, (<size_t>operand.data, itemsize, shape, strides)


cdef inline list meeting_extents(const Job* jobs, Py_ssize_t job_count):
    """A written operand that may overlap itself is a group of one."""
    cdef cnp.npy_intp size = job_count * OPERANDS * sizeof(Place)
    cdef cnp.ndarray memory = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)
    cdef Place* places = <Place*>cnp.PyArray_DATA(memory)
    cdef Py_ssize_t count = 0, first = 0, end, job
    cdef Extent covered
    cdef bint written
    cdef int index
    cdef list groups = []
    for job in range(job_count):
        for index in range(OPERANDS):
            if jobs[job].operands[index].size:
                places[count] = place_of(jobs, job, index)
                if index != GRADIENT and may_repeat(&jobs[job].operands[index]):
                    groups.append([report(jobs, &places[count])])
                count += 1
    qsort(places, count, sizeof(Place), by_address)
    while first < count:
        end, covered, written = first, places[first].extent, False
        while end < count and meet(covered, places[end].extent):
            covered.high = max(covered.high, places[end].extent.high)
            written |= places[end].operand != GRADIENT
            end += 1
        if written and end - first > 1:
            groups.append([report(jobs, &places[job]) for job in range(first, end)])
        first = end
    return groups
