"""A stand-in for a GPU's streams, on CPU tensors. Work runs as late as the waits allow, so a missing one shows."""

from collections import deque

from fastadafactor.torch import _front, _streams

WAITS = [("down", "compute"), ("down", "up"), ("host", "down"), ("compute", "up")]


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, stream.queued

    def reach(self):
        while self.stream.done < self.position:
            self.stream.done += 1
            self.stream.queue.popleft()()

    def synchronize(self):
        if self.stream.device.ignored != ("host", self.stream.name):
            self.reach()


class Stream:
    def __init__(self, device, name):
        self.device, self.name, self.queue, self.queued, self.done = device, name, deque(), 0, 0

    def put(self, work):
        self.queued += 1
        self.queue.append(work)

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        if self.device.ignored != (self.name, event.stream.name):
            self.put(event.reach)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class LateDevice:
    """While it is installed, an offloading optimizer takes CPU tensors to be on it. One kind of wait may be ignored."""

    def __init__(self, patch, ignored=None):
        self.ignored, self.compute, self.copies = ignored, Stream(self, "compute"), 0
        device = self

        class Copier(_streams.StreamCopier):
            pins = False

            def __init__(self, _):
                self.down, self.up = Stream(device, "down"), Stream(device, "up")

            def compute_stream(self):
                return device.compute

            def enqueue(self, stream, copies):
                device.copies += len(copies)
                stream.put(lambda: [target.detach().copy_(source.detach()) for target, source in copies])

        patch(_streams, "copier_for", Copier)
        patch(_front, "is_remote", lambda _: True)

    def catch_up(self):
        """What any operation on the device does before it reads a tensor."""
        self.compute.record_event().reach()
