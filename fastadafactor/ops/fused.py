"""The building blocks that MindSpore's graph passes fuse Adam and LAMB into. The caller passes 1−β1 and 1−β2."""

from __future__ import annotations

from .._checks import Array
from ._driver import (
    BelowOne,
    Input,
    InputSquares,
    NonZero,
    Positive,
    Quadruple,
    Scalar,
    Squares,
    Triple,
    Updated,
    elementwise,
    run,
)


@elementwise("adam", returns="var m v")
def fused_adam(
    beta1: Scalar,
    one_minus_beta1: Scalar,
    beta2: Scalar,
    one_minus_beta2: Scalar,
    epsilon: Scalar,
    lr: Scalar,
    var: Updated,
    m: Updated,
    v: Squares,
    grad: Input,
) -> Triple:
    """Adam without bias correction, in place. Returns var, m, v.

    m = β1·m + one_minus_beta1·grad
    v = β2·v + one_minus_beta2·grad²
    var −= lr·m/(√v + ε)
    """
    return run(fused_adam, beta1, one_minus_beta1, beta2, one_minus_beta2, epsilon, lr, var, m, v, grad)


@elementwise("adam_weight_decay", returns="var m v")
def fused_adam_weight_decay(
    beta1: Scalar,
    one_minus_beta1: Scalar,
    beta2: Scalar,
    one_minus_beta2: Scalar,
    epsilon: Scalar,
    lr: Scalar,
    var: Updated,
    m: Updated,
    v: Squares,
    grad: Input,
    weight_decay: Scalar,
) -> Triple:
    """AdamW without bias correction, in place. Returns var, m, v.

    m = β1·m + one_minus_beta1·grad
    v = β2·v + one_minus_beta2·grad²
    var −= lr·(m/(√v + ε) + weight_decay·var)
    """
    return run(
        fused_adam_weight_decay,
        beta1,
        one_minus_beta1,
        beta2,
        one_minus_beta2,
        epsilon,
        lr,
        var,
        m,
        v,
        grad,
        weight_decay,
    )


@elementwise("adam", returns="v m var")
def adam_apply_one(
    grad: Input,
    v: InputSquares,
    m: Input,
    var: Input,
    lr: Scalar,
    beta1: Scalar,
    one_minus_beta1: Scalar,
    beta2: Scalar,
    one_minus_beta2: Scalar,
    epsilon: Scalar,
) -> Triple:
    """`fused_adam`, changing nothing. Returns new v, m, var.

    m = β1·m + one_minus_beta1·grad
    v = β2·v + one_minus_beta2·grad²
    var −= lr·m/(√v + ε)
    """
    return run(adam_apply_one, grad, v, m, var, lr, beta1, one_minus_beta1, beta2, one_minus_beta2, epsilon)


@elementwise("adam", returns="v m var")
def adam_apply_one_assign(
    grad: Input,
    v: Squares,
    m: Updated,
    var: Updated,
    lr: Scalar,
    beta1: Scalar,
    one_minus_beta1: Scalar,
    beta2: Scalar,
    one_minus_beta2: Scalar,
    epsilon: Scalar,
) -> Triple:
    """`adam_apply_one` in place. Returns v, m, var.

    m = β1·m + one_minus_beta1·grad
    v = β2·v + one_minus_beta2·grad²
    var −= lr·m/(√v + ε)
    """
    return run(adam_apply_one_assign, grad, v, m, var, lr, beta1, one_minus_beta1, beta2, one_minus_beta2, epsilon)


@elementwise("adam_weight_decay", returns="v m var")
def adam_apply_one_with_decay(
    grad: Input,
    v: InputSquares,
    m: Input,
    var: Input,
    lr: Scalar,
    beta1: Scalar,
    one_minus_beta1: Scalar,
    beta2: Scalar,
    one_minus_beta2: Scalar,
    weight_decay: Scalar,
    epsilon: Scalar,
) -> Triple:
    """`fused_adam_weight_decay`, changing nothing. Returns new v, m, var.

    m = β1·m + one_minus_beta1·grad
    v = β2·v + one_minus_beta2·grad²
    var −= lr·(m/(√v + ε) + weight_decay·var)
    """
    return run(
        adam_apply_one_with_decay,
        grad,
        v,
        m,
        var,
        lr,
        beta1,
        one_minus_beta1,
        beta2,
        one_minus_beta2,
        weight_decay,
        epsilon,
    )


