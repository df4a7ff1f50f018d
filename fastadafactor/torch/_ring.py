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
        self.twins: list[Tensor] = []
        self.contents: list[Any] = []  # for whoever filled it

    def add(self, tensor: Tensor, strides: tuple[int, ...], goes_back: bool) -> int:
        """Returns the position of its twin."""
        self.parts.append((tensor, self.size, strides, goes_back))
        self.size += room_for(tensor)
        return len(self.parts) - 1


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
        """Gives each load when it has arrived, and sends it back when the next is asked for."""
        self.copier.start()
        try:
            with torch.no_grad():
                yield self._arrivals(loads)
        finally:
            self.copier.finish()

    def _arrivals(self, loads: list[Load]) -> Iterator[Load]:
        buffers = [
            self.buffers[position % RING] if load.size <= MOST_PINNED_BYTES else self.spare
            for position, load in enumerate(loads)
        ]
        arrivals: list[Any] = []
        for position, load in enumerate(loads):
            while (ahead := len(arrivals)) < len(loads) and buffers[ahead] not in buffers[position:ahead]:
                arrivals.append(self._fetch(loads[ahead], buffers[ahead]))
            self.copier.wait(arrivals[position])
            yield load
            pairs = zip(load.parts, load.twins, strict=True)
            if back := [(tensor, twin) for (tensor, *_, goes_back), twin in pairs if goes_back]:
                buffers[position].last_send = self.copier.send(back)

    def _fetch(self, load: Load, buffer: Buffer) -> Any:
        memory = buffer.memory[: load.size]
        typed = {dtype: memory.view(dtype) for dtype in {tensor.dtype for tensor, *_ in load.parts}}
        load.twins = [
            typed[tensor.dtype].as_strided(tensor.shape, strides, offset // tensor.itemsize)
            for tensor, offset, strides, _ in load.parts
        ]
        copies = [(twin, tensor) for twin, (tensor, *_) in zip(load.twins, load.parts, strict=True)]
        return self.copier.fetch(copies, buffer.last_send)
