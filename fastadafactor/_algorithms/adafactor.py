"""Adafactor (Shazeer and Stern 2018), as transformers and MindSpore have it."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, Unpack

from .._checks import flag, integer, number
from .base import Algorithm, Constructor, Named, Shape, Values, at_most, average, averaging, plus
from .options import Options, fraction, non_negative, one_of, optional, pair, positive

FLOOR = 1e-30  # MindSpore's, on the statistics and on the update's denominator
# Before it is clipped, an update can reach 1e28. In this unit, its square fits float32.
UNIT = 2.0**32


def inverse_root(values: Values) -> Values:
    """A CPU's power is the quicker. A device's may round by an element's place, and so by what shares its stack."""
    return values**-0.5 if getattr(values, "is_cpu", True) else values.rsqrt()


def statistic(k: Named, old: Values, sample: Values, times: Values) -> Values:
    new = average(k, "beta2", old, sample, times)
    new += k["one_minus_beta2"] * k["epsilon"]
    return new


class AdafactorAlgorithm(Algorithm):
    name, rule, elementwise = "Adafactor", "adafactor", False
    checks: ClassVar = {
        "lr": optional(non_negative),
        "eps": pair(non_negative, non_negative),
        "clip_threshold": positive,
        "decay_rate": lambda name, value: -abs(number(name, value)),  # transformers and MindSpore differ in its sign
        "beta1": optional(fraction),
        "scale_parameter": flag,
        "relative_step": optional(flag),
        "warmup_init": flag,
        "factor": one_of("last", "largest"),
        "min_dim_size_to_factor": lambda name, value: integer(name, value, 0, sys.maxsize),
    }
    additions: ClassVar = {"factor": "last", "min_dim_size_to_factor": 32}

    @classmethod
    def reconcile(cls, options: dict[str, Any]) -> None:
        lr = options["lr"]
        if options["relative_step"] is None:
            options["relative_step"] = lr is None
        if options["relative_step"] and lr is not None:
            raise ValueError(
                f"'lr' must be None with relative steps, but got {lr}; make the optimizer with relative_step=False"
            )
        if not options["relative_step"] and lr is None:
            raise ValueError("'lr' must be a number when relative_step is False, but got None")
        if options["warmup_init"] and not options["relative_step"]:
            raise ValueError("'warmup_init' needs relative steps: pass lr=None, or warmup_init=False")

    def describe(self, options: dict[str, Any]) -> None:
        beta1 = options["beta1"]
        roles = ["exp_avg"] * (beta1 is not None) + ["exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col"]
        self.roles = {role: role for role in roles} | {"RMS": "rms"}
        self.needs_weight_norm = options["scale_parameter"]
        self.factoring = options["min_dim_size_to_factor"] if options["factor"] == "largest" else None
        self.constants = averaging("beta1", beta1 or 0.0) | {
            "epsilon": options["eps"][0],
            "min_scale": options["eps"][1],
            "clip_threshold": options["clip_threshold"],
            "weight_decay": options["weight_decay"],
            "unscaled_decay": 0.0,
            "mean_floor": FLOOR,
            "max_factor": 1 / FLOOR,
        }

    def schedule(self, step: Values, xp: Any) -> Named:
        options = self.options
        lr, take = options["lr"], step ** options["decay_rate"]
        if lr is None:
            lr = at_most(step**-0.5, step * 1e-6 if options["warmup_init"] else 1e-2)
        return {"lr": lr, "beta2": 1 - take, "one_minus_beta2": take}

    def factored_axes(self, shape: Shape) -> tuple[int, ...]:
        if len(shape) < 2:
            return ()
        if self.factoring is None:
            return len(shape) - 2, len(shape) - 1
        *_, second, largest = sorted(range(len(shape)), key=shape.__getitem__)  # of equal axes, the later is larger
        return tuple(sorted((second, largest))) if shape[second] >= self.options["min_dim_size_to_factor"] else ()

    def advance(self, k: Named, state: Named, sums: list[Values], shape: Shape, xp: Any) -> None:
        """The statistics of matrices of this shape, by the gradient's squares along each row and along each column."""
        state["exp_avg_sq_row"] = statistic(k, state["exp_avg_sq_row"], sums[0], 1 / shape[1])
        columns = statistic(k, state["exp_avg_sq_col"], sums[1], 1 / shape[0])
        state["exp_avg_sq_col"] = xp.clip(columns, k.get("floor", FLOOR), None, out=columns)

    def factors(self, k: Named, state: Named, mean_row: Values, xp: Any) -> Named:
        """For `direction`, from the new statistics."""
        rows = inverse_root(state["exp_avg_sq_row"])
        rows *= xp.sqrt(mean_row.clip(min=k["mean_floor"])) / UNIT
        return {"row_factor": rows, "column_factor": inverse_root(state["exp_avg_sq_col"])}

    def direction(self, k: Named, weights: Values, grad: Values, state: Named, xp: Any) -> Values:
        floor = k.get("floor", FLOOR)
        if "row_factor" in k:
            factor = k["row_factor"] * k["column_factor"]
        else:
            squares = state["exp_avg_sq"] = statistic(k, state["exp_avg_sq"], grad, grad)
            factor = inverse_root(xp.clip(squares, floor, None, out=squares))
            factor *= 1 / UNIT
        if "row_factor" in k or floor**-0.5 > k["max_factor"]:
            xp.clip(factor, None, k["max_factor"] / UNIT, out=factor)
        factor *= grad
        return factor

    def rates(self, k: Named, totals: Named, sizes: Values, xp: Any) -> Named:
        rms = xp.sqrt(totals["param"] / sizes)
        rate = rms.clip(min=k["min_scale"]) * k["lr"] if self.needs_weight_norm else k["lr"]
        excess = (xp.sqrt(totals["update"] / sizes) * (UNIT / k["clip_threshold"])).clip(min=1)
        return {"lr": rate / excess * UNIT, "decay": rate * k["weight_decay"] + k["unscaled_decay"], "rms": rms}

    def change(self, k: Named, weights: Values, direction: Values, state: Named) -> tuple[Values, Values]:
        if "exp_avg" not in state and not self.options["weight_decay"]:
            return direction, k["lr"]
        direction *= k["lr"]
        if "exp_avg" in state:
            direction = state["exp_avg"] = average(k, "beta1", state["exp_avg"], direction)
        if self.options["weight_decay"]:
            direction = plus(direction, weights, k["decay"], in_place="exp_avg" not in state)
        return direction, 1.0


class Adafactor(Constructor):
    """Adafactor, with the arguments and the steps of `transformers.optimization.Adafactor`.

    Args:
        params: The parameters.
        lr: The learning rate, or `None` for relative steps: min(0.01, 1/√step).
        eps: What is added to each squared gradient, and the least scale that `scale_parameter` uses.
        clip_threshold: The update is scaled down until its RMS is at most this.
        decay_rate: The statistics decay by 1 − step^−|decay_rate|.
        beta1: The momentum of the update. It costs a copy of the parameters.
        weight_decay: Decoupled weight decay, scaled by the learning rate.
        scale_parameter: Whether the learning rate is multiplied by each parameter's RMS.
        relative_step: Whether to use relative steps. `None` means when `lr` is `None`.
        warmup_init: Whether relative steps rise from 1e-6 · step.
        factor: Which two axes are factored: the "last", or the "largest", as in optax.
        min_dim_size_to_factor: With "largest", a parameter whose second largest axis is shorter is not factored.
    """

    _algorithm_type = AdafactorAlgorithm

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool | None = None,
        warmup_init: bool = False,
        *,
        factor: Literal["last", "largest"] = "last",
        min_dim_size_to_factor: int = 32,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())
