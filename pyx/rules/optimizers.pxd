# The optimizers' rules. fa.ops finds a rule's loop in the table at the end.
from dtype cimport item_size
from formulas cimport moving_average
from libc.math cimport INFINITY, pow, sqrt
from libc.string cimport memcpy
from rules.vocabulary cimport MIXED, Cursor, Frame, enabled, read, sweep, write
from slots cimport (
    ACCUM, ACCUM_UPDATE, ALPHA, BETA, BETA1, BETA1_POWER, BETA2, BETA2_POWER, DAMPENING, EPSILON, FALLING_RATE,
    GLOBAL_STEP, GRAD, GRAD_ACCUM, GRAD_SQUARED, INVERSE_ALPHA, INVERSE_LR, L1, L2, L2_FACTOR, L2_SHRINKAGE, LINEAR,
    LOGBASE, LR, LR_POWER, M, MEAN_GRADIENT, MEAN_SQUARE, MOMENT, MOMENTUM, ONE_MINUS, RHO, ROOT_POWER, SIGN_DECAY,
    STAT, STEP_SIZE, UNBIAS1, UNBIAS2, UPDATE, UPDATE_RSQRT, UPDATE_SLOTS, USE_AMSGRAD, USE_NESTEROV, USE_WEIGHT_DECAY,
    U_NORM, V, VALUE, VAR, VHAT, WEIGHT_DECAY, W_NORM,
)
from vec cimport less, madd, splat, unless_equal, vabs, vec, vmax, vmin, vrsqrt, vsqrt, where
from vecmath cimport LOG2_E, is_zero, vclamp, vexp2, vexp2m1, vlog2, vlog2p1, vsign


cdef inline void derive(double* k) noexcept nogil:
    """What would otherwise be computed for every vector. A scalar that the operation lacks is 0."""
    if k[GLOBAL_STEP] > 0:
        k[ONE_MINUS + BETA1_POWER] = 1 - pow(k[BETA1], k[GLOBAL_STEP])
        k[ONE_MINUS + BETA2_POWER] = 1 - pow(k[BETA2], k[GLOBAL_STEP])
    k[UNBIAS1] = 1 / k[ONE_MINUS + BETA1_POWER]
    k[UNBIAS2] = 1 / k[ONE_MINUS + BETA2_POWER]
    k[STEP_SIZE] = k[LR] * sqrt(k[ONE_MINUS + BETA2_POWER]) * k[UNBIAS1]
    if k[W_NORM] > 0 and k[U_NORM] > 0:
        k[STEP_SIZE] *= k[W_NORM] / k[U_NORM]
    k[INVERSE_LR] = 1 / k[LR]
    k[INVERSE_ALPHA] = 1 / k[ALPHA]
    k[L2_FACTOR] = 1 / (1 + k[ALPHA] * k[L2])
    k[ROOT_POWER] = k[LR_POWER] == -0.5
    k[FALLING_RATE] = k[LR_POWER] < 0


cdef inline vec over(vec a, vec b) noexcept nogil:
    """a / b, but 0 where nothing has accumulated in b."""
    return a / where(is_zero(b), splat(INFINITY), b)


cdef inline vec over_root(vec a, vec b) noexcept nogil:
    return a * where(is_zero(b), b, vrsqrt(b))


cdef inline vec soft_threshold(vec x, vec threshold) noexcept nogil:
    """sign(x) * max(|x| - threshold, 0)"""
    return x - vclamp(x, threshold)


cdef inline vec add(Cursor at, int slot, vec amount) noexcept nogil:
    return write(at, slot, read(at, slot) + amount)


cdef inline vec average(Cursor at, const vec* k, int slot, vec sample, int keep) noexcept nogil:
    return write(at, slot, moving_average(read(at, slot), sample, k[keep], k[ONE_MINUS + keep]))


cdef inline void descend(Cursor at, vec rate, vec direction) noexcept nogil:
    cdef vec var = read(at, VAR)
    if at.training and at.training.measuring:
        at.training.weight_squares = madd(var, var, at.training.weight_squares)
        at.training.update_squares = madd(direction, direction, at.training.update_squares)
    cdef vec new = madd(-rate, direction, var)
    write(at, VAR, unless_equal(new, var) if at.training else new)


