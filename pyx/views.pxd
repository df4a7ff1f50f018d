# How an ndarray's data enters a kernel: as a typed memoryview, of float for float32 and of uint16 for the 16-bit types.
#
# A kernel takes `const stored[::1]` for what it reads and `stored[::1]` for what it writes, and is given `flat(array)`:
#
#     cdef void scale(const stored[::1] x, stored[::1] y, int dtype) noexcept nogil: ...
#     scale[float](flat(x), flat(y), F32) or scale[uint16_t](flat(x), flat(y), BF16)
#
# Where each of many operands has a dtype of its own, `hold` makes the view, keeps it in a list and gives its address.
# The module must call `cnp.import_array()`.
cimport numpy as cnp
from arrays cimport extent_of
from cpython.ref cimport Py_INCREF
from extents cimport Extent
from libc.stdint cimport uint16_t
from new_arrays cimport PyArray_NewFromDescr, PyArray_Type

ctypedef fused stored:
    float
    uint16_t


cdef inline cnp.ndarray flat(cnp.ndarray array):
    """The memory that an array spans, as a vector of float32 if its elements have 4 bytes, else of uint16."""
    cdef Extent extent = extent_of(array)
    cdef bint wide = cnp.PyArray_ITEMSIZE(array) == 4
    cdef cnp.npy_intp length = (extent.high - extent.low) >> (2 if wide else 1)
    cdef cnp.dtype dtype = cnp.PyArray_DescrFromType(cnp.NPY_FLOAT32 if wide else cnp.NPY_UINT16)
    cdef int flags = cnp.PyArray_FLAGS(array) & cnp.NPY_ARRAY_WRITEABLE
    Py_INCREF(dtype)  # the call steals a reference
    cdef cnp.ndarray vector = PyArray_NewFromDescr(
        &PyArray_Type, dtype, 1, &length, NULL, <void*>extent.low, flags, NULL
    )
    cnp.set_array_base(vector, array)
    return vector


cdef inline char* hold(list views, cnp.ndarray array) except? NULL:
    """The array's lowest address, which is good for as long as `views` lives."""
    cdef const float[::1] floats
    cdef const uint16_t[::1] halves
    if cnp.PyArray_ITEMSIZE(array) == 4:
        floats = flat(array)
        views.append(floats)
        return <char*>&floats[0]
    halves = flat(array)
    views.append(halves)
    return <char*>&halves[0]
