# LayerNorm's forward pass: a group of rows is measured, and normalised while it is still in the cache.
from apart cimport apart
from drivers.layer_norm_rows cimport (
    GROUP_ROWS, SEGMENT, Shape, Span, Sums, first_span, next_span, nth_segment, whole_lines, write,
)
from dtype cimport BF16, F16, F32
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, sqrt
from output cimport finish_streaming
from tasks cimport Range, ceil_div, nth_range, run_tasks
from vec cimport LANES, element, first_lanes, load, madd, prefetch, splat, store, sum_lanes, vec

cdef struct Moments:
    double mean, variance

cdef extern from "apart.h" nogil:
    Moments moments_apart "apart"(...)

cdef struct Forward:
    Shape shape
    const char* x
    const char* gamma
    const char* beta
    char* y
    float* mean  # may be NULL, with variance
    float* variance
    double epsilon
    bint streams
    Py_ssize_t ahead  # elements from a store to the prefetch beside it, or 0 if x is in the cache
    Moments* measured  # of each segment, and then each row, if threads share rows

# n = (x * boost - shift) * scale + bias. The boost, a power of two, keeps the other three within float32's range, and
# the bias carries the part of the mean that float32 cannot hold.
cdef struct Scaling:
    float boost, shift, scale, bias

cdef struct Normalizer:
    vec boost, shift, scale, bias


cdef inline Scaling scaling_for(Moments moments, double epsilon) noexcept nogil:
    cdef double square = moments.variance + epsilon, inverse = 1 / sqrt(square)
    cdef bint tiny = square < 1e-60 and moments.variance > 0, huge = square > 1e60
    cdef double boost = 2.0**64 if tiny else 2.0**-64 if huge else 1
    cdef float shift = <float>(moments.mean * boost)
    cdef float scale = <float>(inverse * (2.0**-64 if tiny else 2.0**64 if huge else 1))
    if epsilon > 0:  # then a constant row, which gets no boost, is 0 and not NaN
        scale = min(FLT_MAX, scale)
    return Scaling(<float>boost, shift, scale, <float>((shift - moments.mean * boost) * scale))


cdef inline Sums add_deviations(
    Sums sums, const char* x, int dtype, Py_ssize_t i, Py_ssize_t count, float shift
) noexcept nogil:
    cdef vec deviation = first_lanes(count, load(x, dtype, i, count) - splat(shift), splat(0))
    return Sums(sums.plain + deviation, madd(deviation, deviation, sums.products))


cdef inline Moments moments_about(
    const char* x, int dtype, Py_ssize_t length, double share, float shift
) noexcept nogil:
    """The mean of x - shift, and the variance. `share` is 1 / length."""
    cdef Sums a = Sums(splat(0), splat(0)), b = a, c = a, d = a
    cdef Py_ssize_t i = 0
    if length >= 4 * LANES:
        for i from 0 <= i <= length - 4 * LANES by 4 * LANES:
            a = add_deviations(a, x, dtype, i, LANES, shift)
            b = add_deviations(b, x, dtype, i + LANES, LANES, shift)
            c = add_deviations(c, x, dtype, i + 2 * LANES, LANES, shift)
            d = add_deviations(d, x, dtype, i + 3 * LANES, LANES, shift)
        a = Sums((a.plain + b.plain) + (c.plain + d.plain), (a.products + b.products) + (c.products + d.products))
    while i < length:
        a = add_deviations(a, x, dtype, i, length - i, shift)
        i += LANES
    cdef double mean = sum_lanes(a.plain) * share
    return Moments(mean, sum_lanes(a.products) * share - mean * mean)


cdef inline Moments moments_in_float64(const char* x, int dtype, Py_ssize_t length) noexcept nogil:
    cdef float values[SEGMENT]
    cdef double total = 0, squares = 0
    cdef Py_ssize_t i
    for i from 0 <= i < length by LANES:
        store(values, F32, i, LANES, load(x, dtype, i, length - i))
    for i in range(length):
        total += values[i]
    cdef double mean = total / length
    for i in range(length):
        squares += (values[i] - mean) * (values[i] - mean)
    return Moments(mean, squares / length)


