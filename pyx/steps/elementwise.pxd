# Runs a rule of rules/optimizers.pxd as an optimizer's step. For LAMB's trust ratio, a first pass runs the rule only to
# measure its update, so there is nothing full-size to store.
from axes cimport Run, inner_stride, run_at
from dtype cimport BF16, F16, F32
from libc.math cimport sqrt
from rounding cimport next_counter, noise_counter, noise_from, uvec
from rules.optimizers cimport adam_weight_decay, lion, sgd
from rules.vocabulary cimport MIXED, SCALARS, Constants, Cursor, Frame, Rule, Training, dtype_at, fetch_slot
from slots cimport GRAD, LR, M, VAR
from steps.blocks cimport BLOCK, add_totals, may_step
from steps.board cimport Board, share_tasks
from steps.job cimport APPLY, GATHER, Job, Operand, Settings, Totals
from steps.names cimport ADAFACTOR, ADAM, EXP_AVG, GRADIENT, MAX_EXP_AVG_SQ, SGD, WEIGHTS
from steps.norm cimport flat_block, flat_blocks, measure_gradient
from steps.squares cimport CHUNK, STREAM_AHEAD
from tasks cimport Range, Task, nth_range
from vec cimport LANES, load, madd, splat, splat_each, sum_lanes

cdef struct Pass:
    const Job* job
    Frame frame
    int state_dtype
    double rate
    Totals* totals  # for each block


cdef inline bint measures_update(const Job* job) noexcept nogil:
    return job.settings.rule != ADAFACTOR and not job.settings.elementwise


cdef inline void run_vector(
    Rule rule, Frame* frame, int layout, Training* training, uvec counter, Py_ssize_t index, Py_ssize_t count
) noexcept nogil:
    cdef Cursor at = Cursor(frame, layout, index, count, training)
    training.gradient = load(frame.source[GRAD], dtype_at(at, GRAD), index, count)
    training.weights = load(frame.source[VAR], dtype_at(at, VAR), index, count)
    training.noise = noise_from(counter, training.gradient)
    training.gradient *= training.grad_scale
    training.grad_squares = madd(training.gradient, training.gradient, training.grad_squares)
    if training.fetches:
        fetch_slot(at, GRAD)
        fetch_slot(at, VAR)
    rule(at, &frame.constants.k[0])


cdef inline Totals run_as(
    Rule rule, const Pass* shared, int layout, int state_dtype, bint measuring, Range part
) noexcept nogil:
    cdef const Job* job = shared.job
    cdef Operand weights = job.operands[<int>WEIGHTS]
    cdef Frame frame = shared.frame  # no store can alias a copy, so its addresses stay in registers
    cdef Py_ssize_t index = part.start, stride = 1, end
    cdef bint scattered = job.given_indices and weights.noise_key
    cdef Totals totals = Totals(0, 0, 0)
    cdef Training training
    cdef uvec counter
    cdef Run run
    cdef Constants constants
    splat_each(constants.k, constants.positive, job.k, SCALARS)
    constants.k[<int>LR], frame.constants = splat(shared.rate), &constants
    training.grad_scale, training.state_dtype, training.measuring = splat(job.grad_scale), state_dtype, measuring
    # Where memory is the only limit, the hardware's own prefetching does better alone.
    training.fetches = measuring or layout != F32
    training.stochastic = weights.stochastic or layout != MIXED
    training.stochastic_state = job.settings.stochastic_state or layout != MIXED
    while index < part.stop:
        training.grad_squares = training.weight_squares = training.update_squares = splat(0)
        run = Run(index, min(<Py_ssize_t>CHUNK, part.stop - index))
        if scattered:  # noise goes by an element's index, so that its place in memory changes no bit
            run, stride = run_at(job.given_indices, index, part.stop), inner_stride(job.given_indices)
        counter, end = noise_counter(weights.noise_key, job.first_index + run.offset, stride), index + run.length
        while index + LANES <= end:
            run_vector(rule, &frame, layout, &training, counter, index, LANES)
            index, counter = index + LANES, next_counter(counter, stride)
        if index < end:
            run_vector(rule, &frame, layout, &training, counter, index, end - index)
            index = end
        if measuring:
            totals.grad_squares += sum_lanes(training.grad_squares)
            totals.param_squares += sum_lanes(training.weight_squares)
            totals.update_squares += sum_lanes(training.update_squares)
    return totals


