# The second pass over a panel: update[i, j] = gradient[i, j] * row_factors[i] * column_factors[j].
from apart cimport apart
from dtype cimport BF16, F16, F32
from factored.plan cimport WIDE, Plan
from factored.weights cimport Weights, move_weights, store_state
from formulas cimport moving_average
from rounding cimport next_counter, noise_counter, noise_from, uvec
from slots cimport BETA1
from steps.job cimport Job, Operand, Totals
from steps.names cimport EXP_AVG, GRADIENT
from steps.squares cimport CHUNK, STREAM_AHEAD, fetch
from vec cimport LANES, element, load, madd, splat, store, sum_lanes, vec, vmin

cdef struct Rectangle:
    Py_ssize_t start, height, width, stride


cdef struct Updater:
    Weights weights
    Operand grad, momentum
    const float* row_factors
    const float* column_factors
    float rate, keep, take, max_factor
    bint writes, sums_old, sums_new
    Py_ssize_t ahead  # elements


cdef struct WeightSquares:
    vec old, new


cdef inline void update_vector(
    Updater updater, Py_ssize_t start, Py_ssize_t j, Py_ssize_t count, vec row_factor, uvec counter,
    WeightSquares* squares,
) noexcept nogil:
    cdef Py_ssize_t index = start + j
    cdef vec weights = load(updater.weights.data, updater.weights.dtype, index, count), rate = splat(updater.rate)
    if updater.sums_old:
        squares.old = madd(weights, weights, squares.old)
    if not updater.writes:
        return
    cdef vec grad = load(updater.grad.data, updater.grad.dtype, index, count)
    cdef vec factor = row_factor * load(updater.column_factors, F32, j, count)
    cdef vec direction = grad * vmin(factor, splat(updater.max_factor))
    if updater.momentum.data:
        direction = moving_average(
            load(updater.momentum.data, updater.momentum.dtype, index, count), direction * rate,
            splat(updater.keep), splat(updater.take),
        )
        store_state(updater.momentum, index, count, direction)
        rate = splat(1)
    weights = move_weights(updater.weights, index, count, weights, direction, rate, noise_from(counter, grad))
    if updater.sums_new:
        squares.new = madd(weights, weights, squares.new)


cdef inline WeightSquares update_rows(Updater updater, Rectangle place) noexcept nogil:
    cdef WeightSquares total = WeightSquares(splat(0), splat(0)), even, odd
    cdef vec row_factor = splat(0)
    cdef uvec counter
    cdef Py_ssize_t i, j, start, end
    cdef int dtype = updater.weights.dtype
    for i in range(place.height):
        start, j = place.start + i * place.stride, 0
        if updater.writes:
            row_factor = splat(updater.row_factors[i])
        counter = noise_counter(updater.weights.noise_key, start, 1)
        while j < place.width:
            even = odd = WeightSquares(splat(0), splat(0))
            end = min(j + CHUNK, place.width)
            while j + 2 * LANES <= end:
                fetch(element(updater.weights.data, dtype, start + j + updater.ahead), dtype, 2 * LANES)
                update_vector(updater, start, j, LANES, row_factor, counter, &even)
                counter = next_counter(counter, 1)
                update_vector(updater, start, j + LANES, LANES, row_factor, counter, &odd)
                j, counter = j + 2 * LANES, next_counter(counter, 1)
            while j < end:
                update_vector(updater, start, j, end - j, row_factor, counter, &even)
                j, counter = j + LANES, next_counter(counter, 1)
            total.old += even.old + odd.old
            total.new += even.new + odd.new
    return total


cdef inline WeightSquares update_as(int dtype, Updater updater, Rectangle place) noexcept nogil:
    """Compiles the loop for the default settings, with weights and gradient of one dtype."""
    updater.weights.dtype = updater.grad.dtype = dtype
    updater.weights.stochastic, updater.momentum.data = True, NULL
    return update_rows(updater, place)