cdef inline vec decayed(Cursor at, const vec* k, int decay, vec direction) noexcept nogil:
    """Without decay, a class leaves an infinite weight infinite, as torch does."""
    return madd(k[decay], read(at, VAR), direction) if not at.training or enabled(at, decay) else direction


cdef inline vec l1_step(Cursor at, const vec* k, vec rate, vec g) noexcept nogil:
    return soft_threshold(madd(-rate, g, read(at, VAR)), rate * k[L1])


cdef inline void assign(Cursor at, const vec* k) noexcept nogil:
    write(at, VAR, read(at, VALUE))


cdef inline void assign_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t size = item_size(frame.dtype[VAR])
    if frame.layout == MIXED:
        sweep(assign, frame, start, stop)
    else:
        memcpy(frame.target[VAR] + start * size, frame.source[VALUE] + start * size, (stop - start) * size)


cdef inline void assign_sub(Cursor at, const vec* k) noexcept nogil:
    add(at, VAR, -read(at, VALUE))


cdef inline void assign_sub_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(assign_sub, frame, start, stop)


cdef inline void gradient_descent(Cursor at, const vec* k) noexcept nogil:
    descend(at, k[STEP_SIZE], read(at, GRAD))


cdef inline void gradient_descent_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(gradient_descent, frame, start, stop)


cdef inline void proximal_gradient_descent(Cursor at, const vec* k) noexcept nogil:
    write(at, VAR, l1_step(at, k, k[ALPHA], read(at, GRAD)) * k[L2_FACTOR])


cdef inline void proximal_gradient_descent_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(proximal_gradient_descent, frame, start, stop)


