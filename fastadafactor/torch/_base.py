"""The `torch.optim.Optimizer` that every class is."""

import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any, ClassVar, overload

import numpy as np
import torch
from torch import Tensor

from .. import _checks as check
from .._algorithms.base import Constructor
from .._algorithms.options import SHARED_CHECKS, SHARED_DEFAULTS
from .._core.protocols import State
from .._core.tally import Reporting, Tally
from . import _groups, _hooks
from ._backward import InBackward
from ._front import Homes
from ._groups import Group
from ._ring import host_memory
from ._stepper import Stepper

# These belong to the optimizer. No group has them, and so no checkpoint.
PLACEMENT_DEFAULTS = {"in_backward": False, "accumulation_steps": 1, "offload": False}
# A checkpoint never replaces these.
FROM_THE_CONSTRUCTOR = ("factor", "min_dim_size_to_factor", "state_dtype")


class Optimizer(Constructor, Reporting, torch.optim.Optimizer):
    """
    `params` are tensors or parameter groups, on any device and of any float dtype.

    Keyword Args:
        max_grad_norm: Clips by the norm of all gradients together, without changing them.
        rounding: How 16-bit weights are stored. "stochastic" keeps, on average, updates too small to round to.
        seed: Seeds that rounding.
        state_dtype: `torch.bfloat16` halves the state that is as large as the parameters.
        in_backward: Steps each parameter during backward and frees its gradient. The training loop stays the same.
        accumulation_steps: With `in_backward`, how many backward passes make one update.
        offload: Keeps the state in host memory, and does the arithmetic there.
    """

    _counts_in_int: ClassVar[bool] = False  # as the class that this one replaces does

    def _start(self, arguments: dict[str, Any]) -> None:
        kind = self._algorithm_type
        params, options = self._construct(arguments, *PLACEMENT_DEFAULTS, *kind.torch_keywords)
        for name in ("capturable", "differentiable"):
            if options.get(name):
                raise ValueError(f"'{name}' must be False: the step runs outside autograd and CUDA graphs")
        fixed = {name: options.pop(name, default) for name, default in PLACEMENT_DEFAULTS.items()}
        self._set_up(fixed | {"state_dtype": options.pop("state_dtype", None)}, Tally())
        # torch.distributed.checkpoint needs a saved value for each key of a group, and other libraries save none of
        # ours. So those are left out while they have their defaults.
        ours = SHARED_DEFAULTS | kind.additions
        options = {
            name: value
            for name, value in options.items()
            if name not in ours or type(value) is not type(ours[name]) or value != ours[name]
        }
        torch.optim.Optimizer.__init__(self, params, kind.torch_keywords | options)

    def _set_up(self, fixed: dict[str, Any], tally: Tally) -> None:
        in_backward, offload = check.flag("in_backward", fixed["in_backward"]), check.flag("offload", fixed["offload"])
        passes = check.integer("accumulation_steps", fixed["accumulation_steps"], 1, 2**31)
        if passes > 1 and not in_backward:
            raise ValueError("'accumulation_steps' needs in_backward=True; without it, gradients accumulate as usual")
        self._fixed = fixed | {"state_dtype": SHARED_CHECKS["state_dtype"]("state_dtype", fixed["state_dtype"])}
        self._tally = tally
        self._stepper = Stepper(self, Homes(offload, self._counts_in_int), tally, passes if in_backward else 0)
        self._backward = InBackward(self, self._stepper) if in_backward else None
        # A GradScaler then makes itself known to `step`, where it would fail obscurely for want of gradients.
        self._step_supports_amp_scaling = in_backward

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_fixed": self._fixed, "_tally": self._tally}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_a_copy, replaced = "_fixed" not in vars(self), getattr(self, "param_groups", state["param_groups"])
        if is_a_copy:
            self._set_up(state.get("_fixed", PLACEMENT_DEFAULTS | {"state_dtype": None}), state.get("_tally", Tally()))
        super().__setstate__(state)
        self.param_groups = [self._adopt(*groups) for groups in zip(self.param_groups, replaced, strict=True)]
        self._stepper.forget()
        if self._backward:
            self._backward.is_state_replaced = bool(self._backward.stepped)
        for group in self.param_groups if is_a_copy else ():
            self._take(group["params"])

    # Groups.

    def _options(self, group: Group) -> dict[str, Any]:
        """A group's options at this moment, since schedulers and users write to it freely."""
        options = {**self._fixed, **group}
        if (lr := options["lr"]) is not None and (lr if type(lr) is float else check.number("lr", lr)) < 0:
            options["lr"] = 0.0  # several of torch's schedulers end a little below 0
        return options

    def _clip_by_default(self, limit: float | None) -> None:
        """For a Trainer: the `max_grad_norm` of groups that have none. It reaches no checkpoint."""
        self._fixed["max_grad_norm"] = limit

    def _adopt(self, group: Group, replaced: Group | None = None) -> Group:
        """The group as it is kept, with its options checked and in plain Python values."""
        for name in PLACEMENT_DEFAULTS.keys() & group.keys():
            raise ValueError(f"'{name}' belongs to the optimizer, and cannot be set in a parameter group")
        if replaced is None and group["lr"] is not None:
            check.number("lr", group["lr"], 0)
        algorithm = self._algorithm_type.configured(self._options(group))
        if algorithm.clips:
            self._stepper.check_clipping()
        for name, value in algorithm.options.items():
            if name in group and not _groups.holds_tensor(group[name]):
                group[name] = float(group[name]) if name == "lr" and group[name] is not None else value
        if "decoupled_weight_decay" in self._algorithm_type.torch_keywords:
            group["decoupled_weight_decay"] = True
        return group

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        # Taken off first, so that a refusal leaves the optimizer as it was.
        self.param_groups.append(self._adopt(self.param_groups.pop()))
        self._take(param_group["params"])

    def _take(self, params: list[Tensor]) -> None:
        self._stepper.given.add(params)
        _hooks.release(params)
        if self._backward:
            self._backward.hooks.watch(params)

    # The step.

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
        stepper, backward = self._stepper, self._backward
        stepper.optimizer = weakref.proxy(self)  # a wrapper may have copied this one's attributes
        stepper.survey()
        if _hooks.owners:
            _hooks.check_not_taken(stepper.roster, backward.hooks if backward else None)
        if backward is None:
            stepper.step_all()
        elif vars(self).pop("found_inf", None) is not None:
            del vars(self)["grad_scale"]
            raise backward.refusal("gradients are used before a GradScaler can unscale them; use bfloat16 instead")
        else:
            backward.end()

    @property
    def backends(self) -> dict[Tensor, str]:
        """What took each parameter's last step: "cpu", "triton", "portable" or "offload". Loading state empties it."""
        roster = self._stepper.roster
        slots = zip(chain.from_iterable(roster.params), chain.from_iterable(roster.slots), strict=True)
        return {param: slot.backend for param, slot in slots if slot.backend}

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._backward:
            self._backward.discard(set_to_none)
        super().zero_grad(set_to_none)

    # Checkpoints.

    def _exported(self, saved: dict[str, Any]) -> None:
        for group in saved["param_groups"]:
            group.pop("state_dtype", None)
            # A scheduler may have written NumPy scalars, which `torch.load(weights_only=True)` refuses.
            group.update({key: value.item() for key, value in group.items() if isinstance(value, np.generic)})
        for key, state in saved["state"].items() if self._counts_in_int else ():
            if isinstance(state, dict) and isinstance(state.get("step"), Tensor) and not state["step"].is_meta:
                saved["state"][key] = state | {"step": int(state["step"])}

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(lambda _, saved: self._exported(saved), prepend=True):
            return super().state_dict()

    def _loaded_group(self, group: Group, saved: Group) -> Group:
        """Another library's checkpoint lacks some of our options, which then stay as they are."""
        kind = self._algorithm_type
        _groups.check_variant(saved, kind)
        kind.configured(self._options(group)).check_factoring(saved.get("factor", "last"))
        if saved.get("max_grad_norm") is not None:
            self._stepper.check_clipping(". It comes from the checkpoint, from whose param_groups you can delete it")
        kept = {name: group[name] for name in (*self.defaults, *kind.option_names()) if name in group}
        return kept | {name: value for name, value in saved.items() if name not in FROM_THE_CONSTRUCTOR}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state in its own dtype whatever the weights', or raises and changes nothing."""
        restored: dict[Tensor, State] = {}

        def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            sizes, saved_sizes = ([len(g["params"]) for g in gs] for gs in (self.param_groups, saved["param_groups"]))
            if sizes != saved_sizes:
                raise ValueError(
                    f"the parameter groups must have {sizes} parameters, but those saved have {saved_sizes}"
                )
            groups, names, others = [], _groups.parameter_names(self.param_groups), dict(saved["state"])
            for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
                groups.append(self._loaded_group(group, saved_group))
                algorithm = self._algorithm_type.configured(self._options(self._adopt(dict(groups[-1]), group)))
                for param, key, name in zip(group["params"], saved_group["params"], names, strict=False):
                    if state := others.pop(key, None):
                        with host_memory("the optimizer's state"):
                            restored[param] = self._stepper.homes.fitted(name, param, algorithm, state, copy=True)
            return {**saved, "state": others, "param_groups": groups}

        # torch would cast the state to the weights' dtype, so it is passed around that code, inside the users' hooks.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), prepend=True),
        ):
            super().load_state_dict(state_dict)
