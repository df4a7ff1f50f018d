"""C-contiguous copies of strided arrays."""
cimport numpy as cnp
from arrays cimport extent_of
from axes cimport Axes, append_axis, clear_axes
from new_arrays cimport new_like
from strided cimport copy_strided
from views cimport hold

cnp.import_array()


def contiguous(cnp.ndarray x not None, int threads):
    """x must have 2, 4 or 8 bytes an element, and not be empty."""
    cdef list views = []
    cdef cnp.ndarray copy = new_like(x)
    cdef char* strided = hold(views, x) + (<size_t>cnp.PyArray_DATA(x) - extent_of(x).low)
    cdef char* dense = hold(views, copy)
    cdef int size = cnp.PyArray_ITEMSIZE(x), axis
    cdef Axes axes
    clear_axes(&axes)
    for axis in range(cnp.PyArray_NDIM(x)):
        append_axis(&axes, cnp.PyArray_DIM(x, axis), cnp.PyArray_STRIDE(x, axis))
    with nogil:
        copy_strided(strided, &axes, dense, size, False, threads)
    return copy
