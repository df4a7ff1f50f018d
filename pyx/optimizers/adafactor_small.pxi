# Adafactor on vectors and on many small slices. A block holds all that its factors depend on, so each pass computes
# them afresh, and scratch does not grow with the state.

cdef struct Squares:
    vec grad, update


cdef inline void count_squares(Squares* squares, vec grad, vec factor) noexcept nogil:
    cdef vec update = grad * (capped(factor) * splat(UPDATE_UNIT))
    squares.grad = madd(grad, grad, squares.grad)
    squares.update = madd(update, update, squares.update)


cdef inline Squares vector_factors(
    const Plan* plan, Py_ssize_t first, Py_ssize_t count, vec* factors, bint applying
) noexcept nogil:
    cdef Operand grad = plan.job.operands[<int>GRAD]
    cdef Axis axis = plan.own
    cdef Averaging averaging = plan.averaging
    cdef Squares squares = Squares(splat(0), splat(0))
    cdef vec scale = splat(plan.job.grad_scale), g, new
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        prefetch_far(element(grad.data, grad.dtype, first + i) + STREAM_AHEAD)
        prefetch_far(element(axis.state.data, axis.state.dtype, first + i) + STREAM_AHEAD)
        g = load(grad.data, grad.dtype, first + i, count - i) * scale
        new = statistic(averaging, &axis, load(axis.state.data, axis.state.dtype, first + i, count - i), g * g)
        if applying:
            store_state(axis.state, first + i, count - i, new)
            factors[i // LANES] = vrsqrt(new)
        else:
            count_squares(&squares, g, vrsqrt(new))
    return squares


cdef struct Slices:
    # Transposed: each pointer is to one vector of slices, and the same element of the next row is `stride` vectors on.
    vec* elements
    vec* row_state
    vec* column_state
    Py_ssize_t stride


cdef inline void factor_slices(
    const Plan* plan, Slices slices, Py_ssize_t rows, Py_ssize_t columns, Squares* squares, bint applying
) noexcept nogil:
    """When applying, replaces the gradient by its factors and the state by its new values."""
    cdef vec row_statistics[MAX_LINE]
    cdef vec column_factors[MAX_LINE]
    cdef vec scale = splat(plan.job.grad_scale), mean_row = splat(0), sums, g, factor
    cdef Py_ssize_t stride = slices.stride, i, j
    for i in range(rows):
        sums = splat(0)
        for j in range(columns):
            g = slices.elements[(i * columns + j) * stride] * scale
            sums = madd(g, g, sums)
            column_factors[j] = madd(g, g, column_factors[j]) if i else g * g
        row_statistics[i] = statistic(plan.averaging, &plan.own, slices.row_state[i * stride], sums)
        mean_row = madd(row_statistics[i], splat(plan.shared.share), mean_row)
    for j in range(columns):
        sums = statistic(plan.averaging, &plan.shared, slices.column_state[j * stride], column_factors[j])
        column_factors[j] = vrsqrt(sums)
        if applying:
            slices.column_state[j * stride] = saturated(sums, plan.shared.state.dtype)
    mean_row = vmax(splat(FLOOR), mean_row)
    mean_row *= vrsqrt(mean_row)
    for i in range(rows):
        factor = vrsqrt(row_statistics[i]) * mean_row
        if applying:
            slices.row_state[i * stride] = saturated(row_statistics[i], plan.own.state.dtype)
        for j in range(columns):
            if applying:
                slices.elements[(i * columns + j) * stride] = factor * column_factors[j]
            else:
                count_squares(squares, slices.elements[(i * columns + j) * stride] * scale, factor * column_factors[j])


cdef inline Lines slice_lines(
    const Plan* plan, const Operand* operand, Py_ssize_t first, Py_ssize_t count, Py_ssize_t width, vec* rows
) noexcept nogil:
    cdef char* flat = element(operand.data, operand.dtype, first * width)
    return Lines(flat, operand.dtype, count, width, <float*>rows, plan.panel_lines)


cdef inline Squares tiny_factors(
    const Plan* plan, Py_ssize_t first, Py_ssize_t count, vec* factors, bint applying
) noexcept nogil:
    cdef Py_ssize_t rows = plan.job.rows, columns = plan.job.columns, stride = plan.panel_lines // LANES, group
    cdef vec elements[TILE / LANES]
    cdef vec state[2 * TILE / LANES]
    cdef vec* column_state = state + rows * stride
    cdef Lines grad = slice_lines(plan, &plan.job.operands[<int>GRAD], first, count, rows * columns, elements)
    cdef Lines row_lines = slice_lines(plan, &plan.own.state, first, count, rows, state)
    cdef Lines column_lines = slice_lines(plan, &plan.shared.state, first, count, columns, column_state)
    cdef Squares squares = Squares(splat(0), splat(0))
    cdef Slices slices
    lines_to_rows(grad)
    lines_to_rows(row_lines)
    lines_to_rows(column_lines)
    for group in range(pieces(count, LANES)):
        slices = Slices(&elements[group], &state[group], &column_state[group], stride)
        # The two usual convolutions are compiled with their loops unrolled.
        if rows == columns == 3:
            factor_slices(plan, slices, 3, 3, &squares, applying)
        elif rows == columns == 1:
            factor_slices(plan, slices, 1, 1, &squares, applying)
        else:
            factor_slices(plan, slices, rows, columns, &squares, applying)
    if applying:
        grad.flat, grad.dtype = <char*>&factors[0], F32
        rows_to_lines(grad)
        rows_to_lines(row_lines)
        rows_to_lines(column_lines)
    return squares


cdef inline void small_block(const Plan* plan, Py_ssize_t block, bint applying) noexcept nogil:
    cdef Py_ssize_t area = plan.job.rows * plan.job.columns, begin = block * plan.block_lines, first, count
    cdef Py_ssize_t end = min(begin + plan.block_lines, plan.lines)
    cdef vec factors[TILE / LANES]
    cdef Totals totals = Totals(0, 0, 0)
    cdef Squares squares
    for first from begin <= first < end by plan.panel_lines:
        count = min(plan.panel_lines, end - first)
        if plan.layout == VECTOR:
            squares = vector_factors(plan, first, count, factors, applying)
        else:
            squares = tiny_factors(plan, first, count, factors, applying)
        if applying:
            update_flat(plan, first * area, count * area, <float*>factors, &totals)
            continue
        totals.grad_squares += sum_lanes(squares.grad)
        totals.update_squares += <double>sum_lanes(squares.update) / UPDATE_UNIT / UPDATE_UNIT
        if plan.gathers_param:
            totals.param_squares += sum_squares(&plan.job.operands[<int>PARAM], first * area, count * area, 1)
    plan.totals[block] = totals


cdef void gather_small_block(void* context, Py_ssize_t block) noexcept nogil:
    small_block(<Plan*>context, block, False)


cdef void update_small_block(void* context, Py_ssize_t block) noexcept nogil:
    small_block(<Plan*>context, block, True)
