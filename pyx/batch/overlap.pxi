# Finds the operands that might share memory, in n log n time. Python settles the few that interleave.

cdef struct Extent:
    size_t low, high
    Py_ssize_t job
    int operand


cdef int by_address(const void* a, const void* b) noexcept nogil:
    return ((<Extent*>a).low > (<Extent*>b).low) - ((<Extent*>a).low < (<Extent*>b).low)


cdef inline int axis_count(const Operand* operand) noexcept:
    return operand.axes.count if operand.axes else 0


cdef Extent extent(const Job* jobs, Py_ssize_t job, int index) noexcept:
    cdef const Operand* operand = &jobs[job].operands[index]
    cdef size_t low = <size_t>operand.data
    cdef size_t high = low + item_size(operand.dtype) * (1 if operand.axes else operand.size)
    cdef Py_ssize_t reach
    cdef int axis
    for axis in range(axis_count(operand)):
        reach = (operand.axes.size[axis] - 1) * operand.axes.stride[axis]
        low += min(reach, 0)
        high += max(reach, 0)
    return Extent(low, high, job, index)


cdef bint may_repeat(const Operand* operand) noexcept:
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


cdef tuple report(const Job* jobs, Extent found):
    cdef const Operand* operand = &jobs[found.job].operands[found.operand]
    cdef int itemsize = item_size(operand.dtype)
    axes = [(operand.axes.size[axis], operand.axes.stride[axis]) for axis in range(axis_count(operand))]
    shape, strides = zip(*axes or [(operand.size, itemsize)])
    return found.job, operand_names[found.operand], <size_t>operand.data, itemsize, shape, strides


cdef list meeting_extents(const Job* jobs, Py_ssize_t job_count):
    """A written operand that may overlap itself is a group of one."""
    cdef bytearray memory = bytearray(job_count * OPERANDS * sizeof(Extent))
    cdef Extent* extents = <Extent*><char*>memory
    cdef Py_ssize_t count = 0, first = 0, end, job
    cdef size_t high
    cdef bint written
    cdef int index
    cdef list groups = []
    for job in range(job_count):
        for index in range(OPERANDS):
            if jobs[job].operands[index].size:
                extents[count] = extent(jobs, job, index)
                if index != GRAD and may_repeat(&jobs[job].operands[index]):
                    groups.append([report(jobs, extents[count])])
                count += 1
    qsort(extents, count, sizeof(Extent), by_address)
    while first < count:
        end, high, written = first, extents[first].high, False
        while end < count and extents[end].low < high:
            high = max(high, extents[end].high)
            written |= extents[end].operand != GRAD
            end += 1
        if written and end - first > 1:
            groups.append([report(jobs, extents[job]) for job in range(first, end)])
        first = end
    return groups