cdef inline Totals run_with_state(
    Rule rule, const Pass* shared, int state_dtype, bint measuring, Range part
) noexcept nogil:
    if shared.frame.layout == F32:
        return run_as(rule, shared, F32, state_dtype, measuring, part)
    if shared.frame.layout == F16:
        return run_as(rule, shared, F16, state_dtype, measuring, part)
    return run_as(rule, shared, BF16, state_dtype, measuring, part)


cdef inline Totals run_rule(Rule rule, const void* context, Py_ssize_t block, bint measuring) noexcept nogil:
    """The usual dtypes get a loop each."""
    cdef const Pass* shared = <Pass*>context
    cdef Range part = nth_range(block, flat_block(shared.job.size), shared.job.size)
    if shared.frame.layout == MIXED:
        return run_as(rule, shared, MIXED, F32, measuring, part)
    if shared.state_dtype == F32:
        return run_with_state(rule, shared, F32, measuring, part)
    return run_with_state(rule, shared, BF16, measuring, part)


cdef inline void measure_block(const void* context, Py_ssize_t block) noexcept nogil:
    (<Pass*>context).totals[block] = run_rule(adam_weight_decay, context, block, True)


cdef inline void adam_block(const void* context, Py_ssize_t block) noexcept nogil:
    run_rule(adam_weight_decay, context, block, False)


cdef inline void sgd_block(const void* context, Py_ssize_t block) noexcept nogil:
    run_rule(sgd, context, block, False)


cdef inline void lion_block(const void* context, Py_ssize_t block) noexcept nogil:
    run_rule(lion, context, block, False)


cdef inline Task update_task(int rule) noexcept nogil:
    return adam_block if rule == ADAM else sgd_block if rule == SGD else lion_block


cdef inline void bind_operands(Pass* shared, const Job* job) noexcept nogil:
    cdef const Settings* settings = job.settings
    cdef const Operand* operand
    cdef int slot, index, dtype = job.operands[<int>WEIGHTS].dtype
    cdef bint usual = settings.stochastic or dtype == F32
    shared.job, shared.state_dtype = job, BF16 if settings.stochastic_state else F32
    for index in range(MAX_EXP_AVG_SQ + 1):
        operand = &job.operands[index]
        slot = VAR if index == WEIGHTS else GRAD if index == GRADIENT else M + index - EXP_AVG
        shared.frame.source[slot] = shared.frame.target[slot] = operand.data
        shared.frame.dtype[slot], shared.frame.upcoming[slot] = operand.dtype, operand.data + STREAM_AHEAD
        usual &= not operand.data or operand.dtype == (dtype if slot < M else shared.state_dtype)
    shared.frame.layout = dtype if usual else MIXED


cdef inline bint step_elementwise(Job* job, int phases, float* scratch, Board* board) noexcept nogil:
    """Returns whether it wrote to the job's operands."""
    cdef Py_ssize_t blocks = flat_blocks(job.size)
    cdef Pass shared
    bind_operands(&shared, job)
    shared.rate, shared.totals = job.k[<int>LR], <Totals*>scratch
    if phases & GATHER and measures_update(job):
        share_tasks(board, measure_block, &shared, blocks, job.size)
        job.totals = add_totals(shared.totals, blocks)
    elif phases & GATHER and not job.totals.grad_squares:  # unless it has been measured
        job.totals = measure_gradient(&job.operands[<int>GRADIENT], scratch, board)
    if not (phases & APPLY and may_step(job)):
        return False
    if job.totals.param_squares > 0 and job.totals.update_squares > 0:
        shared.rate *= sqrt(job.totals.param_squares / job.totals.update_squares)
    share_tasks(board, update_task(job.settings.rule), &shared, blocks, job.size, job.size > 16 * BLOCK)
    return True
