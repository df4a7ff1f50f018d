# The phases of an Adafactor step (Shazeer and Stern 2018). Nothing but scratch is written before the last.

cdef Py_ssize_t adafactor_scratch(Job* job) noexcept nogil:
    cdef Plan plan
    make_plan(&plan, job, NULL)
    return plan.scratch_floats


cdef void gather_adafactor(Plan* plan, int threads) noexcept nogil:
    if plan.layout >= ROWS:
        for_blocks(gather_matrix_block, plan, plan.blocks, threads, False)
        for_blocks(reduce_slice, plan, plan.job.slices, threads, False)
    else:
        for_blocks(gather_small_block, plan, plan.blocks, threads, False)
    plan.job.totals = add_totals(plan.totals, plan.blocks)


cdef void combine_adafactor(Plan* plan, int threads) noexcept nogil:
    cdef Py_ssize_t slice
    for_blocks(combine_slice, plan, plan.job.slices, threads, False)
    for slice in range(plan.job.slices):
        plan.measuring |= plan.notes[slice * plan.slice_blocks].inexact
    if plan.measuring:
        for_blocks(update_matrix_block, plan, plan.blocks, threads, False)
        plan.measuring = False
    plan.job.totals.update_squares = add_totals(plan.totals, plan.blocks).update_squares


cdef void apply_adafactor(Plan* plan, int threads) noexcept nogil:
    cdef Job* job = plan.job
    cdef double rms = sqrt(job.totals.param_squares / job.whole_size)
    cdef double rate = step_size(job.settings, job.step, rms)
    cdef double excess = sqrt(job.totals.update_squares / job.whole_size) / job.settings.clip_threshold
    plan.weights = weights_of(job, rate)
    plan.rate = rate / max(excess, 1) * job.grad_scale
    for_blocks(update_matrix_block if plan.layout >= ROWS else update_small_block, plan, plan.blocks, threads, True)
    if plan.reports_param:
        rms = sqrt(add_totals(plan.totals, plan.blocks).param_squares / job.whole_size)
    if job.operands[<int>RMS].data:
        store(job.operands[<int>RMS].data, F32, 0, 1, splat(rms))


cdef void step_adafactor(Job* job, int phases, float* scratch, int threads) noexcept nogil:
    cdef const Settings* settings = job.settings
    cdef double take = pow(job.step, settings.decay_rate) if settings.scheduled_beta2 else 1 - settings.beta2
    cdef bint keeps_rms = job.operands[<int>RMS].data != NULL
    cdef Plan plan
    make_plan(&plan, job, scratch)
    plan.averaging, plan.measuring = Averaging(1 - take, take, settings.eps), False
    # An RMS that the step does not need comes free with the second pass, but too late for shards to exchange.
    plan.gathers_param = settings.scale_parameter or (keeps_rms and job.sharded)
    plan.reports_param = keeps_rms and not plan.gathers_param
    if phases & GATHER:
        gather_adafactor(&plan, threads)
    if phases & COMBINE and plan.layout >= ROWS:
        combine_adafactor(&plan, threads)
    if phases & APPLY and may_step(job):
        apply_adafactor(&plan, threads)
