"""Fits a parameter's operands, whatever their strides, to the four axes that the kernels walk."""

import math
from itertools import pairwise
from typing import NamedTuple

from ..._core.table import Axes, Extent, Strided
from ..._native.constants import EXP_AVG_SQ_COL, EXP_AVG_SQ_ROW

ROW_AXIS, COLUMN_AXIS = 2, 3
LOST_AXES = {EXP_AVG_SQ_ROW: COLUMN_AXIS, EXP_AVG_SQ_COL: ROW_AXIS}


class Walk(NamedTuple):
    shape: tuple[int, ...]  # outer slices, inner slices, rows, columns
    strides: list[int]  # in elements: four for each operand


def offset_in(axes: Axes, position: int) -> int:
    offset = 0
    for length, stride in reversed(axes):
        position, index = divmod(position, length)
        offset += index * stride
    return offset


def common_shape(extent: Extent, strided: Strided) -> tuple[int, ...] | None:
    """The slices are cut wherever any operand's strides break."""
    matrix = (extent.rows, extent.columns) if extent.factored else ()
    breaks = {1, extent.slices}
    for operand, axes in strided:
        area = math.prod(length for axis, length in enumerate(matrix, ROW_AXIS) if axis != LOST_AXES.get(operand))
        runs = (math.prod(length for length, _ in axes[first:]) for first in range(len(axes)))
        breaks.update(run // area for run in runs if run > area)
    shape = (*(outer // inner for outer, inner in pairwise(sorted(breaks, reverse=True))), *matrix)
    return (1,) * (4 - len(shape)) + shape if len(shape) <= 4 else None


def walk_of(extent: Extent, strided: Strided, item_sizes: list[int]) -> Walk | None:
    """None if four axes are too few."""
    if (shape := common_shape(extent, strided)) is None:
        return None
    given, strides = dict(strided), []
    for operand, item_size in enumerate(item_sizes):
        own = [1 if axis == LOST_AXES.get(operand) else length for axis, length in enumerate(shape)]
        for axis, length in enumerate(own):
            unit = math.prod(own[axis + 1 :]) if length > 1 else 0
            strides.append(offset_in(given[operand], unit) // item_size if operand in given else unit)
    return Walk(shape, strides)
