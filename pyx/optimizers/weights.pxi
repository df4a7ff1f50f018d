# How every optimizer reads and writes weights and moments.

cdef struct Weights:
    char* data
    int dtype
    bint stochastic, decays
    float decay  # weight decay times the learning rate
    uint32_t noise_key


cdef inline Weights weights_of(const Job* job, double decay) noexcept nogil:
    cdef const Operand* param = &job.operands[<int>PARAM]
    return Weights(param.data, param.dtype, job.settings.stochastic, decay != 0, decay, job.noise_key)


cdef inline vec move_weights(
    Weights weights, Py_ssize_t index, Py_ssize_t count, vec old, vec direction, vec rate, uvec counter
) noexcept nogil:
    """Returns the new weights: as they were stored, unless that was to the nearest 16-bit value."""
    cdef vec new
    if weights.decays:
        # Not old * (1 - decay): that factor would keep few of a small decay's digits.
        new = old - madd(direction, rate, old * splat(weights.decay))
    else:
        new = madd(direction, -rate, old)
    if weights.stochastic:
        return store_stochastic(weights.data, weights.dtype, index, count, new, counter)
    store(weights.data, weights.dtype, index, count, new)
    return new


cdef inline vec saturated(vec value, int dtype) noexcept nogil:
    """16-bit state that overflowed to infinity would freeze its weights for good."""
    if dtype == F32:
        return value
    return vmax(splat(-largest_finite(dtype)), vmin(splat(largest_finite(dtype)), value))


cdef inline void store_state(Operand state, Py_ssize_t index, Py_ssize_t count, vec value) noexcept nogil:
    store(state.data, state.dtype, index, count, saturated(value, state.dtype))
