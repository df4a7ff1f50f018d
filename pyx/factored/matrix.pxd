# Adafactor on slices that are large enough to be worked on one at a time.
#
# With new statistics R (rows) and C (columns), the update's sum of squares separates:
#     sum(u^2) = mean(R) * sum_j (w_j / C_j),  where  w_j = sum_i g_ij^2 / R_i,
# and likewise with the axes exchanged. So the first pass gathers w beside the plain sums, and no update is ever stored.
from apart cimport apart
from dtype cimport F32, item_size
from factored.interleaved cimport factors_in_turns, fold_lines, spread_row_scales, sum_lines
from factored.lines cimport Lines, lines_to_rows, rows_to_lines
from factored.plan cimport NARROW, PANEL_LINES, ROWS, WIDE, Averaging, Axis, BlockNotes, Plan, advance, statistic
from factored.tiles cimport thread_tile
from factored.update cimport (
    Factors, Rectangle, add_weight_squares, clear_sums, multiply_factors, outer_product, update_flat, update_panel,
)
from factored.weights cimport store_state
from libc.float cimport DBL_MAX
from libc.math cimport sqrt
from libc.string cimport memcpy, memset
from steps.job cimport Job, Operand, Totals
from steps.names cimport GRADIENT
from steps.squares cimport CHUNK, FOLD_ROWS, SUM_COLUMNS, Panel, put, sum_panel
from tasks cimport Range, ceil_div, nth_range
from vec cimport LANES, element, first_lanes, load, madd, max_lanes, splat, store, sum_lanes, vec, vmax, vrsqrt

cdef enum:
    REDUCED_AT_ONCE = 512  # floats of each block's partial sums


cdef inline float* partials_of(const Plan* plan, Py_ssize_t block) noexcept nogil:
    return plan.partials + block * 2 * plan.pitch


cdef inline Rectangle panel_place(
    const Plan* plan, Py_ssize_t slice, Py_ssize_t first, Py_ssize_t count, bint flat
) noexcept nogil:
    cdef Py_ssize_t rows = plan.job.rows, columns = plan.job.columns
    if plan.layout == WIDE:
        return Rectangle(slice * rows * columns + first, rows, count, columns)
    if not flat:
        columns *= plan.job.inner
        return Rectangle((slice * rows + first) * plan.shared.length, count * plan.job.between, columns, columns)
    return Rectangle((slice * rows + first) * columns, 1, count * columns, 0)


cdef inline Panel gradient_panel(
    const Plan* plan, Py_ssize_t slice, Py_ssize_t first, Py_ssize_t count, float* tile
) noexcept nogil:
    cdef Rectangle place = panel_place(plan, slice, first, count, plan.layout == NARROW)
    cdef const Job* job = plan.job
    cdef const Operand* grad = &job.operands[<int>GRADIENT]
    cdef char* data = element(grad.data, grad.dtype, place.start)
    cdef Py_ssize_t next_panel = (place.height * place.width if plan.layout == ROWS else count) * item_size(grad.dtype)
    if plan.layout != NARROW or job.columns == 1:  # one column already lies like a row
        return Panel(data, grad.dtype, place.height, place.width, place.stride, job.grad_scale, next_panel)
    lines_to_rows(Lines(data, grad.dtype, count, job.columns, tile, plan.panel_lines, 0))
    return Panel(<char*>tile, F32, job.columns, count, plan.panel_lines, job.grad_scale, 0)


