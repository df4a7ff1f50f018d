# The addresses that an operand spans. Operands whose extents do not meet share no memory; others may only interleave.

cdef struct Extent:
    size_t low, high  # the first byte, and the one after the last


cdef inline Extent dense_extent(const void* data, Py_ssize_t size_in_bytes) noexcept nogil:
    return Extent(<size_t>data, <size_t>data + size_in_bytes)


cdef inline Extent strided_extent(
    const void* data, int item_size, int rank, const Py_ssize_t* shape, const Py_ssize_t* strides
) noexcept nogil:
    """Strides are in bytes, as in an ndarray, a memoryview or an `Axes`."""
    cdef Extent extent = dense_extent(data, item_size)
    cdef int axis
    for axis in range(rank):
        if shape[axis] == 0:
            return dense_extent(data, 0)
        extent.low += min((shape[axis] - 1) * strides[axis], 0)
        extent.high += max((shape[axis] - 1) * strides[axis], 0)
    return extent


cdef inline bint meet(Extent a, Extent b) noexcept nogil:
    return max(a.low, b.low) < min(a.high, b.high)
