cdef struct Moments:
    double mean, variance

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

# (x - shift) * scale + bias. The bias carries the part of the mean that float32 cannot hold.
cdef struct Normalizer:
    vec shift, scale, bias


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


cdef Moments moments_in_float64(const char* x, int dtype, Py_ssize_t length) noexcept nogil:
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
        return moments_in_float64(x, dtype, length)  # the squares left float32's range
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


cdef void measure_segments(const Forward* job, Range elements, Py_ssize_t length, Moments* out) noexcept nogil:
    if job.shape.dtype == F32:
        measure_each(job, F32, elements, length, out)
    elif job.shape.dtype == F16:
        measure_each(job, F16, elements, length, out)
    else:
        measure_each(job, BF16, elements, length, out)


cdef Moments measure_long_row(const Forward* job, Py_ssize_t row) noexcept nogil:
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
            measure_segments(job, segment, segment.stop - segment.start, &part)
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
        madd(load(job.x, dtype, span.start + i, count) - row.shift, row.scale, row.bias),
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
    cdef float shift[GROUP_ROWS]
    cdef float scale[GROUP_ROWS]
    cdef float bias[GROUP_ROWS]
    cdef Py_ssize_t row
    for row in range(rows):
        # Beyond this variance, x - mean may overflow.
        shift[row] = <float>moments[row].mean if moments[row].variance < 1e68 else 0
        scale[row] = <float>(1 / sqrt(moments[row].variance + job.epsilon))
        bias[row] = <float>((shift[row] - moments[row].mean) * scale[row])
    cdef Normalizer normalizer
    cdef Span span = first_span(&job.shape, elements.start, elements.stop)
    while span.length:
        normalizer = Normalizer(splat(shift[span.row]), splat(scale[span.row]), splat(bias[span.row]))
        normalize_span(&job, dtype, gamma_dtype, normalizer, span)
        span = next_span(&job.shape, span, elements.stop)


cdef void normalize(const Forward* job, Range elements, const Moments* moments, Py_ssize_t rows) noexcept nogil:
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


cdef void forward_rows_task(const void* shared, Py_ssize_t index) noexcept nogil:
    cdef const Forward* job = <const Forward*>shared
    cdef Moments moments[GROUP_ROWS]
    cdef Range rows = nth_range(index, rows_per_task(job), job.shape.rows), elements
    cdef Py_ssize_t count, i
    while rows.start < rows.stop:
        count = min(job.shape.group, rows.stop - rows.start)
        elements = Range(rows.start * job.shape.width, (rows.start + count) * job.shape.width)
        if job.shape.segments == 1:
            measure_segments(job, elements, job.shape.width, moments)
        else:
            moments[0] = measure_long_row(job, rows.start)
        for i in range(count):
            report(job, rows.start + i, moments[i])
        normalize(job, elements, moments, count)
        rows.start += count
    if job.streams:
        finish_streaming()


cdef void measure_segment_task(const void* shared, Py_ssize_t index) noexcept nogil:
    cdef const Forward* job = <const Forward*>shared
    cdef Range segment = nth_segment(&job.shape, index // job.shape.segments, index % job.shape.segments)
    measure_segments(job, segment, segment.stop - segment.start, job.measured + index)


cdef void normalize_segment_task(const void* shared, Py_ssize_t index) noexcept nogil:
    cdef const Forward* job = <const Forward*>shared
    cdef const Moments* moments = job.measured + job.shape.rows * job.shape.segments
    cdef Py_ssize_t row
    for row in range(job.shape.rows):  # so that gamma is read from memory once
        normalize(job, nth_segment(&job.shape, row, index), moments + row, 1)
    if job.streams:
        finish_streaming()


cdef void forward_in_segments(Forward* job, int threads) noexcept nogil:
    cdef Py_ssize_t segments = job.shape.rows * job.shape.segments, row
    run_tasks(measure_segment_task, job, segments, threads)
    for row in range(job.shape.rows):
        job.measured[segments + row] = measure_long_row(job, row)
        report(job, row, job.measured[segments + row])
    run_tasks(normalize_segment_task, job, job.shape.segments, threads)


def forward(x, gamma, beta, norm_axis, params_axis, epsilon, out, return_stats, int threads):
    """y, or (y, mean, variance)."""
    cdef Forward job
    cdef int axis = describe(&job.shape, x, gamma, norm_axis, params_axis, epsilon)
    if axis < 0 or type(return_stats) is not bool:
        return None
    if not fits(beta, job.shape.gamma_dtype, gamma, 0, cnp.PyArray_NDIM(gamma)):
        return None
    job.streams = False
    if out is None:
        out = new_like(x)
    elif not fits(out, job.shape.dtype, x, 0, cnp.PyArray_NDIM(x)) or not cnp.PyArray_ISWRITEABLE(out):
        return None
    elif overlap(out, gamma) or overlap(out, beta) or (overlap(out, x) and data(out) != data(x)):
        return None
    elif data(out) != data(x):
        job.streams = outgrows_cache(&job.shape, 2)
    gamma, beta = repeated(gamma, job.shape.period), repeated(beta, job.shape.period)
    job.x, job.gamma, job.beta, job.y, job.epsilon = data(x), data(gamma), data(beta), data(out), epsilon
    job.mean, job.measured = NULL, NULL
    if return_stats:
        mean = cnp.PyArray_EMPTY(axis, cnp.PyArray_DIMS(x), cnp.NPY_FLOAT32, False)
        variance = new_like(mean)
        job.mean, job.variance = <float*>data(mean), <float*>data(variance)
    threads = threads_worth_using(threads, cnp.PyArray_SIZE(x), LEAST_PER_THREAD)
    if job.shape.segments > 16 and (job.shape.rows < 4 * threads or job.shape.period > 256 * SEGMENT):
        scratch = new_scratch(job.shape.rows * (job.shape.segments + 1) * sizeof(Moments))
        job.measured = <Moments*>data(scratch)
    job.ahead = job.shape.group * job.shape.width if outgrows_cache(&job.shape, 2) else 0
    with nogil:
        if job.measured:
            forward_in_segments(&job, threads)
        else:
            run_tasks(forward_rows_task, &job, ceil_div(job.shape.rows, rows_per_task(&job)), threads)
    return (out, mean, variance) if return_stats else out
