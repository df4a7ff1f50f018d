# The key of a step's rounding noise. With the seed, the parameter and the step alone, every new optimizer would replay
# the noise of the last. So the key also takes in the first weights, and each element's noise takes in its gradient.
from axes cimport Run, inner_stride, run_at
from dtype cimport F32, item_size
from libc.stdint cimport uint32_t, uint64_t
from rounding cimport next_counter, noise_counter, noise_from, sum_bits, uvec
from steps.job cimport Job, Operand, Settings
from steps.names cimport OPERANDS, WEIGHTS
from strided cimport copy_items
from vec cimport LANES, load

cdef enum:
    HASHED_WEIGHTS = 2048


cdef inline uint64_t scramble(uint64_t x) noexcept nogil:
    """The output function of SplitMix64."""
    x += 0x9e3779b97f4a7c15ULL
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL
    x = (x ^ x >> 27) * 0x94d049bb133111ebULL
    return x ^ x >> 31


cdef inline uint32_t hash_weights(const Operand* weights) noexcept nogil:
    cdef char gathered[4 * HASHED_WEIGHTS]
    cdef const char* data = &gathered[0] if weights.axes else weights.data
    cdef Py_ssize_t count = min(weights.size, <Py_ssize_t>HASHED_WEIGHTS), size = item_size(weights.dtype), i = 0
    cdef uvec counter = noise_counter(0, 0, 1), total = counter
    cdef Run run
    while weights.axes and i < count:
        run = run_at(weights.axes, i, count)
        copy_items(
            weights.data + run.offset, inner_stride(weights.axes), gathered + i * size, size, run.length, size, False
        )
        i += run.length
    for i from 0 <= i < count by LANES:
        total += noise_from(counter, load(data, weights.dtype, i, count - i))
        counter = next_counter(counter, 1)
    return sum_bits(total)


cdef inline bint needs_noise(const Job* job) noexcept nogil:
    return job.settings.stochastic_state or (job.settings.stochastic and job.given_weights.dtype != F32)


cdef inline void hash_first_pieces(const Job* jobs, Py_ssize_t count) noexcept nogil:
    """Before any job starts, since another thread may take a later piece."""
    cdef Py_ssize_t index
    for index in range(count):
        if jobs[index].weights_hash and jobs[index].first_index == 0 and needs_noise(&jobs[index]):
            jobs[index].weights_hash[0] = hash_weights(&jobs[index].given_weights)


cdef inline void key_noise(Job* job) noexcept nogil:
    cdef const Settings* settings = job.settings
    cdef uint32_t key = 0
    cdef int operand
    if needs_noise(job):
        key = job.weights_hash[0] if job.weights_hash else hash_weights(&job.given_weights)
        key = scramble(scramble(scramble(scramble(settings.seed) + job.stream) + <uint64_t>job.step) + key) >> 32
    for operand in range(OPERANDS):
        job.operands[operand].stochastic = settings.stochastic if operand == WEIGHTS else settings.stochastic_state
        job.operands[operand].noise_key = key
