# With n = (x - mean) * scale and h = dy * gamma:  dx = scale * (h - mean(h) - n * mean(h * n)).
#
# For the sums of dy * n and dy, x is a matrix of lines, each one period long. A task takes a block of lines and a range
# of their columns, and adds into its own part of the partial sums.
from apart cimport apart
from drivers.layer_norm_forward cimport Forward, Scaling, measure_long_row, moments_apart, scaling_for
from drivers.layer_norm_rows cimport (
    GROUP_ROWS, LEAST_PER_THREAD, LINE, LONG_SPAN, SEGMENT, Shape, Span, Sums, first_span, next_span, nth_segment,
    whole_lines, write,
)
from dtype cimport BF16, F16, F32, item_size
from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport sqrtf
from libc.string cimport memset
from output cimport finish_streaming
from tasks cimport Range, ceil_div, nth_range, run_tasks, threads_worth_using
from vec cimport LANES, element, first_lanes, load, madd, prefetch, splat, store, sum_lanes, vec

cdef enum:
    LEAST_BLOCK_LINES = 32
    MOST_BLOCK_LINES = 256  # added in float32
    BLOCK_ELEMENTS = 1 << 17
    FEW_BLOCKS = 8
    MANY_BLOCKS = 64
    COMBINED_COLUMNS = 128
    LINE_FLOATS = 16

cdef struct Projection:  # the two means above, or a segment's share of them
    float offset, slope

cdef struct Backward:
    Shape shape
    const char* dy
    const char* x
    const char* gamma
    const float* mean
    const float* variance
    char* dx
    char* dgamma
    char* dbeta
    double epsilon
    Scaling* rescaled  # of each row, if any was measured again; the others' boost is 0
    bint streams
    Py_ssize_t ahead  # elements from a load to the prefetch beside it
    Py_ssize_t parameters, lines, block_lines, blocks, tile_columns, column_tiles
    bint one_block
    float* partial  # (blocks, 2, padded)
    Py_ssize_t padded
    Projection* projections  # of each segment, and then each row, if tasks share rows

cdef struct Row:
    vec boost, mean, scale, offset, slope

cdef struct Terms:
    vec dy, h, n


cdef inline Terms terms_at(
    const Backward* job, int dtype, int gamma_dtype, Row row, Span span, Py_ssize_t i, Py_ssize_t count
) noexcept nogil:
    """Lanes past `count` are 0."""
    cdef vec dy = load(job.dy, dtype, span.start + i, count)
    cdef vec centred = load(job.x, dtype, span.start + i, count) * row.boost - row.mean
    cdef vec n = first_lanes(count, centred * row.scale, splat(0))
    return Terms(dy, dy * load(job.gamma, gamma_dtype, span.parameter + i, count), n)


cdef inline Sums add_terms(Sums sums, Terms terms) noexcept nogil:
    return Sums(sums.plain + terms.h, madd(terms.h, terms.n, sums.products))


cdef inline Sums project_span(
    const Backward* job, int dtype, int gamma_dtype, Row row, Span span, Sums a
) noexcept nogil:
    cdef Sums b = Sums(splat(0), splat(0))
    cdef Py_ssize_t i = 0
    if span.length >= 2 * LANES:
        for i from 0 <= i <= span.length - 2 * LANES by 2 * LANES:
            a = add_terms(a, terms_at(job, dtype, gamma_dtype, row, span, i, LANES))
            b = add_terms(b, terms_at(job, dtype, gamma_dtype, row, span, i + LANES, LANES))
        a = Sums(a.plain + b.plain, a.products + b.products)
    while i < span.length:
        a = add_terms(a, terms_at(job, dtype, gamma_dtype, row, span, i, span.length - i))
        i += LANES
    return a


cdef inline void differentiate_vector(
    const Backward* job, int dtype, int gamma_dtype, Row row, Span span, float* partial, Py_ssize_t i, Py_ssize_t count,
    bint streams,
) noexcept nogil:
    cdef Terms terms = terms_at(job, dtype, gamma_dtype, row, span, i, count)
    cdef vec dx = madd(terms.n, row.slope, madd(terms.h, row.scale, row.offset)) * row.boost
    write(job.dx, dtype, span.start + i, count, dx, streams)
    # Where padding follows, whole vectors are stored: the next row cannot load a partial store until it retires.
    if span.parameter + i + count == job.shape.period:
        count = LANES
    i += span.parameter
    store(partial, F32, i, count, madd(terms.dy, terms.n, load(partial, F32, i, count)))
    store(partial, F32, job.padded + i, count, terms.dy + load(partial, F32, job.padded + i, count))


