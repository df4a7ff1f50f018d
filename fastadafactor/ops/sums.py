"""Sums and means that accumulate in float64."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import _checks as checks
from .. import _native
from .._checks import Array
from .._native.cpu import thread_count

Axis = int | tuple[int, ...] | list[int] | None


def reduce_sum(x: ArrayLike, axis: Axis = None, keepdims: bool = False, dtype: DTypeLike | None = None) -> Any:
    """`np.sum` of a float32, float16 or bfloat16 array, with an error that does not grow with its size.

    The sum is accumulated in float64 and rounded to `dtype`: x's own by default, or any of those three, or float64.
    x may have any strides, and is not copied. Without `keepdims`, a sum over every axis is a NumPy scalar.
    """
    return _reduce(x, axis, keepdims, dtype, False)


def reduce_mean(x: ArrayLike, axis: Axis = None, keepdims: bool = False, dtype: DTypeLike | None = None) -> Any:
    """`reduce_sum` divided by the number of elements summed, before it is rounded. The mean of nothing is NaN."""
    return _reduce(x, axis, keepdims, dtype, True)


def _axis_mask(axis: Axis, rank: int) -> int:
    if axis is None:
        return (1 << rank) - 1
    mask = 0
    for each in axis if isinstance(axis, (tuple, list)) else (axis,):
        if type(each) is not int or not -rank <= each < rank:
            if rank == 0:
                raise ValueError(f"'axis' must be None or () for a 0-d array, but got {axis!r}")
            each = checks.integer("axis", each, -rank, rank - 1)
        if mask >> each % rank & 1:
            raise ValueError(f"'axis' must name each axis once, but got {axis!r}")
        mask |= 1 << each % rank
    return mask


def _reduce(x: Any, axis: Axis, keepdims: bool, dtype: DTypeLike | None, mean: bool) -> Any:
    if not isinstance(x, np.ndarray) or not x.dtype.isnative:
        x = checks.readable("x", x)
    elif type(x) is not np.ndarray:
        x = checks.ndarray("x", x)
    if type(keepdims) is not bool:
        keepdims = checks.flag("keepdims", keepdims)
    mask = _axis_mask(axis, x.ndim)
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    result = _native.sums.reduce(x, mask, keepdims, dtype, mean, thread_count())
    if result is None:
        result = _reduce_declined(x, mask, keepdims, dtype, mean)
    return result if result.ndim else result[()]


def _reduce_declined(x: Array, mask: int, keepdims: bool, dtype: np.dtype[Any], mean: bool) -> Array:
    """A dtype is wrong, or else x is empty."""
    checks.storage_dtype("x", x.dtype)
    if dtype.name not in (*checks.STORAGE, "float64") or not dtype.isnative:
        raise TypeError(f"'dtype' must be float32, float16, bfloat16 or float64, but got {dtype}")
    shape = [1 if mask >> axis & 1 else size for axis, size in enumerate(x.shape) if keepdims or not mask >> axis & 1]
    return np.full(shape, np.nan if mean else 0, dtype)
