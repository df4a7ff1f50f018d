"""Refuses a step in which something that is written shares memory with anything else."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from types import SimpleNamespace

import numpy as np

from .._checks import Array
from .._native import constants
from .._native.batch import Batch

# A job's number, one of its operands, and that operand's address, item size, shape and strides.
Suspect = tuple[int, int, tuple[int, int, tuple[int, ...], tuple[int, ...]]]
FEW = 4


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


def name_of(batch: Batch, suspect: Suspect) -> str:
    slot, operand = batch.slots[suspect[0]], suspect[1]
    if operand == constants.WEIGHTS:
        return slot.name
    return f"the {'gradient' if operand == constants.GRADIENT else slot.keys[operand]} of {slot.name}"


def clusters(group: list[Suspect], period: int) -> list[list[Suspect]]:
    """Parts the operands whose addresses cannot agree modulo `period`. With 0, those whose ranges do not meet."""
    spans = []
    for number, (_, _, (address, itemsize, shape, strides)) in enumerate(group):
        reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True) if not period or step % period]
        low = address + sum(reach for reach in reaches if reach < 0)
        low = low % period if period else low
        spans.append((low, low + itemsize + sum(map(abs, reaches)), number))
    spans.sort()
    wrapped = max(high for _, high, _ in spans) - period if period else 0
    parts: list[list[Suspect]] = [[]]
    covered = wrapped
    for low, high, number in spans:
        if low >= covered:
            parts.append([])
        parts[-1].append(group[number])
        covered = max(covered, high)
    if len(parts) > 1:  # the last range may have run round into the first ones
        first = parts.pop(0)
        parts[-1] += first
    return parts


def doubtful_pairs(group: list[Suspect]) -> Iterator[tuple[Suspect, Suspect]]:
    """Views of one array repeat with its strides, and within one such period they lie apart."""
    if len(group) > FEW:
        strides = Counter(abs(stride) for *_, (_, _, _, strides) in group for stride in strides if stride)
        row = math.gcd(*(max(map(abs, strides)) for *_, (_, _, _, strides) in group))  # where they skip rows unevenly
        for period in [0, *(stride for stride, _ in strides.most_common(FEW)), row]:
            if len(parts := clusters(group, period)) > 1:
                for part in parts:
                    yield from doubtful_pairs(part)
                return
    for first, second in combinations(group, 2):
        if first[1] != constants.GRADIENT or second[1] != constants.GRADIENT:
            yield first, second


def refuse_overlap(batch: Batch) -> None:
    for group in batch.suspects():
        if len(group) == 1 and repeats_elements(footprint(*group[0][2])):
            raise ValueError(f"{name_of(batch, group[0])} is updated in place, but its elements overlap one another")
        for first, second in doubtful_pairs(group):
            if np.shares_memory(footprint(*first[2]), footprint(*second[2])):
                raise ValueError(
                    f"{name_of(batch, first)} and {name_of(batch, second)} must not overlap, but they share memory; "
                    "give tied weights once"
                )
