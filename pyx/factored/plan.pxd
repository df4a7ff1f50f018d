# How an Adafactor job is laid out in blocks and scratch.
#
# A matrix is cut along one axis, its `own`: a block holds whole lines of that axis, and so knows their statistics as
# soon as it has read them. To the statistics of the other, `shared` axis it only contributes.
from factored.tiles cimport TILE
from factored.weights cimport Weights, store_state
from formulas cimport moving_average
from steps.blocks cimport BLOCK, clamp, reserve, round_up
from steps.job cimport MAX_LINE, Job, Operand, Totals
from steps.names cimport EXP_AVG_SQ, EXP_AVG_SQ_COL, EXP_AVG_SQ_ROW
from tasks cimport ceil_div
from vec cimport LANES, load, madd, splat, vec, vmax

cdef enum:
    VECTOR  # unfactored
    SINGLES  # slices of one element
    TINY  # many small slices, one to a lane
    LINES  # many slices of one row or one column
    SMALL  # many slices that each fit a tile
    ROWS  # own axis: rows
    NARROW  # own axis: rows, transposed because they are too short to fill a vector
    WIDE  # own axis: columns

cdef enum:
    PANEL_LINES = 1024  # at most
    PANEL = 32768 << (LANES > 8)  # elements. Two must fit a core's own cache, which is larger beside AVX-512.
    NARROW_COLUMNS = 2 * LANES  # fewer than this
    SCRATCH_BUDGET = 1 << 20  # floats, for the own sums and for each of the two partial sums


cdef extern from *:
    const float FLOOR "1e-30f"  # MindSpore's floor on the statistics


cdef struct Axis:
    Operand state
    Py_ssize_t length
    float share  # of a sum along the other axis, to make it a mean
    float floor
    float* exchanged  # sums that other shards add to, or NULL


cdef struct Averaging:
    float keep, take, eps


cdef struct BlockNotes:
    double new_squares  # of the weights after the step
    double old_rows  # the sum of the row statistics before the step
    float peak  # the greatest reciprocal of an own statistic
    float own_scale  # in a slice's first block: the root of the mean row statistic, unless the shared factors have it
    bint inexact  # in a slice's first block: see `combine_slice`


cdef struct Plan:
    Job* job
    int layout
    Axis own, shared
    bint own_is_rows  # in the algorithm's sense, whose rows' mean scales the update
    Py_ssize_t interleaved  # matrices in a slice; see interleaved.pxd
    float* row_scales  # where there are several: for each slice, `scales_pitch` places
    Py_ssize_t scales_pitch
    Averaging averaging
    # `lines` counts along the own axis, or slices in the layouts that have none.
    Py_ssize_t lines, panel_lines, block_lines, slice_blocks, blocks
    bint flat  # rows so short that they are updated as one run, with a factor for each element
    Py_ssize_t scratch_floats
    Totals* totals  # for each block
    BlockNotes* notes  # for each block
    float* partials  # for each block, `pitch` plain sums along the shared axis and `pitch` weighted ones
    Py_ssize_t pitch
    float* own_sums  # NULL where they would take much memory or save little work, and are computed again
    bint gathers_param  # the first pass sums the weights' squares
    bint sums_old, sums_new  # the second does, before and after its update
    bint measuring  # the second pass only sums the update's squares
    float mean_floor  # on the mean of the row statistics
    float max_factor  # finite, so that a zero gradient gives a zero update even where a statistic is 0
    float unit  # updates are scaled by this before they are squared
    Weights weights
    float rate


cdef inline int choose_layout(const Job* job) noexcept nogil:
    cdef Py_ssize_t rows = job.rows, columns = job.columns
    if not job.factored:
        return VECTOR
    if job.between * job.inner > 1:
        return ROWS
    if job.abreast:
        return TINY
    if rows == 0 or columns == 0:  # an empty shard still keeps the other axis's statistics
        return ROWS if rows == 0 else WIDE
    if job.slices >= 4 and not job.slice_sums and not job.transposed:
        if rows * columns == 1:
            return SINGLES
        if min(rows, columns) == 1 and 12 <= rows * columns <= TILE // 2:
            return LINES
        if rows * columns <= MAX_LINE and (rows < 8 or 2 * columns <= LANES):
            return TINY
        if rows * columns <= TILE // 2 and rows >= 4 and 2 * columns > LANES:
            return SMALL
    if columns < NARROW_COLUMNS and rows >= 2 * max(columns, <Py_ssize_t>LANES):
        return NARROW
    if (rows < 16 and columns >= 64) or (rows <= 128 and columns >= 8192) or (rows <= 512 and columns >= 65536):
        return WIDE
    return ROWS


