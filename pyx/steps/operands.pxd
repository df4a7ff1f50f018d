# Reads the address, dtype and strides of a NumPy array or a torch tensor, and makes a job's operand of them.
cimport numpy as cnp
from arrays cimport dtype_tag
from axes cimport MAX_AXES, Axes, append_axis, clear_axes
from dtype cimport BF16, F16, F32, F64, UNSUPPORTED, item_size
from extents cimport Extent, strided_extent
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t, uint8_t
from steps.job cimport Operand

cdef struct View:
    char* data
    int dtype, rank
    Py_ssize_t shape[<int>MAX_AXES]
    Py_ssize_t strides[<int>MAX_AXES]  # in bytes


# DLPack's DLTensor and its table of C functions, whose layouts are fixed by that standard.
cdef struct DLTensor:
    char* data
    int32_t device_type, device_id, rank
    uint8_t type_code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef struct DLExchange:
    uint32_t major, minor
    void* unused[4]
    int (*describe)(object tensor, DLTensor* out) except -1

cdef enum:
    DL_CPU = 1
    DL_CUDA = 2
    DL_PINNED = 3
    DL_FLOAT = 2
    DL_BFLOAT = 4


cdef inline bint describe_array(View* view, value, bint written) noexcept:
    cdef int axis
    if not cnp.PyArray_CheckExact(value) and (not cnp.PyArray_Check(value) or hasattr(value, "mask")):
        return False
    cdef cnp.ndarray array = <cnp.ndarray>value
    view.data, view.dtype, view.rank = cnp.PyArray_BYTES(array), dtype_tag(array), cnp.PyArray_NDIM(array)
    for axis in range(view.rank):
        view.shape[axis], view.strides[axis] = cnp.PyArray_DIM(array, axis), cnp.PyArray_STRIDE(array, axis)
    return not written or cnp.PyArray_ISWRITEABLE(array)


cdef inline bint describe_tensor(View* view, const DLTensor* exported) noexcept:
    cdef int axis, size = exported.bits // 8
    if exported.rank > MAX_AXES:
        return False
    view.data, view.dtype, view.rank = exported.data + exported.byte_offset, UNSUPPORTED, exported.rank
    if exported.type_code == DL_FLOAT:
        view.dtype = F16 if size == 2 else F32 if size == 4 else F64
    elif exported.type_code == DL_BFLOAT:
        view.dtype = BF16
    for axis in range(view.rank):
        view.shape[axis], view.strides[axis] = exported.shape[axis], exported.strides[axis] * size
    return view.dtype != UNSUPPORTED


cdef inline bint lies_within(const View* view, size_t offset, size_t held) noexcept:
    """DLPack does not notice a storage that was freed or has shrunk. `offset` is in elements, `held` in bytes."""
    cdef int size = item_size(view.dtype)
    cdef Extent extent = strided_extent(view.data, size, view.rank, view.shape, view.strides)
    if extent.low == extent.high:
        return True
    return extent.low > offset * size and offset * size + extent.high - extent.low <= held


cdef inline bint take_shape(View* view, const View* whole, int lost_axis) noexcept:
    """Whether `view` has the shape of `whole`, but for an axis that it may lack, and then gets with a length of 1."""
    cdef int axis
    if lost_axis >= 0 and view.rank == whole.rank - 1:
        for axis in range(view.rank, lost_axis, -1):
            view.shape[axis], view.strides[axis] = view.shape[axis - 1], view.strides[axis - 1]
        view.rank, view.shape[lost_axis], view.strides[lost_axis] = whole.rank, 1, 0
    if view.rank != whole.rank:
        return False
    for axis in range(view.rank):
        if view.shape[axis] != (1 if axis == lost_axis else whole.shape[axis]):
            return False
    return True


cdef inline bint is_dense(const View* view, const int* order, Py_ssize_t unit) noexcept:
    cdef int place, axis
    for place in reversed(range(view.rank)):
        axis = order[place] if order else place
        if view.shape[axis] != 1 and view.strides[axis] != unit:
            return False
        unit *= view.shape[axis]
    return True


cdef inline const Axes* kept_axes(const View* view, const int* order, Py_ssize_t unit, list owners) except? NULL:
    """The view's axes, in `order` unless that is NULL. NULL stands for consecutive elements, `unit` apart."""
    cdef Axes axes
    cdef int place, axis
    if is_dense(view, order, unit):
        return NULL
    clear_axes(&axes)
    for place in range(view.rank):
        axis = order[place] if order else place
        append_axis(&axes, view.shape[axis], view.strides[axis])
    if axes.elements == 0:
        return NULL
    cdef bytearray kept = bytearray((<char*>&axes)[:sizeof(Axes)])
    owners.append(kept)
    return <const Axes*><char*>kept


cdef inline int bind(Operand* operand, const View* view, const int* order, list owners) except -1:
    cdef int axis
    operand.data, operand.dtype, operand.size = view.data, view.dtype, 1
    for axis in range(view.rank):
        operand.size *= view.shape[axis]
    operand.axes = kept_axes(view, order, item_size(view.dtype), owners)
    return 0


cdef inline const Axes* indices_in(const View* view, const int* order, list owners) except? NULL:
    """Walks the elements' flat indices, with the axes in `order`."""
    cdef View indices = view[0]
    cdef Py_ssize_t stride = 1
    cdef int axis
    for axis in reversed(range(view.rank)):
        indices.strides[axis] = stride
        stride *= view.shape[axis]
    return kept_axes(&indices, order, 1, owners)
