"""Moves the Trainer's clipping, and its measuring of the norm, into the step wherever that changes no result."""

import warnings
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from transformers import Trainer, TrainerCallback

from ..torch import _hooks
from ..torch._base import Optimizer
from ..torch._tensors import is_sharded

# transformers calls these while the clipped gradients are in `.grad`.
GRADIENT_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


def unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def in_backward_error(reason: str) -> ValueError:
    return ValueError(f"With in_backward=True, {reason}")


def check_left_to_transformers(trainer: Any, engine: str | None) -> None:
    """An optimizer that steps in backward may hide inside another, or beside it."""
    if not any(id(param) in _hooks.owners for param in trainer.model.parameters()):
        return
    if engine:
        raise in_backward_error(f"gradients would be used before {engine} has dealt with them; leave it out")
    if trainer.args.max_grad_norm > 0:
        raise in_backward_error(
            "the Trainer would find no gradients to clip, for an optimizer other than its own takes them; "
            "delete that optimizer, or set max_grad_norm=0"
        )


def hand_back(optimizer: object) -> None:
    """Ends a run. The Trainer outlives it, and a later backward through the model must not reach its optimizer."""
    if isinstance(optimizer, Optimizer):
        optimizer._clip_by_default(None)
        if optimizer._backward:
            optimizer._backward.let_go()


def overrides(trainer: Any, method: str) -> list[str]:
    """Those that are neither transformers' own nor ours."""
    kinds = [kind for kind in type(trainer).__mro__ if method in vars(kind) and kind is not Trainer]
    names = [kind.__name__ for kind in kinds if not kind.__module__.startswith("fastadafactor.")]
    return [f"{name}.{method}" for name in names + ["trainer"] * (method in vars(trainer))]


class Clipping:
    """One run of a Trainer whose optimizer is one of ours."""

    def __init__(self, trainer: Any, optimizer: Optimizer) -> None:
        self.trainer, self.optimizer = trainer, optimizer
        self.in_backward = optimizer._backward is not None
        self.has_the_norm = False  # whether the optimizer measures the norm of the current step
        # Ranks must clip alike, though often only the first has a callback.
        watching = torch.tensor(len(self.watchers()), device=trainer.args.device)
        self.is_watched_on_some_rank = bool(trainer.accelerator.reduce(watching, "sum"))
        if optimizer._backward:
            self.check_in_backward()
            optimizer._backward.start_over(parameters(optimizer))
            self.take_over()

    def watchers(self) -> list[str]:
        """Code that may read or change the gradients between the Trainer's clipping and the step."""
        found = [
            f"{type(callback).__name__}.{event}"
            for callback in self.trainer.callback_handler.callbacks
            for event in GRADIENT_EVENTS
            if getattr(getattr(callback, event, None), "__func__", None) is not getattr(TrainerCallback, event)
        ] + overrides(self.trainer, "_get_grad_norm")
        if self.optimizer._optimizer_step_pre_hooks or self.optimizer._optimizer_step_post_hooks:
            found.append("the optimizer's step hooks")
        if not type(self.optimizer).step.__module__.startswith("fastadafactor."):
            found.append(f"{type(self.optimizer).__name__}.step")
        return found

    def check_in_backward(self) -> None:
        args, accelerator = self.trainer.args, self.trainer.accelerator
        passes, declared = args.gradient_accumulation_steps, self.optimizer._fixed["accumulation_steps"]
        if passes != declared:
            raise in_backward_error(
                f"the optimizer's accumulation_steps must equal gradient_accumulation_steps={passes}, but is {declared}"
            )
        if accelerator.scaler is not None:
            raise in_backward_error("gradients are used before fp16's GradScaler can unscale them; use bf16=True")
        if args.auto_find_batch_size:
            raise in_backward_error("auto_find_batch_size would retry a backward that has moved some of the weights")
        trained = [param for param in parameters(self.optimizer) if param.requires_grad]
        if accelerator.num_processes > 1 and not all(map(is_sharded, trained)):
            raise in_backward_error(
                "replicated weights, as under DDP, would move before their gradients are averaged; shard all that "
                "train with FSDP2"
            )
        if watchers := self.watchers():
            found = "no gradients, and weights that may have moved already"
            warnings.warn(f"With in_backward=True, {' and '.join(watchers)} will find {found}", stacklevel=2)

    def obstacle(self) -> str | None:
        """Why the optimizer's clipping would not be the Trainer's."""
        if found := overrides(self.trainer, "_clip_grad_norm"):
            return f"{found[0]} clips in its own way"
        if any("max_grad_norm" in group for group in self.optimizer.param_groups):
            return "the optimizer has a max_grad_norm of its own"
        own, params = set(map(id, parameters(self.optimizer))), list(self.trainer.model.parameters())
        if not own.issubset(map(id, params)):
            return "the optimizer has parameters that the model lacks"
        if any(param.grad is not None for param in params if id(param) not in own):
            return "the model has gradients for parameters that the optimizer lacks"
        return None

    def take_over(self) -> bool:
        """Has the coming step clip, if the Trainer would. Returns False if transformers must clip and measure."""
        limit, obstacle = self.trainer.args.max_grad_norm, self.obstacle()
        if self.in_backward and limit > 0:
            if not self.optimizer._fixed["offload"]:
                raise in_backward_error(
                    f"weights move before the norm for max_grad_norm={limit} is known. Set max_grad_norm=0 in "
                    "TrainingArguments (it is 1.0 by default), or add offload=True, which lets the gradients wait"
                )
            if obstacle:
                raise in_backward_error(f"the Trainer cannot clip, for {obstacle}; set the Trainer's max_grad_norm=0")
        self.has_the_norm = self.in_backward or not (obstacle or self.is_watched_on_some_rank or self.watchers())
        self.optimizer._clip_by_default(limit if self.has_the_norm and limit > 0 else None)
        return self.has_the_norm
