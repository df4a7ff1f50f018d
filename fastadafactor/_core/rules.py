"""Each optimizer's options, checked and turned into the kernel's settings, and the state that they call for."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import _checks as check
from .._checks import Array
from .._native.batch import ALGORITHMS, Recipe

Shape = tuple[int, ...]

MAX_STEP = 2**53 - 1
MAX_SEED = 2**63 - 1

# Every field of `Settings` in pyx/job.pxd but the algorithm.
NEUTRAL_SETTINGS = {
    **dict.fromkeys(["lr", "weight_decay", "beta1", "beta2", "eps", "max_grad_norm", "min_scale", "decay_rate"], 0.0),
    **dict.fromkeys(["stochastic", "scheduled_beta2", "scale_parameter", "relative_step", "warmup_init"], False),
    "grad_scale": 1.0,
    "clip_threshold": 1.0,
    "seed": 0,
}


class Rule:
    """An algorithm with its settings. `options` holds them as users spell them, in plain Python values."""

    def __init__(
        self,
        algorithm: str,
        settings: dict[str, Any],
        more_state: Sequence[str] = (),
        options: dict[str, Any] | None = None,
        float32_state: bool = True,
    ) -> None:
        self.algorithm = algorithm
        self.options = options or {}
        self.clips = bool(settings.get("max_grad_norm"))
        self.vector_state = self.matrix_state = (*more_state, "exp_avg_sq")
        if algorithm == "Adafactor":
            self.matrix_state = (*more_state, "exp_avg_sq_row", "exp_avg_sq_col")
        settings = {**NEUTRAL_SETTINGS, **settings, "algorithm": ALGORITHMS.index(algorithm)}
        self.recipe = Recipe(settings, self.vector_state, self.matrix_state, float32_state)

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        reduced = {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": shape[:-2] + shape[-1:], "RMS": ()}
        return {key: reduced.get(key, shape) for key in (self.matrix_state if len(shape) >= 2 else self.vector_state)}


def check_saved_values(name: str, key: str, values: Array) -> None:
    """State that is not finite, or a negative sum of squares, would spoil every later step."""
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    if not (np.isfinite(low) and np.isfinite(high)):
        raise ValueError(f"'{name}' must be finite, but holds NaN or infinity")
    if low < 0 and key != "exp_avg":
        raise ValueError(f"'{name}' must not be negative, but holds {low}")


def pair(name: str, value: Any, high: float = math.inf) -> tuple[float, float]:
    if not hasattr(value, "__len__") or isinstance(value, str) or getattr(value, "ndim", 1) == 0:
        raise TypeError(f"'{name}' must be a pair of numbers, but got {value!r}")
    if len(value) != 2:
        raise ValueError(f"'{name}' must be a pair of numbers, but got {len(value)} values")
    return check.number(f"{name}[0]", value[0], 0, high), check.number(f"{name}[1]", value[1], 0, high)


def positive(name: str, value: Any) -> float:
    """A threshold. Infinity is one that is never reached."""
    number = value if isinstance(value, float) and value == math.inf else check.number(name, value)
    if number <= 0:
        raise ValueError(f"'{name}' must be positive, but got {number}")
    return float(number)


def decay_factors(name: str, value: Any) -> tuple[float, float]:
    betas = pair(name, value, 1)
    if 1 in betas:
        raise ValueError(f"'{name}' must be below 1, or the bias correction divides by 0, but got {betas}")
    return betas


def common(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that every optimizer has, and their settings."""
    if given["rounding"] not in ("stochastic", "nearest"):
        raise ValueError(f"'rounding' must be 'stochastic' or 'nearest', but got {given['rounding']!r}")
    options = {
        "weight_decay": check.number("weight_decay", given["weight_decay"], 0),
        "max_grad_norm": None if given["max_grad_norm"] is None else positive("max_grad_norm", given["max_grad_norm"]),
        "rounding": str(given["rounding"]),
        "seed": check.integer("seed", given["seed"], 0, MAX_SEED),
    }
    stochastic = options["rounding"] == "stochastic"
    return options, {**options, "max_grad_norm": options["max_grad_norm"] or 0.0, "stochastic": stochastic}


def adafactor(given: Mapping[str, Any], more_state: Sequence[str] = ()) -> Rule:
    shared, settings = common(given)
    lr, beta1, relative_step = given["lr"], given["beta1"], given["relative_step"]
    options: dict[str, Any] = {
        "lr": None if lr is None else check.number("lr", lr, 0),
        "eps": pair("eps", given["eps"]),
        "clip_threshold": positive("clip_threshold", given["clip_threshold"]),
        # transformers and MindSpore spell it with opposite signs.
        "decay_rate": -abs(check.number("decay_rate", given["decay_rate"])),
        "beta1": None if beta1 is None else check.number("beta1", beta1, 0, 1),
        "scale_parameter": check.flag("scale_parameter", given["scale_parameter"]),
        "relative_step": lr is None if relative_step is None else check.flag("relative_step", relative_step),
        "warmup_init": check.flag("warmup_init", given["warmup_init"]),
    }
    if options["relative_step"] and lr is not None:
        raise ValueError(f"'lr' must be None with relative steps, but got {lr}; pass relative_step=False to use it")
    if not options["relative_step"] and lr is None:
        raise ValueError("'lr' must be a number when relative_step is False, but got None")
    if options["warmup_init"] and not options["relative_step"]:
        raise ValueError("'warmup_init' needs relative steps: pass lr=None, or warmup_init=False")
    settings |= options | {"lr": options["lr"] or 0.0, "beta1": options["beta1"] or 0.0, "scheduled_beta2": True}
    settings["eps"], settings["min_scale"] = options["eps"]
    return Rule("Adafactor", settings, more_state if beta1 is None else ("exp_avg", *more_state), options | shared)


def adam_family(algorithm: str, given: Mapping[str, Any], flags: dict[str, bool]) -> Rule:
    shared, settings = common(given)
    betas = decay_factors("betas", given["betas"])
    options = {"lr": check.number("lr", given["lr"], 0), "betas": betas, "eps": check.number("eps", given["eps"], 0)}
    settings |= options | {"beta1": betas[0], "beta2": betas[1], "grad_scale": -1.0 if flags.get("maximize") else 1.0}
    more_state = ("exp_avg", "max_exp_avg_sq") if flags.get("amsgrad") else ("exp_avg",)
    return Rule(algorithm, settings, more_state, options | flags | shared)


def adamw(given: Mapping[str, Any]) -> Rule:
    return adam_family("AdamW", given, {name: check.flag(name, given[name]) for name in ("amsgrad", "maximize")})


def lamb(given: Mapping[str, Any]) -> Rule:
    return adam_family("Lamb", given, {})