cdef inline void differentiate_span(
    const Backward* job, int dtype, int gamma_dtype, Row row, Span span, float* partial
) noexcept nogil:
    cdef Range body = whole_lines(job.dx, dtype, span)
    cdef Py_ssize_t i
    for i from 0 <= i < body.start by LANES:
        differentiate_vector(job, dtype, gamma_dtype, row, span, partial, i, body.start - i, False)
    for i from body.start <= i < body.stop by LANES:
        if job.streams:  # prefetching slows arrays that are in the cache
            prefetch(element(job.x, dtype, span.start + i + job.ahead))
            prefetch(element(job.dy, dtype, span.start + i + job.ahead))
        differentiate_vector(job, dtype, gamma_dtype, row, span, partial, i, LANES, job.streams)
    for i from body.stop <= i < span.length by LANES:
        differentiate_vector(job, dtype, gamma_dtype, row, span, partial, i, span.length - i, False)


cdef inline void sweep_as(
    const Backward* shared, int dtype, int gamma_dtype, Range elements, Projection* projections, float* partial,
    const Scaling* rescaled,
) noexcept nogil:
    cdef Backward job = shared[0]  # a copy, which the compiler knows that no store changes
    cdef Py_ssize_t first = elements.start // job.shape.width, i
    cdef float scales[GROUP_ROWS]
    cdef float share = 1.0 / job.shape.width
    cdef Sums sums = Sums(splat(0), splat(0))
    cdef Scaling scaling
    cdef Row row
    for i in range(ceil_div(elements.stop, job.shape.width) - first):
        scales[i] = 1 / sqrtf(job.variance[first + i] + <float>job.epsilon)
    cdef Span span = first_span(&job.shape, elements.start, elements.stop)
    while span.length:
        scaling = Scaling(1, job.mean[first + span.row], scales[span.row], 0)
        if rescaled and rescaled[first + span.row].boost:
            scaling = rescaled[first + span.row]
        row.boost, row.mean, row.scale = splat(scaling.boost), splat(scaling.shift), splat(scaling.scale)
        if partial:
            row.offset = splat(-projections[span.row].offset) * row.scale
            row.slope = splat(-projections[span.row].slope) * row.scale
            differentiate_span(&job, dtype, gamma_dtype, row, span, partial)
        else:
            sums = project_span(&job, dtype, gamma_dtype, row, span, sums)
            if span.column + span.length == job.shape.width or span.start + span.length == elements.stop:
                projections[span.row] = Projection(sum_lanes(sums.plain) * share, sum_lanes(sums.products) * share)
                sums = Sums(splat(0), splat(0))
        span = next_span(&job.shape, span, elements.stop)


cdef inline void sweep(const Backward* job, Range elements, Projection* projections, float* partial) noexcept nogil:
    """Over at most a group of rows: finds their projections or, given partial sums, uses them to write dx."""
    if job.rescaled:  # the other loops lose their boost of 1 as they are compiled
        sweep_as(job, job.shape.dtype, job.shape.gamma_dtype, elements, projections, partial, job.rescaled)
    elif job.shape.dtype == F32:
        sweep_as(job, F32, F32, elements, projections, partial, NULL)
    elif job.shape.gamma_dtype == F16:
        sweep_as(job, F16, F16, elements, projections, partial, NULL)
    elif job.shape.gamma_dtype == BF16:
        sweep_as(job, BF16, BF16, elements, projections, partial, NULL)
    elif job.shape.dtype == F16:
        sweep_as(job, F16, F32, elements, projections, partial, NULL)
    else:
        sweep_as(job, BF16, F32, elements, projections, partial, NULL)


