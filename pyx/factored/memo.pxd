# Spares the first pass from reading the weights, which it needs only for their RMS.
#
# The second pass sums the squares of the weights that it reads and of those that it leaves. The next step starts from
# the latter sum, and its own second pass confirms it. All three sums add in one order, so unless the caller has edited
# the weights, no bit of the result depends on which was used. An edit that reaches the probe, or that follows another
# edit, is seen before anything is written. Any other is mended by `correct_step`, with one more rounding.
from dtype cimport F32
from factored.plan cimport Plan
from libc.float cimport DBL_MAX
from libc.math cimport sqrt
from slots cimport LR, MIN_SCALE, UNSCALED_DECAY, WEIGHT_DECAY
from steps.blocks cimport add_totals
from steps.job cimport Job, Memo
from steps.names cimport EXP_AVG, WEIGHTS
from steps.squares cimport sum_squares

cdef enum:
    MEMO_SIZE = 65536  # smaller weights are cheap to read twice
    PROBE_SIZE = 2048


cdef inline double step_size(const Job* job, double param_squares) noexcept nogil:
    cdef double scale = max(job.k[<int>MIN_SCALE], sqrt(param_squares / job.whole_size))
    return job.k[<int>LR] * scale if job.settings.needs_weight_norm else job.k[<int>LR]


cdef inline double decay_at(const Job* job, double rate) noexcept nogil:
    return rate * job.k[<int>WEIGHT_DECAY] + job.k[<int>UNSCALED_DECAY]


cdef inline bint can_correct(const Job* job) noexcept nogil:
    # Rounding to the nearest 16-bit value twice would lose the correction.
    cdef bint unbiased = job.settings.stochastic or job.operands[<int>WEIGHTS].dtype == F32
    cdef bint exact_state = (job.factored or not job.settings.stochastic_state) and not job.operands[<int>EXP_AVG].data
    return job.settings.needs_weight_norm and job.memo and unbiased and exact_state


cdef inline double probe(const Job* job) noexcept nogil:
    return sum_squares(&job.operands[<int>WEIGHTS], 0, PROBE_SIZE)


cdef inline bint memo_holds(const Job* job) noexcept nogil:
    if not job.memo.trusted or probe(job) != job.memo.probe:
        return False
    # However the rest was edited, the step must not dwarf the weights, or undoing it would cost them their digits.
    cdef double rate = step_size(job, job.memo.squares)
    cdef double least_rms = max(sqrt(job.memo.probe / job.size), job.k[<int>MIN_SCALE])
    return rate <= 4 * least_rms and decay_at(job, rate) <= 0.5


cdef inline void remember_weights(const Plan* plan) noexcept nogil:
    cdef double new = 0, old = add_totals(plan.totals, plan.blocks).param_squares
    cdef Py_ssize_t block
    for block in range(plan.blocks):
        new += plan.notes[block].new_squares
    plan.job.memo[0] = Memo(new, probe(plan.job), old == plan.job.memo.squares and new <= DBL_MAX)
