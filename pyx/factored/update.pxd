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
from steps.squares cimport CHUNK, STREAM_AHEAD, fetch, next_turn
from vec cimport LANES, element, first_lanes, load, madd, prefetch, splat, store, sum_lanes, vec, vmin

cdef struct Rectangle:
    Py_ssize_t start, height, width, stride


cdef struct Factors:
    const float* rows
    const float* columns
    # Above 1, a row's elements take turns among this many factors, which are repeated for a vector's length more.
    Py_ssize_t period
    Py_ssize_t row_pitch
    Py_ssize_t cycle  # this many rows in a row have column factors of their own
    bint capped  # whether a product may exceed the greatest factor


cdef inline Factors outer_product(const float* rows, const float* columns) noexcept nogil:
    return Factors(rows, columns, 1, 1, 1, True)


cdef struct Walk:
    # A place among the factors.
    Factors factors
    const float* row
    const float* columns
    Py_ssize_t turn, step, in_cycle
    bint in_turns
    vec row_factor


cdef inline Walk start_walk(Factors factors, bint in_turns) noexcept nogil:
    cdef Py_ssize_t step = LANES % factors.period if in_turns else 0
    return Walk(factors, NULL, NULL, 0, step, 0, in_turns, splat(0))


cdef inline void enter_row(Walk* walk, Py_ssize_t i, Py_ssize_t width) noexcept nogil:
    """For each row in order."""
    walk.row = walk.factors.rows + i * walk.factors.row_pitch
    walk.columns, walk.turn, walk.row_factor = walk.factors.columns + walk.in_cycle * width, 0, splat(walk.row[0])
    walk.in_cycle = 0 if walk.in_cycle + 1 == walk.factors.cycle else walk.in_cycle + 1


cdef inline vec next_factor(Walk* walk, Py_ssize_t j, Py_ssize_t count) noexcept nogil:
    """For each vector of the row in order."""
    if walk.in_turns:
        walk.row_factor = load(walk.row, F32, walk.turn, LANES)
        walk.turn = next_turn(walk.turn, walk.step, walk.factors.period)
    return walk.row_factor * load(walk.columns, F32, j, count)


cdef struct Updater:
    Weights weights
    Operand grad, momentum
    Walk walk
    float rate, keep, take, max_factor
    bint writes, sums_old, sums_new
    Py_ssize_t ahead  # elements


cdef struct WeightSquares:
    vec old, new


cdef inline void update_vector(
    Updater updater, Py_ssize_t start, Py_ssize_t j, Py_ssize_t count, Walk* walk, uvec counter,
    WeightSquares* squares,
) noexcept nogil:
    cdef Py_ssize_t index = start + j
    cdef vec weights = load(updater.weights.data, updater.weights.dtype, index, count), rate = splat(updater.rate)
    if updater.sums_old:
        squares.old = madd(weights, weights, squares.old)
    if not updater.writes:
        return
    cdef vec grad = load(updater.grad.data, updater.grad.dtype, index, count)
    cdef vec factor = next_factor(walk, j, count)
    cdef vec direction = grad * (vmin(factor, splat(updater.max_factor)) if walk.factors.capped else factor)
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
    cdef Walk walk = updater.walk
    cdef uvec counter
    cdef Py_ssize_t i, j, start, end
    cdef int dtype = updater.weights.dtype
    for i in range(place.height):
        start, j = place.start + i * place.stride, 0
        if updater.writes:
            enter_row(&walk, i, place.width)
        counter = noise_counter(updater.weights.noise_key, start, 1)
        while j < place.width:
            even = odd = WeightSquares(splat(0), splat(0))
            end = min(j + CHUNK, place.width)
            while j + 2 * LANES <= end:
                fetch(element(updater.weights.data, dtype, start + j + updater.ahead), dtype, 2 * LANES)
                if updater.writes and dtype != F32:  # whose shorter arithmetic lets its loads run ahead
                    prefetch(element(updater.grad.data, updater.grad.dtype, start + j + updater.ahead))
                update_vector(updater, start, j, LANES, &walk, counter, &even)
                counter = next_counter(counter, 1)
                update_vector(updater, start, j + LANES, LANES, &walk, counter, &odd)
                j, counter = j + 2 * LANES, next_counter(counter, 1)
            while j < end:
                update_vector(updater, start, j, end - j, &walk, counter, &even)
                j, counter = j + LANES, next_counter(counter, 1)
            total.old += even.old + odd.old
            total.new += even.new + odd.new
    return total


