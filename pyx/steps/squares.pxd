# Sums of squares along the rows and the columns of a panel: a rectangle of elements, small enough to stay in cache.
from apart cimport apart
from dtype cimport BF16, F16, F32, F64, item_size
from steps.job cimport Operand
from transpose cimport sum_each
from vec cimport LANES, element, load, madd, prefetch_far, splat, store, sum_lanes, vec

cdef enum:
    UNROLL = 4
    STRIP = UNROLL * LANES
    CHUNK = 64 * STRIP  # float32 sums restart this often, so that their error does not grow with the length

cdef enum:
    SUM_ROWS, SUM_COLUMNS, SUM_IN_TURNS, FOLD_ROWS, FOLD_COLUMNS, FOLD_IN_TURNS


cdef struct Panel:
    const char* data
    int dtype
    Py_ssize_t height, width, stride
    float scale
    Py_ssize_t ahead  # bytes from each element to one worth prefetching


cdef struct Sums:
    # SUM_* sets `plain`. FOLD_* adds to it, and adds to `weighted` the squares times the other axis's `weights`.
    float* plain
    float* weighted
    const float* weights
    Py_ssize_t weight_pitch  # from row to row
    # With *_IN_TURNS, a row's elements take turns among this many sums or weights. The weights are then repeated for a
    # vector's length more, and the sums use `weighted` as scratch for `period` vectors and one more.
    Py_ssize_t period


cdef inline void fetch(const char* address, int dtype, int count) noexcept nogil:
    cdef int offset
    for offset in range(0, count * item_size(dtype), 64):
        prefetch_far(address + offset)


cdef inline void fetch_ahead(Panel panel, Py_ssize_t index, int count) noexcept nogil:
    fetch(element(panel.data, panel.dtype, index) + panel.ahead, panel.dtype, count)


cdef inline vec scaled(Panel panel, Py_ssize_t index, Py_ssize_t count) noexcept nogil:
    return load(panel.data, panel.dtype, index, count) * splat(panel.scale)


cdef inline void add_square(vec x, vec weight, vec* plain, vec* weighted, bint fold) noexcept nogil:
    if fold:
        plain[0] += x * x
        weighted[0] = madd(x * x, weight, weighted[0])
    else:
        plain[0] = madd(x, x, plain[0])


cdef inline void put(float* sums, Py_ssize_t index, Py_ssize_t count, vec value, bint add) noexcept nogil:
    store(sums, F32, index, count, value + load(sums, F32, index, count) if add else value)


cdef inline void sum_row(
    Panel panel, Py_ssize_t start, const float* weights, vec* plain_out, vec* weighted_out, bint fold
) noexcept nogil:
    cdef vec plain[UNROLL]
    cdef vec weighted[UNROLL]
    cdef vec plain_total = splat(0), weighted_total = splat(0), weight = splat(0)
    cdef Py_ssize_t j = 0, end, k
    while j + STRIP <= panel.width:
        for k in range(UNROLL):
            plain[k] = weighted[k] = splat(0)
        end = min(j + CHUNK, panel.width)
        while j + STRIP <= end:
            fetch_ahead(panel, start + j, STRIP)
            for k in range(UNROLL):
                if fold:
                    weight = load(weights, F32, j + k * LANES, LANES)
                add_square(scaled(panel, start + j + k * LANES, LANES), weight, &plain[k], &weighted[k], fold)
            j += STRIP
        plain_total += (plain[0] + plain[1]) + (plain[2] + plain[3])
        weighted_total += (weighted[0] + weighted[1]) + (weighted[2] + weighted[3])
    while j < panel.width:
        fetch_ahead(panel, start + j, LANES)
        if fold:
            weight = load(weights, F32, j, panel.width - j)
        add_square(scaled(panel, start + j, panel.width - j), weight, &plain_total, &weighted_total, fold)
        j += LANES
    plain_out[0] = plain_total
    if fold:
        weighted_out[0] = weighted_total


cdef inline void along_rows(Panel panel, Sums sums, bint fold) noexcept nogil:
    cdef vec plain[LANES]
    cdef vec weighted[LANES]
    cdef Py_ssize_t first, count, i
    for first from 0 <= first < panel.height by LANES:
        count = min(panel.height - first, <Py_ssize_t>LANES)
        for i in range(count):
            sum_row(panel, (first + i) * panel.stride, sums.weights, &plain[i], &weighted[i], fold)
        if count == LANES:
            put(sums.plain, first, LANES, sum_each(plain), fold)
            if fold:
                put(sums.weighted, first, LANES, sum_each(weighted), fold)
            continue
        for i in range(count):
            sums.plain[first + i] = sum_lanes(plain[i]) + (sums.plain[first + i] if fold else 0)
            if fold:
                sums.weighted[first + i] += sum_lanes(weighted[i])


cdef inline Py_ssize_t next_turn(Py_ssize_t turn, Py_ssize_t step, Py_ssize_t period) noexcept nogil:
    """`step` is LANES % period."""
    return turn + step - period if turn + step >= period else turn + step


cdef inline void sum_strip(
    Panel panel, Sums sums, Py_ssize_t j, int vectors, Py_ssize_t count, int how, const Py_ssize_t* turns
) noexcept nogil:
    cdef vec plain[UNROLL]
    cdef vec weighted[UNROLL]
    cdef vec weight = splat(0)
    cdef bint fold = how != SUM_COLUMNS
    cdef Py_ssize_t i, k
    for k in range(vectors):
        plain[k] = weighted[k] = splat(0)
    for i in range(panel.height):
        fetch_ahead(panel, i * panel.stride + j, vectors * LANES)
        if how == FOLD_COLUMNS:
            weight = splat(sums.weights[i * sums.weight_pitch])
        for k in range(vectors):
            if how == FOLD_IN_TURNS:
                weight = load(sums.weights + i * sums.weight_pitch, F32, turns[k], LANES)
            add_square(scaled(panel, i * panel.stride + j + k * LANES, count), weight, &plain[k], &weighted[k], fold)
    for k in range(vectors):
        put(sums.plain, j + k * LANES, count, plain[k], fold)
        if fold:
            put(sums.weighted, j + k * LANES, count, weighted[k], fold)


