# Finds the operands that might share memory, in n log n time. Python settles the few that interleave.
from axes cimport Axes
from cpython.bytes cimport PyBytes_FromStringAndSize
from dtype cimport item_size
from extents cimport Extent, dense_extent, meet, strided_extent
from libc.stdlib cimport llabs
from libc.string cimport memset
from steps.job cimport Job, Operand
from steps.names cimport GRADIENT, OPERANDS

cdef struct Place:
    Extent extent
    int job, operand


cdef inline Place* sorted_by_address(Place* places, Place* spare, Py_ssize_t count) noexcept:
    """Returns whichever of the two holds the result. A radix sort, over the bytes in which the addresses differ."""
    cdef Py_ssize_t starts[257]
    cdef Py_ssize_t i, j
    cdef size_t differing = 0
    cdef int shift, digit
    cdef Place place
    if count <= 32:
        for i in range(1, count):
            place, j = places[i], i
            while j and places[j - 1].extent.low > place.extent.low:
                places[j], j = places[j - 1], j - 1
            places[j] = place
        return places
    for i in range(count):
        differing |= places[i].extent.low ^ places[0].extent.low
    shift = 0
    while differing:
        if not differing & 1:
            differing, shift = differing >> 1, shift + 1
            continue
        memset(starts, 0, sizeof(starts))
        for i in range(count):
            starts[(places[i].extent.low >> shift & 255) + 1] += 1
        for digit in range(256):
            starts[digit + 1] += starts[digit]
        for i in range(count):
            digit = places[i].extent.low >> shift & 255
            spare[starts[digit]] = places[i]
            starts[digit] += 1
        places, spare, differing, shift = spare, places, differing >> 8, shift + 8
    return places


cdef inline int axis_count(const Operand* operand) noexcept:
    return operand.axes.count if operand.axes else 0


cdef inline Place place_of(const Job* jobs, Py_ssize_t job, int index) noexcept:
    cdef const Operand* operand = &jobs[job].operands[index]
    cdef const Axes* axes = operand.axes
    cdef int size = item_size(operand.dtype)
    cdef Place place
    place.job, place.operand, place.extent = job, index, dense_extent(operand.data, operand.size * size)
    if axes:
        place.extent = strided_extent(operand.data, size, axes.count, axes.size, axes.stride)
    return place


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
    cdef bytes memory = PyBytes_FromStringAndSize(NULL, (2 * job_count * OPERANDS + 1) * sizeof(Place))
    cdef Place* places = <Place*><char*>memory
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
    places = sorted_by_address(places, places + count, count)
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