cdef inline void project_long_row(const Backward* job, Py_ssize_t row, Projection* out) noexcept nogil:
    cdef double offset = 0, slope = 0
    cdef Projection part
    cdef Py_ssize_t index
    for index in range(job.shape.segments):
        if job.projections:
            part = job.projections[row * job.shape.segments + index]
        else:
            apart(sweep, job, nth_segment(&job.shape, row, index), &part, NULL)
        offset += part.offset
        slope += part.slope
    out[0] = Projection(<float>offset, <float>slope)


cdef inline void differentiate(const Backward* job, Range elements, float* partial) noexcept nogil:
    cdef Projection projections[GROUP_ROWS]
    cdef Py_ssize_t row
    cdef Range group
    while elements.start < elements.stop:
        row = elements.start // job.shape.width
        group = Range(elements.start, min(elements.stop, (row + job.shape.group) * job.shape.width))
        if job.projections:
            apart(sweep, job, group, job.projections + job.shape.rows * job.shape.segments + row, partial)
        else:
            if job.shape.segments == 1:
                apart(sweep, job, group, projections, NULL)
            else:
                project_long_row(job, row, projections)
            apart(sweep, job, group, projections, partial)
        elements.start = group.stop


cdef inline float* in_step_with_dx(const Backward* job, void* memory) noexcept nogil:
    """The address within a cache line of `memory` at which partial sums cross lines where dx's first row does."""
    cdef size_t lead = <size_t>job.dx // item_size(job.shape.dtype) * sizeof(float) if job.padded > LONG_SPAN else 0
    return <float*>(<char*>memory + (lead - <size_t>memory) % LINE)


cdef inline void differentiate_tile(
    const Backward* job, Py_ssize_t block, Range columns, float* partial
) noexcept nogil:
    cdef Py_ssize_t period = job.shape.period, line
    cdef Range lines = nth_range(block, job.block_lines, job.lines)
    cdef size_t cleared = sizeof(float) * (columns.stop - columns.start + (LANES if columns.stop == period else 0))
    memset(partial + columns.start, 0, cleared)
    memset(partial + job.padded + columns.start, 0, cleared)
    if job.column_tiles == 1:
        apart(differentiate, job, Range(lines.start * period, lines.stop * period), partial)
    else:
        for line in range(lines.start, lines.stop):
            apart(differentiate, job, Range(line * period + columns.start, line * period + columns.stop), partial)
    if job.streams:
        finish_streaming()


cdef inline void tile_task(const void* shared, Py_ssize_t index) noexcept nogil:
    cdef const Backward* job = <const Backward*>shared
    cdef Py_ssize_t block = index // job.column_tiles
    cdef Range columns = nth_range(index % job.column_tiles, job.tile_columns, job.shape.period)
    differentiate_tile(job, block, columns, job.partial + 2 * block * job.padded)


cdef inline void only_block_task(const void* shared, Py_ssize_t index) noexcept nogil:
    """With one block the sums are final. They stay on the stack, as for a few long rows they would outweigh x."""
    cdef Backward job = (<const Backward*>shared)[0]
    cdef float memory[2 * SEGMENT + 3 * LINE_FLOATS]
    cdef Range columns = nth_range(index, job.tile_columns, job.shape.period)
    job.padded = SEGMENT + LINE_FLOATS
    cdef float* sums = in_step_with_dx(&job, memory)
    differentiate_tile(&job, 0, columns, sums - columns.start)
    write_columns(&job, job.dgamma, columns, sums)
    write_columns(&job, job.dbeta, columns, sums + job.padded)


cdef inline void write_columns(const Backward* job, char* out, Range columns, const float* sums) noexcept nogil:
    cdef Py_ssize_t count = columns.stop - columns.start, i
    for i from 0 <= i < count by LANES:
        store(out, job.shape.gamma_dtype, columns.start + i, count - i, load(sums, F32, i, LANES))


cdef inline void project_segment_task(const void* shared, Py_ssize_t index) noexcept nogil:
    cdef const Backward* job = <const Backward*>shared
    cdef Projection* out = job.projections + index
    cdef Py_ssize_t row
    for row in range(job.shape.rows):  # so that gamma is read from memory once
        apart(sweep, job, nth_segment(&job.shape, row, index), out + row * job.shape.segments, NULL)


