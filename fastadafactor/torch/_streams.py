"""Copies between a device and the host. This is the only code that uses streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Copies = list[tuple[Tensor, Tensor]]  # each target and its source
WITH_STREAMS = ("cuda", "xpu")


class Copier:
    """For a device without streams: a copy is done when the call returns."""

    pins = False

    def start(self) -> None:
        """Before the first fetch."""

    def fetch(self, copies: Copies, last_send: Any) -> Any:
        """Copies to the host, once the `last_send` from that memory has left it. Returns what to `wait` for."""
        for target, source in copies:
            target.copy_(source.cpu())

    def wait(self, arrival: Any) -> None:
        pass

    def send(self, copies: Copies) -> Any:
        for target, source in copies:
            target.copy_(source.to(target.device))

    def finish(self) -> None:
        """After the last send."""


class StreamCopier(Copier):
    """Copies run beside each other, and beside the host's arithmetic.

    The host waits for each fetch before its source can be freed, so no tensor needs `record_stream`.
    """

    pins = True

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.down, self.up = self.new_stream(), self.new_stream()

    def new_stream(self) -> Any:
        return torch.Stream(self.device)

    def compute_stream(self) -> Any:
        return torch.accelerator.current_stream(self.device)

    def enqueue(self, stream: Any, copies: Copies) -> None:
        with stream:
            for target, source in copies:
                target.copy_(source, non_blocking=True)

    def start(self) -> None:
        self.down.wait_stream(self.compute_stream())

    def fetch(self, copies: Copies, last_send: Any) -> Any:
        if last_send is not None:
            self.down.wait_event(last_send)
        self.enqueue(self.down, copies)
        return self.down.record_event()

    def wait(self, arrival: Any) -> None:
        arrival.synchronize()

    def send(self, copies: Copies) -> Any:
        self.enqueue(self.up, copies)
        return self.up.record_event()

    def finish(self) -> None:
        self.compute_stream().wait_stream(self.up)


def copier_for(device: torch.device) -> Copier:
    return StreamCopier(device) if device.type in WITH_STREAMS else Copier()


def stream_of(grad: Any, is_sharded: bool) -> Any:
    """Called from a gradient's hook. Returns the stream on which it may be read, or None if it needs none."""
    if not grad.is_cpu:
        return torch.accelerator.current_stream(grad.device) if grad.device.type in WITH_STREAMS else None
    if is_sharded and grad.device_mesh.device_type in WITH_STREAMS:
        # Under CPUOffloadPolicy, older FSDP2 calls the hook while the gradient is still being copied to the host.
        torch.accelerator.current_stream().synchronize()
    return None


@contextmanager
def working_on(stream: Any) -> Iterator[None]:
    """For work on gradients after their hooks have returned, since FSDP2 makes them on a stream of its own."""
    if stream is None or stream == (current := torch.accelerator.current_stream(stream.device)):
        yield
        return
    try:
        with stream:
            yield
    finally:
        current.wait_stream(stream)
