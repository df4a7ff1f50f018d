"""MindSpore's FusedAdaFactor as a function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks as check
from .._algorithms.adafactor import AdafactorAlgorithm
from .._algorithms.base import Named, Values, averaging
from .._algorithms.options import positive
from .._checks import Array
from ._single_step import PRIMITIVE_OPTIONS, single_step

# The kernel's operands, and MindSpore's names for inputs 6 to 11.
ARRAY_INPUTS = {"grad": "gradient"} | {
    name: name for name in ("param", "exp_avg", "exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_sq")
}
SMALLEST_NORM = float(np.float32(1e-30))
checked_epsilon = AdafactorAlgorithm.checks["eps"]


class Unscheduled(AdafactorAlgorithm):
    """The caller works out each step's rate and decay, and what the gradient is scaled by."""

    def describe(self, options: dict[str, Any]) -> None:
        super().describe(options)
        self.grad_scale = options["grad_scale"]

    def schedule(self, step: Values, xp: Any) -> Named:
        return {"lr": self.options["lr"], **averaging("beta2", self.options["beta2t"])}


class Flags(NamedTuple):
    enable_scale_parameter: bool
    enable_first_moment: bool
    enable_weight_decay: bool


def checked_flags(*values: object) -> Flags:
    return Flags(*map(check.flag, Flags._fields, values))


def step(operation: str, inputs: Sequence[Any], flags: Flags) -> Array:
    """`inputs` are in MindSpore's order; a 13th is the global norm."""
    epsilon, clip_threshold, beta1, beta2t, weight_decay, lr = inputs[:6]
    norm = check.number("global_norm", inputs[12]) if len(inputs) > 12 else 1.0
    weight_decay = check.number("weight_decay", weight_decay)
    beta1 = check.number("beta1", beta1, 0, 1)
    options = PRIMITIVE_OPTIONS | {
        "clip_threshold": positive("clip_threshold", check.number("clip_threshold", clip_threshold)),
        "beta1": beta1 if flags.enable_first_moment else None,
        "beta2t": check.number("beta2t", beta2t, 0, 1),
        "weight_decay": weight_decay if flags.enable_weight_decay else 0.0,
        "lr": check.number("lr", lr),
        "scale_parameter": flags.enable_scale_parameter,
        "grad_scale": 1.0 if norm < SMALLEST_NORM else 1 / norm,
        "eps": checked_epsilon("epsilon", epsilon.ravel().tolist() if isinstance(epsilon, np.ndarray) else epsilon),
        "factor": "last",
    }
    arguments = {key: (name, value) for (key, name), value in zip(ARRAY_INPUTS.items(), inputs[6:12], strict=True)}
    return single_step(operation, Unscheduled(options), arguments)


def fused_ada_factor(
    epsilon: ArrayLike,
    clip_threshold: ArrayLike,
    beta1: ArrayLike,
    beta2t: ArrayLike,
    weight_decay: ArrayLike,
    lr: ArrayLike,
    gradient: ArrayLike,
    param: Array,
    exp_avg: Array | None,
    exp_avg_sq_row: Array | None,
    exp_avg_sq_col: Array | None,
    exp_avg_sq: Array | None,
    *,
    enable_scale_parameter: bool = False,
    enable_first_moment: bool = False,
    enable_weight_decay: bool = False,
) -> Array:
    """One Adafactor step, in place. Returns `param`. State that the step does not use may be `None`.

    With (ε1, ε2) = epsilon, f = 1e-30 and s = g² + ε1:

    1. From rank 2: row = β2t·row + (1−β2t)·mean(s, −1);  col = max(β2t·col + (1−β2t)·mean(s, −2), f);
       u = g / max(√(row / max(mean(row, −1), f)) ⊗ √col, f).  Below: v = max(β2t·v + (1−β2t)s, f);  u = g/√v.
    2. With enable_scale_parameter, lr *= max(ε2, rms(param)).
    3. u *= lr / max(rms(u)/clip_threshold, 1).
    4. With enable_first_moment, u = exp_avg = β1·exp_avg + (1−β1)u.
    5. param −= u, and with enable_weight_decay also weight_decay·lr·param.

    A gradient that is not finite, or whose squares overflow float32, raises `FloatingPointError`.
    """
    scalars = epsilon, clip_threshold, beta1, beta2t, weight_decay, lr
    flags = checked_flags(enable_scale_parameter, enable_first_moment, enable_weight_decay)
    return step(
        "FusedAdaFactor", (*scalars, gradient, param, exp_avg, exp_avg_sq_row, exp_avg_sq_col, exp_avg_sq), flags
    )


def fused_ada_factor_with_global_norm(
    epsilon: ArrayLike,
    clip_threshold: ArrayLike,
    beta1: ArrayLike,
    beta2t: ArrayLike,
    weight_decay: ArrayLike,
    lr: ArrayLike,
    gradient: ArrayLike,
    param: Array,
    exp_avg: Array | None,
    exp_avg_sq_row: Array | None,
    exp_avg_sq_col: Array | None,
    exp_avg_sq: Array | None,
    global_norm: ArrayLike,
    *,
    enable_scale_parameter: bool = False,
    enable_first_moment: bool = False,
    enable_weight_decay: bool = False,
) -> Array:
    """`fused_ada_factor` on g / global_norm, or on g itself if the norm is below 1e-30. `gradient` is not changed."""
    scalars = epsilon, clip_threshold, beta1, beta2t, weight_decay, lr
    arrays = gradient, param, exp_avg, exp_avg_sq_row, exp_avg_sq_col, exp_avg_sq
    flags = checked_flags(enable_scale_parameter, enable_first_moment, enable_weight_decay)
    return step("FusedAdaFactorWithGlobalNorm", (*scalars, *arrays, global_norm), flags)