cdef inline double sum_state(const Operand* state, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    cdef double total = 0
    cdef vec part
    cdef Py_ssize_t chunk, i
    for chunk from 0 <= chunk < count by CHUNK:
        part = splat(0)
        for i from chunk <= i < min(chunk + CHUNK, count) by LANES:
            part += load(state.data, state.dtype, start + i, count - i)
        total += sum_lanes(part)
    return total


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


cdef inline void sum_own_lines(const Plan* plan, const Panel* panel, float* sums) noexcept nogil:
    if plan.layout == ROWS:
        sum_lines(plan.job, panel, sums)
    else:
        sum_panel(SUM_COLUMNS, panel, sums, NULL, NULL)


cdef inline void gather_matrix_block(const void* context, Py_ssize_t block) noexcept nogil:
    cdef const Plan* plan = <Plan*>context
    cdef Py_ssize_t slice = block // plan.slice_blocks, begin = block % plan.slice_blocks * plan.block_lines
    cdef Py_ssize_t end = min(begin + plan.block_lines, plan.lines), first, count, line
    cdef vec* tile = thread_tile(0)
    cdef vec buffer[PANEL_LINES / LANES]
    cdef vec weights[PANEL_LINES / LANES + 1]
    cdef vec peak = splat(0)
    cdef OwnSums sums
    cdef float* partials = partials_of(plan, block)
    cdef float* own_sums
    cdef Totals totals = Totals(0, 0, 0)
    cdef double old_rows = 0
    cdef Panel panel
    memset(partials, 0, 2 * plan.pitch * sizeof(float))
    for first from begin <= first < end by plan.panel_lines:
        count, line = min(plan.panel_lines, end - first), (slice * plan.lines + first) * plan.interleaved
        own_sums = plan.own_sums + line if plan.own_sums else <float*>buffer
        panel = gradient_panel(plan, slice, first, count, <float*>tile)
        sum_own_lines(plan, &panel, own_sums)
        sums = weigh_panel(plan, line, count * plan.interleaved, own_sums, weights, False, 1)
        peak = vmax(peak, sums.peak)
        totals.grad_squares += sum_lanes(sums.squares)
        old_rows += sum_lanes(sums.old)
        if plan.layout == ROWS:
            fold_lines(plan, &panel, count, partials, <float*>weights)
        else:
            sum_panel(FOLD_ROWS, &panel, partials, partials + plan.pitch, <float*>weights)
        if plan.gathers_param:
            apart(add_weight_squares, plan, panel_place(plan, slice, first, count, plan.flat), &totals.param_squares)
    if not plan.own_is_rows:
        old_rows = sum_state(&plan.shared.state, slice * plan.shared.length, plan.shared.length) if begin == 0 else 0
    plan.totals[block], plan.notes[block] = totals, BlockNotes(0, old_rows, max_lanes(peak), 0, False)


cdef inline double mean_row_share(const Plan* plan, Py_ssize_t slice) noexcept nogil:
    """This shard's part of the mean of a slice's new row statistics, without eps."""
    cdef const Job* job = plan.job
    cdef Py_ssize_t first = slice * plan.slice_blocks, block
    cdef double old = 0, squares = 0, area = job.whole_rows * job.whole_columns
    for block in range(first, first + plan.slice_blocks):
        old += plan.notes[block].old_rows
        squares += plan.totals[block].grad_squares
    old *= job.rows if job.transposed else job.columns
    return (plan.averaging.keep * old + plan.averaging.take * squares) / area


cdef inline Py_ssize_t reductions_in_a_slice(const Plan* plan) noexcept nogil:
    return ceil_div(2 * plan.pitch, REDUCED_AT_ONCE)


cdef inline void reduce_partials(const void* context, Py_ssize_t task) noexcept nogil:
    """Adds a range of a slice's partial sums into its first block's, pairwise."""
    cdef const Plan* plan = <Plan*>context
    cdef Py_ssize_t length = 2 * plan.pitch, each = reductions_in_a_slice(plan), block, gap, j
    cdef Range part = nth_range(task % each, REDUCED_AT_ONCE, length)
    cdef float* partials = partials_of(plan, task // each * plan.slice_blocks)
    cdef float* sums
    # From the last block down, so that both halves of a pair are complete, and still in the cache.
    for block from plan.slice_blocks > block >= 0:
        sums, gap = partials + block * length, 1
        while not block & gap and block + gap < plan.slice_blocks:
            for j from part.start <= j < part.stop by LANES:
                put(sums, j, part.stop - j, load(sums, F32, gap * length + j, part.stop - j), True)
            gap *= 2


cdef inline void export_sums(const Plan* plan, Py_ssize_t slice) noexcept nogil:
    """Leaves what other shards add to."""
    cdef const float* partials = partials_of(plan, slice * plan.slice_blocks)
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


cdef inline const float* interleaved_row_scales(const Plan* plan, Py_ssize_t slice) noexcept nogil:
    cdef float* values = plan.row_scales + slice * plan.scales_pitch
    cdef Py_ssize_t length = plan.own.length if plan.own_is_rows else plan.shared.length, j
    cdef vec new
    for j from 0 <= j < length by LANES:
        if plan.own_is_rows:
            new = load(plan.own_sums, F32, slice * length + j, length - j)
            new = advance(plan.averaging, plan.own, slice * length + j, length - j, new, False)
        else:
            new = shared_statistic(plan, slice, j)
        store(values, F32, j, LANES, new)
    store(values, F32, length, LANES, splat(0))
    spread_row_scales(plan, values)
    return values


cdef inline void combine_slice(const void* context, Py_ssize_t slice) noexcept nogil:
    """Sums the update's squares, and leaves the shared axis's factors in place of the weighted sums."""
    cdef const Plan* plan = <Plan*>context
    cdef Py_ssize_t first = slice * plan.slice_blocks, length = plan.shared.length, block, chunk, j
    cdef float* weighted = partials_of(plan, first) + plan.pitch
    cdef double mean_row = plan.job.slice_sums[slice] if plan.job.slice_sums else mean_row_share(plan, slice)
    cdef float row_scale = sqrt(max(mean_row + <double>plan.averaging.take * plan.averaging.eps, plan.mean_floor))
    cdef const float* row_scales = interleaved_row_scales(plan, slice) if plan.interleaved > 1 else NULL
    cdef bint scales_own = plan.own_is_rows and not row_scales
    cdef vec peak = splat(0), factor_squares = splat(0), factor, scaled_factor, squares
    cdef double total = 0, own_peak = 0
    for chunk from 0 <= chunk < length by CHUNK:
        squares = splat(0)
        for j from chunk <= j < min(chunk + CHUNK, length) by LANES:
            factor = first_lanes(length - j, vrsqrt(shared_statistic(plan, slice, j)), splat(0))
            scaled_factor = factor * (load(row_scales, F32, j, length - j) if row_scales else splat(row_scale))
            squares = madd(load(weighted, F32, j, length - j) * scaled_factor, scaled_factor, squares)
            peak, factor_squares = vmax(peak, scaled_factor), madd(scaled_factor, scaled_factor, factor_squares)
            store(weighted, F32, j, length - j, factor if scales_own else scaled_factor)
        total += sum_lanes(squares)
    for block in range(first, first + plan.slice_blocks):
        own_peak = max(own_peak, plan.notes[block].peak)
    plan.totals[first].update_squares = total
    plan.notes[first].own_scale = row_scale if scales_own else 1
    # The sum does not separate where the floor binds, and needs whole own lines, which a shard may lack. It misses
    # squares below 1e-38, which count only beside huge factors.
    plan.notes[first].inexact = plan.own.exchanged != NULL or not (
        sqrt(own_peak) * max_lanes(peak) <= plan.max_factor and own_peak * sum_lanes(factor_squares) <= 1e33 * length
        and total <= DBL_MAX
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
        rows_to_lines(Lines(<char*>&flat[0], F32, vectors * LANES, columns, <float*>tile, vectors * LANES, 0))
    update_flat(plan, place, <float*>flat, block)


cdef inline void update_matrix_block(const void* context, Py_ssize_t block) noexcept nogil:
    cdef const Plan* plan = <Plan*>context
    cdef const Job* job = plan.job
    cdef Py_ssize_t slice = block // plan.slice_blocks, begin = block % plan.slice_blocks * plan.block_lines
    cdef Py_ssize_t end = min(begin + plan.block_lines, plan.lines), first, count, line, i
    cdef const float* shared_factors = partials_of(plan, slice * plan.slice_blocks) + plan.pitch
    cdef float scale = plan.notes[slice * plan.slice_blocks].own_scale
    cdef vec* tile = thread_tile(0)
    cdef vec factors[PANEL_LINES / LANES + 1]
    cdef float* own_sums
    cdef Panel panel
    cdef Rectangle place
    cdef Factors product
    clear_sums(plan, block)
    for first from begin <= first < end by plan.panel_lines:
        count, line = min(plan.panel_lines, end - first), (slice * plan.lines + first) * plan.interleaved
        own_sums = plan.own_sums + line if plan.own_sums else <float*>factors
        place = panel_place(plan, slice, first, count, plan.flat)
        if not plan.own_sums:
            panel = gradient_panel(plan, slice, first, count, <float*>tile)
            sum_own_lines(plan, &panel, own_sums)
        weigh_panel(plan, line, count * plan.interleaved, own_sums, factors, True, scale)
        if plan.flat and job.columns > 1:
            update_short_rows(plan, place, count, factors, shared_factors, block)
            continue
        product = outer_product(shared_factors, <float*>factors)
        if plan.layout == ROWS:
            product = factors_in_turns(job, <float*>factors, count)
            product.columns = shared_factors
        product.capped = plan.notes[slice * plan.slice_blocks].inexact
        apart(update_panel, plan, place, &product, block)
    if begin == 0 and not plan.measuring:
        count = plan.shared.length
        for i from 0 <= i < count by LANES:
            store_state(plan.shared.state, slice * count + i, count - i, shared_statistic(plan, slice, i))
