# The traversal in which slot W has one value for each channel.
from apart cimport apart
from drivers.short_rows cimport run_range
from drivers.spans cimport CACHE_LINE, LONG_SPAN, PIECE, Traversal, to_next_line
from dtype cimport F32
from libc.stdint cimport uintptr_t
from rules.vocabulary cimport Frame
from slots cimport OUT, W
from vec cimport LANES, load, splat, store, vec


cdef inline void run_long_channels(
    const Traversal* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    cdef Py_ssize_t width = job.channel_width, channel = start // width % job.channels, count = width - start % width
    cdef vec value
    frame.source[W], frame.w_index_mask = <char*>&value, 0
    while start < stop:
        value = splat((<float*>job.frame.source[W])[channel])
        run_range(job, frame, start, min(start + count, stop))
        start, count = start + count, width
        channel = 0 if channel + 1 == job.channels else channel + 1


cdef inline void spread_channels(
    const Traversal* job, float* values, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    """Slot W's value for each of `count` elements. Writes up to a vector more."""
    cdef const float* w = <float*>job.frame.source[W]
    cdef Py_ssize_t width = job.channel_width, channel = start // width % job.channels, first = -(start % width), run, i
    while first < count:
        if width == 1:
            run = min(job.channels - channel, count - first)
            for i from 0 <= i < run by LANES:
                store(values, F32, first + i, LANES, load(w, F32, channel + i, run - i))
        else:
            run = 1
            for i from max(first, 0) <= i < min(first + width, count) by LANES:
                store(values, F32, i, LANES, splat(w[channel]))
        first += run * width
        channel = 0 if channel + run == job.channels else channel + run


cdef inline void run_short_channels(
    const Traversal* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Spreads W over a piece of a sample, or over several small samples, and uses that wherever it recurs."""
    cdef float[PIECE + CACHE_LINE] buffer
    cdef float* values = buffer + -<uintptr_t>buffer % CACHE_LINE // sizeof(float)
    cdef Py_ssize_t period = job.channel_width * job.channels, first, count, recurrence
    period *= max(PIECE // period, 1)
    frame.w_index_mask = -1
    for first from start <= first < min(start + period, stop) by PIECE:
        count = min(<Py_ssize_t>PIECE, start + period - first, stop - first)
        apart(spread_channels, job, values, first, count)
        for recurrence from first <= recurrence < stop by period:
            frame.source[W] = <char*>(<uintptr_t>values - recurrence * sizeof(float))
            run_range(job, frame, recurrence, min(recurrence + count, stop))


cdef inline void run_channels(const Traversal* job, Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t head = to_next_line(&job.frame, OUT, start) if stop - start > LONG_SPAN else 0
    if job.channel_width >= LONG_SPAN:
        run_long_channels(job, frame, start, stop)
    else:
        apart(run_short_channels, job, frame, start, start + head)
        apart(run_short_channels, job, frame, start + head, stop)
