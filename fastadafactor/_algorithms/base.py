"""What an algorithm must say about itself. State shapes, sharding and the checks of checkpoints all follow from it."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from .._native.batch import Recipe
from .options import SHARED_CHECKS, SHARED_DEFAULTS, Check

Shape = tuple[int, ...]
Values = Any  # a float, a NumPy array or a torch tensor; `xp` is then math, numpy or torch
Named = dict[str, Values]
Kind = TypeVar("Kind")

# The parameter's axis that each factored statistic lacks, as a position in the pair of factored axes.
FACTORED_ROLES = {"exp_avg_sq_row": 1, "exp_avg_sq_col": 0}
# Options that may be switched on later add these, and they start at zero.
OPTIONAL_ROLES = ("exp_avg", "max_exp_avg_sq", "rms")


class Part(NamedTuple):
    """One entry of a parameter's state. Its role is an operand of pyx/steps/names.pxd."""

    role: str
    shape: Shape
    dtype: str
    lost_axis: int | None = None

    def check_range(self, name: str, low: float, high: float) -> None:
        """State that is not finite, or a negative sum of squares, would spoil every later step."""
        if not (math.isfinite(low) and math.isfinite(high)):
            raise ValueError(f"'{name}' must be finite, but holds NaN or infinity")
        if low < 0 and self.role != "exp_avg":
            raise ValueError(f"'{name}' must not be negative, but holds {low}")


@cache
def interned(value: Kind) -> Kind:
    return value


def at_most(values: Values, limit: Values) -> Values:
    return min(values, limit) if isinstance(values, float) else values.clip(max=limit)


def averaging(name: str, keep: Values) -> Named:
    """The coefficients of a moving average. In float32, 1 - 0.999 would be off by 5e-5."""
    return {name: keep, f"one_minus_{name}": 1 - keep}


def plus(base: Values, first: Values, second: Values, times: float = 1.0, *, in_place: bool = False) -> Values:
    """base + first * second * times, which torch does in one pass. Only `second` may be a number."""
    if isinstance(base, np.ndarray):
        return np.add(base, first * (second * times), out=base if in_place else None)
    if isinstance(second, (int, float)):
        return (base.add_ if in_place else base.add)(first, alpha=second * times)
    return (base.addcmul_ if in_place else base.addcmul)(first, second, value=times)


def average(k: Named, name: str, old: Values, sample: Values, times: Values = 1.0) -> Values:
    """The moving average, after it has seen sample * times. It is written over `old` if `k` says "in_place"."""
    new, take = old, k[f"one_minus_{name}"]
    if k.get("in_place"):
        new *= k[name]
    else:
        new = new * k[name]
    if isinstance(times, float):
        return plus(new, sample, take, times, in_place=True)
    if isinstance(take, float):
        return plus(new, sample, times, take, in_place=True)
    return plus(new, sample * times, take, in_place=True)


def decayed(direction: Values, weights: Values, decay: float, *, in_place: bool = False) -> Values:
    return plus(direction, weights, decay, in_place=in_place) if decay else direction


