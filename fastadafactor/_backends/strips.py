"""Cuts an array into strips, so that its temporaries or its copies stay small."""

import math
from collections.abc import Iterator
from itertools import product

from .._algorithms.base import Shape, Values

Index = tuple[slice, ...]


def strips(shape: Shape, limit: int) -> Iterator[Index]:
    """Runs of at most `limit` elements that follow one another in C order. Each keeps every axis."""
    if math.prod(shape) <= limit:
        yield ()
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    length = limit // math.prod(shape[axis + 1 :])
    for *outer, start in product(*map(range, shape[:axis]), range(0, shape[axis], length)):
        yield (*(slice(i, i + 1) for i in outer), slice(start, start + length))


def cut(array: Values, index: Index) -> Values:
    """The part of `array` that goes with a strip. An axis of length 1 goes with all of them."""
    if not index:
        return array
    return array[tuple(part if length > 1 else slice(None) for part, length in zip(index, array.shape, strict=False))]