cdef inline Updater updater_for(const Plan* plan, Rectangle place, bint writes) noexcept nogil:
    cdef const Job* job = plan.job
    cdef Py_ssize_t ahead = place.width if plan.layout == WIDE else STREAM_AHEAD // 2
    return Updater(
        plan.weights, job.operands[<int>GRADIENT], job.operands[<int>EXP_AVG], NULL, NULL, plan.rate, job.k[<int>BETA1],
        1 - job.k[<int>BETA1], plan.max_factor, writes, plan.sums_old or not writes, plan.sums_new, ahead,
    )


cdef inline void add_weight_squares(const Plan* plan, Rectangle place, double* total) noexcept nogil:
    """Adds in the order of `update_panel`."""
    cdef Updater updater = updater_for(plan, place, False)
    if plan.weights.dtype == F32:
        total[0] += sum_lanes(update_as(F32, updater, place).old)
    elif plan.weights.dtype == F16:
        total[0] += sum_lanes(update_as(F16, updater, place).old)
    else:
        total[0] += sum_lanes(update_as(BF16, updater, place).old)


cdef inline double measure_panel(
    const Plan* plan, Rectangle place, const float* row_factors, const float* column_factors
) noexcept nogil:
    cdef Operand grad = plan.job.operands[<int>GRADIENT]
    cdef vec scale = splat(plan.job.grad_scale), squares, factor, update
    cdef double total = 0
    cdef Py_ssize_t i, j, chunk
    for i in range(place.height):
        for chunk from 0 <= chunk < place.width by CHUNK:
            squares = splat(0)
            for j from chunk <= j < min(chunk + CHUNK, place.width) by LANES:
                factor = splat(row_factors[i]) * load(column_factors, F32, j, place.width - j)
                update = load(grad.data, grad.dtype, place.start + i * place.stride + j, place.width - j) * scale
                update *= vmin(factor, splat(plan.max_factor)) * splat(plan.unit)
                squares = madd(update, update, squares)
            total += sum_lanes(squares)
    return total / plan.unit / plan.unit


cdef inline void clear_sums(const Plan* plan, Py_ssize_t block) noexcept nogil:
    plan.totals[block] = Totals(0, 0, 0)
    plan.notes[block].new_squares = 0


cdef inline void update_panel(
    const Plan* plan, Rectangle place, const float* row_factors, const float* column_factors, Py_ssize_t block
) noexcept nogil:
    if plan.measuring:
        plan.totals[block].update_squares += measure_panel(plan, place, row_factors, column_factors)
        return
    cdef Updater updater = updater_for(plan, place, True)
    cdef int dtype = updater.grad.dtype
    cdef WeightSquares squares
    updater.row_factors, updater.column_factors = row_factors, column_factors
    if dtype != plan.weights.dtype or updater.momentum.data or not (plan.weights.stochastic or dtype == F32):
        squares = update_rows(updater, place)
    elif dtype == F32:
        squares = update_as(F32, updater, place)
    elif dtype == F16:
        squares = update_as(F16, updater, place)
    else:
        squares = update_as(BF16, updater, place)
    if plan.sums_old:
        plan.totals[block].param_squares += sum_lanes(squares.old)
        plan.notes[block].new_squares += sum_lanes(squares.new)


cdef inline void update_flat(const Plan* plan, Rectangle place, const float* factors, Py_ssize_t block) noexcept nogil:
    cdef float one = 1
    apart(update_panel, plan, place, &one, factors, block)


cdef inline void multiply_factors(
    float* out, const float* row_factors, Py_ssize_t rows, const float* column_factors, Py_ssize_t columns, float scale
) noexcept nogil:
    """The outer product, flat. Stores spill into the next row, where later ones cover them, and past the end."""
    cdef Py_ssize_t i, j
    cdef vec factors
    for j from (columns - 1) // LANES * LANES >= j >= 0 by LANES:
        factors = load(column_factors, F32, j, columns - j) * splat(scale)
        for i in range(rows):
            store(out, F32, i * columns + j, LANES, factors * splat(row_factors[i]))
