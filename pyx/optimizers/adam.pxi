# AdamW (Loshchilov and Hutter 2019), and LAMB (You et al. 2020), which scales the same step by a ratio of norms.
# LAMB's first pass computes the update only to measure it, so there is nothing full-size to store.

cdef struct Adam:
    Weights weights
    Operand grad, first, second, peak
    float grad_scale, keep1, take1, keep2, take2
    float correction  # sqrt(1 - beta2^t) / (1 - beta1^t)
    float eps  # times sqrt(1 - beta2^t)
    float weight_decay, rate
    Py_ssize_t size
    Totals* totals  # for each block


cdef struct AdamSquares:
    vec grad, param, update


cdef inline void adam_vector(
    Adam adam, Py_ssize_t index, Py_ssize_t count, uvec counter, AdamSquares* squares, bint applying
) noexcept nogil:
    cdef vec g = load(adam.grad.data, adam.grad.dtype, index, count) * splat(adam.grad_scale)
    cdef vec p = load(adam.weights.data, adam.weights.dtype, index, count)
    cdef vec m = load(adam.first.data, adam.first.dtype, index, count)
    cdef vec v = load(adam.second.data, F32, index, count)
    m = moving_average(m, g, splat(adam.keep1), splat(adam.take1))
    v = moving_average(v, g * g, splat(adam.keep2), splat(adam.take2))
    if applying:
        store_state(adam.first, index, count, m)
        store(adam.second.data, F32, index, count, v)
    if adam.peak.data:
        v = vmax(load(adam.peak.data, F32, index, count), v)
        store(adam.peak.data, F32, index, count, v)
    cdef vec denominator = vsqrt(v) + splat(adam.eps)
    cdef vec update = where(less(splat(0), denominator), m * splat(adam.correction) / denominator, splat(0))
    if applying:
        move_weights(adam.weights, index, count, p, update, splat(adam.rate), counter)
    else:
        update = madd(p, splat(adam.weight_decay), update)
        squares.grad, squares.param = madd(g, g, squares.grad), madd(p, p, squares.param)
        squares.update = madd(update, update, squares.update)


cdef inline void adam_block_as(int dtype, Adam adam, Py_ssize_t block, bint applying) noexcept nogil:
    cdef Range part = nth_range(block, flat_block(adam.size), adam.size)
    cdef Py_ssize_t index = part.start, end
    cdef uvec counter = noise_counter(adam.weights.noise_key, index)
    cdef Totals totals = Totals(0, 0, 0)
    cdef AdamSquares squares
    if dtype != ANY:
        adam.weights.dtype = adam.grad.dtype = dtype
        adam.first.dtype, adam.peak.data = F32, NULL
    while index < part.stop:
        squares, end = AdamSquares(splat(0), splat(0), splat(0)), min(index + CHUNK, part.stop)
        while index + LANES <= end:
            prefetch_far(element(adam.grad.data, adam.grad.dtype, index) + STREAM_AHEAD)
            prefetch_far(element(adam.weights.data, adam.weights.dtype, index) + STREAM_AHEAD)
            prefetch_far(element(adam.first.data, adam.first.dtype, index) + STREAM_AHEAD)
            prefetch_far(element(adam.second.data, F32, index) + STREAM_AHEAD)
            adam_vector(adam, index, LANES, counter, &squares, applying)
            index, counter = index + LANES, next_counter(counter)
        if index < end:
            adam_vector(adam, index, end - index, counter, &squares, applying)
            index = end
        totals.grad_squares += sum_lanes(squares.grad)
        totals.param_squares += sum_lanes(squares.param)
        totals.update_squares += sum_lanes(squares.update)
    if not applying:
        adam.totals[block] = totals


cdef inline void adam_block(const Adam* adam, Py_ssize_t block, bint applying) noexcept nogil:
    cdef int dtype = adam.weights.dtype
    if adam.grad.dtype != dtype or adam.first.dtype != F32 or adam.peak.data:
        adam_block_as(ANY, adam[0], block, applying)
    elif dtype == F32:
        adam_block_as(F32, adam[0], block, applying)
    elif dtype == F16:
        adam_block_as(F16, adam[0], block, applying)
    else:
        adam_block_as(BF16, adam[0], block, applying)


cdef void measure_adam_block(const void* context, Py_ssize_t block) noexcept nogil:
    adam_block(<Adam*>context, block, False)


cdef void update_adam_block(const void* context, Py_ssize_t block) noexcept nogil:
    adam_block(<Adam*>context, block, True)


cdef bint step_adam(Job* job, int phases, float* scratch, int threads) noexcept nogil:
    """Returns whether it wrote to the job's operands."""
    cdef const Settings* settings = job.settings
    cdef const Operand* operands = job.operands
    cdef double root = sqrt(1 - pow(settings.beta2, job.step)), rate = settings.lr
    cdef Py_ssize_t blocks = flat_blocks(job.size)
    cdef Weights weights = weights_of(job, 0)
    cdef Adam adam = Adam(
        weights, operands[<int>GRAD], operands[<int>EXP_AVG], operands[<int>EXP_AVG_SQ],
        operands[<int>MAX_EXP_AVG_SQ], job.grad_scale, settings.beta1, 1 - settings.beta1, settings.beta2,
        1 - settings.beta2, root / (1 - pow(settings.beta1, job.step)), settings.eps * root, settings.weight_decay, 0,
        job.size, <Totals*>scratch,
    )
    if phases & GATHER and settings.algorithm == LAMB:
        run_tasks(measure_adam_block, &adam, blocks, threads)
        job.totals = add_totals(adam.totals, blocks)
    elif phases & GATHER and not job.totals.grad_squares:  # unless clipping has measured it
        measure_gradient(job, scratch, threads)
    if not (phases & APPLY and may_step(job)):
        return False
    if settings.algorithm == LAMB and job.totals.param_squares > 0 and job.totals.update_squares > 0:
        rate *= sqrt(job.totals.param_squares / job.totals.update_squares)
    adam.weights = weights_of(job, rate * settings.weight_decay)
    adam.rate = rate
    run_tasks(update_adam_block, &adam, blocks, threads, job.size > 16 * BLOCK)
    return True
