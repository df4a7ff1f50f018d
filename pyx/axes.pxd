# Walks the elements of a strided array.

cdef enum:
    MAX_AXES = 64

cdef struct Axes:  # outermost first
    int count
    Py_ssize_t elements
    Py_ssize_t size[MAX_AXES]
    Py_ssize_t stride[MAX_AXES]  # in bytes

cdef struct Run:  # elements that follow one another along the innermost axis
    Py_ssize_t offset
    Py_ssize_t length


cdef inline void clear_axes(Axes* axes) noexcept nogil:
    axes.count = axes.elements = axes.size[0] = 1
    axes.stride[0] = 0


cdef inline void append_axis(Axes* axes, Py_ssize_t size, Py_ssize_t stride) noexcept nogil:
    """Adds an inner axis, merged with the one before where memory allows."""
    cdef int last = axes.count - 1
    if size == 1:
        return
    if axes.size[last] != 1 and axes.stride[last] != size * stride:
        last += 1
        axes.count += 1
        axes.size[last] = 1
    axes.size[last] *= size
    axes.stride[last] = stride
    axes.elements *= size


cdef inline Py_ssize_t inner_size(const Axes* axes) noexcept nogil:
    return axes.size[axes.count - 1]


cdef inline Py_ssize_t inner_stride(const Axes* axes) noexcept nogil:
    return axes.stride[axes.count - 1]


cdef inline Run run_at(const Axes* axes, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """The longest run that begins at flat index `start` and ends by `stop`."""
    cdef Run run = Run(0, stop - start)
    cdef int axis
    if axes.count > 1:
        run.length = min(run.length, inner_size(axes) - start % inner_size(axes))
    for axis in range(axes.count - 1, 0, -1):
        run.offset += start % axes.size[axis] * axes.stride[axis]
        start //= axes.size[axis]
    run.offset += start * axes.stride[0]
    return run
