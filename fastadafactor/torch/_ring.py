"""A few host buffers that a device's tensors pass through, so that copies overlap with the host's work on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ._streams import Copier

RING = 3  # one buffer arrives, one is worked on, one leaves
MOST_PINNED_BYTES = 1 << 28  # for each. A larger load takes one buffer of ordinary memory, and overlaps less.
ALIGNMENT = 64


@contextmanager
def host_memory(purpose: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "allocate" not in str(error) and "out of memory" not in str(error):
            raise
        raise MemoryError(f"the host has no memory left for {purpose}; nothing was changed") from error


class Buffer:
    def __init__(self) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.last_send: Any = None


class Load:
    """Tensors that share a buffer. Each has a dense twin on the host while the load is there."""

    def __init__(self) -> None:
        self.size = 0
        self.parts: list[tuple[Tensor, int, tuple[int, ...], bool]] = []
        self.contents: list[Any] = []  # for whoever filled it

    def add(self, tensor: Tensor, strides: tuple[int, ...], goes_back: bool) -> int:
        """Returns the position of its twin."""
        self.parts.append((tensor, self.size, strides, goes_back))
        self.size += room_for(tensor)
        return len(self.parts) - 1

    def lay_out(self, buffer: Buffer) -> None:
        memory = buffer.memory[: self.size]
        typed = {dtype: memory.view(dtype) for dtype in {tensor.dtype for tensor, *_ in self.parts}}
        self.buffer = buffer
        self.twins = [
            typed[tensor.dtype].as_strided(tensor.shape, strides, offset // tensor.itemsize)
            for tensor, offset, strides, _ in self.parts
        ]
        self.down = [(twin, part[0]) for twin, part in zip(self.twins, self.parts, strict=True)]
        self.up = [(part[0], twin) for twin, part in zip(self.twins, self.parts, strict=True) if part[-1]]


def room_for(tensor: Tensor) -> int:
    return -(-tensor.numel() * tensor.itemsize // ALIGNMENT) * ALIGNMENT


class Ring:
    def __init__(self, copier: Copier) -> None:
        self.copier = copier
        self.buffers, self.spare = [Buffer() for _ in range(RING)], Buffer()

    def reserve(self, size: int) -> None:
        """Makes room for a load of `size` bytes."""
        pinned = size <= MOST_PINNED_BYTES
        for buffer in self.buffers if pinned else [self.spare]:
            if len(buffer.memory) < size:
                length = 1 << (size - 1).bit_length() if pinned else size  # torch rounds pinned memory up anyway
                with host_memory(f"a buffer of {length} bytes"), torch.inference_mode(False):
                    pins = pinned and self.copier.pins
                    buffer.memory = torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=pins)

    @contextmanager
    def passing(self, loads: list[Load]) -> Iterator[Iterator[Load]]:
        """Makes each load's twins. Then gives it when it has arrived, and sends it back when the next is asked for."""
        self.copier.start()
        try:
            with torch.no_grad():
                for position, load in enumerate(loads):
                    load.lay_out(self.buffers[position % RING] if load.size <= MOST_PINNED_BYTES else self.spare)
                arrivals: list[Any] = []
                self._fetch_ahead(loads, 0, arrivals)
                yield self._arrived(loads, arrivals)
        finally:
            self.copier.finish()

    def _fetch_ahead(self, loads: list[Load], position: int, arrivals: list[Any]) -> None:
        """As far as the first load whose buffer is still needed."""
        for load in loads[len(arrivals) : position + RING + 1]:
            if any(load.buffer is other.buffer for other in loads[position : len(arrivals)]):
                return
            arrivals.append(self.copier.fetch(load.down, load.buffer.last_send))

    def _arrived(self, loads: list[Load], arrivals: list[Any]) -> Iterator[Load]:
        for position, load in enumerate(loads):
            self.copier.wait(arrivals[position])
            yield load
            if load.up:
                load.buffer.last_send = self.copier.send(load.up)
            self._fetch_ahead(loads, position + 1, arrivals)
