"""torch's variant of Adafactor: no momentum, a rate capped at 1/√step, and floors in place of an added epsilon."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, ClassVar, Unpack

import numpy as np

from .._checks import flag, number
from .adafactor import FLOOR, AdafactorAlgorithm
from .base import Constructor, Named, Values, at_most
from .options import Options, non_negative, optional, pair

FLOAT32_EPSILON, FLOAT64_EPSILON = float(np.finfo(np.float32).eps), float(np.finfo(np.float64).eps)


def clip_threshold(name: str, value: Any) -> float:
    return math.inf if isinstance(value, float) and value == math.inf else number(name, value, 1)


class TorchAdafactorAlgorithm(AdafactorAlgorithm):
    name, keeps_lost_axes, needs_weight_norm = "optim.Adafactor", True, True
    checks: ClassVar = {
        "beta2_decay": lambda name, value: number(name, value, high=0),
        "eps": pair(optional(non_negative), non_negative),
        "d": clip_threshold,
        "maximize": flag,
    }
    additions: ClassVar = {}
    torch_keywords: ClassVar = {"foreach": None}

    @classmethod
    def reconcile(cls, options: dict[str, Any]) -> None:
        pass

    def describe(self, options: dict[str, Any]) -> None:
        self.roles = {"row_var": "exp_avg_sq_row", "col_var": "exp_avg_sq_col", "variance": "exp_avg_sq"}
        self.constants = self.floors(FLOAT32_EPSILON) | {
            "epsilon": 0.0,
            "min_scale": options["eps"][1],
            "clip_threshold": options["d"],
            "weight_decay": 0.0,
            "unscaled_decay": options["lr"] * options["weight_decay"],
        }
        self.float64_constants = self.floors(FLOAT64_EPSILON) | {"floor": FLOOR**2}  # below any eps[0] squared

    def floors(self, default: float) -> Named:
        floor = max(default if self.options["eps"][0] is None else self.options["eps"][0], FLOOR)
        return {"mean_floor": floor, "max_factor": 1 / floor}

    def schedule(self, step: Values, xp: Any) -> Named:
        take = step ** self.options["beta2_decay"]
        return {"lr": at_most(step**-0.5, self.options["lr"]), "beta2": 1 - take, "one_minus_beta2": take}


class TorchAdafactor(Constructor):
    """Adafactor, with the arguments and the steps of `torch.optim.Adafactor`.

    Args:
        params: The parameters.
        lr: The largest relative step. A step is min(lr, 1/√step) times the parameter's RMS.
        beta2_decay: The statistics decay by 1 − step^beta2_decay.
        eps: The least root of a statistic, by default float32's epsilon; and the least RMS that scales a step.
        d: The update is scaled down until its RMS is at most this.
        weight_decay: Decoupled weight decay, scaled by `lr`.
        maximize: Whether to climb the gradient.
    """

    _algorithm_type = TorchAdafactorAlgorithm

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())
