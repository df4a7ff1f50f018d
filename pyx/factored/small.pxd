# Adafactor on vectors and on many small slices. A block holds all that its factors depend on, so each pass computes
# them afresh, and scratch does not grow with the state.
from apart cimport apart
from dtype cimport F32
from factored.lines cimport Lines, lines_to_rows, rows_to_lines
from factored.plan cimport LINES, SINGLES, SMALL, VECTOR, Averaging, Axis, Plan, advance, statistic
from factored.tiles cimport thread_tile
from factored.update cimport Rectangle, add_weight_squares, clear_sums, multiply_factors, update_flat
from libc.math cimport sqrtf
from rounding cimport saturated
from steps.blocks cimport round_up
from steps.job cimport Job, Operand, Totals
from steps.names cimport GRADIENT
from steps.squares cimport STREAM_AHEAD, fetch
from tasks cimport ceil_div
from transpose cimport sum_each
from vec cimport LANES, element, first_lanes, load, madd, splat, store, sum_lanes, vec, vmax, vmin, vrsqrt

cdef struct Squares:
    vec grad, update, unit, max_factor


cdef inline Squares no_squares(const Plan* plan) noexcept nogil:
    return Squares(splat(0), splat(0), splat(plan.unit), splat(plan.max_factor))


cdef inline void count_squares(Squares* squares, vec grad, vec factor) noexcept nogil:
    cdef vec update = grad * (vmin(squares.max_factor, factor) * squares.unit)  # in this order, NaN spreads
    squares.grad = madd(grad, grad, squares.grad)
    squares.update = madd(update, update, squares.update)


cdef inline void count_flat_squares(
    const Plan* plan, Squares* squares, Py_ssize_t start, Py_ssize_t count, const vec* factors
) noexcept nogil:
    cdef Operand grad = plan.job.operands[<int>GRADIENT]
    cdef vec scale = splat(plan.job.grad_scale)
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        count_squares(
            squares, load(grad.data, grad.dtype, start + i, count - i) * scale, load(factors, F32, i, count - i)
        )


cdef struct Elements:
    Operand grad
    Axis own, shared
    Averaging averaging
    float scale, over_mean_floor
    bint singles


cdef inline void factor_elements(
    Elements source, Py_ssize_t index, Py_ssize_t count, vec* factor_out, Squares* squares, bint applying
) noexcept nogil:
    cdef vec g = load(source.grad.data, source.grad.dtype, index, count) * splat(source.scale)
    fetch(element(source.grad.data, source.grad.dtype, index) + STREAM_AHEAD, F32, 1)
    fetch(element(source.own.state.data, source.own.state.dtype, index) + STREAM_AHEAD, F32, 1)
    cdef vec factor = advance(source.averaging, source.own, index, count, g * g, applying)
    if source.singles:
        # The one row is its own mean, so its factor is 1 unless the mean's floor binds.
        factor = vmin(splat(1), factor * splat(source.over_mean_floor))
        factor *= advance(source.averaging, source.shared, index, count, g * g, applying)
    if applying:
        factor_out[0] = vrsqrt(factor)
    else:
        count_squares(squares, g, vrsqrt(factor))


