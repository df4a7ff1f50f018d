"""C-contiguous copies of strided arrays."""
cimport numpy as cnp
from axes cimport Axes, append_axis, clear_axes
from new_arrays cimport new_array
from strided cimport copy_strided

cnp.import_array()


def contiguous(cnp.ndarray x not None, int threads):
    """x must have 2, 4 or 8 bytes an element, and not be empty."""
    cdef cnp.ndarray copy = new_array(x.descr, cnp.PyArray_NDIM(x), cnp.PyArray_DIMS(x), NULL)
    cdef char* strided = cnp.PyArray_BYTES(x)
    cdef char* dense = cnp.PyArray_BYTES(copy)
    cdef int size = cnp.PyArray_ITEMSIZE(x), axis
    cdef Axes axes
    clear_axes(&axes)
    for axis in range(cnp.PyArray_NDIM(x)):
        append_axis(&axes, cnp.PyArray_DIM(x, axis), cnp.PyArray_STRIDE(x, axis))
    with nogil:
        copy_strided(strided, &axes, dense, size, False, threads)
    return copy