cdef inline void combine(const Backward* job, const float* partial, Range columns, char* out) noexcept nogil:
    cdef double totals[COMBINED_COLUMNS]
    cdef float narrow[COMBINED_COLUMNS]
    cdef Py_ssize_t count = columns.stop - columns.start, block, repeat, i
    memset(totals, 0, sizeof(totals))
    for block in range(job.blocks):
        for repeat from 0 <= repeat < job.shape.period by job.parameters:
            for i in range(count):
                totals[i] += partial[2 * block * job.padded + repeat + columns.start + i]
    for i in range(COMBINED_COLUMNS):
        narrow[i] = <float>totals[i]
    write_columns(job, out, columns, narrow)


cdef inline void combine_task(const void* shared, Py_ssize_t index) noexcept nogil:
    cdef const Backward* job = <const Backward*>shared
    cdef Range columns = nth_range(index, COMBINED_COLUMNS, job.parameters)
    combine(job, job.partial, columns, job.dgamma)
    combine(job, job.partial + job.padded, columns, job.dbeta)


cdef inline bint cut_into_tiles(Backward* job) noexcept:
    """Returns whether tiles cut through rows, whose projections must then be found beforehand."""
    cdef Py_ssize_t width = job.shape.width, period = job.shape.period, row_lines = ceil_div(width, period)
    job.lines = job.shape.rows * width // period
    # Each block costs a pass over its partial sums, on another core. So only large inputs get many.
    cdef Py_ssize_t blocks = min(max(job.lines * period // BLOCK_ELEMENTS, FEW_BLOCKS), MANY_BLOCKS)
    job.block_lines = min(max(ceil_div(job.lines, blocks & -FEW_BLOCKS), LEAST_BLOCK_LINES), MOST_BLOCK_LINES)
    job.padded = (period // LINE_FLOATS + 2) * LINE_FLOATS  # whole cache lines, with room for a last whole vector
    cdef bint few_blocks = job.lines < FEW_BLOCKS * max(job.block_lines, row_lines)
    cdef bint cuts_rows = row_lines > MOST_BLOCK_LINES or width > (4 * SEGMENT if few_blocks else 64 * SEGMENT)
    if cuts_rows:
        job.tile_columns = SEGMENT
    else:
        job.block_lines = ceil_div(job.block_lines, row_lines) * row_lines
        job.tile_columns = job.shape.group * width
    job.column_tiles = ceil_div(period, job.tile_columns)
    job.blocks = ceil_div(job.lines, job.block_lines)
    job.one_block = job.blocks == 1 and job.tile_columns <= SEGMENT and period == job.parameters
    return cuts_rows


cdef inline bint lost_its_scale(float variance, float epsilon) noexcept nogil:
    return (0 <= variance + epsilon) & (variance + epsilon < FLT_MIN) | (variance + epsilon > FLT_MAX)


cdef inline void measure_again(Backward* job) noexcept nogil:
    """Finds, from x, the scale of each row whose variance float32 could not hold."""
    cdef Forward again
    cdef Py_ssize_t row
    again.shape, again.x, again.epsilon, again.measured = job.shape, job.x, job.epsilon, NULL
    for row in range(job.shape.rows):
        job.rescaled[row].boost = 0
        if lost_its_scale(job.variance[row], job.epsilon):
            job.rescaled[row] = scaling_for(moments_apart(measure_long_row, &again, row), job.epsilon)


cdef inline void run_backward(Backward* job, int threads) noexcept nogil:
    cdef Py_ssize_t segments = job.shape.rows * job.shape.segments, row
    if job.rescaled:
        measure_again(job)
    if job.projections:
        run_tasks(project_segment_task, job, job.shape.segments, threads)
        for row in range(job.shape.rows):
            project_long_row(job, row, job.projections + segments + row)
    if job.one_block:
        run_tasks(only_block_task, job, job.column_tiles, threads)
    else:
        run_tasks(tile_task, job, job.blocks * job.column_tiles, threads)
        threads = threads_worth_using(threads, job.blocks * 2 * job.padded, LEAST_PER_THREAD)
        run_tasks(combine_task, job, ceil_div(job.parameters, COMBINED_COLUMNS), threads)