cdef inline Squares element_factors(
    const Plan* plan, Py_ssize_t first, Py_ssize_t count, vec* factors, bint applying, bint singles
) noexcept nogil:
    cdef Elements source = Elements(
        plan.job.operands[<int>GRADIENT], plan.own, plan.shared, plan.averaging, plan.job.grad_scale,
        1 / plan.mean_floor, singles,
    )
    cdef Elements usual = source
    cdef Squares squares = no_squares(plan)
    cdef Py_ssize_t i = 0
    usual.own.state.dtype = usual.shared.state.dtype = F32
    if source.own.state.dtype == F32 and source.shared.state.dtype == F32:
        for i from 0 <= i <= count - LANES by LANES:
            factor_elements(usual, first + i, LANES, &factors[i // LANES], &squares, applying)
    while i < count:
        factor_elements(source, first + i, count - i, &factors[i // LANES], &squares, applying)
        i += LANES
    return squares


cdef inline void sum_slices(
    int dtype, const Plan* plan, Py_ssize_t first, Py_ssize_t count, vec* row_parts, float* column_sums
) noexcept nogil:
    """Loads whole vectors, which may run into the next row. A scale of 0 cancels those lanes."""
    cdef const char* grad = plan.job.operands[<int>GRADIENT].data
    cdef Py_ssize_t rows = plan.job.rows, columns = plan.job.columns, size = plan.job.size, slice, index, i, j
    cdef vec scale, g, sums
    for j from (columns - 1) // LANES * LANES >= j >= 0 by LANES:  # backwards, for the same reason
        scale, index = first_lanes(columns - j, splat(plan.job.grad_scale), splat(0)), first * rows * columns + j
        for slice in range(count):
            sums = splat(0)
            for i in range(slice * rows, (slice + 1) * rows):
                fetch(element(grad, dtype, index) + 2 * STREAM_AHEAD, dtype, 1)
                g = load(grad, dtype, index, size - index) * scale
                row_parts[i] = g * g if j + LANES >= columns else row_parts[i] + g * g
                sums, index = sums + g * g, index + columns
            store(column_sums, F32, slice * columns + j, LANES, sums)


cdef inline Squares slice_factors(
    const Plan* plan, Py_ssize_t first, Py_ssize_t count, vec* factors, bint applying
) noexcept nogil:
    """Each stage runs over all the slices. One slice alone is a long chain of latencies."""
    cdef Operand grad = plan.job.operands[<int>GRADIENT]
    cdef Py_ssize_t rows = plan.job.rows, columns = plan.job.columns, area = rows * columns, slice, i
    cdef vec* row_parts = thread_tile(1)
    cdef vec* statistics = thread_tile(2)
    cdef vec* row_factors = thread_tile(3)
    cdef vec* column_factors = thread_tile(4)
    cdef Squares squares = no_squares(plan)
    cdef vec value
    if grad.dtype == F32:
        sum_slices(F32, plan, first, count, row_parts, <float*>column_factors)
    else:
        sum_slices(grad.dtype, plan, first, count, row_parts, <float*>column_factors)
    for i in range(count * rows, round_up(count * rows, LANES)):
        row_parts[i] = splat(0)
    for i from 0 <= i < count * rows by LANES:
        value = advance(plan.averaging, plan.own, first * rows + i, count * rows - i, sum_each(&row_parts[i]), applying)
        statistics[i // LANES], row_factors[i // LANES] = value, vrsqrt(value)
    for i from 0 <= i < count * columns by LANES:
        value = column_factors[i // LANES]
        value = advance(plan.averaging, plan.shared, first * columns + i, count * columns - i, value, applying)
        column_factors[i // LANES] = vrsqrt(value)
    for slice in range(count):
        value = splat(0)
        for i from 0 <= i < rows by LANES:
            value += load(statistics, F32, slice * rows + i, rows - i)
        multiply_factors(
            <float*>factors + slice * area, <float*>row_factors + slice * rows, rows,
            <float*>column_factors + slice * columns, columns,
            sqrtf(max(sum_lanes(value) * plan.shared.share, plan.mean_floor)),
        )
    if not applying:
        count_flat_squares(plan, &squares, first * area, count * area, factors)
    return squares


cdef inline void advance_elements(
    Elements source, Py_ssize_t index, Py_ssize_t count, vec* square, vec* new, bint applying
) noexcept nogil:
    cdef vec g = load(source.grad.data, source.grad.dtype, index, count) * splat(source.scale)
    fetch(element(source.grad.data, source.grad.dtype, index) + 2 * STREAM_AHEAD, F32, 1)
    fetch(element(source.own.state.data, source.own.state.dtype, index) + 2 * STREAM_AHEAD, F32, 1)
    square[0], new[0] = g * g, advance(source.averaging, source.own, index, count, g * g, applying)


cdef inline vec sum_each_line(const vec* values, Py_ssize_t first, Py_ssize_t count, Py_ssize_t length) noexcept nogil:
    """The sums of up to LANES lines, from line `first` on."""
    cdef vec parts[LANES]
    cdef vec total
    cdef Py_ssize_t whole = (length - 1) // LANES * LANES, start, line, j
    for line in range(LANES):
        start = (first + min(line, count - 1)) * length
        total = first_lanes(length - whole, load(values, F32, start + whole, LANES), splat(0))
        for j from 0 <= j < whole by LANES:
            total += load(values, F32, start + j, LANES)
        parts[line] = total
    return sum_each(parts)


cdef inline Squares line_factors(
    const Plan* plan, Py_ssize_t first, Py_ssize_t count, vec* factors, bint applying
) noexcept nogil:
    """Along the line each element has its own statistic, as in a vector. Across it, the slice has one."""
    cdef bint is_column = plan.job.columns == 1
    cdef Py_ssize_t length = plan.job.rows * plan.job.columns, size = count * length, start = first * length
    cdef Py_ssize_t i = 0, j
    cdef Elements source = Elements(
        plan.job.operands[<int>GRADIENT], plan.own, plan.shared, plan.averaging, plan.job.grad_scale, 0, False
    )
    if not is_column:
        source.own, source.shared = plan.shared, plan.own
    cdef Elements usual = source
    cdef vec* grad_squares = thread_tile(1)
    cdef vec* statistics = thread_tile(2)
    cdef vec* scales = thread_tile(3)
    cdef Squares squares = no_squares(plan)
    cdef vec across, mean_row, value
    usual.own.state.dtype = F32
    if source.own.state.dtype == F32:
        for i from 0 <= i <= size - LANES by LANES:
            advance_elements(usual, start + i, LANES, &grad_squares[i // LANES], &statistics[i // LANES], applying)
    while i < size:
        advance_elements(source, start + i, size - i, &grad_squares[i // LANES], &statistics[i // LANES], applying)
        i += LANES
    for i from 0 <= i < count by LANES:
        across = sum_each_line(grad_squares, i, count - i, length)
        mean_row = across = advance(source.averaging, source.shared, first + i, count - i, across, applying)
        if is_column:
            mean_row = sum_each_line(statistics, i, count - i, length) * splat(source.shared.share)
        mean_row = vmax(splat(plan.mean_floor), mean_row)
        scales[i // LANES] = mean_row * vrsqrt(mean_row) * vrsqrt(across)
    for i in range(count):
        value = splat((<float*>scales)[i])
        for j from i * length <= j < (i + 1) * length by LANES:  # a store spills into the next line, which covers it
            store(factors, F32, j, LANES, value * vrsqrt(load(statistics, F32, j, LANES)))
    if not applying:
        count_flat_squares(plan, &squares, start, size, factors)
    return squares


cdef struct Slices:
    # Transposed: each pointer is to one vector of slices, and the same element of the next row is `stride` vectors on.
    vec* elements
    vec* row_state
    vec* column_state
    Py_ssize_t stride


cdef inline void factor_slices(
    const Plan* plan, Slices slices, Py_ssize_t rows, Py_ssize_t columns, Squares* squares, bint applying,
    bint fixed=True,
) noexcept nogil:
    """When applying, replaces the gradient by its factors and the state by its new values."""
    cdef vec fixed_rows[7]  # the longest of the fixed sides
    cdef vec fixed_columns[7]
    cdef vec* row_statistics = &fixed_rows[0] if fixed else thread_tile(5)
    cdef vec* column_factors = &fixed_columns[0] if fixed else thread_tile(6)
    cdef vec scale = splat(plan.job.grad_scale), mean_row = splat(0), sums, g, factor
    cdef Py_ssize_t stride = slices.stride, i, j
    # Copies, which no store can alias.
    cdef Averaging averaging = plan.averaging
    cdef Axis own = plan.own, shared = plan.shared
    for i in range(rows):
        sums = splat(0)
        for j in range(columns):
            g = slices.elements[(i * columns + j) * stride] * scale
            sums = madd(g, g, sums)
            column_factors[j] = madd(g, g, column_factors[j]) if i else g * g
        row_statistics[i] = statistic(averaging, &own, slices.row_state[i * stride], sums)
        mean_row = madd(row_statistics[i], splat(shared.share), mean_row)
    for j in range(columns):
        sums = statistic(averaging, &shared, slices.column_state[j * stride], column_factors[j])
        column_factors[j] = vrsqrt(sums)
        if applying:
            slices.column_state[j * stride] = saturated(sums, shared.state.dtype)
    mean_row = vmax(splat(plan.mean_floor), mean_row)
    mean_row *= vrsqrt(mean_row)
    for i in range(rows):
        factor = vrsqrt(row_statistics[i]) * mean_row
        if applying:
            slices.row_state[i * stride] = saturated(row_statistics[i], own.state.dtype)
        for j in range(columns):
            if applying:
                slices.elements[(i * columns + j) * stride] = factor * column_factors[j]
            else:
                count_squares(squares, slices.elements[(i * columns + j) * stride] * scale, factor * column_factors[j])


cdef inline Lines slice_lines(
    const Plan* plan, const Operand* operand, Py_ssize_t first, Py_ssize_t count, Py_ssize_t width, vec* rows
) noexcept nogil:
    cdef char* flat = element(operand.data, operand.dtype, first * width)
    return Lines(flat, operand.dtype, count, width, <float*>rows, plan.panel_lines, 0)


cdef inline void fetch_next_panel(Lines lines, Py_ssize_t group) noexcept nogil:
    cdef Py_ssize_t start = (lines.count + group * LANES) * lines.width
    fetch(element(lines.flat, lines.dtype, start), lines.dtype, LANES * lines.width)


cdef inline Rectangle panel_at(const Job* job, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t area = job.rows * job.columns
    if job.abreast:
        return Rectangle(first * area - first % job.abreast * (area - 1), area, count, job.abreast)
    return Rectangle(first * area, 1, count * area, 0)


cdef inline Squares tiny_factors(
    const Plan* plan, Py_ssize_t first, Py_ssize_t count, vec* factors, bint applying
) noexcept nogil:
    cdef Py_ssize_t rows = plan.job.rows, columns = plan.job.columns, stride = plan.panel_lines // LANES, group
    cdef vec* elements = thread_tile(1)
    cdef vec* state = thread_tile(2)  # and the next
    cdef vec* column_state = state + rows * stride
    cdef Lines grad = slice_lines(plan, &plan.job.operands[<int>GRADIENT], first, count, rows * columns, elements)
    cdef Lines row_lines = slice_lines(plan, &plan.own.state, first, count, rows, state)
    cdef Lines column_lines = slice_lines(plan, &plan.shared.state, first, count, columns, column_state)
    cdef Squares squares = no_squares(plan)
    cdef Slices slices
    cdef Lines upcoming = grad
    if plan.job.abreast:
        upcoming.count = grad.abreast = plan.job.abreast
        grad.flat = element(plan.job.operands[<int>GRADIENT].data, grad.dtype, panel_at(plan.job, first, count).start)
    lines_to_rows(grad)
    lines_to_rows(row_lines)
    lines_to_rows(column_lines)
    for group in range(ceil_div(count, LANES)):
        fetch_next_panel(upcoming, group)
        fetch_next_panel(row_lines, group)
        fetch_next_panel(column_lines, group)
        slices = Slices(&elements[group], &state[group], &column_state[group], stride)
        # The usual convolutions are compiled with their loops unrolled.
        if rows == columns == 3:
            factor_slices(plan, slices, 3, 3, &squares, applying)
        elif rows == columns == 2:
            factor_slices(plan, slices, 2, 2, &squares, applying)
        elif rows == columns == 5:
            factor_slices(plan, slices, 5, 5, &squares, applying)
        elif rows == columns == 7:
            factor_slices(plan, slices, 7, 7, &squares, applying)
        else:
            factor_slices(plan, slices, rows, columns, &squares, applying, False)
    if applying:
        grad.flat, grad.dtype, grad.abreast = <char*>&factors[0], F32, count if grad.abreast else 0
        rows_to_lines(grad)
        rows_to_lines(row_lines)
        rows_to_lines(column_lines)
    return squares


cdef inline void small_block(const Plan* plan, Py_ssize_t block, bint applying) noexcept nogil:
    cdef Py_ssize_t first = block * plan.block_lines, abreast = plan.job.abreast, count
    cdef Py_ssize_t end = min(first + plan.block_lines, plan.lines)
    cdef vec* factors = thread_tile(0)
    cdef Totals totals = Totals(0, 0, 0)
    cdef Squares squares
    cdef Rectangle place
    if applying:
        clear_sums(plan, block)
    while first < end:
        count = min(plan.panel_lines, end - first, abreast - first % abreast if abreast else end)
        place = panel_at(plan.job, first, count)
        if plan.layout == VECTOR:
            squares = element_factors(plan, first, count, factors, applying, False)
        elif plan.layout == SINGLES:
            squares = element_factors(plan, first, count, factors, applying, True)
        elif plan.layout == LINES:
            squares = line_factors(plan, first, count, factors, applying)
        elif plan.layout == SMALL:
            squares = slice_factors(plan, first, count, factors, applying)
        else:
            squares = tiny_factors(plan, first, count, factors, applying)
        first += count
        if applying:
            update_flat(plan, place, <float*>factors, block)
            continue
        totals.grad_squares += sum_lanes(squares.grad)
        totals.update_squares += <double>sum_lanes(squares.update) / plan.unit / plan.unit
        if plan.gathers_param:
            apart(add_weight_squares, plan, place, &totals.param_squares)
    if not applying:
        plan.totals[block] = totals


cdef inline void gather_small_block(const void* context, Py_ssize_t block) noexcept nogil:
    small_block(<Plan*>context, block, False)


cdef inline void update_small_block(const void* context, Py_ssize_t block) noexcept nogil:
    small_block(<Plan*>context, block, True)
