# The second pass over a panel: update[i, j] = gradient[i, j] * row_factors[i] * column_factors[j].

cdef struct Factored:
    Py_ssize_t start, height, width, stride
    const float* row_factors
    const float* column_factors


cdef struct Updater:
    Weights weights
    Operand grad, momentum
    float rate, keep, take
    bint reports_param
    Py_ssize_t grad_ahead, param_ahead


cdef inline vec update_vector(
    Updater updater, Py_ssize_t index, Py_ssize_t count, vec factor, uvec counter, vec param_squares
) noexcept nogil:
    cdef vec direction = load(updater.grad.data, updater.grad.dtype, index, count) * capped(factor)
    cdef vec old = load(updater.weights.data, updater.weights.dtype, index, count)
    cdef vec rate = splat(updater.rate)
    if updater.momentum.data:
        direction = moving_average(
            load(updater.momentum.data, updater.momentum.dtype, index, count), direction * rate,
            splat(updater.keep), splat(updater.take),
        )
        store_state(updater.momentum, index, count, direction)
        rate = splat(1)
    move_weights(updater.weights, index, count, old, direction, rate, counter)
    return madd(old, old, param_squares) if updater.reports_param else param_squares


cdef inline float update_rows(Updater updater, Factored panel) noexcept nogil:
    cdef vec squares[2]
    cdef vec row_factor, factor
    cdef uvec counter
    cdef Py_ssize_t i, j, k, start
    squares[0] = squares[1] = splat(0)
    for i in range(panel.height):
        start, j = panel.start + i * panel.stride, 0
        row_factor = splat(panel.row_factors[i])
        counter = noise_counter(updater.weights.noise_key, start)
        while j + 2 * LANES <= panel.width:
            fetch(
                element(updater.grad.data, updater.grad.dtype, start + j) + updater.grad_ahead, updater.grad.dtype,
                2 * LANES,
            )
            fetch(
                element(updater.weights.data, updater.weights.dtype, start + j) + updater.param_ahead,
                updater.weights.dtype, 2 * LANES,
            )
            for k in range(2):
                factor = row_factor * load(panel.column_factors, F32, j, LANES)
                squares[k] = update_vector(updater, start + j, LANES, factor, counter, squares[k])
                counter = next_counter(counter)
                j += LANES
        while j < panel.width:
            factor = row_factor * load(panel.column_factors, F32, j, panel.width - j)
            squares[0] = update_vector(updater, start + j, panel.width - j, factor, counter, squares[0])
            counter = next_counter(counter)
            j += LANES
    return sum_lanes(squares[0] + squares[1])


cdef inline float update_as(int dtype, Updater updater, Factored panel) noexcept nogil:
    """Compiles the loop for the default settings, with weights and gradient of one dtype."""
    updater.weights.dtype = updater.grad.dtype = dtype
    updater.weights.stochastic, updater.momentum.data = True, NULL
    return update_rows(updater, panel)


cdef double measure_panel(const Plan* plan, Factored panel) noexcept nogil:
    cdef Operand grad = plan.job.operands[<int>GRAD]
    cdef vec scale = splat(plan.job.grad_scale), squares, factor, update
    cdef double total = 0
    cdef Py_ssize_t i, j, chunk
    for i in range(panel.height):
        for chunk from 0 <= chunk < panel.width by CHUNK:
            squares = splat(0)
            for j from chunk <= j < min(chunk + CHUNK, panel.width) by LANES:
                factor = capped(splat(panel.row_factors[i]) * load(panel.column_factors, F32, j, panel.width - j))
                update = load(grad.data, grad.dtype, panel.start + i * panel.stride + j, panel.width - j) * scale
                update *= factor * splat(UPDATE_UNIT)
                squares = madd(update, update, squares)
            total += sum_lanes(squares)
    return total / UPDATE_UNIT / UPDATE_UNIT


cdef void update_panel(const Plan* plan, Factored panel, Totals* totals) noexcept nogil:
    cdef const Job* job = plan.job
    cdef Operand grad = job.operands[<int>GRAD]
    cdef Py_ssize_t ahead = panel.width * item_size(grad.dtype) if plan.layout == WIDE else STREAM_AHEAD
    cdef Updater updater = Updater(
        plan.weights, grad, job.operands[<int>EXP_AVG], plan.rate, job.settings.beta1, 1 - job.settings.beta1,
        plan.reports_param, ahead, ahead,
    )
    cdef int dtype = grad.dtype
    if plan.measuring:
        totals.update_squares += measure_panel(plan, panel)
        return
    if job.following and panel.start < job.following.size:
        # This pass runs from cache, which leaves the memory bus free for the next job's gradient.
        updater.grad_ahead = job.following.operands[<int>GRAD].data - grad.data
    if dtype != plan.weights.dtype or updater.momentum.data or not (plan.weights.stochastic or dtype == F32):
        totals.param_squares += update_rows(updater, panel)
    elif dtype == F32:
        totals.param_squares += update_as(F32, updater, panel)
    elif dtype == F16:
        totals.param_squares += update_as(F16, updater, panel)
    else:
        totals.param_squares += update_as(BF16, updater, panel)


cdef void update_flat(
    const Plan* plan, Py_ssize_t start, Py_ssize_t count, const float* factors, Totals* totals
) noexcept nogil:
    cdef float one = 1
    update_panel(plan, Factored(start, 1, count, 0, &one, factors), totals)
