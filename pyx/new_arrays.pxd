# Allocates results without a call through Python.
cimport numpy as cnp
from cpython.object cimport PyTypeObject
from cpython.ref cimport Py_INCREF


cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    object PyArray_NewFromDescr(
        PyTypeObject* kind, cnp.dtype dtype, int rank, cnp.npy_intp* shape, cnp.npy_intp* strides, void* data,
        int flags, void* parent,
    )


cdef inline cnp.ndarray new_array(cnp.dtype dtype, int rank, cnp.npy_intp* shape, cnp.npy_intp* strides):
    """C-contiguous if `strides` is NULL."""
    Py_INCREF(dtype)  # the call steals a reference
    return PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, strides, NULL, 0, NULL)


cdef inline cnp.ndarray new_like(cnp.ndarray x):
    return new_array(x.descr, cnp.PyArray_NDIM(x), cnp.PyArray_DIMS(x), NULL)
