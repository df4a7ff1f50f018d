from vec cimport vec


cdef extern from "wide.h" nogil:
    ctypedef struct wide:
        pass

    wide to_wide(vec x)
    wide load_widened(const void* source)
    wide wide_zero()
    wide wide_add(wide a, wide b)
    wide load_wide(const double* source)
    void store_wide(double* target, wide a)
    double wide_total(wide a)
