"""The portable backend on tensors."""

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from .._algorithms.base import Algorithm, Values
from .._backends.portable import Portable
from .._backends.stacks import Stack
from .._core.protocols import LaterSkips, Skips
from ._tensors import has_own_memory, moved, real

# In elements. A strip that fits a CPU's cache is too small to keep a GPU busy.
HOST_STRIP, DEVICE_STRIP = 1 << 18, 1 << 22
# A norm along such rows spares a temporary. Along longer ones it drifts, and along shorter ones it is slow.
NORMED_WIDTHS = range(32, 8193)
WITH_STREAMS = ("cuda", "xpu")


class Outcomes:
    """They are read when the device has got that far, or when the user asks."""

    def __init__(self, names: list[str], outcomes: Tensor) -> None:
        self.names, self.outcomes, self.copied = names, outcomes, None
        if outcomes.device.type in WITH_STREAMS:
            self.outcomes = outcomes.to("cpu", non_blocking=True)
            self.copied = torch.accelerator.current_stream(outcomes.device).record_event()

    def is_ready(self) -> bool:
        return self.copied is None or self.copied.query()

    def read(self) -> Skips:
        if self.copied is not None:
            self.copied.synchronize()
        # `tolist` refuses a tensor subclass.
        outcomes = self.outcomes.tolist() if has_own_memory(self.outcomes) else map(int, self.outcomes)
        return [(name, outcome) for name, outcome in zip(self.names, outcomes, strict=True) if outcome]


class PortableTensors(Portable):
    xp = torch

    def __init__(self, algorithm: Algorithm, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(algorithm, dtype)
        self.device, self.on_host = device, device.type == "cpu"
        self.widest = torch.float32 if device.type == "mps" else torch.float64
        self.strip = HOST_STRIP if self.on_host else DEVICE_STRIP

    def quietly(self) -> AbstractContextManager[object]:
        return torch.no_grad()

    def plain(self, array: Values) -> Values:
        return real(array)

    def converted(self, values: Values, dtype: Any = None) -> Values:
        dtype = dtype or self.dtype
        if isinstance(values, Tensor):
            return values.to(dtype) if values.device == self.device else moved(values, self.device, dtype)
        if isinstance(values, (int, float)):
            overflows = dtype.is_floating_point and values > torch.finfo(dtype).max  # `full` would raise
            return torch.full((), math.inf if overflows else values, dtype=dtype, device=self.device)
        # Elsewhere, as on MPS, a copy that does not block may read its source after that has been freed.
        is_staged = self.device.type in WITH_STREAMS
        return torch.tensor(values, dtype=dtype, device="cpu").to(self.device, non_blocking=is_staged)

    def count_up(self, length: int) -> Values:
        return torch.arange(length, dtype=torch.int32, device=self.device)

    def put(self, target: Values, values: Values) -> None:
        target.copy_(values)

    def put_each(self, targets: list[Values], values: Values) -> None:
        torch._foreach_copy_(targets, values.to(targets[0].dtype).unbind())

    def square_sums(self, stack: Stack, values: Values) -> Values:
        if not stack.is_small and values.shape[-1] in NORMED_WIDTHS:
            values = torch.linalg.vector_norm(values, dim=-1)
        return super().square_sums(stack, values)

    def report(self, outcomes: Values) -> Skips | LaterSkips:
        if outcomes.is_meta or is_fake(outcomes):  # there are no values
            return []
        later = Outcomes([slot.name for slot in self.slots], outcomes)
        return later.read() if self.on_host else later
