# The activations' rules. Each passes NaN on, and takes its limit at the infinities.
from libc.float cimport FLT_MAX
from libc.math cimport M_LOG2E, M_PI, sqrt
from rules.vocabulary cimport EXACT, ROUNDED, Cursor, Frame, output, read, read_by_channel, sweep, write
from slots cimport ALPHA, DY, GATE, GATE_OUT, INVERSE_ALPHA, MASK, X
from vec cimport in_register, less, madd, splat, vabs, vec, vmax, where
from vecmath cimport LOG2_E, is_nan, load_bits, store_bits, vclamp, vexp2, vexp2m1


cdef inline vec gated(vec x, vec exponent) noexcept nogil:
    """x * sigmoid(u), given -u * log2(e)."""
    return x / (splat(1) + vexp2(exponent))


cdef inline vec sigmoid(vec exponent, vec* slope) noexcept nogil:
    """sigmoid(u) and its derivative, given -u * log2(e). Neither cancels nor overflows."""
    cdef vec small = vexp2(-vabs(exponent)), upper = splat(1) / (splat(1) + small), lower = small * upper
    slope[0] = lower * upper
    return where(less(exponent, splat(0)), upper, lower)


cdef inline vec gelu_factor(vec x, double cubic_weight, double scale) noexcept nogil:
    """GELU's tanh form is x * sigmoid(u). This is scale * u / x for a cubic weight of 1, and scale * du/dx for 3."""
    cdef double linear = scale * sqrt(8 / M_PI)
    return madd(x * x, splat(linear * 0.044715 * cubic_weight), splat(linear))


cdef inline vec leaky(vec x, vec negative_side) noexcept nogil:
    return where(less(splat(0), x), x, negative_side)


cdef inline void relu(Cursor at, const vec* k) noexcept nogil:
    output(at, vmax(splat(0), read(at, X)), EXACT)


cdef inline void relu_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(relu, frame, start, stop)


cdef inline void relu_mask(Cursor at, const vec* k) noexcept nogil:
    store_bits(at.frame.target[MASK], at.index, at.count, less(splat(0), read(at, X)))


cdef inline void relu_mask_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(relu_mask, frame, start, stop)


cdef inline void relu_grad(Cursor at, const vec* k) noexcept nogil:
    output(at, where(load_bits(at.frame.source[MASK], at.index, at.count), read(at, DY), splat(0)), EXACT)


cdef inline void relu_grad_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(relu_grad, frame, start, stop)


cdef inline void relu6_grad(Cursor at, const vec* k) noexcept nogil:
    cdef vec x = read(at, X), dy = where(less(splat(0), x) & ~less(splat(6), x), read(at, DY), splat(0))
    output(at, where(is_nan(x), x, dy), EXACT)


cdef inline void relu6_grad_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(relu6_grad, frame, start, stop)


cdef inline void prelu(Cursor at, const vec* k) noexcept nogil:
    cdef vec x = in_register(read(at, X))
    output(at, leaky(x, read_by_channel(at) * x), ROUNDED)


cdef inline void prelu_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(prelu, frame, start, stop)


cdef inline void celu(Cursor at, const vec* k) noexcept nogil:
    cdef vec x = read(at, X)
    output(at, leaky(x, k[ALPHA] * vexp2m1(x * k[INVERSE_ALPHA] * splat(LOG2_E))), ROUNDED)


cdef inline void celu_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(celu, frame, start, stop)


cdef inline void selu(Cursor at, const vec* k) noexcept nogil:
    cdef vec x = read(at, X)
    output(at, splat(1.0507009873554805) * leaky(x, splat(1.6732632423543772) * vexp2m1(x * splat(LOG2_E))), ROUNDED)


cdef inline void selu_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(selu, frame, start, stop)


cdef inline void gelu(Cursor at, const vec* k) noexcept nogil:
    cdef vec x = vmax(splat(-FLT_MAX), read(at, X))
    output(at, gated(x, x * gelu_factor(x, 1, -M_LOG2E)), ROUNDED)


cdef inline void gelu_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(gelu, frame, start, stop)


cdef inline void gelu_grad(Cursor at, const vec* k) noexcept nogil:
    cdef vec x = vclamp(read(at, X), splat(100)), slope
    cdef vec gate = sigmoid(x * gelu_factor(x, 1, -M_LOG2E), &slope)
    output(at, read(at, DY) * madd(x * gelu_factor(x, 3, 1), slope, gate), ROUNDED)


cdef inline void gelu_grad_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(gelu_grad, frame, start, stop)


cdef inline void fast_gelu(Cursor at, const vec* k) noexcept nogil:
    cdef vec x = vmax(splat(-FLT_MAX), read(at, X))
    output(at, gated(x, x * splat(-1.702 * M_LOG2E)), ROUNDED)


cdef inline void fast_gelu_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(fast_gelu, frame, start, stop)


cdef inline void fast_gelu_grad(Cursor at, const vec* k) noexcept nogil:
    cdef vec x = vclamp(read(at, X), splat(100)), slope
    cdef vec gate = sigmoid(x * splat(-1.702 * M_LOG2E), &slope)
    output(at, read(at, DY) * madd(x * splat(1.702), slope, gate), ROUNDED)


cdef inline void fast_gelu_grad_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(fast_gelu_grad, frame, start, stop)


cdef inline void glu(Cursor at, const vec* k) noexcept nogil:
    output(at, gated(read(at, X), read(at, GATE) * splat(-LOG2_E)), ROUNDED)


cdef inline void glu_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(glu, frame, start, stop)


cdef inline void glu_grad(Cursor at, const vec* k) noexcept nogil:
    cdef vec dy = read(at, DY), x = read(at, X), slope
    output(at, dy * sigmoid(read(at, GATE) * splat(-LOG2_E), &slope), ROUNDED)
    write(at, GATE_OUT, dy * (x * slope))


cdef inline void glu_grad_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(glu_grad, frame, start, stop)


cdef inline dict activation_loops():
    return {
        "relu": <size_t>relu_loop, "relu_mask": <size_t>relu_mask_loop, "relu_grad": <size_t>relu_grad_loop,
        "relu6_grad": <size_t>relu6_grad_loop, "prelu": <size_t>prelu_loop, "celu": <size_t>celu_loop,
        "selu": <size_t>selu_loop, "gelu": <size_t>gelu_loop, "gelu_grad": <size_t>gelu_grad_loop,
        "fast_gelu": <size_t>fast_gelu_loop, "fast_gelu_grad": <size_t>fast_gelu_grad_loop, "glu": <size_t>glu_loop,
        "glu_grad": <size_t>glu_grad_loop,
    }
