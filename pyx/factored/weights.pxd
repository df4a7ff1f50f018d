# How Adafactor writes weights and state.
from dtype cimport BF16, F16
from libc.stdint cimport uint32_t
from rounding cimport noise_counter, noise_from, saturated, store_stochastic, uvec
from steps.job cimport Job, Operand
from steps.names cimport WEIGHTS
from vec cimport madd, splat, store, unless_equal, vec

cdef struct Weights:
    char* data
    int dtype
    bint stochastic, decays
    float decay  # weight decay times the learning rate
    uint32_t noise_key


cdef inline Weights weights_of(const Job* job, double decay) noexcept nogil:
    cdef const Operand* param = &job.operands[<int>WEIGHTS]
    return Weights(param.data, param.dtype, param.stochastic, decay != 0, decay, param.noise_key)


cdef inline vec move_weights(
    Weights weights, Py_ssize_t index, Py_ssize_t count, vec old, vec direction, vec rate, uvec noise
) noexcept nogil:
    """Returns the new weights: as they were stored, unless that was to the nearest 16-bit value."""
    cdef vec new
    if weights.decays:
        # Not old * (1 - decay): that factor would keep few of a small decay's digits.
        new = old - madd(direction, rate, old * splat(weights.decay))
    else:
        new = madd(direction, -rate, old)
    if weights.dtype != F16:  # whose subnormals are normal in float32
        new = unless_equal(new, old)
    if weights.stochastic:
        return store_stochastic(weights.data, weights.dtype, index, count, new, noise)
    store(weights.data, weights.dtype, index, count, new)
    return new


cdef inline void store_state(Operand state, Py_ssize_t index, Py_ssize_t count, vec value) noexcept nogil:
    cdef uvec noise
    value = saturated(value, state.dtype)
    if state.dtype == BF16 and state.stochastic:
        noise = noise_from(noise_counter(state.noise_key, index, 1), value)
        store_stochastic(state.data, BF16, index, count, value, noise)
    else:
        store(state.data, state.dtype, index, count, value)
