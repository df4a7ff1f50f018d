"""The ways in which an array's elements can lie in memory.

`LAYOUTS[name].copy(array)` has the array's shape, dtype and values, and memory of its own. Only a broadcast changes
values, so take the reference from the result: `np.array(result, order="C")`. The gaps of a slice hold NaN, or the
largest integer, so that a kernel which reads them gives itself away.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .support import unaligned

Array = NDArray[Any]


class Layout(NamedTuple):
    copy: Callable[[Array], Array]
    writable: bool = True


def _slice_of_larger(array: Array, axis: int, start: int, step: int) -> Array:
    if array.ndim == 0:
        return array.copy()
    shape, index = list(array.shape), [slice(None)] * array.ndim
    index[axis] = slice(start, start + step * shape[axis], step)
    shape[axis] = step * shape[axis] + 2 * start
    gap = np.iinfo(array.dtype).max if array.dtype.kind in "iu" else np.nan
    view = np.full(shape, gap, array.dtype)[tuple(index)]
    view[...] = array
    return view


def _reversed(array: Array, axes: slice) -> Array:
    flipped = tuple(range(array.ndim)[axes])
    return np.flip(np.flip(array, flipped).copy(), flipped) if flipped else array.copy()


def _channels_last(array: Array) -> Array:
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if array.ndim > 1 else array.copy()


def _broadcast(array: Array) -> Array:
    return np.broadcast_to((array[:1] if array.ndim else array).copy(), array.shape)


def _read_only(array: Array) -> Array:
    copy = array.copy()
    copy.flags.writeable = False
    return copy


LAYOUTS = {
    "contiguous": Layout(lambda array: array.copy()),
    "row_slice": Layout(lambda array: _slice_of_larger(array, -1, 3, 1)),  # a[..., 3:-3]
    "column_slice": Layout(lambda array: _slice_of_larger(array, -1, 1, 2)),  # a[..., 1:-1:2]
    "every_other_row": Layout(lambda array: _slice_of_larger(array, 0, 0, 2)),  # a[::2]
    "reversed": Layout(lambda array: _reversed(array, slice(None))),
    "reversed_rows": Layout(lambda array: _reversed(array, slice(1))),
    "broadcast": Layout(_broadcast, writable=False),
    "fortran": Layout(lambda array: array.copy("F")),
    "channels_last": Layout(_channels_last),
    "unaligned": Layout(unaligned),
    "read_only": Layout(_read_only, writable=False),
}
