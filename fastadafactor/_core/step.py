"""The course of one step, once a front end has filled a batch."""

import warnings
from itertools import combinations
from types import SimpleNamespace
from typing import Protocol

import numpy as np

from .. import _native
from .._checks import FLOAT32_MAX, Array
from .._native import cpu
from .._native.batch import PHASE_APPLY, PHASE_COMBINE, PHASE_CORRECT, PHASE_GATHER, PHASE_NORM, Batch

WHOLE_STEP = PHASE_GATHER | PHASE_COMBINE | PHASE_APPLY | PHASE_CORRECT
# By outcome, as in pyx/job.pxd.
REASONS = {
    1: "the gradient is not finite, or its squares overflow float32",
    2: "the weights are not finite, or their squares overflow float32",
    3: "the state is not finite, or the update overflows float32",
}
NAMES_IN_A_WARNING = 20


class Peers(Protocol):
    """The other processes that hold shards of a batch's parameters."""

    factored: bool  # whether the optimizer is Adafactor

    def sum_gradient_squares(self, table: Array) -> float: ...
    def exchange_sums(self) -> None: ...
    def exchange_totals(self, totals: Array) -> None: ...


def footprint(address: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """An array that stands for an operand's addresses. It is never read."""
    layout = {"data": (address, True), "typestr": f"|V{itemsize}", "shape": shape, "strides": strides, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def repeats_elements(array: Array) -> bool:
    # Two indices that meet first differ on some axis, and still meet when shifted so that one of them is 0 there.
    for axis in range(array.ndim):
        view = array[(0,) * axis]
        if np.shares_memory(view[:1], view[1:]):
            return True
    return False


def refuse_overlap(batch: Batch) -> None:
    def name(job: int, operand: str) -> str:
        whole = batch.slots[job].name
        return whole if operand == "param" else f"the {'gradient' if operand == 'grad' else operand} of {whole}"

    for group in batch.suspects():
        members = [(job, operand, footprint(*layout)) for job, operand, *layout in group]  # type: ignore[arg-type]
        if len(members) == 1 and repeats_elements(members[0][2]):
            raise ValueError(f"{name(*members[0][:2])} is updated in place, but its elements overlap one another")
        for a, b in combinations(members, 2):
            if not a[1] == b[1] == "grad" and np.shares_memory(a[2], b[2]):
                raise ValueError(
                    f"{name(*a[:2])} and {name(*b[:2])} must not overlap, but they share memory; give tied weights once"
                )


def warn_of_skips(skipped: list[tuple[str, int]], stacklevel: int, whole_step: bool = False) -> None:
    for outcome in sorted({outcome for _, outcome in skipped}):
        names = [name for name, cause in skipped if cause == outcome]
        listed = ", ".join(names[:NAMES_IN_A_WARNING])
        if len(names) > NAMES_IN_A_WARNING:
            listed += f" and {len(names) - NAMES_IN_A_WARNING} more"
        what = f"the whole step, for the global norm is not finite. In {listed}" if whole_step else listed
        warnings.warn(f"Skipped {what}: {REASONS[outcome]}", RuntimeWarning, stacklevel=stacklevel + 1)


def take_step(batch: Batch, clips: bool, peers: Peers | None = None, stacklevel: int = 3) -> None:
    """Updates the batch's parameters and their state, and warns of those that it must leave alone."""
    run, threads = _native.optimizers.run, cpu.thread_count()
    if clips:
        run(batch.table, PHASE_NORM, threads)
        squares = peers.sum_gradient_squares(batch.table) if peers else float(batch.table[:, 0].sum())
        if not squares <= FLOAT32_MAX:
            large = np.flatnonzero(~(batch.table[:, 0] <= FLOAT32_MAX / max(len(batch.slots), 1)))
            culprits = [batch.slots[job] for job in large] or batch.slots
            return warn_of_skips([(slot.name, 1) for slot in culprits], stacklevel, whole_step=True)
        batch.clip(squares)
    if peers:
        scratch = _native.optimizers.keep_scratch(batch.table)
        run(batch.table, PHASE_GATHER, threads)
        peers.exchange_sums()
        run(batch.table, PHASE_COMBINE, threads)
        peers.exchange_totals(batch.table[:, :3])
        skipped = batch.finish(run, PHASE_APPLY, threads)
        if peers.factored:
            peers.exchange_totals(batch.table[:, 1:2])
            run(batch.table, PHASE_CORRECT, threads)
        del scratch
    else:
        skipped = batch.finish(run, WHOLE_STEP, threads)
    if skipped:
        warn_of_skips(skipped, stacklevel)
