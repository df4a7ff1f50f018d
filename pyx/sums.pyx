"""Sums over any axes of an array with any strides, accumulated in float64 and read in memory order."""
cimport numpy as cnp
from arrays cimport dtype_tag
from axes cimport MAX_AXES, Axes, Run, append_axis, clear_axes, inner_size, inner_stride, run_at
from dtype cimport BF16, F16, F32, F64, UNSUPPORTED, item_size
from libc.stdint cimport uint16_t, uint64_t
from libc.string cimport memcpy, memset
from new_arrays cimport new_array
from tasks cimport Range, ceil_div, nth_range, run_tasks, threads_worth_using
from transpose cimport transpose
from vec cimport LANES, load, madd, prefetch, splat, store, vec
from views cimport flat, hold, stored
from wide cimport load_wide, load_widened, store_wide, to_wide, wide, wide_add, wide_total, wide_zero

cnp.import_array()

cdef enum:
    GATHERED = -2  # in place of a dtype: the innermost axis has gaps, and the job has the dtype
    BATCH = 8  # vectors added in registers
    TILE_COLUMNS = 4096
    TILE_RUNS = 256
    TRANSPOSED_LENGTH = 8  # adjoining runs this short are summed side by side, one in each lane
    CACHED_BYTES = 16 << 20  # up to here, prefetching costs more than it saves
    LINE = 64  # bytes
    AHEAD = 4096  # bytes between a run's loads and its prefetches
    TASK_ELEMENTS = 32768
    ENOUGH_TASKS = 32
    FOLDED_WIDTH = 128  # narrower rows are read several at a time, as one wide row

cdef struct Job:
    const char* x
    Py_ssize_t first  # bytes from x's lowest address to the element read first
    int dtype
    Py_ssize_t step  # bytes between neighbours on the innermost axis
    Axes kept  # without the columns
    Axes reduced
    Py_ssize_t columns  # the size of the innermost axis if it is kept, else 1
    Py_ssize_t kept_per_task, columns_per_task, reduced_per_task
    Py_ssize_t column_tiles, parts
    double* partial  # (parts, outputs), if the reduced axes are shared among tasks
    char* out
    int out_dtype
    double scale
    bint prefetches


cdef inline vec fetch(const Job* job, int dtype, const char* x, Py_ssize_t index, Py_ssize_t count) noexcept nogil:
    cdef float gathered[LANES]
    cdef Py_ssize_t i
    if dtype != GATHERED:
        return load(x, dtype, index, count)
    store(gathered, F32, 0, LANES, splat(0))
    for i in range(min(count, LANES)):
        if job.dtype == F32:
            memcpy(<char*>gathered + 4 * i, x + (index + i) * job.step, 4)
        else:
            memcpy(<char*>gathered + 2 * i, x + (index + i) * job.step, 2)
    return load(gathered, F32 if job.dtype == F32 else F16 if job.dtype == F16 else BF16, 0, LANES)


cdef inline float weight(int dtype) noexcept nogil:
    """16-bit values leave room to add a batch in float32. This power of two keeps that from overflowing."""
    return 1.0 / BATCH if dtype == F16 or dtype == BF16 else 1


cdef inline wide add_batch(
    const Job* job, int dtype, const char* x, Py_ssize_t stride, Py_ssize_t vectors, Py_ssize_t index, Py_ssize_t count
) noexcept nogil:
    """The weighted sum of up to BATCH vectors, `stride` bytes apart."""
    cdef vec narrow = splat(weight(dtype)) * fetch(job, dtype, x, index, count)
    cdef wide total = to_wide(narrow)
    cdef Py_ssize_t i
    for i in range(1, vectors):
        if dtype == F32 and count == LANES:
            total = wide_add(total, load_widened(x + i * stride + 4 * index))
        elif weight(dtype) == 1:
            total = wide_add(total, to_wide(fetch(job, dtype, x + i * stride, index, count)))
        else:
            narrow = madd(splat(weight(dtype)), fetch(job, dtype, x + i * stride, index, count), narrow)
    return total if weight(dtype) == 1 else to_wide(narrow)


