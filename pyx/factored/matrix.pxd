# Adafactor on slices that are large enough to be worked on one at a time.
#
# With new statistics R (rows) and C (columns), the update's sum of squares separates:
#     sum(u^2) = mean(R) * sum_j (w_j / C_j),  where  w_j = sum_i g_ij^2 / R_i,
# and likewise with the axes exchanged. So the first pass gathers w beside the plain sums, and no update is ever stored.
from apart cimport apart
from dtype cimport F32, item_size
from factored.lines cimport Lines, lines_to_rows, rows_to_lines
from factored.plan cimport (
    NARROW, PANEL_LINES, ROWS, WIDE, Averaging, Axis, BlockNotes, Plan, advance, statistic, thread_tile,
)
from factored.update cimport Rectangle, add_weight_squares, clear_sums, multiply_factors, update_flat, update_panel
from factored.weights cimport store_state
from libc.float cimport DBL_MAX
from libc.math cimport sqrt
from libc.string cimport memcpy, memset
from steps.job cimport Job, Operand, Totals
from steps.names cimport GRADIENT
from steps.squares cimport CHUNK, FOLD_COLUMNS, FOLD_ROWS, SUM_COLUMNS, SUM_ROWS, Panel, sum_panel
from tasks cimport ceil_div
from vec cimport LANES, element, first_lanes, load, madd, max_lanes, splat, store, sum_lanes, vec, vmax, vrsqrt

cdef inline float* partials_of(const Plan* plan, Py_ssize_t block) noexcept nogil:
    return plan.partials + block * 2 * plan.pitch


cdef inline Rectangle panel_place(
    const Plan* plan, Py_ssize_t slice, Py_ssize_t first, Py_ssize_t count, bint flat
) noexcept nogil:
    cdef Py_ssize_t rows = plan.job.rows, columns = plan.job.columns
    if plan.layout == WIDE:
        return Rectangle(slice * rows * columns + first, rows, count, columns)
    if not flat:
        return Rectangle((slice * rows + first) * columns, count, columns, columns)
    return Rectangle((slice * rows + first) * columns, 1, count * columns, 0)


cdef inline Panel gradient_panel(
    const Plan* plan, Py_ssize_t slice, Py_ssize_t first, Py_ssize_t count, float* tile
) noexcept nogil:
    cdef Rectangle place = panel_place(plan, slice, first, count, plan.layout == NARROW)
    cdef const Job* job = plan.job
    cdef const Operand* grad = &job.operands[<int>GRADIENT]
    cdef char* data = element(grad.data, grad.dtype, place.start)
    cdef Py_ssize_t next_panel = (count * place.width if plan.layout == ROWS else count) * item_size(grad.dtype)
    if plan.layout != NARROW or job.columns == 1:  # one column already lies like a row
        return Panel(data, grad.dtype, place.height, place.width, place.stride, job.grad_scale, next_panel)
    lines_to_rows(Lines(data, grad.dtype, count, job.columns, tile, plan.panel_lines))
    return Panel(<char*>tile, F32, job.columns, count, plan.panel_lines, job.grad_scale, 0)