cdef inline Moments measure(
    const char* x, int dtype, Py_ssize_t length, double share, float shift, double epsilon
) noexcept nogil:
    """The moments of a segment. Where squares about `shift` would cancel, it moves to the mean that they gave."""
    cdef Moments moments = moments_about(x, dtype, length, share, shift)
    for _ in range(2):
        if moments.mean * moments.mean <= 4 * moments.variance:
            break
        shift += <float>moments.mean
        moments = moments_about(x, dtype, length, share, shift)
    if not (0 <= moments.variance < INFINITY and moments.variance + epsilon > 1e-30):
        return moments_apart(moments_in_float64, x, dtype, length)  # the squares left float32's range
    return Moments(shift + moments.mean, moments.variance)


cdef inline void measure_each(
    const Forward* job, int dtype, Range elements, Py_ssize_t length, Moments* out
) noexcept nogil:
    cdef double share = 1.0 / length
    cdef const char* x = element(job.x, dtype, elements.start)
    cdef Py_ssize_t count = (elements.stop - elements.start) // length, i
    cdef float shifts[GROUP_ROWS]
    for i in range(count):
        # 0 serves most rows, but a few values often lie to one side of it.
        shifts[i] = sum_lanes(load(x, dtype, i * length, length)) * <float>share if length <= LANES else 0
    for i in range(count):
        out[i] = measure(element(x, dtype, i * length), dtype, length, share, shifts[i], job.epsilon)


cdef inline void measure_segments(const Forward* job, Range elements, Py_ssize_t length, Moments* out) noexcept nogil:
    if job.shape.dtype == F32:
        measure_each(job, F32, elements, length, out)
    elif job.shape.dtype == F16:
        measure_each(job, F16, elements, length, out)
    else:
        measure_each(job, BF16, elements, length, out)


cdef inline Moments measure_long_row(const Forward* job, Py_ssize_t row) noexcept nogil:
    """Merges the row's segments in order (Chan, Golub and LeVeque, 1979)."""
    cdef Moments total = Moments(0, 0), part
    cdef Range segment
    cdef double share, gap
    cdef Py_ssize_t index
    for index in range(job.shape.segments):
        segment = nth_segment(&job.shape, row, index)
        if job.measured:
            part = job.measured[row * job.shape.segments + index]
        else:
            apart(measure_segments, job, segment, segment.stop - segment.start, &part)
        share = <double>(segment.stop - segment.start) / (segment.stop - row * job.shape.width)
        gap = part.mean - total.mean
        total.variance += share * (part.variance - total.variance + (1 - share) * gap * gap)
        total.mean += share * gap
    return total


cdef inline void normalize_vector(
    const Forward* job, int dtype, int gamma_dtype, Normalizer row, Span span, Py_ssize_t i, Py_ssize_t count,
    bint streams,
) noexcept nogil:
    cdef vec y = madd(
        madd(madd(load(job.x, dtype, span.start + i, count), row.boost, -row.shift), row.scale, row.bias),
        load(job.gamma, gamma_dtype, span.parameter + i, count),
        load(job.beta, gamma_dtype, span.parameter + i, count),
    )
    write(job.y, dtype, span.start + i, count, y, streams)


cdef inline void normalize_span(
    const Forward* job, int dtype, int gamma_dtype, Normalizer row, Span span
) noexcept nogil:
    cdef Range body = whole_lines(job.y, dtype, span)
    cdef Py_ssize_t i
    for i from 0 <= i < body.start by LANES:
        normalize_vector(job, dtype, gamma_dtype, row, span, i, body.start - i, False)
    for i from body.start <= i < body.stop by LANES:
        if job.ahead:
            prefetch(element(job.x, dtype, span.start + i + job.ahead))
        normalize_vector(job, dtype, gamma_dtype, row, span, i, LANES, job.streams)
    for i from body.stop <= i < span.length by LANES:
        normalize_vector(job, dtype, gamma_dtype, row, span, i, span.length - i, False)


