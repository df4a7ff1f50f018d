"""The optimizer primitives that step whole arrays, in place. A formula's statements run in order."""

from __future__ import annotations

from .. import _checks
from .._checks import Array
from ._driver import (
    BelowOne,
    Flag,
    Fraction,
    Input,
    NonNegative,
    NonPositive,
    Pair,
    Positive,
    Quadruple,
    Scalar,
    Squares,
    Triple,
    Updated,
    elementwise,
    run,
)


@elementwise("assign_sub", returns="var")
def assign_sub(var: Updated, value: Input) -> Array:
    """var −= value. Returns var."""
    return run(assign_sub, var, value)


@elementwise("assign", returns="var")
def dynamic_assign(var: Updated, value: Input) -> Array:
    """var = value, which must have its shape. Returns var."""
    return run(dynamic_assign, var, value)


@elementwise("gradient_descent", returns="var", alpha="lr")
def apply_gradient_descent(var: Updated, alpha: Scalar, grad: Input) -> Array:
    """var −= alpha·grad. Returns var."""
    return run(apply_gradient_descent, var, alpha, grad)


@elementwise("proximal_gradient_descent", returns="var")
def apply_proximal_gradient_descent(
    var: Updated, alpha: NonNegative, l1: NonNegative, l2: NonNegative, grad: Input
) -> Array:
    """Gradient descent with L1 and L2 penalties (FOBOS). Returns var.

    p = var − alpha·grad
    var = sign(p)·max(|p| − alpha·l1, 0)/(1 + alpha·l2)
    """
    return run(apply_proximal_gradient_descent, var, alpha, l1, l2, grad)


@elementwise("sgd", returns="var")
def sgd(
    var: Updated,
    grad: Input,
    lr: Scalar,
    accum: Updated,
    momentum: Scalar,
    stat: Updated,
    *,
    dampening: NonNegative = 0.0,
    weight_decay: Scalar = 0.0,
    nesterov: Flag = False,
) -> Array:
    """SGD as torch.optim has it. `stat` is positive where `accum` has not started. Returns var.

    g = grad + weight_decay·var
    if momentum > 0:
        accum = g where stat > 0, else momentum·accum + (1−dampening)·g
        stat = min(stat, 0)
        g = g + momentum·accum if nesterov, else accum
    var −= lr·g
    """
    if _checks.flag("nesterov", nesterov) and _checks.number("dampening", dampening) != 0:
        raise ValueError(f"'dampening' must be 0 with nesterov=True, but got {dampening}")
    return run(sgd, var, grad, lr, accum, momentum, stat, dampening, weight_decay, nesterov)


@elementwise("momentum", returns="var")
def apply_momentum(
    var: Updated,
    accum: Updated,
    lr: Scalar,
    grad: Input,
    momentum: Scalar,
    *,
    use_nesterov: Flag = False,
    gradient_scale: float = 1.0,
) -> Array:
    """Heavy-ball or Nesterov momentum. `gradient_scale` has no effect, as in MindSpore. Returns var.

    accum = momentum·accum + grad
    var −= lr·(grad + momentum·accum if use_nesterov, else accum)
    """
    return run(apply_momentum, var, accum, lr, grad, momentum, use_nesterov)


@elementwise("keras_momentum", returns="var accum")
def apply_keras_momentum(
    var: Updated, accum: Updated, lr: Scalar, grad: Input, momentum: Scalar, *, use_nesterov: Flag = False
) -> Pair:
    """Momentum with the rate inside the accumulator. Returns var, accum.

    accum = momentum·accum − lr·grad
    var += momentum·accum − lr·grad if use_nesterov, else accum
    """
    return run(apply_keras_momentum, var, accum, lr, grad, momentum, use_nesterov)


@elementwise("adam", returns="var m v")
def adam(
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
    *,
    use_nesterov: Flag = False,
) -> Triple:
    """Adam. The caller advances the powers of β1 and β2. Returns var, m, v.

    m = β1·m + (1−β1)·grad
    v = β2·v + (1−β2)·grad²
    n = β1·m + (1−β1)·grad if use_nesterov, else m
    var −= lr·√(1−beta2_power)/(1−beta1_power)·n/(√v + ε)
    """
    return run(adam, var, m, v, beta1_power, beta2_power, lr, beta1, beta2, epsilon, grad, use_nesterov)


