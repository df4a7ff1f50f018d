# The phases of an Adafactor step (Shazeer and Stern 2018). Nothing but scratch is written before APPLY.

cdef Py_ssize_t adafactor_scratch(Job* job) noexcept nogil:
    cdef Plan plan
    make_plan(&plan, job, NULL)
    return plan.scratch_floats


cdef void gather_adafactor(Plan* plan, int threads) noexcept nogil:
    if plan.layout >= ROWS:
        run_tasks(gather_matrix_block, plan, plan.blocks, threads)
        run_tasks(reduce_slice, plan, plan.job.slices, threads)
    else:
        run_tasks(gather_small_block, plan, plan.blocks, threads)
    plan.job.totals = add_totals(plan.totals, plan.blocks)


cdef void measure_update(Plan* plan, int threads) noexcept nogil:
    """Sums the update's squares one by one, in a pass of its own."""
    plan.measuring = True
    run_tasks(update_matrix_block if plan.layout >= ROWS else gather_small_block, plan, plan.blocks, threads)
    plan.measuring = False


cdef void combine_adafactor(Plan* plan, int threads) noexcept nogil:
    cdef Totals* totals = &plan.job.totals
    cdef bint inexact = False
    cdef Py_ssize_t slice
    if plan.layout >= ROWS:
        run_tasks(combine_slice, plan, plan.job.slices, threads)
        for slice in range(plan.job.slices):
            inexact |= plan.notes[slice * plan.slice_blocks].inexact
        if inexact:
            measure_update(plan, threads)
        totals.update_squares = add_totals(plan.totals, plan.blocks).update_squares
    if totals.update_squares > DBL_MAX:
        # Before it is clipped, an update can pass 1e30, and its square is then far beyond float32.
        plan.unit = 2.0 ** -80
        measure_update(plan, threads)
        totals.update_squares = add_totals(plan.totals, plan.blocks).update_squares


cdef struct Rates:
    double update, decay


cdef Rates rates_for(const Job* job, double param_squares) noexcept nogil:
    cdef double rate = step_size(job.settings, job.step, sqrt(param_squares / job.whole_size))
    cdef double excess = sqrt(job.totals.update_squares / job.whole_size) / job.settings.clip_threshold
    return Rates(rate / max(excess, 1) * job.grad_scale, rate * job.settings.weight_decay)


cdef void second_pass(Plan* plan, Rates rates, int threads) noexcept nogil:
    plan.weights = weights_of(plan.job, rates.decay)
    plan.rate = rates.update
    # Backwards only if it may outgrow the cache, since turning back at each block upsets the prefetchers.
    run_tasks(
        update_matrix_block if plan.layout >= ROWS else update_small_block, plan, plan.blocks, threads,
        plan.job.size > 32 * BLOCK * threads,
    )
    if plan.sums_new:
        remember_weights(plan)


cdef void apply_adafactor(Plan* plan, int threads) noexcept nogil:
    cdef Job* job = plan.job
    job.assumed_squares = job.totals.param_squares
    second_pass(plan, rates_for(job, job.assumed_squares), threads)
    if plan.sums_old:
        job.totals.param_squares = add_totals(plan.totals, plan.blocks).param_squares


cdef bint correct_adafactor(Plan* plan, int threads) noexcept nogil:
    """Makes up the difference if the step was taken with a remembered RMS, and the weights had been edited since."""
    cdef Job* job = plan.job
    cdef double squares = job.totals.param_squares
    if job.operands[<int>RMS].data:
        store(job.operands[<int>RMS].data, F32, 0, 1, splat(sqrt(squares / job.whole_size)))
    # Shards may add the same sums in another order.
    if not can_correct(job) or fabs(squares - job.assumed_squares) <= 1e-12 * job.assumed_squares:
        return False
    cdef Rates taken = rates_for(job, job.assumed_squares), right = Rates(0, 0)
    if may_step(job):
        right = rates_for(job, squares)
    cdef double kept = (1 - right.decay) / (1 - taken.decay)
    plan.averaging = Averaging(1, 0, 0)  # the statistics are already the new ones
    job.noise_key = ~job.noise_key
    second_pass(plan, Rates(right.update - taken.update * kept, 1 - kept), threads)
    job.memo.trusted = False
    return True


cdef bint step_adafactor(Job* job, int phases, float* scratch, int threads) noexcept nogil:
    """Returns whether it wrote to the job's operands."""
    cdef const Settings* settings = job.settings
    cdef double take = pow(job.step, settings.decay_rate) if settings.scheduled_beta2 else 1 - settings.beta2
    cdef bint wrote = False
    cdef Plan plan
    make_plan(&plan, job, scratch)
    plan.averaging, plan.measuring = Averaging(1 - take, take, settings.eps), False
    plan.weights = weights_of(job, 0)
    plan.rate, plan.unit = 0, 1
    plan.sums_new = can_correct(job) and job.size >= MEMO_SIZE
    plan.sums_old = plan.sums_new or job.operands[<int>RMS].data != NULL
    plan.gathers_param = False
    if phases & GATHER:
        plan.gathers_param = settings.scale_parameter and not (plan.sums_new and memo_holds(job))
        gather_adafactor(&plan, threads)
        if settings.scale_parameter and not plan.gathers_param:
            job.totals.param_squares = job.memo.squares
    if phases & COMBINE:
        combine_adafactor(&plan, threads)
    if phases & APPLY and may_step(job):
        apply_adafactor(&plan, threads)
        wrote = True
    if phases & CORRECT and job.outcome == STEPPED:
        wrote |= correct_adafactor(&plan, threads)
    return wrote
