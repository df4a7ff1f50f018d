"""Checks of the optimizers' options. Each takes a name and a value, and returns the value in plain Python types."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypedDict

from .. import _checks as check

MAX_STEP = 2**53 - 1
MAX_SEED = 2**63 - 1

Check = Callable[[str, Any], Any]


class Options(TypedDict, total=False):
    """The keywords that every class takes."""

    max_grad_norm: float | None
    rounding: Literal["stochastic", "nearest"]
    seed: int
    state_dtype: Any
    # With PyTorch only.
    in_backward: bool
    accumulation_steps: int
    offload: bool
    # Where torch's own class has them.
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


def non_negative(name: str, value: Any) -> float:
    return check.number(name, value, 0)


def fraction(name: str, value: Any) -> float:
    return check.number(name, value, 0, 1)


def positive(name: str, value: Any) -> float:
    """A threshold. Infinity is one that is never reached."""
    number = value if isinstance(value, float) and value == math.inf else check.number(name, value)
    if number <= 0:
        raise ValueError(f"'{name}' must be positive, but got {number}")
    return float(number)


def optional(checked: Check) -> Check:
    return lambda name, value: None if value is None else checked(name, value)


def pair(first: Check, second: Check) -> Check:
    def checked(name: str, value: Any) -> tuple[Any, Any]:
        if not hasattr(value, "__len__") or isinstance(value, str) or getattr(value, "ndim", 1) == 0:
            raise TypeError(f"'{name}' must be a pair of numbers, but got {value!r}")
        if len(value) != 2:
            raise ValueError(f"'{name}' must be a pair of numbers, but got {len(value)} values")
        return first(f"{name}[0]", value[0]), second(f"{name}[1]", value[1])

    return checked


def one_of(*choices: str) -> Check:
    def checked(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"'{name}' must be {' or '.join(map(repr, choices))}, but got {value!r}")
        return str(value)

    return checked


fractions = pair(fraction, fraction)


def decay_factors(name: str, value: Any) -> tuple[float, float]:
    betas = fractions(name, value)
    if 1 in betas:
        raise ValueError(f"'{name}' must be below 1, or the bias correction divides by 0, but got {betas}")
    return betas


def state_dtype(name: str, value: Any) -> str | None:
    spelled = getattr(value, "__name__", None) or str(value).removeprefix("torch.")
    if spelled not in ("None", "float32", "bfloat16"):
        raise ValueError(f"'{name}' must be None or bfloat16, but got {value!r}")
    return spelled if spelled == "bfloat16" else None


SHARED_CHECKS: dict[str, Check] = {
    "lr": non_negative,
    "weight_decay": non_negative,
    "max_grad_norm": optional(positive),
    "rounding": one_of("stochastic", "nearest"),
    "seed": lambda name, value: check.integer(name, value, 0, MAX_SEED),
    "state_dtype": state_dtype,
}
SHARED_DEFAULTS = {"max_grad_norm": None, "rounding": "stochastic", "seed": 0, "state_dtype": None}
