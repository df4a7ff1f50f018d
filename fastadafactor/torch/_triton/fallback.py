"""What becomes of a step when Triton fails: the portable backend takes it, from wherever it has got to."""

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from ..._algorithms.base import Algorithm, Values
from ..._core.protocols import Entry, LaterSkips, Skips, Totals
from ..._core.tally import callers_level
from ..._native.batch import Slot
from .._portable import PortableTensors
from .._tensors import real

if TYPE_CHECKING:
    from .fused import Fused


class Failure:
    """The first one ends the use of Triton in this process."""

    def __init__(self) -> None:
        self.cause: str | None = None
        self.told = False

    def note(self, error: Exception) -> None:
        self.cause = self.cause or f"{type(error).__name__}: {error}"

    def tell(self) -> None:
        """Only before a step has begun, since a warning may be raised as an error."""
        if self.cause and not self.told:
            self.told = True
            text = f"The fused GPU kernels cannot be used, so the slower portable backend takes over. {self.cause}"
            warnings.warn(text, RuntimeWarning, stacklevel=callers_level())


def portable_for(algorithm: Algorithm, entries: Iterable[Entry], device: torch.device) -> PortableTensors:
    backend = PortableTensors(algorithm, torch.float32, device)
    for param, grad, state, _, slot in entries:
        backend.add((param, real(grad), state, algorithm, slot))
    return backend


class Guarded:
    """A fused step that is finished even if a launch fails."""

    def __init__(self, fused: "Fused", failure: Failure) -> None:
        self.fused, self.failure = fused, failure
        self.backend: PortableTensors = fused
        self.history: list[tuple[str, tuple[Any, ...]]] = []
        for slot in fused.slots:
            slot.backend = "triton"

    def replayed(self, entries: list[Entry]) -> PortableTensors:
        """A portable backend that has been through the same phases, up to `combine`."""
        backend = portable_for(self.fused.algorithm, entries, self.fused.device)
        for phase, arguments in self.history:
            # A shard's buffers may hold the sums of all ranks by now, which `gather` would replace with its own.
            shards = [slot.shard for slot in backend.slots if slot.shard and phase == "gather"]
            buffers = [(buffer, buffer.clone()) for shard in shards for buffer in shard[1:] if buffer is not None]
            getattr(backend, phase)(*arguments)
            for buffer, sums in buffers:
                buffer.copy_(sums)
        return backend

    def attempt(self, phase: str, *arguments: Any) -> None:
        """For the phases that write only to scratch."""
        try:
            getattr(self.backend, phase)(*arguments)
        except Exception as error:
            if self.backend is not self.fused:
                raise
            self.failure.note(error)
            self.backend = self.replayed(self.fused.entries)
            getattr(self.backend, phase)(*arguments)
        self.history.append((phase, arguments))

    def add(self, entry: Entry) -> bool:
        return False

    @property
    def slots(self) -> list[Slot]:
        return self.backend.slots

    @property
    def totals(self) -> Totals:
        return self.backend.totals

    def set_totals(self, totals: Totals) -> None:
        self.backend.set_totals(totals)

    def add_grad_squares(self, total: Values) -> Values:
        return self.backend.add_grad_squares(total)

    def measure(self) -> None:
        self.attempt("measure")

    def clip(self, grad_squares: Values) -> None:
        self.attempt("clip", grad_squares)

    def gather(self) -> None:
        self.attempt("gather")

    def combine(self) -> None:
        self.attempt("combine")

    def apply(self) -> Skips | LaterSkips:
        fused = self.fused
        if self.backend is not fused:
            return self.backend.apply()
        skips = fused.decide()
        for variant, part in fused.plan.parts.items():
            try:
                fused.apply_to(variant)
            except Exception as error:  # a launch that was refused has written nothing
                self.failure.note(error)
                rest = self.replayed([fused.entries[job] for job in part.jobs])
                jobs = list(map({fused.slots[job]: job for job in part.jobs}.get, rest.slots))
                rest.set_totals({name: sums[jobs] for name, sums in fused.sums.items()})
                rest.apply()  # with the same totals, it skips the same parameters
        return skips

    def run(self) -> Skips | LaterSkips:
        self.gather()
        self.combine()
        return self.apply()
