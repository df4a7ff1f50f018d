# The names of a rule's arrays (slots) and scalars. constants.pyx shows them to Python.

# An argument of a function in fa.ops goes to the slot or scalar of its name.
cpdef enum:
    # Data, which usually shares one dtype.
    VAR, GRAD, GRAD_SQUARED, VALUE, UPDATE, UPDATE_RSQRT, X, Y, DY, GATE, OUT, GATE_OUT
    # State, which is usually float32.
    M, V, VHAT, ACCUM, ACCUM_UPDATE, GRAD_ACCUM, LINEAR, STAT, MEAN_GRADIENT, MEAN_SQUARE, MOMENT, W, MASK
    SLOTS


cpdef enum:
    LR, ALPHA, BETA, BETA1, BETA2, BETA1_POWER, BETA2_POWER, RHO, MOMENTUM, DAMPENING, EPSILON, WEIGHT_DECAY
    L1, L2, L2_SHRINKAGE, LR_POWER, LOGBASE, SIGN_DECAY, GLOBAL_STEP, W_NORM, U_NORM
    USE_NESTEROV, UPDATE_SLOTS, USE_WEIGHT_DECAY, USE_AMSGRAD
    # Set by `derive`.
    STEP_SIZE, UNBIAS1, UNBIAS2, INVERSE_LR, INVERSE_ALPHA, L2_FACTOR, ROOT_POWER, FALLING_RATE
    # k[ONE_MINUS + BETA1] is 1 - beta1, taken in float64 unless the caller passes it.
    ONE_MINUS


# Adafactor's own coefficients follow the scalars.
cpdef enum:
    MIN_SCALE = 2 * ONE_MINUS
    CLIP_THRESHOLD, MEAN_FLOOR, MAX_FACTOR, UNSCALED_DECAY
    COEFFICIENTS
