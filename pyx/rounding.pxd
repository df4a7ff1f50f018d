from libc.stdint cimport uint32_t
from vec cimport vec


cdef extern from "rounding.h" nogil:
    ctypedef unsigned int uvec
    uvec noise_counter(uint32_t key, Py_ssize_t index)
    uvec next_counter(uvec counter)
    vec store_stochastic(void* base, int dtype, Py_ssize_t index, Py_ssize_t count, vec x, uvec counter)
