"""The portable backend on tensors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from .._algorithms.base import Algorithm, Values
from .._backends.portable import Portable
from .._backends.stacks import Stack
from .._core.protocols import LaterSkips, Skips
from ._streams import WITH_STREAMS
from ._tensors import has_own_memory, moved, real

# In elements. A strip that fits a CPU's cache is too small to keep a GPU busy.
HOST_STRIP, DEVICE_STRIP = 1 << 20, 1 << 22
# A norm along such rows spares a temporary. Along longer ones it drifts, and along shorter ones it is slow.
NORMED_WIDTHS = range(128, 8193)
BLOCKS = 8  # of rows, whose columns are summed apart
KEPT_BLOCK = 24 << 20  # bytes


@cache
def keep_freed_strips() -> None:
    """glibc keeps free memory up to twice the largest block that it has freed. Beyond that, each strip would fault."""
    torch.empty(KEPT_BLOCK, dtype=torch.uint8, device="cpu")


def norms(values: Tensor) -> Tensor:
    """Far fewer numbers, with the same sum of squares."""
    if values.shape[-1] in NORMED_WIDTHS:
        return torch.linalg.vector_norm(values, dim=-1)
    flat, even = values.reshape(-1), values.numel() // 1024 * 1024
    return torch.cat([torch.linalg.vector_norm(flat[:even].view(-1, 1024), dim=-1), flat[even:]])[None]


def listed(vector: Tensor) -> list[float]:
    return vector.tolist() if has_own_memory(vector) else list(map(float, vector))  # `tolist` refuses a subclass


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
        outcomes = map(int, listed(self.outcomes))
        return [(name, outcome) for name, outcome in zip(self.names, outcomes, strict=True) if outcome]


class PortableTensors(Portable):
    xp = torch

    def __init__(self, algorithm: Algorithm, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(algorithm, dtype)
        self.device, self.on_host = device, device.type == "cpu"
        self.widest = torch.float32 if device.type == "mps" else torch.float64
        self.strip = HOST_STRIP if self.on_host else DEVICE_STRIP
        if self.on_host:
            keep_freed_strips()

    @contextmanager
    def quietly(self) -> Iterator[None]:
        with torch.no_grad(), torch._C._DisableAutocast(), np.errstate(all="ignore"):
            yield

    def plain(self, array: Values) -> Values:
        return real(array)

    def converted(self, values: Values, dtype: Any = None) -> Values:
        dtype = dtype or self.dtype
        if isinstance(values, Tensor):
            if values.device != self.device:
                return moved(values, self.device, dtype)
            return values if values.dtype == dtype else values.to(dtype)
        if self.on_host and isinstance(values, np.ndarray):
            return self.converted(torch.from_numpy(values), dtype)
        if isinstance(values, (int, float)):
            overflows = dtype.is_floating_point and values > torch.finfo(dtype).max  # `full` would raise
            return torch.full((), math.inf if overflows else values, dtype=dtype, device=self.device)
        # Elsewhere, as on MPS, a copy that does not block may read its source after that has been freed.
        is_staged = self.device.type in WITH_STREAMS
        return torch.tensor(values, dtype=dtype, device="cpu").to(self.device, non_blocking=is_staged)

    def packed(self, array: Values) -> Values:
        return array.contiguous()

    def listed(self, values: Values) -> Values:
        return listed(values) if self.on_host else values

    def put(self, target: Values, values: Values) -> None:
        target.copy_(values)

    def put_each(self, targets: list[Values], values: Values) -> None:
        torch._foreach_copy_(targets, values.to(targets[0].dtype).unbind())

    def sums_along(self, values: Values, axis: int) -> Values:
        rows = values.shape[1]
        if not (self.on_host and values.ndim == 3 and axis == 1 and rows >= 8 * BLOCKS and values.shape[2] > 1):
            return values.sum(axis, keepdim=True)
        # torch would share the columns among its threads, and each would read rows that are in another's cache.
        even = rows - rows % BLOCKS
        sums = (values if even == rows else values[:, :even]).reshape(BLOCKS, even // BLOCKS, -1).sum(1)
        return (sums if even == rows else torch.cat([sums, values[0, even:]])).sum(0).view(1, 1, -1)

    def square_sums(self, stack: Stack, values: Values) -> Values:
        if not stack.is_small:
            if not values.is_contiguous():  # into the order of its memory
                values = values.permute(0, *sorted(range(1, values.ndim), key=values.stride, reverse=True))
            values = norms(values)
        return super().square_sums(stack, values)

    def report(self, outcomes: Values) -> Skips | LaterSkips:
        if self.on_host:
            return super().report(outcomes)
        if outcomes.is_meta or is_fake(outcomes):  # there are no values
            return []
        return Outcomes([slot.name for slot in self.slots], outcomes)