class Algorithm:
    """An algorithm with its options. Coefficients have the names of pyx/slots.pxd."""

    name: ClassVar[str]
    rule: ClassVar[str]  # of pyx/steps/names.pxd
    checks: ClassVar[dict[str, Check]]
    # The defaults of options that the class which this one replaces does not have.
    additions: ClassVar[dict[str, Any]] = {}
    # The keywords of torch's own class that choose among its implementations.
    torch_keywords: ClassVar[dict[str, Any]] = {}
    takes_complex: ClassVar[bool] = False
    takes_sparse: ClassVar[bool] = False
    keeps_lost_axes: ClassVar[bool] = False  # with a length of 1

    # Set by `describe`.
    roles: dict[str, str]  # by the key in the state
    constants: dict[str, float]
    float64_constants: Mapping[str, float] = {}  # those that differ beside float64 weights
    elementwise = True  # else the step needs the sum of the update's squares
    needs_weight_norm = False
    needs_step = True  # whether the formula counts steps
    factoring: object = None  # whatever `factored_axes` depends on

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.clips = options["max_grad_norm"] is not None
        self.grad_scale = -1.0 if options.get("maximize") else 1.0
        self.describe(options)
        # One object for as long as the state stays the same, which makes it quick to compare.
        self.state_kind = interned((*self.roles.items(), self.factoring, self.needs_step, options["state_dtype"]))
        self.recipe = Recipe(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.options,)

    @classmethod
    def option_names(cls) -> list[str]:
        return list(SHARED_CHECKS | cls.checks)

    @classmethod
    def configured(cls, given: Mapping[str, Any]) -> Self:
        """Checks the options that a user has given."""
        given = {**SHARED_DEFAULTS, **cls.additions, **given}
        options = {name: checked(name, given[name]) for name, checked in (SHARED_CHECKS | cls.checks).items()}
        cls.reconcile(options)
        return cls(options)

    @classmethod
    def reconcile(cls, options: dict[str, Any]) -> None:
        """Settles the options that depend on one another, or raises."""

    def describe(self, options: dict[str, Any]) -> None:
        raise NotImplementedError

    def schedule(self, step: Values, xp: Any) -> Named:
        """The coefficients that depend on the step, which counts from 1."""
        return {}

    def factored_axes(self, shape: Shape) -> tuple[int, ...]:
        """The axes of the rows and of the columns, or none."""
        return ()

    def follows_memory(self, part: Part) -> bool:
        """Whether the kernels read this part in the weights' own order of axes, so that it should have that order."""
        return self.elementwise or (part.role == "exp_avg" and bool(self.factored_axes(part.shape)))

    def check_factoring(self, saved: str) -> None:
        if saved != (own := self.options.get("factor", "last")):
            raise ValueError(f"the state was saved with factor={saved!r}, and cannot be used with factor={own!r}")

    def state(self, shape: Shape, dtype: str) -> dict[str, Part]:
        """The arrays that a parameter keeps."""
        axes, wide = self.factored_axes(shape), "float64" if dtype == "float64" else "float32"
        parts = {}
        for key, role in self.roles.items():
            if role in FACTORED_ROLES and axes:
                lost = axes[FACTORED_ROLES[role]]
                parts[key] = Part(role, shape[:lost] + (1,) * self.keeps_lost_axes + shape[lost + 1 :], wide, lost)
            elif role == "rms":
                parts[key] = Part(role, (), wide)
            elif role not in FACTORED_ROLES and not (axes and role == "exp_avg_sq"):
                parts[key] = Part(role, shape, self.options["state_dtype"] or wide)
        return parts

    # The formula, for the portable backend. It replaces entries of `state`, by role. Only `average` writes over them.

    def direction(self, k: Named, weights: Values, grad: Values, state: Named, xp: Any) -> Values:
        raise NotImplementedError

    def rates(self, k: Named, totals: Named, sizes: Values, xp: Any) -> Named:
        """The coefficients that depend on each parameter's sums of squares."""
        return {}

    def change(self, k: Named, weights: Values, direction: Values, state: Named) -> tuple[Values, Values]:
        """An array and a coefficient, whose product is taken from the weights."""
        return direction, k["lr"]


class Constructor:
    """An algorithm's arguments, which the NumPy class and the torch class share."""

    _algorithm_type: ClassVar[type[Algorithm]]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__doc__ is None and len(cls.__bases__) == 2:  # an algorithm's arguments, and a front end's keywords
            cls.__doc__ = "".join(base.__doc__ or "" for base in cls.__bases__)

    def _construct(self, arguments: dict[str, Any], *keywords: str) -> tuple[Any, dict[str, Any]]:
        """A constructor's `params` and options, from its locals. `keywords` are those that the front end adds."""
        for name in arguments["options"]:
            if name not in SHARED_DEFAULTS and name not in keywords:
                raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        named = {name: value for name, value in arguments.items() if name in self._algorithm_type.option_names()}
        return arguments["params"], named | arguments["options"]

    def _start(self, arguments: dict[str, Any]) -> None:
        raise NotImplementedError
