from vec cimport vec


cdef extern from "stream.h" nogil:
    void stream(void* base, int dtype, Py_ssize_t index, vec x)
    void finish_streams()
