"""Argument checks shared by every front end. Each names the argument, what was expected and what came."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native

Array = NDArray[Any]

STORAGE = ("float32", "float16", "bfloat16")
FLOAT32_MAX = float(np.finfo(np.float32).max)


def storage_dtype(name: str, dtype: np.dtype[Any]) -> None:
    # `dtype.name` takes microseconds.
    if not (dtype.char in "fe" or dtype.type.__name__ == "bfloat16") or not dtype.isnative:
        raise TypeError(
            f"'{name}' must be float32, float16 or bfloat16, but got {dtype}; convert it with .astype(np.float32)"
        )


def ndarray(name: str, value: object) -> Array:
    """`value` itself, if it is an array whose every element counts."""
    if not isinstance(value, np.ndarray) or hasattr(value, "mask"):
        raise TypeError(f"'{name}' must be a NumPy array without a mask, but got {type(value).__name__}")
    return value


def readable(name: str, value: object) -> Array:
    """An input of a storage dtype in the layout that kernels read, copied only if it has another."""
    if type(value) is np.ndarray and value.dtype.isnative and value.flags.c_contiguous and value.flags.aligned:
        storage_dtype(name, value.dtype)
        return value
    if isinstance(value, (list, tuple, int, float)):
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype.kind in "fiu" else value
    array = ndarray(name, np.asarray(value) if isinstance(value, np.generic) else value)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    storage_dtype(name, dtype)
    if array.size and array.dtype.isnative and not array.flags.c_contiguous:
        return _native.layout.contiguous(array, _native.cpu.thread_count())
    return np.require(array, dtype, ["C", "A", "E"])


def writable(name: str, value: object, *, contiguous: bool = True) -> Array:
    """`value` itself, if a kernel can update it in place."""
    array = ndarray(name, value)
    storage_dtype(name, array.dtype)
    if not array.flags.writeable:
        raise ValueError(f"'{name}' is updated in place and must be writable, but it is read-only")
    if contiguous and not array.flags.c_contiguous:
        raise ValueError(f"'{name}' is updated in place and must be C-contiguous, but has strides {array.strides}")
    if contiguous and not array.flags.aligned:
        raise ValueError(f"'{name}' is updated in place and must be aligned to {array.itemsize} bytes, but is not")
    return array


def shape(name: str, got: Iterable[int], expected: Iterable[int]) -> None:
    if tuple(got) != tuple(expected):
        raise ValueError(f"'{name}' must have shape {tuple(expected)}, but got {tuple(got)}")


def disjoint(written: dict[str, Array], read: dict[str, Array]) -> None:
    """No written array shares memory with another, or with one that is read."""
    others = dict(read)
    for name, array in written.items():
        for other_name, other in others.items():
            if np.shares_memory(array, other):
                raise ValueError(f"'{name}' is updated in place and must not overlap '{other_name}', but it does")
        others[name] = array


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A number or one-element array as a float that is finite in float32 and lies in [low, high]."""
    if type(value) is not float:
        array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
        if array.dtype.kind not in "fiub":
            raise TypeError(f"'{name}' must be a real number, but got {value!r}")
        if array.size != 1:
            raise ValueError(f"'{name}' must be one number, but got shape {array.shape}")
        value = float(array.item())
    if not abs(value) <= FLOAT32_MAX:
        raise ValueError(f"'{name}' must be finite in float32, but got {value}")
    if not low <= value <= high:
        raise ValueError(f"'{name}' must be in [{low:g}, {high:g}], but got {value}")
    return value


def integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"'{name}' must be an integer, but got {value!r}")
    if not low <= value <= high:
        raise ValueError(f"'{name}' must be in [{low}, {high}], but got {value}")
    return operator.index(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (int, np.bool_, np.integer)) or value not in (0, 1):
        raise TypeError(f"'{name}' must be True or False, but got {value!r}")
    return bool(value)