cdef inline void prefetch_batch(const char* x, int dtype) noexcept nogil:
    cdef Py_ssize_t line
    for line from 0 <= line < BATCH * LANES * item_size(dtype) by LINE:
        prefetch(x + line)


cdef inline double sum_run(const Job* job, int dtype, const char* x, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t stride = LANES * (job.step if dtype == GATHERED else item_size(dtype)), i = 0
    cdef wide total = wide_zero()
    if length <= LANES:
        return wide_total(add_batch(job, dtype, x, 0, 1, 0, length))
    while i + BATCH * LANES <= length:
        if dtype != GATHERED and job.prefetches:
            prefetch_batch(x + i * item_size(dtype) + AHEAD, dtype)
        total = wide_add(total, add_batch(job, dtype, x, stride, BATCH, i, LANES))
        i += BATCH * LANES
    if i + LANES <= length:
        total = wide_add(total, add_batch(job, dtype, x, stride, (length - i) // LANES, i, LANES))
    if length % LANES:
        total = wide_add(total, add_batch(job, dtype, x, 0, 1, length - length % LANES, length % LANES))
    return wide_total(total)


cdef inline double sum_short_runs(
    const Job* job, int dtype, const char* x, Py_ssize_t stride, Py_ssize_t runs, Py_ssize_t length
) noexcept nogil:
    cdef wide total = wide_zero()
    cdef Py_ssize_t i
    for i from 0 <= i < length by LANES:
        total = wide_add(total, add_batch(job, dtype, x, stride, runs, i, length - i))
    return wide_total(total)


cdef inline void add_to(double* totals, wide value, bint fresh) noexcept nogil:
    store_wide(totals, value if fresh else wide_add(load_wide(totals), value))


cdef void add_adjoining_runs(int dtype, double* totals, const char* x, Py_ssize_t length) noexcept nogil:
    """Adds each of LANES runs to its total."""
    cdef vec tile[TRANSPOSED_LENGTH]
    cdef vec spare[TRANSPOSED_LENGTH]
    cdef wide total = load_wide(totals)
    cdef Py_ssize_t i
    for i in range(length):
        tile[i] = load(x, dtype, i * LANES, LANES) * splat(weight(dtype))
    cdef const vec* lanes = transpose(tile, spare, length, True)
    for i in range(length):
        total = wide_add(total, to_wide(lanes[i]))
    store_wide(totals, total)


cdef inline void add_rows(
    const Job* job, int dtype, double* totals, bint fresh, const char* x, Py_ssize_t stride, Py_ssize_t rows,
    Py_ssize_t width,
) noexcept nogil:
    """Adds rows to `totals`, whose length is padded to whole vectors. Fresh totals hold nothing yet."""
    cdef Py_ssize_t whole = width - width % LANES, fetched, i
    cdef const char* next_row
    while rows > 0:
        if rows >= BATCH:
            # The next batch is fetched row after row, the order that memory serves fastest.
            next_row, fetched = x + BATCH * stride, 0
            for i from 0 <= i < whole by LANES:
                if dtype != GATHERED and job.prefetches:
                    prefetch_batch(next_row + fetched, dtype)
                    fetched += BATCH * LANES * item_size(dtype)
                    if fetched >= whole * item_size(dtype):
                        next_row, fetched = next_row + stride, 0
                add_to(totals + i, add_batch(job, dtype, x, stride, BATCH, i, LANES), fresh)
        else:
            for i from 0 <= i < whole by LANES:
                add_to(totals + i, add_batch(job, dtype, x, stride, rows, i, LANES), fresh)
        if whole < width:
            add_to(totals + whole, add_batch(job, dtype, x, stride, min(rows, BATCH), whole, width - whole), fresh)
        x += BATCH * stride
        rows -= BATCH
        fresh = False


cdef inline void write_out(const Job* job, Py_ssize_t start, const double* totals, Py_ssize_t count) noexcept nogil:
    """Adding 0 makes a sum of negative zeros positive in every layout, as NumPy's is."""
    cdef float narrow[LANES]
    cdef Py_ssize_t i, lane
    if job.out_dtype == F64:
        for i in range(count):
            (<double*>job.out)[start + i] = (totals[i] + 0.0) * job.scale
        return
    for i from 0 <= i < count by LANES:
        for lane in range(LANES):
            narrow[lane] = <float>((totals[i + lane] + 0.0) * job.scale)
        store(job.out, job.out_dtype, start + i, count - i, load(narrow, F32, 0, LANES))


cdef inline void emit(
    const Job* job, Py_ssize_t part, Py_ssize_t start, const double* totals, Py_ssize_t count
) noexcept nogil:
    if job.parts == 1:
        write_out(job, start, totals, count)
    else:
        memcpy(job.partial + part * job.kept.elements * job.columns + start, totals, count * sizeof(double))


cdef inline Py_ssize_t short_runs_at(const Axes* axes, Range left, Py_ssize_t length) noexcept nogil:
    """How many runs to add to one another before their lanes are summed, which costs more than reading a short one."""
    if axes.count == 1 or length < inner_size(axes) or length > 16 * LANES:
        return 1
    cdef Py_ssize_t outer = axes.size[axes.count - 2]
    return min(BATCH, (left.stop - left.start) // length, outer - left.start // length % outer)


cdef inline void sum_runs(
    const Job* job, int dtype, double* totals, Range kept, Range reduced, Py_ssize_t part
) noexcept nogil:
    """The innermost axis is reduced."""
    cdef Py_ssize_t count = kept.stop - kept.start, stride = inner_stride(&job.kept), runs, done, first, i
    cdef const char* x
    cdef Run run, outputs
    memset(totals, 0, ceil_div(count, LANES) * LANES * sizeof(double))
    while reduced.start < reduced.stop:
        run = run_at(&job.reduced, reduced.start, reduced.stop)
        runs, done = short_runs_at(&job.reduced, reduced, run.length), 0
        while done < count:
            outputs = run_at(&job.kept, kept.start + done, kept.stop)
            first = 0
            if dtype != GATHERED and runs == 1 and run.length <= TRANSPOSED_LENGTH and stride == run.length * job.step:
                first = outputs.length - outputs.length % LANES
                for i from 0 <= i < first by LANES:
                    x = job.x + run.offset + outputs.offset + i * stride
                    add_adjoining_runs(dtype, totals + done + i, x, run.length)
            for i in range(first, outputs.length):
                x = job.x + run.offset + outputs.offset + i * stride
                if runs > 1:
                    totals[done + i] += sum_short_runs(
                        job, dtype, x, job.reduced.stride[job.reduced.count - 2], runs, run.length
                    )
                else:
                    totals[done + i] += sum_run(job, dtype, x, run.length)
            done += outputs.length
        reduced.start += runs * run.length
    emit(job, part, kept.start, totals, count)


cdef inline void sum_columns(
    const Job* job, int dtype, double* totals, Range kept, Range columns, Range reduced, Py_ssize_t part
) noexcept nogil:
    """The innermost axis is kept."""
    cdef Py_ssize_t width = columns.stop - columns.start, stride = inner_stride(&job.reduced), fold = 1
    cdef Py_ssize_t rows = min(inner_size(&job.reduced), reduced.stop - reduced.start), output, row, left, size, i
    cdef const char* first
    cdef const char* x
    cdef Run run
    if stride == width * job.step:
        while fold * width < FOLDED_WIDTH and 2 * fold * BATCH <= rows:
            fold *= 2
    for output in range(kept.start, kept.stop):
        first = job.x + run_at(&job.kept, output, kept.stop).offset + columns.start * job.step
        if fold > 1:
            memset(totals, 0, ceil_div(fold * width, LANES) * LANES * sizeof(double))
        row = reduced.start
        while row < reduced.stop:
            run = run_at(&job.reduced, row, reduced.stop)
            x, left = first + run.offset, run.length & (fold - 1)
            add_rows(
                job, dtype, totals, fold == 1 and row == reduced.start, x, fold * stride,
                run.length // fold if fold > 1 else run.length, fold * width,
            )
            if left:
                add_rows(job, dtype, totals, False, x + (run.length - left) * stride, 0, 1, left * width)
            row += run.length
        size = fold * width
        while size > width:
            size //= 2
            for i in range(size):
                totals[i] += totals[size + i]
        emit(job, part, output * job.columns + columns.start, totals, width)


cdef inline void sum_tile(const Job* job, int dtype, double* totals, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t part = index // job.column_tiles % job.parts
    cdef Range kept = nth_range(index // job.column_tiles // job.parts, job.kept_per_task, job.kept.elements)
    cdef Range reduced = nth_range(part, job.reduced_per_task, job.reduced.elements)
    cdef Range columns = nth_range(index % job.column_tiles, job.columns_per_task, job.columns)
    if job.columns == 1:
        sum_runs(job, dtype, totals, kept, reduced, part)
    else:
        sum_columns(job, dtype, totals, kept, columns, reduced, part)


cdef inline int access(const Job* job) noexcept nogil:
    return job.dtype if job.step == item_size(job.dtype) else GATHERED


cdef void sum_task(const void* shared, Py_ssize_t index) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef double totals[TILE_COLUMNS + LANES]
    if access(job) == F32:
        sum_tile(job, F32, totals, index)
    elif access(job) == F16:
        sum_tile(job, F16, totals, index)
    elif access(job) == BF16:
        sum_tile(job, BF16, totals, index)
    else:
        sum_tile(job, GATHERED, totals, index)


cdef void combine_task(const void* shared, Py_ssize_t index) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef double totals[TILE_RUNS]
    cdef Py_ssize_t outputs = job.kept.elements * job.columns, part, i
    cdef Range tile = nth_range(index, TILE_RUNS, outputs)
    memset(totals, 0, sizeof(totals))
    for part in range(job.parts):
        for i in range(tile.stop - tile.start):
            totals[i] += job.partial[part * outputs + tile.start + i]
    write_out(job, tile.start, totals, tile.stop - tile.start)


cdef Py_ssize_t even_share(Py_ssize_t total, Py_ssize_t most, Py_ssize_t unit) noexcept:
    """Cuts `total` into like shares of whole units. Few shares become a power of two, which threads divide evenly."""
    cdef Py_ssize_t shares = ceil_div(total, most)
    while shares < ENOUGH_TASKS and shares & (shares - 1):
        shares += 1
    return ceil_div(total, shares * unit) * unit


cdef Py_ssize_t cut_into_tasks(Job* job) noexcept:
    cdef Py_ssize_t reduced = job.reduced.elements, tiles, tile_outputs, least
    job.column_tiles = ceil_div(job.columns, TILE_COLUMNS)
    job.columns_per_task = min(job.columns, ceil_div(job.columns, job.column_tiles * LANES) * LANES)
    job.kept_per_task = ceil_div(TASK_ELEMENTS, reduced * job.columns_per_task)
    if job.columns == 1:
        # Neighbouring outputs are read together, so that short runs use whole pages.
        job.kept_per_task = min(max(job.kept_per_task, 2048 // inner_size(&job.reduced)), TILE_RUNS)
    job.kept_per_task = even_share(job.kept.elements, job.kept_per_task, 1)
    tiles = ceil_div(job.kept.elements, job.kept_per_task) * job.column_tiles
    tile_outputs = job.kept_per_task * job.columns_per_task
    least = max(TASK_ELEMENTS // tile_outputs, 128)
    job.reduced_per_task = even_share(reduced, max(ceil_div(reduced, ceil_div(ENOUGH_TASKS, tiles)), least), BATCH)
    job.parts = ceil_div(reduced, job.reduced_per_task)
    return tiles * job.parts


cdef inline size_t distance(Py_ssize_t stride) noexcept:
    """Orders axes by how far apart their elements are. A broadcast axis counts as the farthest."""
    return <size_t>(stride if stride >= 0 else -stride) - 1


cdef void order_axes(cnp.ndarray x, int* order) noexcept:
    cdef cnp.npy_intp* strides = cnp.PyArray_STRIDES(x)
    cdef int axis, place
    for axis in range(cnp.PyArray_NDIM(x)):
        place = axis
        while place > 0 and distance(strides[order[place - 1]]) < distance(strides[axis]):
            order[place] = order[place - 1]
            place -= 1
        order[place] = axis


cdef void plan(Job* job, cnp.ndarray x, uint64_t mask, const int* order) noexcept:
    cdef Py_ssize_t size, stride
    cdef int place
    cdef bint innermost_is_kept = False
    clear_axes(&job.kept)
    clear_axes(&job.reduced)
    job.first, job.step, job.columns = 0, item_size(job.dtype), 1
    for place in range(cnp.PyArray_NDIM(x)):
        size, stride = cnp.PyArray_DIM(x, order[place]), cnp.PyArray_STRIDE(x, order[place])
        if size == 1:
            continue
        innermost_is_kept = not mask >> order[place] & 1
        if stride < 0 and innermost_is_kept:
            job.first -= (size - 1) * stride
        elif stride < 0:
            stride = -stride
        append_axis(&job.kept if innermost_is_kept else &job.reduced, size, stride)
        job.step = stride
    if innermost_is_kept:
        job.columns = inner_size(&job.kept)
        job.kept.elements //= job.columns
        job.kept.count -= 1
        if job.kept.count == 0:
            clear_axes(&job.kept)


cdef cnp.ndarray new_result(cnp.ndarray x, uint64_t mask, const int* order, bint keepdims, cnp.dtype dtype):
    """An empty array whose axes lie in memory in the order of x's, as NumPy's sums do."""
    cdef cnp.npy_intp shape[MAX_AXES]
    cdef cnp.npy_intp strides[MAX_AXES]
    cdef Py_ssize_t stride = dtype.itemsize
    cdef int place, axis, rank = 0
    for place in reversed(range(cnp.PyArray_NDIM(x))):
        axis = order[place]
        shape[axis], strides[axis] = 1 if mask >> axis & 1 else cnp.PyArray_DIM(x, axis), stride
        stride *= shape[axis]
    for axis in range(cnp.PyArray_NDIM(x)):
        if keepdims or not mask >> axis & 1:
            shape[rank], strides[rank] = shape[axis], strides[axis]
            rank += 1
    return new_array(dtype, rank, shape, strides)


cdef int add_up(Job* job, const stored[::1] x, int threads) except -1:
    cdef Py_ssize_t tasks = cut_into_tasks(job), outputs = job.kept.elements * job.columns
    cdef cnp.npy_intp partials = job.parts * outputs
    if job.parts > 1:
        partial = cnp.PyArray_EMPTY(1, &partials, cnp.NPY_FLOAT64, False)
        job.partial = <double*>cnp.PyArray_DATA(partial)
    job.x = <const char*>&x[0] + job.first
    with nogil:
        run_tasks(sum_task, job, tasks, threads_worth_using(threads, outputs * job.reduced.elements, TASK_ELEMENTS))
        if job.parts > 1:
            threads = threads_worth_using(threads, partials, TASK_ELEMENTS)
            run_tasks(combine_task, job, ceil_div(outputs, TILE_RUNS), threads)
    return 0


def reduce(cnp.ndarray x not None, uint64_t mask, bint keepdims, cnp.dtype dtype not None, bint mean, int threads):
    """The sum or mean over the axes whose bits are set in `mask`; None for an empty x or an unsupported dtype."""
    cdef Job job
    cdef int order[MAX_AXES]
    job.dtype = dtype_tag(x)
    if job.dtype == UNSUPPORTED or job.dtype == F64 or cnp.PyArray_SIZE(x) == 0:
        return None
    order_axes(x, order)
    cdef cnp.ndarray out = new_result(x, mask, order, keepdims, dtype)
    job.out_dtype = dtype_tag(out)
    if job.out_dtype == UNSUPPORTED:
        return None
    plan(&job, x, mask, order)
    job.scale = 1.0 / weight(access(&job)) / (job.reduced.elements if mean else 1)
    job.prefetches = cnp.PyArray_NBYTES(x) > CACHED_BYTES
    cdef list views = []
    job.out = hold(views, out)
    if job.dtype == F32:
        add_up[float](&job, flat(x), threads)
    else:
        add_up[uint16_t](&job, flat(x), threads)
    return out