cdef inline void sgd(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = decayed(at, k, WEIGHT_DECAY, read(at, GRAD)), stat, accum
    cdef int slot = M if at.training else ACCUM
    if enabled(at, MOMENTUM):
        accum = moving_average(read(at, slot), g, k[MOMENTUM], k[ONE_MINUS + DAMPENING])
        if not at.training:  # a class knows its first step by its count
            stat = read(at, STAT)
            accum = where(less(splat(0), stat), g, accum)
            write(at, STAT, vmin(splat(0), stat))
        write(at, slot, accum)
        g = madd(k[MOMENTUM], accum, g) if enabled(at, USE_NESTEROV) else accum
    descend(at, k[LR], g)


cdef inline void sgd_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(sgd, frame, start, stop)


cdef inline void momentum(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD)
    cdef vec accum = write(at, ACCUM, madd(k[MOMENTUM], read(at, ACCUM), g))
    descend(at, k[LR], madd(k[MOMENTUM], accum, g) if enabled(at, USE_NESTEROV) else accum)


cdef inline void momentum_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(momentum, frame, start, stop)


cdef inline void keras_momentum(Cursor at, const vec* k) noexcept nogil:
    cdef vec step = -k[LR] * read(at, GRAD)
    cdef vec accum = write(at, ACCUM, madd(k[MOMENTUM], read(at, ACCUM), step))
    add(at, VAR, madd(k[MOMENTUM], accum, step) if enabled(at, USE_NESTEROV) else accum)


cdef inline void keras_momentum_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(keras_momentum, frame, start, stop)


cdef inline void add_sign(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD), m = average(at, k, M, g, BETA)
    descend(at, k[LR], g * madd(k[SIGN_DECAY], vsign(g) * vsign(m), k[ALPHA]))


cdef inline void add_sign_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(add_sign, frame, start, stop)


cdef inline void power_sign(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD), m = average(at, k, M, g, BETA)
    cdef vec sign = vsign(g) * vsign(m), power = splat(LOG2_E) * k[LOGBASE] * k[SIGN_DECAY]
    # Both powers are the same for every element, so they are taken outside the loop.
    cdef vec factor = where(less(sign, splat(0)), vexp2(-power), sign + splat(1))
    descend(at, k[LR], g * where(less(splat(0), sign), vexp2(power), factor))


cdef inline void power_sign_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(power_sign, frame, start, stop)


cdef inline void lion(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD), sign = vsign(moving_average(read(at, M), g, k[BETA1], k[ONE_MINUS + BETA1]))
    average(at, k, M, g, BETA2)
    descend(at, k[LR], decayed(at, k, WEIGHT_DECAY, sign))


cdef inline vec adam_direction(Cursor at, const vec* k, bint amsgrad=False) noexcept nogil:
    cdef vec g = decayed(at, k, L2, read(at, GRAD)) if at.training else read(at, GRAD)
    # Read before m is stored: a load waits behind a store to the same place in another page.
    cdef vec v = moving_average(read(at, V), g * g, k[BETA2], k[ONE_MINUS + BETA2]), m = average(at, k, M, g, BETA1)
    write(at, V, v)
    if amsgrad:
        v = write(at, VHAT, vmax(read(at, VHAT), v))
    elif not at.training and enabled(at, USE_NESTEROV):
        m = moving_average(m, g, k[BETA1], k[ONE_MINUS + BETA1])
    return over(m, vsqrt(v) + k[EPSILON])


cdef inline void adam(Cursor at, const vec* k) noexcept nogil:
    descend(at, k[STEP_SIZE], adam_direction(at, k))


cdef inline void adam_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(adam, frame, start, stop)


cdef inline void adam_update(Cursor at, const vec* k) noexcept nogil:
    write(at, UPDATE, -k[STEP_SIZE] * adam_direction(at, k))


cdef inline void adam_update_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(adam_update, frame, start, stop)


cdef inline void adam_weight_decay(Cursor at, const vec* k) noexcept nogil:
    cdef vec direction = adam_direction(at, k, at.training and enabled(at, USE_AMSGRAD))
    descend(at, k[LR], decayed(at, k, WEIGHT_DECAY, direction * k[UNBIAS1] if at.training else direction))


cdef inline void adam_weight_decay_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(adam_weight_decay, frame, start, stop)


cdef inline void amsgrad(Cursor at, const vec* k) noexcept nogil:
    descend(at, k[STEP_SIZE], adam_direction(at, k, True))


cdef inline void amsgrad_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(amsgrad, frame, start, stop)


cdef inline void ada_max(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD), m = average(at, k, M, g, BETA1)
    cdef vec v = write(at, V, vmax(k[BETA2] * read(at, V), vabs(g)))
    descend(at, k[STEP_SIZE], over(m, v + k[EPSILON]))


cdef inline void ada_max_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(ada_max, frame, start, stop)


cdef inline void lamb_update(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD), decay = k[USE_WEIGHT_DECAY] * k[WEIGHT_DECAY] * read(at, VAR)
    cdef vec m = average(at, k, M, g, BETA1) * k[UNBIAS1], v = average(at, k, V, g * g, BETA2) * k[UNBIAS2]
    write(at, UPDATE, over(m, vsqrt(v) + k[EPSILON]) + decay)


cdef inline void lamb_update_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(lamb_update, frame, start, stop)


cdef inline void lamb_next(Cursor at, const vec* k) noexcept nogil:
    cdef vec decay = k[WEIGHT_DECAY] * read(at, VAR)
    cdef vec m = average(at, k, M, read(at, GRAD), BETA1) * k[UNBIAS1]
    cdef vec v = average(at, k, V, read(at, GRAD_SQUARED), BETA2) * k[UNBIAS2]
    write(at, UPDATE_RSQRT, over_root(m, v + k[EPSILON]) + decay)
    write(at, UPDATE, over(m, vsqrt(v) + k[EPSILON]) + decay)


cdef inline void lamb_next_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(lamb_next, frame, start, stop)


cdef inline void adadelta(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD), accum = average(at, k, ACCUM, g * g, RHO)
    cdef vec update = over_root(g, accum + k[EPSILON]) * vsqrt(read(at, ACCUM_UPDATE) + k[EPSILON])
    average(at, k, ACCUM_UPDATE, update * update, RHO)
    descend(at, k[LR], update)


cdef inline void adadelta_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(adadelta, frame, start, stop)


cdef inline void adagrad(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD)
    cdef vec accum = add(at, ACCUM, g * g) if enabled(at, UPDATE_SLOTS) else read(at, ACCUM)
    descend(at, k[LR], over(g, vsqrt(accum) + k[EPSILON]))


cdef inline void adagrad_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(adagrad, frame, start, stop)


cdef inline void proximal_adagrad(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD), rate = over_root(k[LR], add(at, ACCUM, g * g))
    write(at, VAR, l1_step(at, k, rate, g) / madd(rate, k[L2], splat(1)))


cdef inline void proximal_adagrad_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(proximal_adagrad, frame, start, stop)


cdef inline void adagrad_da(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD), z = soft_threshold(add(at, GRAD_ACCUM, g), k[L1] * k[GLOBAL_STEP])
    cdef vec curvature = k[L2] * k[GLOBAL_STEP] * k[LR] + vsqrt(add(at, ACCUM, g * g))
    write(at, VAR, where(is_zero(curvature), read(at, VAR), -k[LR] * z / curvature))


cdef inline void adagrad_da_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(adagrad_da, frame, start, stop)


cdef inline void rms_prop(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD), variance = average(at, k, MEAN_SQUARE, g * g, RHO) + k[EPSILON]
    add(at, VAR, -write(at, MOMENT, madd(k[MOMENTUM], read(at, MOMENT), over_root(k[LR] * g, variance))))


cdef inline void rms_prop_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(rms_prop, frame, start, stop)


cdef inline void centered_rms_prop(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD), mean = average(at, k, MEAN_GRADIENT, g, RHO), old = read(at, MOMENT)
    cdef vec variance = madd(-mean, mean, average(at, k, MEAN_SQUARE, g * g, RHO)) + k[EPSILON]
    cdef vec moment = madd(k[MOMENTUM], old, k[LR] * g * vrsqrt(variance))
    write(at, MOMENT, where(less(splat(0), variance), moment, old))
    add(at, VAR, where(less(splat(0), variance), -moment, splat(0)))


cdef inline void centered_rms_prop_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(centered_rms_prop, frame, start, stop)


cdef inline vec accum_power(Cursor at, const vec* k, vec square, vec* growth) noexcept nogil:
    """Adds to accum. Returns accum^-lr_power, and how much that grew, which a subtraction would lose."""
    cdef vec old = read(at, ACCUM), new = write(at, ACCUM, old + square), power = splat(1)
    growth[0] = splat(0)
    if enabled(at, ROOT_POWER):
        power = vsqrt(new)
        growth[0] = over(square, power + vsqrt(old))
    elif enabled(at, FALLING_RATE):
        power = vexp2(-k[LR_POWER] * vlog2(new))
        growth[0] = -power * vexp2m1(k[LR_POWER] * vlog2p1(vmax(square / old, splat(0))))
    return power


cdef inline void ftrl(Cursor at, const vec* k) noexcept nogil:
    cdef vec g = read(at, GRAD), var = read(at, VAR), growth
    cdef vec curvature = madd(accum_power(at, k, g * g, &growth), k[INVERSE_LR], splat(2) * k[L2])
    cdef vec z = add(at, LINEAR, madd(splat(2) * k[L2_SHRINKAGE] - growth * k[INVERSE_LR], var, g))
    write(at, VAR, over(soft_threshold(-z, k[L1]), curvature))


cdef inline void ftrl_loop(Frame* frame, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    sweep(ftrl, frame, start, stop)


cdef inline dict optimizer_loops():
    return {
        "assign": <size_t>assign_loop, "assign_sub": <size_t>assign_sub_loop,
        "gradient_descent": <size_t>gradient_descent_loop,
        "proximal_gradient_descent": <size_t>proximal_gradient_descent_loop, "sgd": <size_t>sgd_loop,
        "momentum": <size_t>momentum_loop, "keras_momentum": <size_t>keras_momentum_loop,
        "add_sign": <size_t>add_sign_loop, "power_sign": <size_t>power_sign_loop, "adam": <size_t>adam_loop,
        "adam_update": <size_t>adam_update_loop, "adam_weight_decay": <size_t>adam_weight_decay_loop,
        "amsgrad": <size_t>amsgrad_loop, "ada_max": <size_t>ada_max_loop, "lamb_update": <size_t>lamb_update_loop,
        "lamb_next": <size_t>lamb_next_loop,
        "adadelta": <size_t>adadelta_loop, "adagrad": <size_t>adagrad_loop,
        "proximal_adagrad": <size_t>proximal_adagrad_loop, "adagrad_da": <size_t>adagrad_da_loop,
        "rms_prop": <size_t>rms_prop_loop, "centered_rms_prop": <size_t>centered_rms_prop_loop,
        "ftrl": <size_t>ftrl_loop,
    }
