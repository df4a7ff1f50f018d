"""The NumPy operations that are traced, and the types of their results."""

import operator
from functools import cache, lru_cache
from typing import Any

import numpy as np

from .ir import VALUE_BASED_CASTING, Op, Type, array_type

REDUCTIONS = ("sum", "mean", "var", "std")

# Another library's ufuncs may raise, or call back into Python.
UFUNCS = {
    ufunc: Op(ufunc.__name__, ufunc)
    for ufunc in vars(np).values()
    if isinstance(ufunc, np.ufunc) and ufunc.nout == 1 and (ufunc.signature is None or ufunc is np.matmul)
}
# The operator has shortcuts for some exponents, which np.power lacks.
POWER_OPERATOR = Op("power", operator.pow)


def is_elementwise_ufunc(op: Op) -> bool:
    return isinstance(op.function, np.ufunc) and op.function.signature is None


@cache
def in_place(op: Op) -> Op:
    return Op(op.name, op.function, pure=op)


@lru_cache(1024)
def reduction(name: str, axis: tuple[int, ...], keepdims: bool, dtype: np.dtype[Any] | None) -> Op:
    options = {"axis": axis, "keepdims": keepdims, "dtype": dtype}
    return Op(name, operator.methodcaller(name, **options), options)


@cache
def cast(dtype: np.dtype[Any]) -> Op:
    return Op("astype", operator.methodcaller("astype", dtype), {"dtype": dtype})


def parse_cast(dtype: Any = None, *more: Any, copy: Any = True, **others: Any) -> Op | None:
    """The op for `array.astype(dtype, ...)`, or None if the arguments are unusual."""
    return None if dtype is None or more or others or type(copy) is not bool else cast(np.dtype(dtype))


def parse_reduction(
    name: str, rank: int, /, axis: Any = None, dtype: Any = None, *more: Any, keepdims: Any = False, **others: Any
) -> Op | None:
    """The op for `array.name(axis, dtype, ...)`, or None if the arguments are unusual or wrong."""
    if name in ("var", "std") and others == {"ddof": 0}:
        others = {}
    if type(axis) is int and -rank <= axis < rank and dtype is None and type(keepdims) is bool and not (more or others):
        return reduction(name, (axis % rank,), keepdims, None)
    axes = range(rank) if axis is None else axis if type(axis) is tuple else (axis,)
    if more or others or type(keepdims) is not bool:
        return None
    if not all((type(each) is int or isinstance(each, np.integer)) and -rank <= each < rank for each in axes):
        return None
    distinct = tuple(sorted({int(each) % rank for each in axes}))
    if len(distinct) < len(axes):
        return None
    return reduction(name, distinct, keepdims, None if dtype is None else np.dtype(dtype))


@lru_cache(4096)
def result_type(op: Op, *types: Type) -> Type | None:
    """None if the result cannot be traced. That includes errors, which NumPy raises when it runs the operation."""
    if VALUE_BASED_CASTING and _depends_on_values(types):
        return None
    samples = [type.number(1) if type.number else np.ones((1,) * len(type.shape), type.dtype)[()] for type in types]
    try:
        shape = _result_shape(op, [type.shape for type in types])
        with np.errstate(all="ignore"):
            dtype = np.asarray(op.function(*samples)).dtype
    except (TypeError, ValueError):
        return None
    result = array_type(shape, dtype, all(type.c_order for type in types) or len(shape) < 2)
    return result if result.traceable else None


def _depends_on_values(types: tuple[Type, ...]) -> bool:
    """Beside a float array, a scalar of a wider dtype counts by its value. The tracer vouches for Python's numbers."""
    return len({type.dtype for type in types if not type.number}) > 1 and any(type.shape == () for type in types)


def _result_shape(op: Op, shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    if op.name in REDUCTIONS:
        summed, keepdims = op.options["axis"], op.options["keepdims"]
        sizes = enumerate(shapes[0])
        return tuple(1 if axis in summed else size for axis, size in sizes if keepdims or axis not in summed)
    if op.name == "matmul":
        left, right = shapes
        if len(left) < 2 or len(right) < 2 or left[-1] != right[-2]:
            raise ValueError("only matrices that fit are traced")
        return (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    return np.broadcast_shapes(*shapes)
