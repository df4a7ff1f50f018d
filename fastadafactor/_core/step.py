"""One step of any of an optimizer's parameters."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _native
from .._algorithms.base import Values
from .._checks import FLOAT32_MAX
from .._native.batch import Batch
from .overlap import refuse_overlap
from .protocols import Backend, Entry, FrontEnd, LaterSkips, Peers, Place, Skips
from .table import Table
from .tally import Tally


def step(entries: list[Entry], front: FrontEnd, tally: Tally, clips: bool, peers: Peers | None = None) -> None:
    """Updates the entries' weights and state, or raises and changes nothing."""
    cpu = Batch(_native.optimizers.KERNEL, len(entries), front.tensors, front.share_of_cores)
    declined = cpu.extend(entries, 0)
    if declined == len(entries) and not (clips or peers or cpu.suspects()):  # what follows, in a microsecond less
        front.commit()
        skips = cpu.run()
        tally.record(cpu.add_grad_squares(0.0), [skips], False)
        return
    backends = admit_rest(entries, declined, cpu, front)
    front.commit()
    squares = None
    if clips:
        for backend in backends:
            backend.measure()
        squares = exchange_totals(backends, peers, keep=False) if peers else grad_squares(backends)
    tally.record(*advance(backends, squares, peers), clips)


def advance(
    backends: Sequence[Backend], squares: Values, peers: Peers | None
) -> tuple[Values, list[Skips | LaterSkips]]:
    """Clips by the gradients' `squares`, if given, and steps. Returns those squares, and each backend's skips."""
    if squares is not None:
        shared = squares if len(backends) == 1 else in_common_range(squares, backends)
        for backend in backends:
            backend.clip(shared)
    if peers is None:
        results = [backend.run() for backend in backends]
        return grad_squares(backends) if squares is None else squares, results
    for backend in backends:
        backend.gather()
    peers.add_sums()
    for backend in backends:
        backend.combine()
    whole_squares = exchange_totals(backends, peers, keep=True)
    return whole_squares if squares is None else squares, [backend.apply() for backend in backends]


def in_common_range(squares: Values, backends: Sequence[Backend]) -> Values:
    """A norm that overflows for the float32 backends must stop the float64 ones too."""
    if len({getattr(backend, "is_float64", False) for backend in backends}) == 1:
        return squares
    if isinstance(squares, float):
        return squares if squares <= FLOAT32_MAX else np.inf
    return squares / (squares <= FLOAT32_MAX)


def admit(entries: list[Entry], front: FrontEnd) -> Sequence[Backend]:
    """Checks each entry, and hands it to its backend."""
    cpu = Batch(_native.optimizers.KERNEL, len(entries), front.tensors, front.share_of_cores)
    return admit_rest(entries, cpu.extend(entries, 0), cpu, front)


def admit_rest(entries: list[Entry], declined: int, cpu: Batch, front: FrontEnd) -> Sequence[Backend]:
    backends = (cpu,) if declined == len(entries) else distribute(entries, declined, cpu, front)
    refuse_overlap(cpu)
    return backends


def distribute(entries: list[Entry], position: int, cpu: Batch, front: FrontEnd) -> list[Backend]:
    """Finds a backend for each entry from `position` on."""
    others: dict[Place, Backend] = {}
    watcher = Batch(_native.optimizers.KERNEL, len(entries), front.tensors, watches=True)
    while position < len(entries):
        if (declined := watcher.extend(entries, position)) > position:
            position = cpu.extend(entries, declined)
            continue
        entry, place = front.admit(entries[position])
        if place is None or not (watcher.add(entry) and entry[-1].direct):
            if place is not None and place not in others:
                others[place] = place[0](*place[1:])
            if not (cpu if place is None else others[place]).add(entry):
                raise RuntimeError(f"{entry[-1].name}, its gradient or its state changed while it was being checked")
        position = cpu.extend(entries, position + 1)
    refuse_overlap(watcher)
    backends = direct_backends(watcher) + list(others.values())
    # The CPU comes first, and only if it has work, since it must wait for any value that a device hands it.
    backends.sort(key=lambda backend: not getattr(backend, "on_host", False))
    return [cpu] * bool(cpu.slots or not backends) + backends


def direct_backends(watcher: Batch) -> list[Backend]:
    """For the entries that are reached by their addresses."""
    if not watcher.slots:
        return []
    table = Table(*watcher.table())
    groups: dict[tuple[Any, Any], list[int]] = defaultdict(list)
    for row, (_, _, _, algorithm, slot) in enumerate(table.entries):
        groups[slot.direct, algorithm].append(row)
    return [each for (make, algorithm), rows in groups.items() if make for each in make(algorithm, table.among(rows))]


def grad_squares(backends: Sequence[Backend]) -> Values:
    total = 0.0
    for backend in backends:
        total = backend.add_grad_squares(total)
    return total


def exchange_totals(backends: Sequence[Backend], peers: Peers, keep: bool) -> float:
    own = [backend.totals for backend in backends]
    slots = [slot for backend in backends for slot in backend.slots]
    whole, squares = peers.add_totals(slots, {name: np.concatenate([part[name] for part in own]) for name in own[0]})
    start = 0
    for backend in backends if keep else ():
        backend.set_totals({name: values[start : start + len(backend.slots)] for name, values in whole.items()})
        start += len(backend.slots)
    return squares
