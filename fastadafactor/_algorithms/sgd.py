"""SGD with momentum, as torch has it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar, Unpack

from .._checks import flag, number
from .base import Algorithm, Constructor, Named, Values, at_most, decayed, plus
from .options import Options, non_negative


class SGDAlgorithm(Algorithm):
    name, rule, takes_complex, takes_sparse = "SGD", "sgd", True, True
    checks: ClassVar = {"momentum": non_negative, "dampening": number, "nesterov": flag, "maximize": flag}
    torch_keywords: ClassVar = {"foreach": None, "differentiable": False, "fused": None}

    @classmethod
    def reconcile(cls, options: dict[str, Any]) -> None:
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise ValueError("'nesterov' needs a momentum above 0, and a dampening of 0")

    def describe(self, options: dict[str, Any]) -> None:
        self.roles = {"momentum_buffer": "exp_avg"} if options["momentum"] else {}
        self.needs_step = bool(options["momentum"] and options["dampening"])
        self.constants = {name: options[name] for name in ("lr", "momentum", "weight_decay")}
        self.constants["use_nesterov"] = options["nesterov"]

    def schedule(self, step: Values, xp: Any) -> Named:
        """The first gradient is not dampened."""
        return {"one_minus_dampening": 1 - self.options["dampening"] * at_most(step - 1, 1)}

    def direction(self, k: Named, weights: Values, grad: Values, state: Named, xp: Any) -> Values:
        grad = decayed(grad, weights, k["weight_decay"])
        if not k["momentum"]:
            return grad
        buffer = state["exp_avg"] = plus(
            state["exp_avg"] * k["momentum"], grad, k["one_minus_dampening"], in_place=True
        )
        return plus(grad, buffer, k["momentum"]) if k["use_nesterov"] else buffer


class SGD(Constructor):
    """Stochastic gradient descent, with the arguments and the steps of `torch.optim.SGD`.

    Args:
        params: The parameters.
        lr: The learning rate.
        momentum: The decay of the gradients' running sum. 0 keeps no such sum.
        dampening: The share of each gradient, after the first, that is left out of that sum.
        weight_decay: This much of each weight is added to its gradient.
        nesterov: Whether to use Nesterov's momentum.
        maximize: Whether to climb the gradient.
    """

    _algorithm_type = SGDAlgorithm

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._start(locals())
