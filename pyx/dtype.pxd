cdef extern from "dtype.h" nogil:
    enum: UNSUPPORTED, F32, F16, BF16, F64
    int item_size(int dtype)
