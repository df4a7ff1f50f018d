"""The optimizers for PyTorch."""

import math
from typing import Any

from .._algorithms import adafactor, adam, lamb, lion, sgd
from .._core.protocols import State
from ._base import Optimizer
from ._groups import Group
from ._relative import RelativeGroup
from ._tensors import local

# In a checkpoint, the rate of a relative group that has been stopped. AdafactorSchedule reports the other 0.
STOPPED = -0.0
RELATIVE: dict[str, Any] = {"lr": None}
AT_REST: dict[str, Any] = {"lr": 0.0, "relative_step": False, "warmup_init": False}


def is_relative(group: Group) -> bool:
    return bool(group["relative_step"] or (group["relative_step"] is None and group["lr"] is None))


class Adafactor(adafactor.Adafactor, Optimizer):
    _counts_in_int = True

    def _options(self, group: Group) -> dict[str, Any]:
        if isinstance(group, RelativeGroup):
            group.refresh()
        options = super()._options(group)
        if not options["relative_step"] or options["lr"] is None:
            return options
        if getattr(group, "lr_is_reported", False):
            return options | (AT_REST if options["lr"] == 0 and self._only_makes_state() else RELATIVE)
        return options | AT_REST if options["lr"] == 0 else options

    def _only_makes_state(self) -> bool:
        """torch.distributed.checkpoint makes the state with a step on gradients of 0, at a rate of 0."""
        if any(self.state.values()):
            return False
        grads = [param.grad for group in self.param_groups for param in group["params"] if param.requires_grad]
        return all(grad is not None and not local(grad).any() for grad in grads)

    def _adopt(self, group: Group, replaced: Group | None = None) -> Group:
        if not is_relative(group):
            return super()._adopt(group, replaced)
        relative, lr = RelativeGroup(group), group["lr"]
        relative["relative_step"] = True
        relative.lr_is_reported = getattr(replaced, "lr_is_reported", False)
        is_stopped = lr is not None and lr == 0 and (replaced is group or math.copysign(1, lr) < 0)
        if replaced is not None and not (relative.lr_is_reported or is_stopped):
            relative["lr"] = None  # a checkpoint holds whatever AdafactorSchedule last reported
        warmup_init = relative["warmup_init"]
        super()._adopt(relative, replaced)
        relative.update(relative_step=True, warmup_init=bool(warmup_init))
        return relative

    def _exported(self, saved: dict[str, Any]) -> None:
        super()._exported(saved)
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            if isinstance(group, RelativeGroup) and not group.lr_is_reported and group["lr"] == 0:
                saved_group["lr"] = STOPPED

    def state_dict(self) -> dict[str, Any]:
        for group in self.param_groups:
            if isinstance(group, RelativeGroup):
                group.refresh()
        return super().state_dict()

    @staticmethod
    def _get_lr(param_group: Group, param_state: State) -> float:
        """The rate of a parameter's last step, for `AdafactorSchedule`."""
        algorithm = adafactor.AdafactorAlgorithm.configured(
            {**param_group, **(RELATIVE if param_group["relative_step"] else {})}
        )
        rate = algorithm.schedule(max(float(param_state.get("step", 1)), 1.0), math)["lr"]
        scale = max(algorithm.constants["min_scale"], float(param_state.get("RMS", 0)))
        return rate * scale if algorithm.needs_weight_norm else rate


class Adam(adam.Adam, Optimizer): ...


class AdamW(adam.AdamW, Optimizer): ...


class Lamb(lamb.Lamb, Optimizer): ...


class Lion(lion.Lion, Optimizer): ...


class SGD(sgd.SGD, Optimizer):
    def _exported(self, saved: dict[str, Any]) -> None:
        """torch saves no count. Dampening needs one only to tell the first step, which a buffer shows to be over."""
        super()._exported(saved)
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                state = saved["state"].get(key, {})
                if (
                    param.itemsize > 2
                    and getattr(state.get("momentum_buffer"), "itemsize", 0) > 2
                    and state.get("step")
                ):
                    saved["state"][key] = {name: value for name, value in state.items() if name != "step"}
