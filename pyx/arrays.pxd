# Facts about NumPy arrays that the gates check. views.pxd gives the kernels their data.
cimport numpy as cnp
from dtype cimport BF16, F16, F32, F64, UNSUPPORTED
from extents cimport Extent, meet, strided_extent


cdef inline int dtype_tag(cnp.ndarray array) noexcept:
    cdef int number = cnp.PyArray_TYPE(array)
    if not cnp.PyArray_ISNOTSWAPPED(array):
        return UNSUPPORTED
    if number == cnp.NPY_FLOAT32:
        return F32
    if number == cnp.NPY_FLOAT16:
        return F16
    if number == cnp.NPY_FLOAT64:
        return F64
    # ml_dtypes registers bfloat16 as a user type with the character code E.
    if cnp.PyArray_ISUSERDEF(array) and array.descr.type == c"E" and cnp.PyArray_ITEMSIZE(array) == 2:
        return BF16
    return UNSUPPORTED


cdef inline Extent extent_of(cnp.ndarray array) noexcept:
    return strided_extent(
        cnp.PyArray_DATA(array), cnp.PyArray_ITEMSIZE(array), cnp.PyArray_NDIM(array),
        <Py_ssize_t*>cnp.PyArray_DIMS(array), <Py_ssize_t*>cnp.PyArray_STRIDES(array),
    )


cdef inline bint overlap(cnp.ndarray a, cnp.ndarray b) noexcept:
    return meet(extent_of(a), extent_of(b))


cdef inline bint is_plain(object value, bint subclass) noexcept:
    """Whether a kernel can read this as it is: an aligned, C-contiguous array of a storage dtype."""
    if not (cnp.PyArray_Check(value) if subclass else cnp.PyArray_CheckExact(value)):
        return False
    return F32 <= dtype_tag(<cnp.ndarray>value) <= BF16 and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value)
