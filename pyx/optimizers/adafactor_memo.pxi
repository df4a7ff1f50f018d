# Spares the first pass from reading the weights, which it needs only for their RMS.
#
# The second pass sums the squares of the weights that it reads and of those that it leaves. The next step starts from
# the latter sum, and its own second pass confirms it. All three sums add in one order, so unless the caller has edited
# the weights, no bit of the result depends on which was used. An edit that reaches the probe, or that follows another
# edit, is seen before anything is written. Any other is mended by `correct_adafactor`, with one more rounding.

cdef enum:
    MEMO_SIZE = 65536  # smaller weights are cheap to read twice
    PROBE_SIZE = 2048


cdef inline bint can_correct(const Job* job) noexcept nogil:
    # Rounding to the nearest 16-bit value twice would lose the correction.
    cdef bint unbiased = job.settings.stochastic or job.operands[<int>PARAM].dtype == F32
    return job.settings.scale_parameter and job.memo and unbiased and not job.operands[<int>EXP_AVG].data


cdef inline double probe(const Job* job) noexcept nogil:
    return sum_squares(&job.operands[<int>PARAM], 0, PROBE_SIZE)


cdef bint memo_holds(const Job* job) noexcept nogil:
    if not job.memo.trusted or probe(job) != job.memo.probe:
        return False
    # However the rest was edited, the step must not dwarf the weights, or undoing it would cost them their digits.
    cdef double rate = step_size(job.settings, job.step, sqrt(job.memo.squares / job.size))
    cdef double least_rms = max(sqrt(job.memo.probe / job.size), job.settings.min_scale)
    return rate <= 4 * least_rms and rate * job.settings.weight_decay <= 0.5


cdef void remember_weights(const Plan* plan) noexcept nogil:
    cdef double new = 0, old = add_totals(plan.totals, plan.blocks).param_squares
    cdef Py_ssize_t block
    for block in range(plan.blocks):
        new += plan.notes[block].new_squares
    plan.job.memo[0] = Memo(new, probe(plan.job), old == plan.job.memo.squares and new <= DBL_MAX)
