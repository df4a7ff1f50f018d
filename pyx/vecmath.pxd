from vec cimport ivec, vec


cdef extern from "vecmath.h" nogil:
    const float LOG2_E

    ivec is_zero(vec x)
    ivec is_nan(vec x)
    vec vsign(vec x)
    vec vclamp(vec x, vec limit)
    vec vexp2(vec t)
    vec vexp2m1(vec t)
    vec vlog2(vec x)
    vec vlog2p1(vec x)

cdef extern from "bitmask.h" nogil:
    ivec load_bits(const void* base, Py_ssize_t index, Py_ssize_t count)
    void store_bits(void* base, Py_ssize_t index, Py_ssize_t count, ivec mask)
