# What a rule is written in, and the loop around it, which owns dtypes and tails. slots.pxd names the operands.
from dtype cimport BF16, F16, F32, UNSUPPORTED
from output cimport store_output
from rounding cimport saturated, store_stochastic, uvec
from slots cimport GRAD, M, ONE_MINUS, OUT, SLOTS, VAR, W
from vec cimport LANES, element, load, prefetch, prefetch_far, store, vec

cdef enum:
    SCALARS = 2 * ONE_MINUS
    MIXED = UNSUPPORTED
    ROUNDED = 0
    EXACT = 1


cdef struct Constants:
    vec k[SCALARS]
    bint positive[SCALARS]


cdef struct Frame:
    char* source[SLOTS]
    char* target[SLOTS]
    char* upcoming[SLOTS]  # prefetched in step with the elements at hand
    int dtype[SLOTS]
    Py_ssize_t w_index_mask  # 0 while one vector of slot W serves the whole span, else all ones
    bint streaming  # whether slot OUT is stored round the cache
    int layout  # the dtype of all data, if all state is float32; else MIXED
    const Constants* constants


cdef struct Training:
    # What an optimizer class adds to a rule: clipping, stochastic rounding, and a pass that only measures.
    vec weights, gradient, grad_scale
    uvec noise
    int state_dtype
    bint stochastic, stochastic_state, measuring, fetches
    vec grad_squares, weight_squares, update_squares


cdef struct Cursor:
    Frame* frame
    int layout
    Py_ssize_t index
    Py_ssize_t count
    Training* training  # NULL in a primitive


ctypedef void (*Rule)(Cursor at, const vec* k) noexcept nogil
ctypedef void (*Loop)(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil


cdef inline int usual_dtype(int slot, int layout) noexcept nogil:
    return layout if slot < M else F32


cdef inline int dtype_at(Cursor at, int slot) noexcept nogil:
    if at.layout == MIXED:
        return at.frame.dtype[slot]
    return at.training.state_dtype if at.training and slot >= M else usual_dtype(slot, at.layout)


cdef inline void fetch_slot(Cursor at, int slot) noexcept nogil:
    prefetch_far(element(at.frame.upcoming[slot], dtype_at(at, slot), at.index))


cdef inline vec read(Cursor at, int slot) noexcept nogil:
    cdef int dtype = dtype_at(at, slot)
    cdef const char* source = at.frame.source[slot]
    if not at.training:
        prefetch(element(at.frame.upcoming[slot], dtype, at.index))
    elif slot == GRAD:
        return at.training.gradient
    elif slot == VAR:
        return at.training.weights
    elif at.training.fetches:
        fetch_slot(at, slot)
    if dtype == F32:
        return load(source, F32, at.index, at.count)
    return load(source, F16 if dtype == F16 else BF16, at.index, at.count)


cdef inline vec read_by_channel(Cursor at) noexcept nogil:
    return load(at.frame.source[W], F32, at.index & at.frame.w_index_mask, at.count)


cdef inline vec write(Cursor at, int slot, vec value) noexcept nogil:
    """Returns the value unrounded."""
    cdef int dtype = dtype_at(at, slot)
    cdef vec stored = saturated(value, dtype) if at.training and slot >= M else value
    if at.training and at.training.measuring:
        return value
    if at.training and (at.training.stochastic if slot == VAR else at.training.stochastic_state):
        store_stochastic(at.frame.target[slot], dtype, at.index, at.count, stored, at.training.noise)
    else:
        store(at.frame.target[slot], dtype, at.index, at.count, stored)
    return value


cdef inline void output(Cursor at, vec value, bint exact) noexcept nogil:
    """Writes slot OUT. A value that is `exact` is 0 or an element of the data."""
    if at.layout == MIXED:
        write(at, OUT, value)
        return
    if not at.frame.streaming:
        prefetch(element(at.frame.upcoming[OUT], at.layout, at.index))
    store_output(element(at.frame.target[OUT], at.layout, at.index), at.layout, value, exact, at.frame.streaming)


cdef inline bint enabled(Cursor at, int scalar) noexcept nogil:
    return at.frame.constants.positive[scalar]


cdef inline Py_ssize_t whole_vectors(
    Rule rule, Frame* frame, const vec* k, int layout, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    # No store can alias a copy, so its addresses stay in registers. The compiler copies only what the rule uses.
    cdef Frame copy = frame[0]
    while start + LANES <= stop:
        rule(Cursor(&copy, layout, start, LANES, NULL), k)
        start += LANES
    return start


cdef inline void sweep(Rule rule, Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """The usual layouts get a loop each. The last loop, which asks for each operand's dtype, also takes their tails."""
    cdef Constants constants = frame.constants[0]  # as with the frame; what depends on them alone leaves the loop
    cdef const vec* k = &constants.k[0]
    if frame.layout == F32:
        start = whole_vectors(rule, frame, k, F32, start, stop)
    elif frame.layout == F16:
        start = whole_vectors(rule, frame, k, F16, start, stop)
    elif frame.layout == BF16:
        start = whole_vectors(rule, frame, k, BF16, start, stop)
    while start < stop:
        rule(Cursor(frame, MIXED, start, stop - start, NULL), k)
        start += LANES
