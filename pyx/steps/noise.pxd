# The key of a step's rounding noise. With the seed, the parameter and the step alone, every new optimizer would replay
# the noise of the last. So the key also takes in a sample of the weights, and each element's noise its gradient.
from axes cimport Run, inner_stride, run_at
from dtype cimport F32, item_size
from libc.stdint cimport uint32_t, uint64_t
from rounding cimport next_counter, noise_counter, noise_from, sum_bits, uvec
from steps.job cimport Job, Operand, Settings
from steps.names cimport OPERANDS, WEIGHTS
from steps.sample cimport SAMPLE_RUN, SAMPLE_SIZE, sampled_index
from strided cimport copy_items
from vec cimport LANES, load, splat


cdef inline uint64_t scramble(uint64_t x) noexcept nogil:
    """The output function of SplitMix64."""
    x += 0x9e3779b97f4a7c15ULL
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL
    x = (x ^ x >> 27) * 0x94d049bb133111ebULL
    return x ^ x >> 31


cdef inline uint32_t hash_weights(const Operand* weights) noexcept nogil:
    """Of their sample, in any layout. A sample is its own sample."""
    cdef char gathered[4 * SAMPLE_RUN]
    cdef const char* data
    cdef Py_ssize_t size = item_size(weights.dtype), taken, start, count, i
    cdef uvec counter = noise_counter(0, 0, 1), total = counter
    cdef Run run
    for taken from 0 <= taken < min(weights.size, <Py_ssize_t>SAMPLE_SIZE) by SAMPLE_RUN:
        start, count, i = sampled_index(taken, weights.size), min(weights.size - taken, <Py_ssize_t>SAMPLE_RUN), 0
        data = &gathered[0] if weights.axes else weights.data + start * size
        while weights.axes and i < count:
            run = run_at(weights.axes, start + i, start + count)
            copy_items(
                weights.data + run.offset, inner_stride(weights.axes), gathered + i * size, size, run.length, size,
                False,
            )
            i += run.length
        for i from 0 <= i < count by LANES:
            # One round would be linear, and small moves of the weights would then often cancel.
            total += noise_from(noise_from(counter, load(data, weights.dtype, i, count - i)), splat(0))
            counter = next_counter(counter, 1)
    return sum_bits(total)


cdef inline void key_noise(Job* job) noexcept nogil:
    cdef const Settings* settings = job.settings
    cdef uint32_t key = 0
    cdef int operand
    if settings.stochastic_state or (settings.stochastic and job.given_weights.dtype != F32):
        key = hash_weights(&job.sample if job.sample.data else &job.given_weights)
        key = scramble(scramble(scramble(scramble(settings.seed) + job.stream) + <uint64_t>job.step) + key) >> 32
    for operand in range(OPERANDS):
        job.operands[operand].stochastic = settings.stochastic if operand == WEIGHTS else settings.stochastic_state
        job.operands[operand].noise_key = key