@elementwise("adam_update", returns="update")
def adam_no_update_param(
    m: Updated,
    v: Squares,
    beta1_power: BelowOne,
    beta2_power: Fraction,
    lr: Scalar,
    beta1: Fraction,
    beta2: Fraction,
    epsilon: NonNegative,
    grad: Input,
    *,
    use_nesterov: Flag = False,
) -> Array:
    """Updates m and v as `adam` does, and returns what it would add to var, in grad's dtype.

    update = −lr·√(1−beta2_power)/(1−beta1_power)·n/(√v + ε)
    """
    return run(adam_no_update_param, m, v, beta1_power, beta2_power, lr, beta1, beta2, epsilon, grad, use_nesterov)


@elementwise("amsgrad", returns="var m v vhat")
def apply_adam_with_amsgrad(
    var: Updated,
    m: Updated,
    v: Squares,
    vhat: Squares,
    beta1_power: BelowOne,
    beta2_power: Fraction,
    lr: Scalar,
    grad: Input,
    *,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: NonNegative = 1e-8,
) -> Quadruple:
    """AMSGrad. Returns var, m, v, vhat.

    m = β1·m + (1−β1)·grad
    v = β2·v + (1−β2)·grad²
    vhat = max(vhat, v)
    var −= lr·√(1−beta2_power)/(1−beta1_power)·m/(√vhat + ε)
    """
    return run(apply_adam_with_amsgrad, var, m, v, vhat, beta1_power, beta2_power, lr, grad, beta1, beta2, epsilon)


@elementwise("amsgrad", returns="var m v vhat")
def apply_adam_with_amsgrad_v2(
    var: Updated,
    m: Updated,
    v: Squares,
    vhat: Squares,
    beta1_power: BelowOne,
    beta2_power: Fraction,
    lr: Scalar,
    beta1: Fraction,
    beta2: Fraction,
    epsilon: NonNegative,
    grad: Input,
) -> Quadruple:
    """`apply_adam_with_amsgrad`, with β1, β2 and ε as inputs. Returns var, m, v, vhat.

    var −= lr·√(1−beta2_power)/(1−beta1_power)·m/(√vhat + ε)
    """
    return run(apply_adam_with_amsgrad_v2, var, m, v, vhat, beta1_power, beta2_power, lr, beta1, beta2, epsilon, grad)


@elementwise("ada_max", returns="var m v")
def apply_ada_max(
    var: Updated,
    m: Updated,
    v: Updated,
    beta1_power: BelowOne,
    lr: Scalar,
    beta1: Fraction,
    beta2: Fraction,
    epsilon: NonNegative,
    grad: Input,
) -> Triple:
    """AdaMax. Returns var, m, v.

    m = β1·m + (1−β1)·grad
    v = max(β2·v, |grad|)
    var −= lr/(1−beta1_power)·m/(v + ε)
    """
    return run(apply_ada_max, var, m, v, beta1_power, lr, beta1, beta2, epsilon, grad)


@elementwise("adadelta", returns="var accum accum_update")
def apply_adadelta(
    var: Updated, accum: Squares, accum_update: Squares, lr: Scalar, rho: Fraction, epsilon: NonNegative, grad: Input
) -> Triple:
    """Adadelta. Returns var, accum, accum_update.

    accum = ρ·accum + (1−ρ)·grad²
    u = grad·√(accum_update + ε)/√(accum + ε)
    accum_update = ρ·accum_update + (1−ρ)·u²
    var −= lr·u
    """
    return run(apply_adadelta, var, accum, accum_update, lr, rho, epsilon, grad)


@elementwise("adagrad", returns="var accum")
def apply_adagrad(var: Updated, accum: Squares, lr: Scalar, grad: Input, *, update_slots: Flag = True) -> Pair:
    """Adagrad. Returns var, accum.

    accum += grad² if update_slots
    var −= lr·grad/√accum
    """
    return run(apply_adagrad, var, accum, lr, grad, update_slots)


@elementwise("adagrad", returns="var accum")
def apply_adagrad_v2(
    var: Updated, accum: Squares, lr: Scalar, grad: Input, *, epsilon: NonNegative, update_slots: Flag = True
) -> Pair:
    """Adagrad with ε. Returns var, accum.

    accum += grad² if update_slots
    var −= lr·grad/(√accum + ε)
    """
    return run(apply_adagrad_v2, var, accum, lr, grad, epsilon, update_slots)


