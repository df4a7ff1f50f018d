# The key of a step's rounding noise. With the seed, the parameter and the step alone, every new optimizer would replay
# the noise of the last. So the key also takes in a sample of the weights, and each element's noise its gradient.
from axes cimport Run, inner_stride, run_at
from dtype cimport F32, item_size
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset
from rounding cimport next_counter, noise_counter, noise_from, sum_bits, uvec
from steps.job cimport Job, Operand, Settings
from steps.names cimport OPERANDS, WEIGHTS
from steps.sample cimport SAMPLE_RUN, SAMPLE_SIZE, sampled_index
from steps.squares cimport fetch
from strided cimport copy_items
from vec cimport LANES, load, splat


cdef inline uint64_t scramble(uint64_t x) noexcept nogil:
    """The output function of SplitMix64."""
    x += 0x9e3779b97f4a7c15ULL
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL
    x = (x ^ x >> 27) * 0x94d049bb133111ebULL
    return x ^ x >> 31


cdef inline void gather_run(const Operand* weights, Py_ssize_t start, Py_ssize_t count, char* out) noexcept nogil:
    cdef Py_ssize_t size = item_size(weights.dtype), stride = inner_stride(weights.axes) if weights.axes else size
    cdef Py_ssize_t i = 0
    cdef Run run
    memset(out, 0, 4 * SAMPLE_RUN)
    while i < count:
        run = run_at(weights.axes, start + i, start + count) if weights.axes else Run(start * size, count)
        copy_items(weights.data + run.offset, stride, out + i * size, size, run.length, size, False)
        i += run.length


cdef inline uint32_t hash_weights(const Operand* weights) noexcept nogil:
    """Of their sample's bytes, in any layout. A sample is its own sample."""
    cdef char gathered[4 * SAMPLE_RUN]
    cdef const char* data
    cdef Py_ssize_t size = item_size(weights.dtype), sampled = min(weights.size, <Py_ssize_t>SAMPLE_SIZE)
    cdef Py_ssize_t taken, start, i
    cdef uvec counter = noise_counter(0, 0, 1), total = counter
    for taken from 0 <= taken < sampled by SAMPLE_RUN:  # so that the cache misses overlap
        fetch(weights.data + sampled_index(taken, weights.size) * size, weights.dtype, SAMPLE_RUN + 1)
    for taken from 0 <= taken < sampled by SAMPLE_RUN:
        start = sampled_index(taken, weights.size)
        data = weights.data + start * size
        if weights.axes or sampled - taken < SAMPLE_RUN:
            gather_run(weights, start, min(sampled - taken, <Py_ssize_t>SAMPLE_RUN), gathered)
            data = gathered
        for i from 0 <= i < SAMPLE_RUN * size // 4 by LANES:
            # One round would be linear, and small moves of the weights would then often cancel.
            total += noise_from(noise_from(counter, load(data, F32, i, LANES)), splat(0))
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
