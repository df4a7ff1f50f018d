"""The Adam and LAMB rules for `fa.fuse`, which must learn whether a result is huge or not finite.

Each piece is checked while it is in the first-level cache. A pass of its own would add a fifth to the time.
Operands come by the names of the patterns' symbols. Results are new arrays, or None if one fails the check.
"""
cimport numpy as cnp
from drivers.kinds cimport DENSE, INPUT, RESULT, UPDATED
from drivers.short_rows cimport run_range
from drivers.spans cimport Traversal
from drivers.traversals cimport bind, fit_rows, start_traversal
from dtype cimport F32
from libc.math cimport sqrt
from libc.string cimport memset
from rules.optimizers cimport adam_loop, adam_weight_decay_loop, derive, lamb_next, lamb_next_loop
from rules.vocabulary cimport SCALARS, Constants, Cursor, Frame, Loop, read, sweep, write
from slots cimport (
    BETA1, BETA1_POWER, BETA2, BETA2_POWER, EPSILON, GRAD, GRAD_SQUARED, LR, M, ONE_MINUS, SLOTS, UPDATE, UPDATE_RSQRT,
    V, VAR, WEIGHT_DECAY,
)
from tasks cimport Range, ceil_div, nth_range, run_tasks, threads_worth_using
from vec cimport LANES, load, splat, sum_lanes, vabs, vec

from fastadafactor._native import huge_pages

cnp.import_array()

cdef enum:
    PIECE = 1024
    LEAST_EACH = 1 << 16  # elements; between two calls from Python the pool has usually gone to sleep
    HUGE_RESULT = 1 << 20  # elements from which NumPy asks for huge pages

cdef float MODERATE = 1e30


cdef struct Job:
    Traversal rule
    int step_slot  # the result that is checked, besides V
    bint* failed


cdef inline void lamb_from_gradient(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD)
    write(at, GRAD_SQUARED, g * g)
    lamb_next(at, k)


cdef void lamb_from_gradient_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(lamb_from_gradient, frame, start, stop)


cdef inline vec magnitude(const Job* job, Py_ssize_t index, Py_ssize_t count) noexcept nogil:
    cdef vec v = load(job.rule.frame.target[V], F32, index, count)
    return vabs(v) + vabs(load(job.rule.frame.target[job.step_slot], F32, index, count))


cdef void run_piece(const void* shared, Py_ssize_t number) noexcept nogil:
    cdef Job* job = <Job*>shared
    cdef Range piece = nth_range(number, PIECE, job.rule.size)
    cdef Frame frame = job.rule.frame
    cdef vec total = splat(0)
    run_range(&job.rule, &frame, piece.start, piece.stop)
    while piece.start + LANES <= piece.stop:
        total += magnitude(job, piece.start, LANES)
        piece.start += LANES
    if piece.start < piece.stop:
        total += magnitude(job, piece.start, piece.stop - piece.start)
    if not sum_lanes(total) < MODERATE:
        job.failed[0] = True


cdef cnp.ndarray new_result(cnp.ndarray like):
    if cnp.PyArray_SIZE(like) >= HUGE_RESULT:
        return huge_pages.empty((<object>like).shape)
    return cnp.PyArray_EMPTY(like.ndim, like.shape, cnp.NPY_FLOAT32, False)


cdef object run(Loop loop, double* k, dict inputs, tuple result_slots, int threads):
    """The last result is the step. A square that is not given is kept where the update then overwrites it."""
    cdef Job job
    cdef Constants constants
    cdef bint failed = False
    cdef cnp.ndarray array, gradient = inputs[GRAD]
    cdef Frame* frame = &job.rule.frame
    cdef Py_ssize_t size = cnp.PyArray_SIZE(gradient)
    cdef Py_ssize_t[<int>SLOTS] gaps
    cdef int slot, scalar
    cdef list results = []
    start_traversal(&job.rule, loop, DENSE, size)
    derive(k)
    for scalar in range(SCALARS):
        constants.k[scalar], constants.positive[scalar] = splat(k[scalar]), k[scalar] > 0
    for slot, value in inputs.items():
        array = cnp.PyArray_FROM_OTF(value, cnp.NPY_FLOAT32, cnp.NPY_ARRAY_ALIGNED)
        if not cnp.PyArray_SAMESHAPE(array, gradient):
            raise ValueError("the operands must have one shape")
        inputs[slot] = array if fit_rows(&job.rule, array, array.shape, &gaps[slot]) else cnp.PyArray_Copy(array)
    for slot in result_slots:
        array, job.step_slot = new_result(gradient), slot
        results.append(array)
        bind(&job.rule, slot, RESULT, array.data, F32, 0)
    if loop == lamb_from_gradient_loop:
        bind(&job.rule, GRAD_SQUARED, UPDATED, frame.target[UPDATE], F32, 0)
    for slot, array in inputs.items():
        bind(&job.rule, slot, INPUT, array.data, F32, gaps[slot])
    frame.layout, frame.constants, job.rule.aligned_slot, job.failed = F32, &constants, -1, &failed
    with nogil:
        run_tasks(run_piece, &job, ceil_div(size, PIECE), threads_worth_using(threads, size, LEAST_EACH))
    return None if failed else tuple(results)


cdef dict inputs_among(dict symbols):
    cdef dict inputs = {GRAD: symbols["g"], M: symbols["m"], V: symbols["v"], VAR: symbols["p"]}
    if "g2" in symbols:
        inputs[GRAD_SQUARED] = symbols["g2"]
    return inputs


cdef int set_scalars(double* k, dict given) except -1:
    memset(k, 0, SCALARS * sizeof(double))
    k[BETA1], k[ONE_MINUS + BETA1] = given["b1"], given["c1"]
    k[BETA2], k[ONE_MINUS + BETA2] = given["b2"], given["c2"]
    k[ONE_MINUS + BETA1_POWER], k[ONE_MINUS + BETA2_POWER] = given.get("bias1", 1), given.get("bias2", 1)
    k[LR], k[WEIGHT_DECAY], k[EPSILON] = given.get("lr", 0), given.get("decay", 0), given["eps"]
    return 0


def adam(dict symbols, int threads):
    """As `ops.adam_apply_one`, with a decay and bias corrections if the symbols have them. Returns v, m, p."""
    cdef double k[SCALARS]
    cdef Loop loop = adam_loop
    set_scalars(k, symbols)
    # The rules have no corrections, so they fold into the other scalars.
    cdef double root = sqrt(k[ONE_MINUS + BETA2_POWER]), scale = root / k[ONE_MINUS + BETA1_POWER]
    k[LR], k[WEIGHT_DECAY], k[EPSILON] = k[LR] * scale, k[WEIGHT_DECAY] / scale, k[EPSILON] * root
    k[ONE_MINUS + BETA1_POWER] = k[ONE_MINUS + BETA2_POWER] = 1
    if "decay" in symbols:
        loop = adam_weight_decay_loop
    return run(loop, k, inputs_among(symbols), (V, M, VAR), threads)


def lamb(dict symbols, int threads):
    """As `ops.lamb_next_mv_with_decay`. Without the symbol g2, it squares g."""
    cdef double k[SCALARS]
    cdef Loop loop = lamb_from_gradient_loop
    set_scalars(k, symbols)
    if "g2" in symbols:
        loop = lamb_next_loop
    return run(loop, k, inputs_among(symbols), (UPDATE_RSQRT, M, V, UPDATE), threads)
