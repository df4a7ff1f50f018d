from dtype cimport F32
from libc.stdint cimport uint32_t
from vec cimport largest_finite, splat, vec, vmax, vmin


cdef extern from "rounding.h" nogil:
    ctypedef unsigned int uvec
    uvec noise_counter(uint32_t key, Py_ssize_t index, Py_ssize_t stride)
    uvec next_counter(uvec counter, Py_ssize_t stride)
    uvec noise_from(uvec counter, vec data)
    uint32_t sum_bits(uvec bits)
    vec store_stochastic(void* base, int dtype, Py_ssize_t index, Py_ssize_t count, vec x, uvec noise)


cdef inline vec saturated(vec value, int dtype) noexcept nogil:
    """16-bit state that overflowed to infinity would freeze its weights for good."""
    if dtype == F32:
        return value
    return vmax(splat(-largest_finite(dtype)), vmin(splat(largest_finite(dtype)), value))
