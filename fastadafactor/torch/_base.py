"""The `torch.optim.Optimizer` that all three classes are."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import _checks as check
from .._core.rules import MAX_STEP, Rule, check_saved_values
from .._core.step import refuse_overlap, take_step
from .._native.batch import Batch, Slot
from . import _tensors
from ._tensors import exports_faithfully, is_sharded, local

if TYPE_CHECKING:
    from ._exchange import Exchange

Group = dict[str, Any]
State = dict[str, Any]
# Options that may be switched on later add these, and they start at zero.
OPTIONAL_STATE = ("exp_avg", "max_exp_avg_sq", "RMS")
# From `warnings.warn` in the core up to the caller of `step`, past torch's two wrappers.
STACK_LEVEL = 6


def export_shard(tensor: Tensor) -> object:
    return to_dlpack(local(tensor))


def fitted_state(name: str, param: Tensor, rule: Rule, state: State, copy: bool) -> State:
    """`state` with all that `rule` needs, as the kernels want it. Entries that it does not use are kept."""
    steps = check.number(f"the step of {name}", state.get("step", 0), 0, MAX_STEP)
    fitted = {**state, "step": int(steps)}
    for key, shape in rule.state_shapes(tuple(param.shape)).items():
        value, label = state.get(key), f"the {key} of {name}"
        if value is None and state and key not in OPTIONAL_STATE:
            raise ValueError(f"the state of {name} lacks '{key}', and has only {list(state)}")
        if value is None:
            fitted[key] = _tensors.zero_state(param, key, shape)
        elif copy or not isinstance(value, Tensor) or (value.dtype, value.shape) != (torch.float32, shape):
            fitted[key] = _tensors.copied_state(label, param, key, shape, value)
            if key != "RMS":
                check_saved_values(label, key, np.from_dlpack(local(fitted[key])))
        else:
            _tensors.check_memory(label, value)
    return fitted


class Optimizer(torch.optim.Optimizer):
    _factored = False  # whether matrices keep row and column statistics

    def __init__(self, params: Any, defaults: Group) -> None:
        self._forget_layout()
        super().__init__(params, defaults)

    def _rule(self, group: Mapping[str, Any]) -> Rule:
        """Checks a group's options. It runs at every step, since schedulers and users write to groups freely."""
        raise NotImplementedError

    def _adopt(self, group: Group, replaced: Group | None = None) -> Group:
        """The group as it is kept, with its options checked and in plain Python values."""
        options = self._rule(group).options
        group.update({key: value for key, value in options.items() if not isinstance(group[key], Tensor)})
        return group

    def _forget_layout(self) -> None:
        self._slots: list[Slot] = []
        self._exchange: Exchange | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        replaced = getattr(self, "param_groups", state["param_groups"])
        super().__setstate__(state)
        self.param_groups = [self._adopt(*groups) for groups in zip(self.param_groups, replaced, strict=True)]
        self._forget_layout()

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        # Taken off first, so that a refusal leaves the optimizer as it was.
        self.param_groups.append(self._adopt(self.param_groups.pop()))

    def _names(self) -> list[str]:
        return [
            repr(group["param_names"][index])
            if "param_names" in group
            else f"param_groups[{number}]['params'][{index}]"
            for number, group in enumerate(self.param_groups)
            for index in range(len(group["params"]))
        ]

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient. Returns what `closure` does, which may call `backward`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self) -> None:
        params = [param for group in self.param_groups for param in group["params"]]
        if len(self._slots) != len(params):
            self._slots = [Slot(name, stream) for stream, name in enumerate(self._names())]
        exchange = None
        if set(map(type, params)) != {Parameter} and any(map(is_sharded, params)):
            from ._exchange import Exchange

            exchange = self._exchange = Exchange.for_step(self._exchange, params, self._slots, self._factored)
        batch = Batch(len(params), export_shard if exchange else to_dlpack)
        stepped: list[Tensor] = []
        mended: list[tuple[Tensor, State]] = []
        clips, slots, shard = False, iter(self._slots), None
        for group in self.param_groups:
            rule = self._rule(group)
            clips |= rule.clips
            for param, slot in zip(group["params"], slots, strict=False):
                grad, state = param.grad, self.state.get(param)
                if grad is None:
                    continue
                if exchange:
                    grad, slot, shard = exchange.join(param, grad, slot, len(batch.slots))
                if not (
                    state
                    and exports_faithfully(param, grad)
                    and batch.add(param, grad, state, rule.recipe, slot, param._version, shard)
                ):
                    _tensors.check_parameter(slot.name, param, rule.algorithm == "AdamW" and not rule.clips)
                    grad = _tensors.readable_gradient(slot.name, param, grad)
                    if not param.numel():
                        continue
                    state = fitted_state(slot.name, param, rule, state or {}, copy=False)
                    mended.append((param, state))
                    if not batch.add(param, grad, state, rule.recipe, slot, param._version, shard):
                        raise ValueError(f"the gradient or the state of {slot.name} is not laid out as it is")
                stepped.append(param)
        refuse_overlap(batch)
        for param, state in mended:
            self.state[param] = state
        # Autograd must learn of the writes, or a backward through an old graph would be silently wrong.
        torch.autograd.graph.increment_version(stepped)
        torch.get_num_threads()  # applies torch's setting to this Python thread's OpenMP state
        take_step(batch, clips, exchange, STACK_LEVEL)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for group in saved.get("param_groups", []):
            # A scheduler may have written NumPy scalars, which `torch.load(weights_only=True)` refuses.
            group.update({key: value.item() for key, value in group.items() if isinstance(value, np.generic)})
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state as float32 whatever the weights' dtype, or raises and changes nothing."""
        restored: dict[Tensor, State] = {}

        def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            sizes, saved_sizes = ([len(g["params"]) for g in gs] for gs in (self.param_groups, saved["param_groups"]))
            if sizes != saved_sizes:
                raise ValueError(
                    f"the parameter groups must have {sizes} parameters, but those saved have {saved_sizes}"
                )
            groups, names = [], iter(self._names())
            for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
                # Another library's checkpoint lacks some of our options, which then stay as they are.
                groups.append({key: group[key] for key in self.defaults if key in group} | saved_group)
                rule = self._rule(self._adopt(groups[-1], group))
                for param, key, name in zip(group["params"], saved_group["params"], names, strict=False):
                    if (state := saved["state"].get(key)) and param.numel():
                        restored[param] = fitted_state(name, param, rule, state, copy=True)
            return {**saved, "state": {}, "param_groups": groups}

        # torch would cast the state to the weights' dtype, so it is passed around that code, inside the users' hooks.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), prepend=True),
        ):
            super().load_state_dict(state_dict)