@elementwise("adam_weight_decay", returns="v m var")
def adam_apply_one_with_decay_assign(
    grad: Input,
    v: Squares,
    m: Updated,
    var: Updated,
    lr: Scalar,
    beta1: Scalar,
    one_minus_beta1: Scalar,
    beta2: Scalar,
    one_minus_beta2: Scalar,
    weight_decay: Scalar,
    epsilon: Scalar,
) -> Triple:
    """`adam_apply_one_with_decay` in place. Returns v, m, var.

    m = β1·m + one_minus_beta1·grad
    v = β2·v + one_minus_beta2·grad²
    var −= lr·(m/(√v + ε) + weight_decay·var)
    """
    return run(
        adam_apply_one_with_decay_assign,
        grad,
        v,
        m,
        var,
        lr,
        beta1,
        one_minus_beta1,
        beta2,
        one_minus_beta2,
        weight_decay,
        epsilon,
    )


@elementwise("lamb_update", returns="update v m")
def lamb_apply_optimizer_assign(
    grad: Input,
    v: Squares,
    m: Updated,
    var: Input,
    beta1: BelowOne,
    one_minus_beta1: Scalar,
    beta2: BelowOne,
    one_minus_beta2: Scalar,
    epsilon: Scalar,
    global_step: Positive,
    use_weight_decay: Scalar,
    weight_decay: Scalar,
) -> Triple:
    """LAMB's first half: updates v and m in place. Returns a new update in var's dtype, v, m.

    m = β1·m + one_minus_beta1·grad
    v = β2·v + one_minus_beta2·grad²
    update = m/(1−β1^t)/(√(v/(1−β2^t)) + ε) + use_weight_decay·weight_decay·var, with t = global_step
    """
    return run(
        lamb_apply_optimizer_assign,
        grad,
        v,
        m,
        var,
        beta1,
        one_minus_beta1,
        beta2,
        one_minus_beta2,
        epsilon,
        global_step,
        use_weight_decay,
        weight_decay,
    )


@elementwise("gradient_descent", returns="var", update="grad")
def lamb_apply_weight_assign(w_norm: Scalar, u_norm: Scalar, lr: Scalar, update: Input, var: Updated) -> Array:
    """LAMB's second half, given the norms of var and update. Returns var.

    var −= lr·update·(w_norm/u_norm if both are positive, else 1)
    """
    return run(lamb_apply_weight_assign, w_norm, u_norm, lr, update, var)


@elementwise("lamb_next", returns="update_rsqrt m v update")
def lamb_next_mv_with_decay(
    grad_squared: Input,
    v: InputSquares,
    one_minus_beta2_power: NonZero,
    grad: Input,
    m: Input,
    one_minus_beta1_power: NonZero,
    param: Input,
    beta1: Scalar,
    one_minus_beta1: Scalar,
    beta2: Scalar,
    one_minus_beta2: Scalar,
    weight_decay: Scalar,
    epsilon: Scalar,
) -> Quadruple:
    """LAMB's moments and both forms of its update, changing nothing. Returns new update_rsqrt, m, v, update.

    m = β1·m + one_minus_beta1·grad
    v = β2·v + one_minus_beta2·grad_squared
    mh, vh = m/one_minus_beta1_power, v/one_minus_beta2_power
    update_rsqrt = mh/√(vh + ε) + weight_decay·param
    update = mh/(√vh + ε) + weight_decay·param
    """
    return run(
        lamb_next_mv_with_decay,
        grad_squared,
        v,
        one_minus_beta2_power,
        grad,
        m,
        one_minus_beta1_power,
        param,
        beta1,
        one_minus_beta1,
        beta2,
        one_minus_beta2,
        weight_decay,
        epsilon,
    )
