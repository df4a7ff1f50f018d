"""Adam (Kingma and Ba 2015) and AdamW (Loshchilov and Hutter 2019), as torch has them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, ClassVar, Unpack

from .._checks import flag
from .base import Algorithm, Constructor, Named, Values, average, averaging, decayed
from .options import Options, decay_factors, non_negative


def warmed(beta: float, step: Values, xp: Any) -> Values:
    """1 - beta**step, without the cancellation."""
    return -xp.expm1(step * math.log(beta)) if beta else step**0


class AdamWAlgorithm(Algorithm):
    name, rule, takes_complex = "AdamW", "adam", True
    checks: ClassVar = {"betas": decay_factors, "eps": non_negative, "amsgrad": flag, "maximize": flag}
    torch_keywords: ClassVar = {
        **{"foreach": None, "capturable": False, "differentiable": False, "fused": None},
        "decoupled_weight_decay": True,
    }

    def describe(self, options: dict[str, Any]) -> None:
        amsgrad, (beta1, beta2) = options.get("amsgrad", False), options["betas"]
        decay = "weight_decay" if options.get("decoupled_weight_decay", True) else "l2"
        self.roles = {role: role for role in ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * amsgrad}
        self.constants = {"lr": options["lr"], "use_amsgrad": amsgrad, "weight_decay": 0.0, "l2": 0.0}
        self.constants |= {decay: options["weight_decay"]} | averaging("beta1", beta1) | averaging("beta2", beta2)

    def schedule(self, step: Values, xp: Any) -> Named:
        beta1, beta2 = self.options["betas"]
        root = xp.sqrt(warmed(beta2, step, xp))
        return {"unbias1": root / warmed(beta1, step, xp), "epsilon": root * self.options["eps"]}

    def direction(self, k: Named, weights: Values, grad: Values, state: Named, xp: Any) -> Values:
        grad = decayed(grad, weights, k["l2"])
        first = state["exp_avg"] = average(k, "beta1", state["exp_avg"], grad)
        second = state["exp_avg_sq"] = average(k, "beta2", state["exp_avg_sq"], grad, grad)
        if k["use_amsgrad"]:
            second = state["max_exp_avg_sq"] = xp.maximum(state["max_exp_avg_sq"], second)
        root = xp.sqrt(second)
        root += k["epsilon"]
        if self.options["eps"] < 1e-30:  # no step where nothing has accumulated
            root = xp.where(root == 0, math.inf, root)
        update = xp.divide(first, root, out=root)
        update *= k["unbias1"]
        return decayed(update, weights, k["weight_decay"], in_place=True)


class AdamAlgorithm(AdamWAlgorithm):
    name = "Adam"
    checks: ClassVar = AdamWAlgorithm.checks | {"decoupled_weight_decay": flag}
    torch_keywords: ClassVar = {"foreach": None, "capturable": False, "differentiable": False, "fused": None}


class AdamW(Constructor):
    """AdamW, with the arguments and the steps of `torch.optim.AdamW`.

    Args:
        params: The parameters.
        lr: The learning rate.
        betas: The decay of the gradient's average, and of its square's.
        eps: Added to the root of the squares' average.
        weight_decay: Decoupled weight decay, scaled by the learning rate.
        amsgrad: Whether to divide by the largest average of squares so far.
        maximize: Whether to climb the gradient.
    """

    _algorithm_type = AdamWAlgorithm

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())


class Adam(Constructor):
    """Adam, with the arguments and the steps of `torch.optim.Adam`.

    Args:
        params: The parameters.
        lr: The learning rate.
        betas: The decay of the gradient's average, and of its square's.
        eps: Added to the root of the squares' average.
        weight_decay: This much of each weight is added to its gradient.
        amsgrad: Whether to divide by the largest average of squares so far.
        maximize: Whether to climb the gradient.
        decoupled_weight_decay: Whether the weights decay as in AdamW instead.
    """

    _algorithm_type = AdamAlgorithm

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())
