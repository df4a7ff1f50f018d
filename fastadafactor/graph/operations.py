"""The NumPy operations that are traced, and the types of their results. Arguments that do not fit raise an error."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .ir import Op, Type, require, type_of

REDUCTIONS = ("sum", "mean", "var", "std", "max", "min", "prod")
VIEWS = ("reshape", "transpose", "swapaxes", "squeeze", "expand_dims")

# Functions of arrays alone, with their numbers of operands. Another library's ufuncs may call back into Python.
UFUNCS = [each for each in vars(np).values() if type(each) is np.ufunc and each.nout == 1 and not each.signature]
FUNCTIONS: dict[Any, int] = {each: each.nin for each in UFUNCS} | {np.matmul: 2, np.where: 3, np.clip: 3}
FUNCTIONS |= dict.fromkeys([np.linalg.norm, np.zeros_like, np.ones_like, np.copy], 1)

BINARY = ("add", "sub", "mul", "truediv", "pow", "matmul", "floordiv", "mod", "and", "or", "xor")
OTHERS = ("neg", "pos", "abs", "invert", "lt", "le", "eq", "ne", "gt", "ge")
UFUNC_NAMES = {"sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power"}
OPERATORS = {name: Op(UFUNC_NAMES.get(name, name), getattr(operator, f"__{name}__")) for name in (*BINARY, *OTHERS)}


def with_options(name: str, function: Callable[..., Any], rank: int, /, *args: Any, **kwargs: Any) -> Op:
    """The op for a reduction, a cast or a view: `function(array, *args, **kwargs)`."""
    if name in REDUCTIONS:
        options = dict(zip(("axis", "dtype"), args, strict=False)) | kwargs
        is_usual = len(args) <= 2 and options.get("ddof", 0) in (0, 1)
        axis = options.get("axis")
        axes = range(rank) if axis is None else axis if type(axis) is tuple else [axis]
        options |= {"axis": tuple(sorted(each % rank for each in axes)), "keepdims": options.get("keepdims", False)}
    else:
        options = {"by": args} | kwargs
        flat = [each for arg in args for each in (arg if type(arg) is tuple else [arg])]
        is_usual = len(args) <= 1 if name == "astype" else {bool, str, tuple}.isdisjoint(map(type, flat))
    require(is_usual and kwargs.keys() <= {"axis", "copy", "ddof", "dtype", "keepdims"}, f"`{name}` has other options")
    return Op(name, lambda x: function(x, *args, **kwargs), options, is_view=name in (*VIEWS, "index"))


def sample(type: Type, is_whole: bool) -> Any:
    """An operand on which to try an op. Only a view needs the whole shape, and it leaves the memory untouched."""
    if type.kind is not np.ndarray:
        return type.kind(1)
    return np.empty(type.shape, type.dtype) if is_whole else np.ones([min(n, 3) for n in type.shape], type.dtype)


def result_type(op: Op, types: Sequence[Type], tried: Any) -> Type:
    """`tried` is the op's result for samples of its operands."""
    result, shapes, c_order = type_of(tried), [each.shape for each in types], all(each.c_order for each in types)
    if op.is_view or not result.shape:
        return result._replace(c_order=result.c_order and (c_order or not result.shape))
    if op.name in REDUCTIONS:
        summed, keepdims = op.options["axis"], op.options["keepdims"]
        shape = tuple(1 if i in summed else n for i, n in enumerate(shapes[0]) if keepdims or i not in summed)
    elif op.name == "matmul":
        left, right = shapes
        require(len(left) > 1 and len(right) > 1 and left[-1] == right[-2], "`@` has other than matrices that fit")
        shape = (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
        c_order = c_order or len(shape) == 2
    else:
        shape = np.broadcast_shapes(*shapes)
    return result._replace(shape=shape, c_order=c_order or len(shape) < 2)