@elementwise("adagrad_da", returns="var")
def apply_adagrad_da(
    var: Updated,
    grad_accum: Updated,
    accum: Squares,
    grad: Input,
    lr: Scalar,
    l1: NonNegative,
    l2: NonNegative,
    global_step: NonNegative,
) -> Array:
    """Adagrad with dual averaging. Returns var.

    grad_accum += grad
    accum += grad²
    z = sign(grad_accum)·max(|grad_accum| − l1·global_step, 0)
    var = −lr·z/(l2·global_step·lr + √accum)
    """
    return run(apply_adagrad_da, var, grad_accum, accum, grad, lr, l1, l2, global_step)


@elementwise("proximal_adagrad", returns="var accum")
def apply_proximal_adagrad(
    var: Updated, accum: Squares, lr: NonNegative, l1: NonNegative, l2: NonNegative, grad: Input
) -> Pair:
    """Adagrad with L1 and L2 penalties. Returns var, accum.

    accum += grad²
    h = lr/√accum
    p = var − h·grad
    var = sign(p)·max(|p| − h·l1, 0)/(1 + h·l2)
    """
    return run(apply_proximal_adagrad, var, accum, lr, l1, l2, grad)


@elementwise("rms_prop", returns="var")
def apply_rms_prop(
    var: Updated,
    mean_square: Squares,
    moment: Updated,
    lr: Scalar,
    grad: Input,
    rho: Fraction,
    momentum: Scalar,
    epsilon: NonNegative,
) -> Array:
    """RMSProp. Returns var.

    mean_square = ρ·mean_square + (1−ρ)·grad²
    moment = momentum·moment + lr·grad/√(mean_square + ε)
    var −= moment
    """
    return run(apply_rms_prop, var, mean_square, moment, lr, grad, rho, momentum, epsilon)


@elementwise("centered_rms_prop", returns="var")
def apply_centered_rms_prop(
    var: Updated,
    mean_gradient: Updated,
    mean_square: Squares,
    moment: Updated,
    grad: Input,
    lr: Scalar,
    rho: Fraction,
    momentum: Scalar,
    epsilon: NonNegative,
) -> Array:
    """RMSProp on the gradient's variance. Returns var.

    mean_gradient = ρ·mean_gradient + (1−ρ)·grad
    mean_square = ρ·mean_square + (1−ρ)·grad²
    d = mean_square − mean_gradient² + ε
    where d > 0:
        moment = momentum·moment + lr·grad/√d
        var −= moment
    """
    return run(apply_centered_rms_prop, var, mean_gradient, mean_square, moment, grad, lr, rho, momentum, epsilon)


@elementwise("ftrl", returns="var")
def apply_ftrl(
    var: Updated,
    accum: Squares,
    linear: Updated,
    grad: Input,
    lr: Positive,
    l1: NonNegative,
    l2: NonNegative,
    lr_power: NonPositive,
) -> Array:
    """FTRL-Proximal. Returns var.

    k = −lr_power
    linear += grad − ((accum + grad²)^k − accum^k)·var/lr
    accum += grad²
    var = −sign(linear)·max(|linear| − l1, 0)/(accum^k/lr + 2·l2)
    """
    return run(apply_ftrl, var, accum, linear, grad, lr, l1, l2, lr_power)


@elementwise("add_sign", returns="var m")
def apply_add_sign(
    var: Updated, m: Updated, lr: Scalar, alpha: Scalar, sign_decay: Scalar, beta: Fraction, grad: Input
) -> Pair:
    """AddSign. Returns var, m.

    m = β·m + (1−β)·grad
    var −= lr·grad·(alpha + sign_decay·sign(grad)·sign(m))
    """
    return run(apply_add_sign, var, m, lr, alpha, sign_decay, beta, grad)


@elementwise("power_sign", returns="var m")
def apply_power_sign(
    var: Updated, m: Updated, lr: Scalar, logbase: Scalar, sign_decay: Scalar, beta: Fraction, grad: Input
) -> Pair:
    """PowerSign. Returns var, m.

    m = β·m + (1−β)·grad
    var −= lr·grad·exp(logbase·sign_decay·sign(grad)·sign(m))
    """
    return run(apply_power_sign, var, m, lr, logbase, sign_decay, beta, grad)
