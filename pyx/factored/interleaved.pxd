# Adafactor on slices that are interleaved in memory, as a convolution's are when its channels are factored.
#
# The axes lie as (slices, rows, between, columns, inner). A row of that matrix is `between` lines, each of which has
# `inner` own statistics that take turns. Each position in the row has a shared statistic, as in any matrix.
from dtype cimport F32
from factored.plan cimport Plan
from factored.tiles cimport thread_tile
from factored.update cimport Factors
from libc.math cimport sqrtf
from steps.job cimport Job
from steps.squares cimport FOLD_COLUMNS, FOLD_IN_TURNS, SUM_IN_TURNS, SUM_ROWS, Panel, Sums, add_turns, sum_panel_into
from vec cimport LANES, element, load, store


cdef inline void repeat(float* out, Py_ssize_t length, const float* values, Py_ssize_t period) noexcept nogil:
    """Fills `length` places, and spills up to a period and a vector past them. It reads whole vectors."""
    cdef Py_ssize_t start, i
    if period <= LANES:
        for start from 0 <= start < length by period:
            store(out, F32, start, LANES, load(values, F32, 0, LANES))
        return
    for start from 0 <= start < length by period:
        for i from 0 <= i < min(period, length - start) by LANES:
            store(out, F32, start + i, LANES, load(values, F32, i, LANES))


cdef inline Factors factors_in_turns(const Job* job, const float* own, Py_ssize_t count) noexcept nogil:
    """Repeats each line's values, so that one load finds a vector of them from any turn on."""
    cdef Factors factors = Factors(own, NULL, job.inner, 1, job.between, True)
    cdef float* repeated = <float*>thread_tile(1)  # and the next three
    cdef Py_ssize_t line
    if job.inner > 1:
        factors.rows, factors.row_pitch = repeated, job.inner + LANES
        for line in range(count * job.between):
            repeat(repeated + line * factors.row_pitch, factors.row_pitch, own + line * job.inner, job.inner)
    return factors


cdef inline void sum_lines(const Job* job, const Panel* lines, float* own_sums) noexcept nogil:
    cdef Sums sums = Sums(own_sums, <float*>thread_tile(1), NULL, 0, job.inner)
    sum_panel_into(SUM_IN_TURNS if job.inner > 1 else SUM_ROWS, lines, &sums)


cdef inline void fold_lines(
    const Plan* plan, const Panel* lines, Py_ssize_t rows, float* partials, const float* weights
) noexcept nogil:
    cdef const Job* job = plan.job
    cdef Panel panel = lines[0]
    panel.height, panel.stride = rows, plan.shared.length
    cdef Factors turns = factors_in_turns(job, weights, panel.height)
    cdef Sums sums = Sums(partials, partials + plan.pitch, turns.rows, turns.row_pitch * job.between, job.inner)
    for _ in range(job.between):
        sum_panel_into(FOLD_IN_TURNS if job.inner > 1 else FOLD_COLUMNS, &panel, &sums)
        panel.data = element(panel.data, panel.dtype, panel.width)
        sums.plain, sums.weighted = sums.plain + panel.width, sums.weighted + panel.width
        sums.weights += turns.row_pitch


cdef inline void spread_row_scales(const Plan* plan, float* values) noexcept nogil:
    """Takes a slice's new row statistics, and leaves for each shared statistic the root of its own matrix's mean."""
    cdef const Job* job = plan.job
    cdef Py_ssize_t width = job.columns * job.inner, line, i
    cdef float* scales = <float*>thread_tile(0)
    cdef float share = plan.shared.share if plan.own_is_rows else plan.own.share
    if plan.own_is_rows:
        add_turns(scales, values, plan.interleaved, job.rows)
    else:
        for line in range(job.between):
            add_turns(scales + line * job.inner, values + line * width, job.inner, job.columns)
    for i in range(plan.interleaved):
        scales[i] = sqrtf(max(scales[i] * share, plan.mean_floor))
    for line in range(job.between):
        if job.inner > 1:
            repeat(values + line * width, width, scales + line * job.inner, job.inner)
        else:
            for i in range(width):
                values[line * width + i] = scales[line]
