"""The `Lamb` primitive, on the kernel of `fa.Lamb`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks as check
from .._algorithms.lamb import LambAlgorithm
from .._algorithms.options import MAX_STEP, decay_factors
from .._checks import Array
from ._single_step import PRIMITIVE_OPTIONS, single_step


def step_count(name: str, value: Any) -> int:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return check.integer(name, value, 1, MAX_STEP)


def lamb(
    var: Array,
    m: Array,
    v: Array,
    lr: ArrayLike,
    beta1: ArrayLike,
    beta2: ArrayLike,
    epsilon: ArrayLike,
    decay: ArrayLike,
    global_step: ArrayLike,
    grad: ArrayLike,
) -> Array:
    """Step `global_step` of LAMB, counted from 1. Updates `var`, `m` and `v` in place, and returns `var`.

    m = β1·m + (1−β1)g;  v = β2·v + (1−β2)g²;  u = (m/(1−β1^t)) / (√(v/(1−β2^t)) + ε) + decay·var;
    var −= lr·r·u, where r = ‖var‖/‖u‖, or 1 if either is 0.

    A gradient that is not finite raises `FloatingPointError`, since the norms would spread it to every weight.
    """
    options = PRIMITIVE_OPTIONS | {
        "trust_ratio": True,
        "lr": check.number("lr", lr),
        "eps": check.number("epsilon", epsilon, 0),
        "weight_decay": check.number("decay", decay),
    }
    betas = check.number("beta1", beta1, 0, 1), check.number("beta2", beta2, 0, 1)
    options["betas"] = decay_factors("beta1 and beta2", betas)
    if check.ndarray("v", v).dtype != np.float32:
        raise TypeError(f"'v' accumulates squares and must be float32, but got {v.dtype}; use .astype(np.float32)")
    arguments = {"param": ("var", var), "exp_avg": ("m", m), "exp_avg_sq": ("v", v), "grad": ("grad", grad)}
    return single_step("Lamb", LambAlgorithm(options), arguments, step_count("global_step", global_step) - 1)