cdef inline WeightSquares update_as(int dtype, Updater updater, Rectangle place) noexcept nogil:
    """Compiles the loop for the default settings, with weights and gradient of one dtype."""
    updater.weights.dtype = updater.grad.dtype = dtype
    updater.weights.stochastic, updater.momentum.data = True, NULL
    if updater.writes and updater.walk.in_turns:
        updater.walk.in_turns = True
        return update_rows(updater, place)
    updater.walk.in_turns = False
    if updater.writes and not updater.walk.factors.capped:
        updater.walk.factors.capped = False
        return update_rows(updater, place)
    updater.walk.factors.capped = True
    return update_rows(updater, place)


cdef inline Updater updater_for(const Plan* plan, Rectangle place, Factors factors, bint writes) noexcept nogil:
    cdef const Job* job = plan.job
    cdef Py_ssize_t ahead = place.width if plan.layout == WIDE else STREAM_AHEAD // 2
    return Updater(
        plan.weights, job.operands[<int>GRADIENT], job.operands[<int>EXP_AVG],
        start_walk(factors, factors.period > 1), plan.rate, job.k[<int>BETA1],
        1 - job.k[<int>BETA1], plan.max_factor, writes, plan.sums_old or not writes, plan.sums_new, ahead,
    )


cdef inline void add_weight_squares(const Plan* plan, Rectangle place, double* total) noexcept nogil:
    """Adds in the order of `update_panel`."""
    cdef Updater updater = updater_for(plan, place, outer_product(NULL, NULL), False)
    if plan.weights.dtype == F32:
        total[0] += sum_lanes(update_as(F32, updater, place).old)
    elif plan.weights.dtype == F16:
        total[0] += sum_lanes(update_as(F16, updater, place).old)
    else:
        total[0] += sum_lanes(update_as(BF16, updater, place).old)


cdef inline double measure_panel(const Plan* plan, Rectangle place, Factors factors) noexcept nogil:
    cdef Operand grad = plan.job.operands[<int>GRADIENT]
    cdef vec scale = splat(plan.job.grad_scale), squares, factor, update
    cdef double total = 0
    cdef Py_ssize_t i, j, chunk
    cdef Walk walk = start_walk(factors, factors.period > 1)
    for i in range(place.height):
        enter_row(&walk, i, place.width)
        for chunk from 0 <= chunk < place.width by CHUNK:
            squares = splat(0)
            for j from chunk <= j < min(chunk + CHUNK, place.width) by LANES:
                factor = first_lanes(place.width - j, next_factor(&walk, j, place.width - j), splat(0))
                update = load(grad.data, grad.dtype, place.start + i * place.stride + j, place.width - j) * scale
                update *= vmin(splat(plan.max_factor), factor) * splat(plan.unit)  # in this order, NaN spreads
                squares = madd(update, update, squares)
            total += sum_lanes(squares)
    return total / plan.unit / plan.unit


cdef inline void clear_sums(const Plan* plan, Py_ssize_t block) noexcept nogil:
    plan.totals[block] = Totals(0, 0, 0)
    plan.notes[block].new_squares = 0


cdef inline void update_panel(
    const Plan* plan, Rectangle place, const Factors* factors, Py_ssize_t block
) noexcept nogil:
    if plan.measuring:
        plan.totals[block].update_squares += measure_panel(plan, place, factors[0])
        return
    cdef Updater updater = updater_for(plan, place, factors[0], True)
    cdef int dtype = updater.grad.dtype
    cdef WeightSquares squares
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
    """With a factor for each element."""
    cdef float one = 1
    cdef Factors product = Factors(&one, factors, 1, 0, place.height, True)
    apart(update_panel, plan, place, &product, block)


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
