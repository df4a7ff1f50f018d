# Reads the address, dtype and strides of a NumPy array or a DLPack tensor.

cdef struct View:
    char* data
    int dtype, rank
    Py_ssize_t size
    int64_t shape[<int>MAX_AXES]
    int64_t strides[<int>MAX_AXES]  # in bytes


# DLPack's DLTensor, whose layout is fixed by that standard.
cdef struct DLTensor:
    char* data
    int32_t device_type, device_id, rank
    uint8_t type_code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef enum:
    DL_CPU = 1
    DL_PINNED = 3
    DL_FLOAT = 2
    DL_BFLOAT = 4


cdef bint describe_array(View* view, value, bint written) noexcept:
    cdef int axis
    if not cnp.PyArray_CheckExact(value) and (not cnp.PyArray_Check(value) or hasattr(value, "mask")):
        return False
    cdef cnp.ndarray array = <cnp.ndarray>value
    view.data, view.dtype, view.rank = cnp.PyArray_BYTES(array), dtype_tag(array), cnp.PyArray_NDIM(array)
    for axis in range(view.rank):
        view.shape[axis], view.strides[axis] = cnp.PyArray_DIM(array, axis), cnp.PyArray_STRIDE(array, axis)
    return not written or cnp.PyArray_ISWRITEABLE(array)


cdef bint describe_tensor(View* view, capsule) except -1:
    cdef const DLTensor* tensor = <DLTensor*>PyCapsule_GetPointer(capsule, "dltensor")
    cdef int64_t dense_stride = 1
    cdef int axis
    if tensor.device_type not in (DL_CPU, DL_PINNED) or tensor.rank > MAX_AXES:
        return False
    view.data, view.dtype, view.rank = tensor.data + tensor.byte_offset, UNSUPPORTED, tensor.rank
    if tensor.type_code == DL_FLOAT:
        view.dtype = F16 if tensor.bits == 16 else F32 if tensor.bits == 32 else F64
    elif tensor.type_code == DL_BFLOAT:
        view.dtype = BF16
    for axis in reversed(range(view.rank)):
        view.shape[axis] = tensor.shape[axis]
        view.strides[axis] = (tensor.strides[axis] if tensor.strides else dense_stride) * (tensor.bits // 8)
        dense_stride *= tensor.shape[axis]
    return tensor.data != NULL or dense_stride == 0


cdef bint describe(View* view, value, bint written, export, list owners) except -1:
    cdef int axis
    if export is None:
        if not describe_array(view, value, written):
            return False
    else:
        try:
            value = export(value)
        except (BufferError, RuntimeError, TypeError, ValueError):
            return False
        if not describe_tensor(view, value):
            return False
    owners.append(value)
    view.size = 1
    for axis in range(view.rank):
        view.size *= view.shape[axis]
    return view.dtype != UNSUPPORTED and not (written and view.dtype == F64)


cdef bint same_shape(const View* a, const View* b) noexcept:
    cdef int axis
    if a.rank != b.rank:
        return False
    for axis in range(a.rank):
        if a.shape[axis] != b.shape[axis]:
            return False
    return True


cdef int bind(Operand* operand, const View* view, list owners) except -1:
    cdef Axes axes
    cdef int axis
    operand.data, operand.dtype, operand.size = view.data, view.dtype, view.size
    clear_axes(&axes)
    for axis in range(view.rank):
        append_axis(&axes, view.shape[axis], view.strides[axis])
    if view.size > 1 and (axes.count > 1 or axes.stride[0] != item_size(view.dtype)):
        kept = bytearray((<char*>&axes)[:sizeof(Axes)])
        owners.append(kept)
        operand.axes = <const Axes*><char*>kept
    return 0
