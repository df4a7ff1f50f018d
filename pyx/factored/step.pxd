# The phases of an Adafactor step (Shazeer and Stern 2018). Nothing but scratch is written before APPLY.
from dtype cimport F32
from factored.matrix cimport (
    combine_slice, export_sums, gather_matrix_block, reduce_partials, reductions_in_a_slice, update_matrix_block,
)
from factored.memo cimport MEMO_SIZE, can_correct, decay_at, memo_holds, remember_weights, step_size
from factored.plan cimport ROWS, Averaging, Plan, make_plan
from factored.small cimport gather_small_block, update_small_block
from factored.weights cimport weights_of
from libc.float cimport DBL_MAX
from libc.math cimport sqrt
from slots cimport BETA2, CLIP_THRESHOLD, EPSILON, MAX_FACTOR, MEAN_FLOOR, ONE_MINUS
from steps.blocks cimport BLOCK, add_totals, may_step
from steps.board cimport Board, share_tasks
from steps.job cimport APPLY, COMBINE, GATHER, Job, Totals
from steps.names cimport RMS, TAKEN_BACK, WEIGHTS
from vec cimport splat, store

cdef inline Py_ssize_t adafactor_scratch(Job* job) noexcept nogil:
    cdef Plan plan
    make_plan(&plan, job, NULL)
    return plan.scratch_floats


cdef inline void gather_adafactor(Plan* plan, Board* board) noexcept nogil:
    cdef Py_ssize_t slices = plan.job.slices, slice
    share_tasks(
        board, gather_matrix_block if plan.layout >= ROWS else gather_small_block, plan, plan.blocks, plan.job.size
    )
    if plan.slice_blocks > 1:
        share_tasks(board, reduce_partials, plan, slices * reductions_in_a_slice(plan), 2 * plan.blocks * plan.pitch)
    for slice in range(slices if plan.layout >= ROWS and plan.job.sharded else 0):
        export_sums(plan, slice)
    plan.job.totals = add_totals(plan.totals, plan.blocks)


cdef inline void measure_update(Plan* plan, Board* board) noexcept nogil:
    """Sums the update's squares one by one, in a pass of its own."""
    plan.measuring = True
    share_tasks(
        board, update_matrix_block if plan.layout >= ROWS else gather_small_block, plan, plan.blocks, plan.job.size
    )
    plan.measuring = False


cdef inline void combine_adafactor(Plan* plan, Board* board) noexcept nogil:
    cdef Totals* totals = &plan.job.totals
    cdef bint inexact = False
    cdef Py_ssize_t slice
    if plan.layout >= ROWS:
        share_tasks(board, combine_slice, plan, plan.job.slices, 8 * plan.job.slices * (plan.pitch + 64))
        for slice in range(plan.job.slices):
            inexact |= plan.notes[slice * plan.slice_blocks].inexact
        if inexact:
            measure_update(plan, board)
        totals.update_squares = add_totals(plan.totals, plan.blocks).update_squares
    if totals.update_squares > DBL_MAX:
        # Before it is clipped, an update can pass 1e30, and its square is then far beyond float32.
        plan.unit = 2.0 ** -80
        measure_update(plan, board)
        totals.update_squares = add_totals(plan.totals, plan.blocks).update_squares


cdef struct Rates:
    double update, decay


cdef inline Rates rates_for(const Job* job) noexcept nogil:
    cdef double rate = step_size(job, job.totals.param_squares)
    cdef double excess = sqrt(job.totals.update_squares / job.whole_size) / job.k[<int>CLIP_THRESHOLD]
    return Rates(rate / max(excess, 1) * job.grad_scale, decay_at(job, rate))


cdef inline void second_pass(Plan* plan, Rates rates, Board* board) noexcept nogil:
    plan.weights = weights_of(plan.job, rates.decay)
    plan.rate = rates.update
    # Backwards only if it may outgrow the cache, since turning back at each block upsets the prefetchers.
    share_tasks(
        board, update_matrix_block if plan.layout >= ROWS else update_small_block, plan, plan.blocks, plan.job.size,
        plan.job.size > 64 * BLOCK,
    )
    if plan.sums_new:
        remember_weights(plan)


cdef inline void correct_step(Plan* plan, Rates taken, Board* board) noexcept nogil:
    """Makes up the difference when the step was taken with a remembered RMS, and the weights had been edited since."""
    cdef Job* job = plan.job
    cdef Rates right = Rates(0, 0)
    if may_step(job):
        right = rates_for(job)
    else:
        job.outcome = TAKEN_BACK
    cdef double kept = (1 - right.decay) / (1 - taken.decay)
    plan.averaging = Averaging(1, 0, 0)  # the statistics are already the new ones
    job.operands[<int>WEIGHTS].noise_key = ~job.operands[<int>WEIGHTS].noise_key
    second_pass(plan, Rates(right.update - taken.update * kept, 1 - kept), board)
    job.memo.trusted = False


cdef inline void apply_adafactor(Plan* plan, Board* board) noexcept nogil:
    cdef Job* job = plan.job
    cdef double assumed_squares = job.totals.param_squares
    cdef Rates rates = rates_for(job)
    second_pass(plan, rates, board)
    if plan.sums_old:
        job.totals.param_squares = add_totals(plan.totals, plan.blocks).param_squares
    if job.operands[<int>RMS].data:
        store(job.operands[<int>RMS].data, F32, 0, 1, splat(sqrt(job.totals.param_squares / job.whole_size)))
    if plan.sums_new and job.totals.param_squares != assumed_squares:
        correct_step(plan, rates, board)


cdef inline bint step_adafactor(Job* job, int phases, float* scratch, Board* board) noexcept nogil:
    """Returns whether it wrote to the job's operands."""
    cdef bint reports_rms = job.operands[<int>RMS].data != NULL, remembers
    cdef Plan plan
    make_plan(&plan, job, scratch)
    plan.averaging = Averaging(job.k[<int>BETA2], job.k[<int>ONE_MINUS + <int>BETA2], job.k[<int>EPSILON])
    plan.mean_floor, plan.max_factor = job.k[<int>MEAN_FLOOR], job.k[<int>MAX_FACTOR]
    plan.weights = weights_of(job, 0)
    plan.rate, plan.unit, plan.measuring, plan.gathers_param = 0, 1, False, False
    plan.sums_new = can_correct(job) and job.size >= MEMO_SIZE
    plan.sums_old = plan.sums_new or (reports_rms and not job.sharded)
    if phases & GATHER:
        remembers = plan.sums_new and memo_holds(job)
        plan.gathers_param = not remembers and (job.settings.needs_weight_norm or (reports_rms and job.sharded))
        gather_adafactor(&plan, board)
        if remembers:
            job.totals.param_squares = job.memo.squares
    if phases & COMBINE:
        combine_adafactor(&plan, board)
    if not (phases & APPLY and may_step(job)):
        return False
    apply_adafactor(&plan, board)
    return True