cdef inline double sum_state(const Operand* state, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    cdef vec total = splat(0)
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        total += load(state.data, state.dtype, start + i, count - i)
    return sum_lanes(total)


cdef struct OwnSums:
    vec peak, squares, old


cdef inline void weigh(
    Averaging averaging, Axis own, Py_ssize_t line, Py_ssize_t count, const float* sums_at, vec* out, OwnSums* totals,
    bint updating, float scale, bint storing,
) noexcept nogil:
    """The first pass wants each line's reciprocal statistic, and the second its factor."""
    cdef vec sums = load(sums_at, F32, 0, count), old = load(own.state.data, own.state.dtype, line, count)
    cdef vec factor = vrsqrt(advance(averaging, own, line, count, sums, storing))
    if updating:
        out[0] = factor * splat(scale)
    else:
        out[0] = first_lanes(count, factor * factor, splat(0))
        totals[0] = OwnSums(vmax(totals.peak, out[0]), totals.squares + sums, totals.old + old)


cdef inline OwnSums weigh_panel(
    const Plan* plan, Py_ssize_t line, Py_ssize_t count, const float* sums, vec* out, bint updating, float scale
) noexcept nogil:
    cdef Axis own = plan.own, usual = plan.own
    cdef Averaging averaging = plan.averaging
    cdef OwnSums totals = OwnSums(splat(0), splat(0), splat(0))
    cdef bint storing = updating and not plan.measuring
    cdef Py_ssize_t i = 0
    usual.state.dtype = F32
    if own.state.dtype == F32:
        for i from 0 <= i <= count - LANES by LANES:
            weigh(averaging, usual, line + i, LANES, sums + i, &out[i // LANES], &totals, updating, scale, storing)
    while i < count:
        weigh(averaging, own, line + i, count - i, sums + i, &out[i // LANES], &totals, updating, scale, storing)
        i += LANES
    return totals


cdef inline void gather_matrix_block(const void* context, Py_ssize_t block) noexcept nogil:
    cdef const Plan* plan = <Plan*>context
    cdef const Job* job = plan.job
    cdef Py_ssize_t slice = block // plan.slice_blocks, begin = block % plan.slice_blocks * plan.block_lines
    cdef Py_ssize_t end = min(begin + plan.block_lines, plan.lines), first, count, line
    cdef vec* tile = thread_tile(0)
    cdef vec buffer[PANEL_LINES / LANES]
    cdef vec weights[PANEL_LINES / LANES]
    cdef vec peak = splat(0)
    cdef OwnSums sums
    cdef float* partials = partials_of(plan, block)
    cdef float* own_sums
    cdef Totals totals = Totals(0, 0, 0)
    cdef double old_rows = 0
    cdef Panel panel
    memset(partials, 0, 2 * plan.pitch * sizeof(float))
    for first from begin <= first < end by plan.panel_lines:
        count, line = min(plan.panel_lines, end - first), slice * plan.lines + first
        own_sums = plan.own_sums + line if plan.own_sums else <float*>buffer
        panel = gradient_panel(plan, slice, first, count, <float*>tile)
        sum_panel(SUM_ROWS if plan.layout == ROWS else SUM_COLUMNS, &panel, own_sums, NULL, NULL)
        sums = weigh_panel(plan, line, count, own_sums, weights, False, 1)
        peak = vmax(peak, sums.peak)
        totals.grad_squares += sum_lanes(sums.squares)
        old_rows += sum_lanes(sums.old)
        sum_panel(
            FOLD_COLUMNS if plan.layout == ROWS else FOLD_ROWS, &panel, partials, partials + plan.pitch, <float*>weights
        )
        if plan.gathers_param:
            apart(add_weight_squares, plan, panel_place(plan, slice, first, count, plan.flat), &totals.param_squares)
    if plan.layout == WIDE:
        old_rows = sum_state(&plan.shared.state, slice * job.rows, job.rows) if begin == 0 else 0
    plan.totals[block], plan.notes[block] = totals, BlockNotes(0, old_rows, max_lanes(peak), 0, False)


cdef inline double mean_row_share(const Plan* plan, Py_ssize_t slice) noexcept nogil:
    """This shard's part of the mean of a slice's new row statistics, without eps."""
    cdef const Job* job = plan.job
    cdef Py_ssize_t first = slice * plan.slice_blocks, block
    cdef double old = 0, squares = 0, area = job.whole_rows * job.whole_columns
    for block in range(first, first + plan.slice_blocks):
        old += plan.notes[block].old_rows
        squares += plan.totals[block].grad_squares
    return (plan.averaging.keep * old * job.columns + plan.averaging.take * squares) / area


cdef inline void reduce_slice(const void* context, Py_ssize_t slice) noexcept nogil:
    """Adds a slice's partial sums into its first block's, pairwise."""
    cdef const Plan* plan = <Plan*>context
    cdef float* partials = partials_of(plan, slice * plan.slice_blocks)
    cdef Py_ssize_t length = 2 * plan.pitch, gap = 1, block, j
    while gap < plan.slice_blocks:
        for block from 0 <= block < plan.slice_blocks - gap by 2 * gap:
            for j in range(block * length, (block + 1) * length):
                partials[j] += partials[j + gap * length]
        gap *= 2
    if plan.shared.exchanged:
        memcpy(plan.shared.exchanged + slice * plan.shared.length, partials, plan.shared.length * sizeof(float))
    if plan.job.slice_sums:
        plan.job.slice_sums[slice] = mean_row_share(plan, slice)


cdef inline vec shared_statistic(const Plan* plan, Py_ssize_t slice, Py_ssize_t j) noexcept nogil:
    cdef const Axis* axis = &plan.shared
    cdef Py_ssize_t start = slice * axis.length
    cdef const float* sums = axis.exchanged + start if axis.exchanged else partials_of(plan, slice * plan.slice_blocks)
    cdef vec old = load(axis.state.data, axis.state.dtype, start + j, axis.length - j)
    return statistic(plan.averaging, axis, old, load(sums, F32, j, axis.length - j))


cdef inline void combine_slice(const void* context, Py_ssize_t slice) noexcept nogil:
    """Sums the update's squares, and leaves the shared axis's factors in place of the weighted sums."""
    cdef const Plan* plan = <Plan*>context
    cdef Py_ssize_t first = slice * plan.slice_blocks, length = plan.shared.length, block, chunk, j
    cdef float* weighted = partials_of(plan, first) + plan.pitch
    cdef double mean_row = plan.job.slice_sums[slice] if plan.job.slice_sums else mean_row_share(plan, slice)
    cdef float row_scale = sqrt(max(mean_row + <double>plan.averaging.take * plan.averaging.eps, plan.mean_floor))
    cdef vec peak = splat(0), factor, scaled_factor, squares
    cdef double total = 0, own_peak = 0
    for chunk from 0 <= chunk < length by CHUNK:
        squares = splat(0)
        for j from chunk <= j < min(chunk + CHUNK, length) by LANES:
            factor = first_lanes(length - j, vrsqrt(shared_statistic(plan, slice, j)), splat(0))
            scaled_factor = factor * splat(row_scale)
            squares = madd(load(weighted, F32, j, length - j) * scaled_factor, scaled_factor, squares)
            peak = vmax(peak, scaled_factor)
            store(weighted, F32, j, length - j, scaled_factor if plan.layout == WIDE else factor)
        total += sum_lanes(squares)
    for block in range(first, first + plan.slice_blocks):
        own_peak = max(own_peak, plan.notes[block].peak)
    plan.totals[first].update_squares = total
    plan.notes[first].row_scale = row_scale
    # The sum does not separate where the floor binds, misses squares that underflow beside huge factors, and needs
    # whole own lines, which a shard may lack.
    plan.notes[first].inexact = plan.own.exchanged != NULL or not (
        sqrt(own_peak) * max_lanes(peak) <= min(1e18, plan.max_factor) and total <= DBL_MAX
    )


cdef inline void update_short_rows(
    const Plan* plan, Rectangle place, Py_ssize_t count, const vec* row_factors, const float* column_factors,
    Py_ssize_t block,
) noexcept nogil:
    cdef vec* tile = thread_tile(0)
    cdef vec* flat = thread_tile(1)
    cdef Py_ssize_t columns = plan.job.columns, vectors = ceil_div(count, LANES), i, j
    if 3 * columns > LANES:
        multiply_factors(<float*>flat, <float*>row_factors, count, column_factors, columns, 1)
    else:  # a transpose is cheaper than a store for each row
        for j in range(columns):
            for i in range(vectors):
                tile[j * vectors + i] = row_factors[i] * splat(column_factors[j])
        rows_to_lines(Lines(<char*>&flat[0], F32, vectors * LANES, columns, <float*>tile, vectors * LANES))
    update_flat(plan, place, <float*>flat, block)


cdef inline void update_matrix_block(const void* context, Py_ssize_t block) noexcept nogil:
    cdef const Plan* plan = <Plan*>context
    cdef const Job* job = plan.job
    cdef Py_ssize_t slice = block // plan.slice_blocks, begin = block % plan.slice_blocks * plan.block_lines
    cdef Py_ssize_t end = min(begin + plan.block_lines, plan.lines), first, count, line, i
    cdef const float* shared_factors = partials_of(plan, slice * plan.slice_blocks) + plan.pitch
    cdef float scale = 1 if plan.layout == WIDE else plan.notes[slice * plan.slice_blocks].row_scale
    cdef vec* tile = thread_tile(0)
    cdef vec factors[PANEL_LINES / LANES]
    cdef float* own_sums
    cdef Panel panel
    cdef Rectangle place
    clear_sums(plan, block)
    for first from begin <= first < end by plan.panel_lines:
        count, line = min(plan.panel_lines, end - first), slice * plan.lines + first
        own_sums = plan.own_sums + line if plan.own_sums else <float*>factors
        place = panel_place(plan, slice, first, count, plan.flat)
        if not plan.own_sums:
            panel = gradient_panel(plan, slice, first, count, <float*>tile)
            sum_panel(SUM_ROWS if plan.layout == ROWS else SUM_COLUMNS, &panel, own_sums, NULL, NULL)
        weigh_panel(plan, line, count, own_sums, factors, True, scale)
        if plan.flat and job.columns > 1:
            update_short_rows(plan, place, count, factors, shared_factors, block)
        elif plan.layout == ROWS:
            apart(update_panel, plan, place, <float*>factors, shared_factors, block)
        else:
            apart(update_panel, plan, place, shared_factors, <float*>factors, block)
    if begin == 0 and not plan.measuring:
        count = plan.shared.length
        for i from 0 <= i < count by LANES:
            store_state(plan.shared.state, slice * count + i, count - i, shared_statistic(plan, slice, i))
