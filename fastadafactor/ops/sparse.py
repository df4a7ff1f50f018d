"""The optimizer primitives that step the rows `var[indices]`, in place. `grad` has one row for each index."""

from __future__ import annotations

from .._checks import Array
from ._driver import (
    BelowOne,
    Flag,
    Fraction,
    Indices,
    Input,
    NonNegative,
    NonPositive,
    Pair,
    Positive,
    Scalar,
    Squares,
    Triple,
    Updated,
    elementwise,
    run,
)


@elementwise("adam", returns="var m v", traversal="all_rows")
def fused_sparse_adam(
    var: Updated,
    m: Updated,
    v: Squares,
    beta1_power: BelowOne,
    beta2_power: Fraction,
    lr: Scalar,
    beta1: Fraction,
    beta2: Fraction,
    epsilon: NonNegative,
    grad: Input,
    indices: Indices,
    *,
    use_nesterov: Flag = False,
) -> Triple:
    """`adam` on all rows, with a zero gradient in those not indexed. Repeats are summed. Returns var, m, v.

    m = β1·m + (1−β1)·grad
    v = β2·v + (1−β2)·grad²
    var −= lr·√(1−beta2_power)/(1−beta1_power)·m/(√v + ε)
    """
    return run(
        fused_sparse_adam, var, m, v, beta1_power, beta2_power, lr, beta1, beta2, epsilon, grad, indices, use_nesterov
    )


@elementwise("adam", returns="var m v", traversal="summed")
def fused_sparse_lazy_adam(
    var: Updated,
    m: Updated,
    v: Squares,
    beta1_power: BelowOne,
    beta2_power: Fraction,
    lr: Scalar,
    beta1: Fraction,
    beta2: Fraction,
    epsilon: NonNegative,
    grad: Input,
    indices: Indices,
    *,
    use_nesterov: Flag = False,
) -> Triple:
    """`adam` on the indexed rows. Repeats are summed. Returns var, m, v.

    m = β1·m + (1−β1)·grad
    v = β2·v + (1−β2)·grad²
    var −= lr·√(1−beta2_power)/(1−beta1_power)·m/(√v + ε)
    """
    return run(
        fused_sparse_lazy_adam,
        var,
        m,
        v,
        beta1_power,
        beta2_power,
        lr,
        beta1,
        beta2,
        epsilon,
        grad,
        indices,
        use_nesterov,
    )


@elementwise("ftrl", returns="var accum linear", traversal="summed")
def fused_sparse_ftrl(
    var: Updated,
    accum: Squares,
    linear: Updated,
    grad: Input,
    indices: Indices,
    *,
    lr: Positive,
    l1: NonNegative,
    l2: NonNegative,
    lr_power: NonPositive,
) -> Triple:
    """`apply_ftrl` on the indexed rows. Repeats are summed. Returns var, accum, linear.

    linear += grad − ((accum + grad²)^k − accum^k)·var/lr, with k = −lr_power
    accum += grad²
    var = −sign(linear)·max(|linear| − l1, 0)/(accum^k/lr + 2·l2)
    """
    return run(fused_sparse_ftrl, var, accum, linear, grad, indices, lr, l1, l2, lr_power)


@elementwise("ftrl", returns="var accum linear", traversal="in_turn")
def sparse_apply_ftrl(
    var: Updated,
    accum: Squares,
    linear: Updated,
    grad: Input,
    indices: Indices,
    *,
    lr: Positive,
    l1: NonNegative,
    l2: NonNegative,
    lr_power: NonPositive,
) -> Triple:
    """`apply_ftrl` on the indexed rows. Repeats step in turn. Returns var, accum, linear.

    linear += grad − ((accum + grad²)^k − accum^k)·var/lr, with k = −lr_power
    accum += grad²
    var = −sign(linear)·max(|linear| − l1, 0)/(accum^k/lr + 2·l2)
    """
    return run(sparse_apply_ftrl, var, accum, linear, grad, indices, lr, l1, l2, lr_power)


@elementwise("ftrl", returns="var accum linear", traversal="summed")
def sparse_apply_ftrl_v2(
    var: Updated,
    accum: Squares,
    linear: Updated,
    grad: Input,
    indices: Indices,
    *,
    lr: Positive,
    l1: NonNegative,
    l2: NonNegative,
    l2_shrinkage: NonNegative,
    lr_power: NonPositive,
) -> Triple:
    """`apply_ftrl` with shrinkage, on the indexed rows. Repeats are summed. Returns var, accum, linear.

    linear += grad + 2·l2_shrinkage·var − ((accum + grad²)^k − accum^k)·var/lr, with k = −lr_power
    accum += grad²
    var = −sign(linear)·max(|linear| − l1, 0)/(accum^k/lr + 2·l2)
    """
    return run(sparse_apply_ftrl_v2, var, accum, linear, grad, indices, lr, l1, l2, l2_shrinkage, lr_power)


@elementwise("proximal_adagrad", returns="var accum", traversal="summed")
def fused_sparse_proximal_adagrad(
    var: Updated, accum: Squares, lr: NonNegative, l1: NonNegative, l2: NonNegative, grad: Input, indices: Indices
) -> Pair:
    """`apply_proximal_adagrad` on the indexed rows. Repeats are summed. Returns var, accum.

    accum += grad²
    var = sign(p)·max(|p| − h·l1, 0)/(1 + h·l2), with h = lr/√accum and p = var − h·grad
    """
    return run(fused_sparse_proximal_adagrad, var, accum, lr, l1, l2, grad, indices)


