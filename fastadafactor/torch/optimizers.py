"""Adafactor, AdamW and LAMB for PyTorch."""

from collections.abc import Mapping
from typing import Any

from torch.optim.optimizer import ParamsT

from .._core import rules
from .._core.rules import Rule
from ..optimizers import Rounding
from ._base import Group, Optimizer, State


def defaults(arguments: dict[str, Any]) -> Group:
    """A constructor's options. They are checked group by group, since a group may bring its own lr."""
    return {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}


class RelativeGroup(dict[str, Any]):
    """A group with relative steps. It tells the schedulers that set a rate from the one that only reports it."""

    lr_is_reported = False

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        if key == "initial_lr" and default is None and key not in self:
            raise ValueError(
                "a learning-rate scheduler needs a rate, but 'lr' is None (relative steps): pass Adafactor an lr such "
                "as lr=1e-3, or use transformers.optimization.AdafactorSchedule as the scheduler"
            )
        return super().setdefault(key, default)

    def __delitem__(self, key: str) -> None:
        self.lr_is_reported |= key == "initial_lr"  # only AdafactorSchedule does this
        super().__delitem__(key)


class Adafactor(Optimizer):
    """Replaces `transformers.optimization.Adafactor`. The arguments are those of `fastadafactor.Adafactor`."""

    _factored = True

    def __init__(
        self,
        params: ParamsT,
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
        max_grad_norm: float | None = None,
        rounding: Rounding = "stochastic",
        seed: int = 0,
    ) -> None:
        super().__init__(params, defaults(locals()))

    def _rule(self, group: Mapping[str, Any]) -> Rule:
        # torch.distributed.checkpoint sets a rate of 0 for a dummy step.
        if group["relative_step"] and (getattr(group, "lr_is_reported", False) or group["lr"] == 0):
            group = {**group, "lr": None}
        return rules.adafactor(group, ["RMS"])

    def _adopt(self, group: Group, replaced: Group | None = None) -> Group:
        if not (group["relative_step"] or (group["relative_step"] is None and group["lr"] is None)):
            return super()._adopt(group)
        relative = RelativeGroup(group)
        # A checkpoint holds whatever AdafactorSchedule last reported.
        relative.lr_is_reported = replaced is not None and (
            group["lr"] is not None or getattr(replaced, "lr_is_reported", False)
        )
        super()._adopt(relative)
        relative["lr"] = group["lr"]
        return relative

    @staticmethod
    def _get_lr(param_group: Group, param_state: State) -> float:
        """The rate of a parameter's last step, for `AdafactorSchedule`."""
        rule = rules.adafactor({**param_group, "lr": None if param_group["relative_step"] else param_group["lr"]})
        return rule.recipe.step_size(max(param_state.get("step", 1), 1), float(param_state.get("RMS", 0)))


class AdamW(Optimizer):
    """Replaces `torch.optim.AdamW`. `max_grad_norm`, `rounding` and `seed` are as in `fastadafactor.Adafactor`.

    `foreach` and `fused` choose among torch's implementations, and change nothing here.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        rounding: Rounding = "stochastic",
        seed: int = 0,
    ) -> None:
        if capturable or differentiable:
            name = "capturable" if capturable else "differentiable"
            raise ValueError(f"'{name}' must be False: the step runs on the CPU, outside autograd")
        super().__init__(params, defaults(locals()))

    def _rule(self, group: Mapping[str, Any]) -> Rule:
        return rules.adamw(group)


class Lamb(Optimizer):
    """LAMB, as `optax.lamb`. `max_grad_norm`, `rounding` and `seed` are as in `fastadafactor.Adafactor`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        max_grad_norm: float | None = None,
        rounding: Rounding = "stochastic",
        seed: int = 0,
    ) -> None:
        super().__init__(params, defaults(locals()))

    def _rule(self, group: Mapping[str, Any]) -> Rule:
        return rules.lamb(group)