cdef inline void cut_matrix(Plan* plan) noexcept nogil:
    cdef Py_ssize_t across = max(plan.shared.length, 1), lines = plan.own.length // plan.interleaved, block_lines
    plan.lines, plan.pitch, plan.flat = lines, plan.shared.length, plan.layout == NARROW
    if plan.layout == ROWS:
        plan.pitch = round_up(plan.shared.length, LANES)
        plan.panel_lines = max(min(TILE // across, 256) // 16 * 16, clamp(PANEL // across // 4 * 4, 4, 16))
        plan.flat = 1 < across < TILE // 16 and across % LANES and plan.interleaved == 1
        if plan.interleaved > 1:  # each line's own statistics must fit their buffers
            plan.panel_lines = min(plan.panel_lines, PANEL_LINES // plan.interleaved)
        if plan.job.inner > 1:
            plan.panel_lines = min(plan.panel_lines, 3 * TILE // (plan.job.between * (plan.job.inner + LANES)))
        # Tall enough that the partial sums are little traffic, yet short enough that they are accurate.
        block_lines = max(BLOCK // across, clamp(lines // 32, 64, 256))
        block_lines = max(block_lines, lines * across // SCRATCH_BUDGET)
        block_lines = min(block_lines, 256 * plan.panel_lines)
    else:
        plan.panel_lines = clamp(round_up(BLOCK // across, 64), 256, PANEL_LINES)
        if plan.layout == NARROW:
            plan.panel_lines = min(TILE // across // 64 * 64, <Py_ssize_t>PANEL_LINES)
        block_lines = 2 * BLOCK // across
    plan.slice_blocks = max(ceil_div(lines, max(block_lines, plan.panel_lines)), 1)
    plan.block_lines = round_up(ceil_div(lines, plan.slice_blocks), plan.panel_lines)
    plan.slice_blocks = ceil_div(lines, plan.block_lines) if lines else 1
    plan.blocks = plan.slice_blocks * plan.job.slices


cdef inline void cut_slices(Plan* plan) noexcept nogil:
    cdef Py_ssize_t area = plan.job.rows * plan.job.columns
    plan.lines, plan.pitch, plan.slice_blocks = plan.job.slices, 0, 1
    plan.panel_lines = TILE // 2 // area
    if plan.layout < LINES:
        if plan.layout == TINY:  # so that a panel, its state and their transposes fit the first-level cache
            plan.panel_lines = round_up(plan.panel_lines * 2 // 3, 16)
        plan.panel_lines = clamp(plan.panel_lines // 16 * 16, 16, PANEL_LINES)
    plan.block_lines = round_up(BLOCK // 2 // area, plan.panel_lines)
    plan.blocks = ceil_div(plan.lines, plan.block_lines)


cdef inline Axis axis_of(const Job* job, bint is_rows, Py_ssize_t length, double other_length) noexcept nogil:
    if is_rows:
        return Axis(job.operands[<int>EXP_AVG_SQ_ROW], length, 1 / other_length, 0, job.row_sums)
    return Axis(job.operands[<int>EXP_AVG_SQ_COL], length, 1 / other_length, FLOOR, job.column_sums)


cdef inline void make_plan(Plan* plan, Job* job, float* scratch) noexcept nogil:
    cdef Py_ssize_t used = 0, interleaved = job.between * job.inner
    cdef Axis rows = axis_of(job, not job.transposed, job.rows * interleaved, job.whole_columns)
    cdef Axis columns = axis_of(job, job.transposed, job.columns * interleaved, job.whole_rows)
    plan.job, plan.layout, plan.interleaved = job, choose_layout(job), interleaved
    plan.own, plan.shared = (columns, rows) if plan.layout == WIDE else (rows, columns)
    plan.own_is_rows = (plan.layout == WIDE) == job.transposed
    if plan.layout == VECTOR:
        plan.own = Axis(job.operands[<int>EXP_AVG_SQ], 1, 1, FLOOR, NULL)
    if plan.layout >= ROWS:
        cut_matrix(plan)
    else:
        cut_slices(plan)
    plan.totals = <Totals*>reserve(scratch, &used, plan.blocks * sizeof(Totals) // 4)
    plan.notes = <BlockNotes*>reserve(scratch, &used, plan.blocks * sizeof(BlockNotes) // 4)
    plan.partials = reserve(scratch, &used, plan.blocks * 2 * plan.pitch)
    plan.own_sums = plan.own.exchanged
    if interleaved > 1 or (plan.pitch > 2 and not plan.own_sums and job.slices * plan.lines <= SCRATCH_BUDGET):
        plan.own_sums = reserve(scratch, &used, job.slices * plan.own.length)
    if interleaved > 1:
        plan.scales_pitch = max(plan.own.length * plan.own_is_rows, plan.shared.length) + job.inner + LANES
        plan.row_scales = reserve(scratch, &used, job.slices * plan.scales_pitch)
    plan.scratch_floats = used


cdef inline vec statistic(Averaging averaging, const Axis* axis, vec old, vec sums) noexcept nogil:
    cdef vec mean = madd(sums, splat(axis.share), splat(averaging.eps))
    return vmax(splat(axis.floor), moving_average(old, mean, splat(averaging.keep), splat(averaging.take)))


cdef inline vec advance(
    Averaging averaging, Axis axis, Py_ssize_t index, Py_ssize_t count, vec sums, bint applying
) noexcept nogil:
    """The new statistics, which are stored when applying."""
    cdef vec new = statistic(averaging, &axis, load(axis.state.data, axis.state.dtype, index, count), sums)
    if applying:
        store_state(axis.state, index, count, new)
    return new
