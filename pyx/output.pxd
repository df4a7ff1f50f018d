from vec cimport vec


cdef extern from "output.h" nogil:
    void store_output(void* to, int dtype, vec x, bint exact, bint streaming)
    void finish_streaming()
