"""Refuses a step in which something that is written shares memory with anything else."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np

from .._checks import Array
from .._native import constants
from .._native.batch import Batch, Slot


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


def operand_name(slot: Slot, operand: int) -> str:
    if operand == constants.WEIGHTS:
        return slot.name
    return f"the {'gradient' if operand == constants.GRADIENT else slot.keys[operand]} of {slot.name}"


def refuse_overlap(batch: Batch) -> None:
    for group in batch.suspects():
        members = [
            (operand_name(batch.slots[job], operand), operand != constants.GRADIENT, footprint(*layout))
            for job, operand, layout in group
        ]
        if len(members) == 1 and repeats_elements(members[0][2]):
            raise ValueError(f"{members[0][0]} is updated in place, but its elements overlap one another")
        for (name, written, array), (other_name, other_written, other) in combinations(members, 2):
            if (written or other_written) and np.shares_memory(array, other):
                raise ValueError(
                    f"{name} and {other_name} must not overlap, but they share memory; give tied weights once"
                )