cdef inline void along_columns(Panel panel, Sums sums, int how) noexcept nogil:
    cdef Py_ssize_t turns[UNROLL]
    cdef Py_ssize_t j = 0, turn = 0, step = LANES % sums.period if how == FOLD_IN_TURNS else 0, k
    while j + STRIP <= panel.width:
        for k in range(UNROLL):
            turns[k], turn = turn, next_turn(turn, step, sums.period)
        sum_strip(panel, sums, j, UNROLL, LANES, how, turns)
        j += STRIP
    while j < panel.width:
        sum_strip(panel, sums, j, 1, panel.width - j, how, &turn)
        j, turn = j + LANES, next_turn(turn, step, sums.period)


cdef inline void add_turns(float* sums, const float* values, Py_ssize_t period, Py_ssize_t count) noexcept nogil:
    """Adds up `count` rows of `period` values. It reads whole vectors."""
    cdef Py_ssize_t j, first, i
    cdef vec total, part
    for j from 0 <= j < period by LANES:
        total = splat(0)
        for first from 0 <= first < count by 256:
            part = splat(0)
            for i in range(first, min(first + 256, count)):
                part += load(values, F32, i * period + j, LANES)
            total += part
        store(sums, F32, j, period - j, total)


cdef inline void sum_round(
    Panel panel, Sums sums, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t k, int vectors, bint adds
) noexcept nogil:
    """Sums `vectors` of each round, from its k-th on. In rounds of `period` vectors, a lane keeps its turn."""
    cdef vec plain[UNROLL]
    cdef Py_ssize_t j = start + k * LANES, v
    for v in range(vectors):
        plain[v] = splat(0)
    while j + vectors * LANES <= stop:
        fetch_ahead(panel, j, vectors * LANES)
        for v in range(vectors):
            add_square(scaled(panel, j + v * LANES, LANES), splat(0), &plain[v], NULL, False)
        j += sums.period * LANES
    for v in range(vectors):
        if j + v * LANES < stop:
            add_square(scaled(panel, j + v * LANES, stop - j - v * LANES), splat(0), &plain[v], NULL, False)
        put(sums.weighted, (k + v) * LANES, LANES, plain[v], adds)


cdef inline void in_turns(Panel panel, Sums sums) noexcept nogil:
    cdef Py_ssize_t chunk = 64 * sums.period * LANES, i, first, start, stop, k
    for i in range(panel.height):
        for first from 0 <= first < panel.width by chunk:
            start, stop, k = i * panel.stride + first, i * panel.stride + min(first + chunk, panel.width), 0
            while k + 3 <= sums.period:
                sum_round(panel, sums, start, stop, k, 3, first > 0)
                k += 3
            while k < sums.period:
                sum_round(panel, sums, start, stop, k, 1, first > 0)
                k += 1
        add_turns(sums.plain + i * sums.period, sums.weighted, sums.period, LANES)


cdef inline void sum_as(int dtype, int how, Panel panel, Sums sums) noexcept nogil:
    panel.dtype = dtype
    if how == SUM_ROWS:
        along_rows(panel, sums, False)
    elif how == FOLD_ROWS:
        along_rows(panel, sums, True)
    elif how == SUM_COLUMNS:
        along_columns(panel, sums, SUM_COLUMNS)
    elif how == FOLD_COLUMNS:
        along_columns(panel, sums, FOLD_COLUMNS)
    elif how == FOLD_IN_TURNS:
        along_columns(panel, sums, FOLD_IN_TURNS)
    else:
        in_turns(panel, sums)


cdef inline void sum_any_dtype(int how, const Panel* panel, const Sums* sums) noexcept nogil:
    cdef Panel unscaled = panel[0]
    unscaled.scale = 1
    if panel.dtype == F32:
        sum_as(F32, how, panel[0], sums[0])
    elif panel.dtype == F16 and panel.scale == 1:  # 16 bits are bound by arithmetic, so they save this product
        sum_as(F16, how, unscaled, sums[0])
    elif panel.dtype == BF16 and panel.scale == 1:
        sum_as(BF16, how, unscaled, sums[0])
    elif panel.dtype == F16:
        sum_as(F16, how, panel[0], sums[0])
    elif panel.dtype == BF16:
        sum_as(BF16, how, panel[0], sums[0])
    else:
        sum_as(F64, how, panel[0], sums[0])


cdef inline void sum_panel_into(int how, const Panel* panel, const Sums* sums) noexcept nogil:
    apart(sum_any_dtype, how, panel, sums)


cdef inline void sum_panel(
    int how, const Panel* panel, float* plain, float* weighted, const float* weights
) noexcept nogil:
    cdef Sums sums = Sums(plain, weighted, weights, 1, 1)
    sum_panel_into(how, panel, &sums)


cdef enum:
    STREAM_AHEAD = 4096  # bytes


cdef inline float sum_squares(const Operand* operand, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    cdef float total = 0
    cdef const char* data = element(operand.data, operand.dtype, start)
    cdef Panel panel = Panel(data, operand.dtype, 1, count, 0, 1, STREAM_AHEAD)
    sum_panel(SUM_ROWS, &panel, &total, NULL, NULL)
    return total