cdef inline void normalize_as(
    const Forward* shared, int dtype, int gamma_dtype, Range elements, const Moments* moments, Py_ssize_t rows
) noexcept nogil:
    cdef Forward job = shared[0]  # a copy, which the compiler knows that no store changes
    cdef Scaling scalings[GROUP_ROWS]
    cdef Scaling row
    cdef Py_ssize_t i
    for i in range(rows):
        scalings[i] = scaling_for(moments[i], job.epsilon)
    cdef Normalizer normalizer
    cdef Span span = first_span(&job.shape, elements.start, elements.stop)
    while span.length:
        row = scalings[span.row]
        normalizer = Normalizer(splat(row.boost), splat(row.shift), splat(row.scale), splat(row.bias))
        normalize_span(&job, dtype, gamma_dtype, normalizer, span)
        span = next_span(&job.shape, span, elements.stop)


cdef inline void normalize(const Forward* job, Range elements, const Moments* moments, Py_ssize_t rows) noexcept nogil:
    if job.shape.dtype == F32:
        normalize_as(job, F32, F32, elements, moments, rows)
    elif job.shape.gamma_dtype == F16:
        normalize_as(job, F16, F16, elements, moments, rows)
    elif job.shape.gamma_dtype == BF16:
        normalize_as(job, BF16, BF16, elements, moments, rows)
    elif job.shape.dtype == F16:
        normalize_as(job, F16, F32, elements, moments, rows)
    else:
        normalize_as(job, BF16, F32, elements, moments, rows)


cdef inline void report(const Forward* job, Py_ssize_t row, Moments moments) noexcept nogil:
    if job.mean:
        job.mean[row], job.variance[row] = <float>moments.mean, <float>moments.variance


cdef inline Py_ssize_t rows_per_task(const Forward* job) noexcept nogil:
    """Waiting for streamed stores is slow, so those tasks are long."""
    return job.shape.group * (max(1, 64 // job.shape.segments) if job.streams else 1)


cdef inline void forward_rows_task(const void* shared, Py_ssize_t index) noexcept nogil:
    cdef const Forward* job = <const Forward*>shared
    cdef Moments moments[GROUP_ROWS]
    cdef Range rows = nth_range(index, rows_per_task(job), job.shape.rows), elements
    cdef Py_ssize_t count, i
    while rows.start < rows.stop:
        count = min(job.shape.group, rows.stop - rows.start)
        elements = Range(rows.start * job.shape.width, (rows.start + count) * job.shape.width)
        if job.shape.segments == 1:
            apart(measure_segments, job, elements, job.shape.width, moments)
        else:
            moments[0] = moments_apart(measure_long_row, job, rows.start)
        for i in range(count):
            report(job, rows.start + i, moments[i])
        apart(normalize, job, elements, moments, count)
        rows.start += count
    if job.streams:
        finish_streaming()


cdef inline void measure_segment_task(const void* shared, Py_ssize_t index) noexcept nogil:
    cdef const Forward* job = <const Forward*>shared
    cdef Range segment = nth_segment(&job.shape, index // job.shape.segments, index % job.shape.segments)
    apart(measure_segments, job, segment, segment.stop - segment.start, job.measured + index)


cdef inline void normalize_segment_task(const void* shared, Py_ssize_t index) noexcept nogil:
    cdef const Forward* job = <const Forward*>shared
    cdef const Moments* moments = job.measured + job.shape.rows * job.shape.segments
    cdef Py_ssize_t row
    for row in range(job.shape.rows):  # so that gamma is read from memory once
        apart(normalize, job, nth_segment(&job.shape, row, index), moments + row, 1)
    if job.streams:
        finish_streaming()


cdef inline void run_forward(Forward* job, int threads) noexcept nogil:
    cdef Py_ssize_t segments = job.shape.rows * job.shape.segments, row
    if not job.measured:
        run_tasks(forward_rows_task, job, ceil_div(job.shape.rows, rows_per_task(job)), threads)
        return
    run_tasks(measure_segment_task, job, segments, threads)
    for row in range(job.shape.rows):
        job.measured[segments + row] = moments_apart(measure_long_row, job, row)
        report(job, row, job.measured[segments + row])
    run_tasks(normalize_segment_task, job, job.shape.segments, threads)
