"""Stands in for `torch.optim`. Any name that is not defined here is torch's own."""

from typing import Any

import torch

from .._algorithms.torch_adafactor import TorchAdafactor
from . import _base
from .optimizers import SGD, Adam, AdamW

__all__ = ["SGD", "Adafactor", "Adam", "AdamW"]


class Adafactor(TorchAdafactor, _base.Optimizer): ...


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.optim, name)
