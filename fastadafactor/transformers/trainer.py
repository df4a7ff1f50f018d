"""The Trainer classes."""

import logging
import math
from typing import Any

import torch
import transformers

from ..torch import Lion
from ..torch._base import Optimizer
from . import _choice, _clipping
from ._clipping import Clipping

logger = logging.getLogger(__name__)

# Were one of these never called, clipping could be left undone.
OVERRIDDEN = (
    "_inner_training_loop",
    "_prepare_for_training",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_maybe_log_save_evaluate",
)
for name in OVERRIDDEN:
    if not hasattr(transformers.Trainer, name):
        raise ImportError(
            f"fastadafactor.transformers needs Trainer.{name}, which transformers {transformers.__version__} lacks. "
            "It is tested with transformers 5.27"
        )


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with the same arguments.

    For `optim` "adafactor", "adamw_torch", "adamw_torch_fused", "sgd" and "lion_32bit", it builds the class from
    `fastadafactor.torch`, which clips the gradients and measures their norm as it steps. Any other is transformers'.

    `optim_args`, such as "in_backward=True,offload=True", may set `in_backward`, `offload`, `state_dtype`, `rounding`
    and `seed`, and Adafactor's `factor` and `min_dim_size_to_factor`.
    """

    _clipping: Clipping | None = None
    _chosen: torch.optim.Optimizer | None = None  # the optimizer that was built from `optim` and `optim_args`
    _left_because = "the optimizer was not built from 'optim'"

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        passed = () if model is None else (model,)  # another library's override may take no model
        if self.optimizer is not None:
            return super().create_optimizer(*passed)
        given = self.optimizer_cls_and_kwargs
        choice = given or _choice.choose(self, self.model if model is None else model)
        if isinstance(choice, str):
            self._leave_the_optimizer(choice)
            return super().create_optimizer(*passed)
        kind, options = choice
        if isinstance(kind, type) and issubclass(kind, Optimizer) and options.get("in_backward"):
            options = {"accumulation_steps": self.args.gradient_accumulation_steps} | options
        # transformers then makes the decay groups, as it would for its own class.
        self.optimizer_cls_and_kwargs = kind, options
        try:
            optimizer = super().create_optimizer(*passed)
        finally:
            self.optimizer_cls_and_kwargs = given
        if isinstance(self.optimizer, Lion):
            self.optimizer.register_load_state_dict_pre_hook(_choice.from_bitsandbytes)
        self._chosen = self.optimizer if not given and isinstance(self.optimizer, kind) else None
        if not given and self._chosen is None:
            self._leave_the_optimizer(f"create_optimizer is overridden, and chose {type(self.optimizer).__name__}")
        return optimizer

    def _leave_the_optimizer(self, reason: str) -> None:
        self._left_because = reason
        self._check_optim_args_are_used()
        logger.warning("fastadafactor leaves the optimizer to transformers, for %s", reason)

    def _check_optim_args_are_used(self) -> None:
        options = _choice.our_options(self.args)
        if options and (self._chosen is None or _clipping.unwrapped(self.optimizer) is not self._chosen):
            raise ValueError(f"'optim_args' sets {', '.join(options)}, which would do nothing: {self._left_because}")

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            _clipping.hand_back(_clipping.unwrapped(self.optimizer))
            self._clipping = None

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        self._check_optim_args_are_used()
        optimizer, engine = _clipping.unwrapped(self.optimizer), _choice.other_engine(self)
        if isinstance(optimizer, Optimizer) and not engine:
            self._clipping = Clipping(self, optimizer)
        else:
            _clipping.check_left_to_transformers(self, engine)
        return prepared

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        return None if self._clipping and self._clipping.take_over() else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        clipping = self._clipping
        # With a limit, `_clip_grad_norm` has just decided.
        if clipping and (clipping.has_the_norm if self.args.max_grad_norm > 0 else clipping.take_over()):
            return None
        return super()._get_grad_norm(model, grad_norm)

    def _maybe_log_save_evaluate(self, tr_loss: torch.Tensor, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        # Read only to be logged, since on a GPU it waits for the step.
        if self._clipping and self._clipping.has_the_norm and self.control.should_log:
            overflowed = self.accelerator.optimizer_step_was_skipped
            grad_norm = math.inf if overflowed else self._clipping.optimizer.grad_norm
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with the optimizers and the clipping of `fastadafactor.transformers.Trainer`."""