@elementwise("proximal_adagrad", returns="var accum", traversal="summed")
def sparse_apply_proximal_adagrad(
    var: Updated, accum: Squares, lr: NonNegative, l1: NonNegative, l2: NonNegative, grad: Input, indices: Indices
) -> Pair:
    """`apply_proximal_adagrad` on the indexed rows. Repeats are summed. Returns var, accum.

    accum += grad²
    var = sign(p)·max(|p| − h·l1, 0)/(1 + h·l2), with h = lr/√accum and p = var − h·grad
    """
    return run(sparse_apply_proximal_adagrad, var, accum, lr, l1, l2, grad, indices)


@elementwise("adagrad", returns="var accum", traversal="summed")
def sparse_apply_adagrad(
    var: Updated, accum: Squares, grad: Input, indices: Indices, *, lr: Scalar, update_slots: Flag = True
) -> Pair:
    """`apply_adagrad` on the indexed rows. Repeats are summed. Returns var, accum.

    accum += grad² if update_slots
    var −= lr·grad/√accum
    """
    return run(sparse_apply_adagrad, var, accum, grad, indices, lr, update_slots)


@elementwise("adagrad", returns="var accum", traversal="in_turn")
def sparse_apply_adagrad_v2(
    var: Updated,
    accum: Squares,
    grad: Input,
    indices: Indices,
    *,
    lr: Scalar,
    epsilon: NonNegative,
    update_slots: Flag = True,
) -> Pair:
    """`apply_adagrad_v2` on the indexed rows. Repeats step in turn. Returns var, accum.

    accum += grad² if update_slots
    var −= lr·grad/(√accum + ε)
    """
    return run(sparse_apply_adagrad_v2, var, accum, grad, indices, lr, epsilon, update_slots)


@elementwise("adagrad_da", returns="var", traversal="in_turn")
def sparse_apply_adagrad_da(
    var: Updated,
    grad_accum: Updated,
    accum: Squares,
    grad: Input,
    indices: Indices,
    lr: Scalar,
    l1: NonNegative,
    l2: NonNegative,
    global_step: NonNegative,
) -> Array:
    """`apply_adagrad_da` on the indexed rows. Repeats step in turn. Returns var.

    grad_accum += grad
    accum += grad²
    var = −lr·sign(grad_accum)·max(|grad_accum| − l1·global_step, 0)/(l2·global_step·lr + √accum)
    """
    return run(sparse_apply_adagrad_da, var, grad_accum, accum, grad, indices, lr, l1, l2, global_step)


@elementwise("momentum", returns="var", traversal="in_turn")
def sparse_apply_momentum(
    var: Updated,
    accum: Updated,
    lr: Scalar,
    grad: Input,
    indices: Indices,
    momentum: Scalar,
    *,
    use_nesterov: Flag = False,
) -> Array:
    """`apply_momentum` on the indexed rows. Repeats step in turn. Returns var.

    accum = momentum·accum + grad
    var −= lr·(grad + momentum·accum if use_nesterov, else accum)
    """
    return run(sparse_apply_momentum, var, accum, lr, grad, indices, momentum, use_nesterov)


@elementwise("proximal_gradient_descent", returns="var", traversal="in_turn")
def sparse_apply_proximal_gradient_descent(
    var: Updated, alpha: NonNegative, l1: NonNegative, l2: NonNegative, grad: Input, indices: Indices
) -> Array:
    """`apply_proximal_gradient_descent` on the indexed rows. Repeats step in turn. Returns var.

    var = sign(p)·max(|p| − alpha·l1, 0)/(1 + alpha·l2), with p = var − alpha·grad
    """
    return run(sparse_apply_proximal_gradient_descent, var, alpha, l1, l2, grad, indices)


@elementwise("rms_prop", returns="var mean_square moment", traversal="in_turn")
def sparse_apply_rms_prop(
    var: Updated,
    mean_square: Squares,
    moment: Updated,
    lr: Scalar,
    grad: Input,
    indices: Indices,
    *,
    rho: Fraction,
    momentum: Scalar,
    epsilon: NonNegative,
) -> Triple:
    """`apply_rms_prop` on the indexed rows. Repeats step in turn. Returns var, mean_square, moment.

    var −= moment, after moment = momentum·moment + lr·grad/√(mean_square + ε)
    """
    return run(sparse_apply_rms_prop, var, mean_square, moment, lr, grad, indices, rho, momentum, epsilon)


@elementwise("centered_rms_prop", returns="var", traversal="in_turn")
def sparse_apply_centered_rms_prop(
    var: Updated,
    mean_gradient: Updated,
    mean_square: Squares,
    moment: Updated,
    lr: Scalar,
    rho: Fraction,
    momentum: Scalar,
    epsilon: NonNegative,
    grad: Input,
    indices: Indices,
) -> Array:
    """`apply_centered_rms_prop` on the indexed rows. Repeats step in turn. Returns var.

    var −= moment, after moment = momentum·moment + lr·grad/√(mean_square − mean_gradient² + ε)
    """
    return run(
        sparse_apply_centered_rms_prop,
        var,
        mean_gradient,
        mean_square,
        moment,
        lr,
        rho,
        momentum,
        epsilon,
        grad,
        indices,
    )


@elementwise("adadelta", returns="var accum accum_update", traversal="summed")
def sparse_apply_adadelta(
    var: Updated,
    accum: Squares,
    accum_update: Squares,
    lr: Scalar,
    rho: Fraction,
    grad: Input,
    indices: Indices,
    *,
    epsilon: NonNegative,
) -> Triple:
    """`apply_adadelta` on the indexed rows. Repeats are summed. Returns var, accum, accum_update.

    var −= lr·grad·√(accum_update + ε)/√(accum + ε)
    """
    return run(sparse_apply_adadelta, var, accum, accum_update, lr, rho, grad, indices, epsilon)
