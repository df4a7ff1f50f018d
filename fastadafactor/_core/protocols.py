"""What the core asks of a front end, of a backend, and of the other processes."""

from collections.abc import Sequence
from typing import Any, Protocol

from .._algorithms.base import Algorithm, Values
from .._checks import Array
from .._native.batch import Slot

State = dict[str, Any]
Entry = tuple[Any, Any, State | None, Algorithm, Slot]  # weights, gradient, state, ...; a plain tuple is quickest
Place = tuple[Any, ...]  # a backend's class, and its arguments
Totals = dict[str, Array]  # each parameter's sum of squares of its "grad", its "param" and its "update"
Skips = list[tuple[str, int]]  # names, and outcomes as in pyx/steps/names.pxd


class LaterSkips(Protocol):
    """Outcomes that a device has yet to compute."""

    def is_ready(self) -> bool: ...
    def read(self) -> Skips: ...


class Backend(Protocol):
    """Nothing but scratch is written before `apply`. Only `totals` may wait for a device."""

    @property
    def slots(self) -> list[Slot]: ...
    @property
    def totals(self) -> Totals: ...
    def add(self, entry: Entry) -> bool: ...
    def measure(self) -> None:
        """Sums each gradient's squares."""

    def add_grad_squares(self, total: Values) -> Values: ...
    def clip(self, grad_squares: Values) -> None: ...
    def gather(self) -> None:
        """Sums along rows and columns. A shard leaves these in its slot's buffers."""

    def combine(self) -> None:
        """Completes the totals."""

    def set_totals(self, totals: Totals) -> None: ...
    def apply(self) -> Skips | LaterSkips: ...
    def run(self) -> Skips | LaterSkips:
        """`gather`, `combine` and `apply`, with nothing to exchange between them."""


class FrontEnd(Protocol):
    tensors: tuple[Any, ...] | None  # how the CPU backend reads torch's tensors
    share_of_cores: int  # the threads to use where torchrun has set one, or 0

    def admit(self, entry: Entry) -> tuple[Entry, Place | None]:
        """Raises, or returns the entry fit for a backend, and that backend's place unless it is the CPU's."""

    def commit(self) -> None:
        """Every check has passed, and the weights are about to change."""


class Peers(Protocol):
    """The other processes, which hold shards of the same parameters."""

    def add_sums(self) -> None: ...
    def add_totals(self, slots: Sequence[Slot], totals: Totals) -> tuple[Totals, float]:
        """The whole parameters' totals, and the sum of all gradients' squares."""
