"""Lion (Chen et al. 2023)."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar, Unpack

from .base import Algorithm, Constructor, Named, Values, average, averaging, decayed
from .options import Options, fractions


class LionAlgorithm(Algorithm):
    name, rule = "Lion", "lion"
    checks: ClassVar = {"betas": fractions}

    def describe(self, options: dict[str, Any]) -> None:
        self.roles = {"exp_avg": "exp_avg"}
        self.constants = {"lr": options["lr"], "weight_decay": options["weight_decay"]}
        self.constants |= averaging("beta1", options["betas"][0]) | averaging("beta2", options["betas"][1])

    def direction(self, k: Named, weights: Values, grad: Values, state: Named, xp: Any) -> Values:
        # The blend must leave the momentum as it is.
        sign = xp.sign(average(k | {"in_place": False}, "beta1", state["exp_avg"], grad))
        state["exp_avg"] = average(k, "beta2", state["exp_avg"], grad)
        return decayed(sign, weights, k["weight_decay"], in_place=True)


class Lion(Constructor):
    """Lion, which moves each weight by the sign of a blend of its momentum and its gradient.

    Args:
        params: The parameters.
        lr: The learning rate, usually 3 to 10 times smaller than AdamW's.
        betas: The momentum's share in that blend, and the momentum's own decay.
        weight_decay: Decoupled weight decay, scaled by the learning rate.
    """

    _algorithm_type = LionAlgorithm

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())
