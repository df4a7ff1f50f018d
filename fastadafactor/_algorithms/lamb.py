"""LAMB (You et al. 2020): AdamW's step, scaled by the ratio of the weights' norm to its own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar, Unpack

from .._checks import flag
from .adam import AdamWAlgorithm
from .base import Constructor, Named, Values
from .options import Options, decay_factors, non_negative


class LambAlgorithm(AdamWAlgorithm):
    name, takes_complex = "Lamb", False
    checks: ClassVar = {"betas": decay_factors, "eps": non_negative, "trust_ratio": flag}
    additions: ClassVar = {"trust_ratio": True}
    torch_keywords: ClassVar = {}

    def describe(self, options: dict[str, Any]) -> None:
        super().describe(options)
        self.needs_weight_norm, self.elementwise = options["trust_ratio"], not options["trust_ratio"]

    def rates(self, k: Named, totals: Named, sizes: Values, xp: Any) -> Named:
        weights, update = xp.sqrt(totals["param"]), xp.sqrt(totals["update"])
        return {"lr": xp.where((weights > 0) & (update > 0), weights / update, 1.0) * k["lr"]}


class Lamb(Constructor):
    """LAMB, with the steps of `optax.lamb`.

    Args:
        params: The parameters.
        lr: The learning rate.
        betas: The decay of the gradient's average, and of its square's.
        eps: Added to the root of the squares' average.
        weight_decay: Added to the update, before its norm is taken.
        trust_ratio: Whether the update is scaled to the norm of the weights. Biases and norms often go without.
    """

    _algorithm_type = LambAlgorithm

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        trust_ratio: bool = True,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())
