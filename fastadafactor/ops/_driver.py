"""Runs an elementwise operation from its description, which is its function's signature and decorator.

Each argument's annotation is one of the roles below, and its name is the slot in which the rule finds it. Clean
arguments go straight to the native plan. Any others come back here, to be put in order or refused by name.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

import numpy as np

from .. import _checks, _native
from .._checks import FLOAT32_MAX, Array
from .._native import cpu

Function = TypeVar("Function", bound=Callable[..., Any])
Traversal = Literal["dense", "in_turn", "summed", "all_rows"]


@dataclass(frozen=True)
class Role:
    kind: Literal["input", "updated", "result", "indices", "number", "flag"]
    float32: bool = False
    low: float = -FLOAT32_MAX
    high: float = FLOAT32_MAX
    excluded: float = math.nan


Real = float | np.number[Any] | Array
Input = Annotated[Array, Role("input")]
OptionalInput = Annotated[Array | None, Role("input")]
InputSquares = Annotated[Array, Role("input", float32=True)]
Updated = Annotated[Array, Role("updated")]
Squares = Annotated[Array, Role("updated", float32=True)]
Out = Annotated[Array | None, Role("result")]
Indices = Annotated[Array | list[int], Role("indices")]
Flag = Annotated[bool, Role("flag")]
Scalar = Annotated[Real, Role("number")]
NonZero = Annotated[Real, Role("number", excluded=0)]
Positive = Annotated[Real, Role("number", low=0, excluded=0)]
NonNegative = Annotated[Real, Role("number", low=0)]
NonPositive = Annotated[Real, Role("number", high=0)]
Fraction = Annotated[Real, Role("number", low=0, high=1)]
BelowOne = Annotated[Real, Role("number", low=0, high=1, excluded=1)]
Pair = tuple[Array, Array]
Triple = tuple[Array, Array, Array]
Quadruple = tuple[Array, Array, Array, Array]

# Other spellings of a slot's name.
SLOTS = {"nesterov": "use_nesterov", "param": "var"}


@dataclass(frozen=True)
class Parameter:
    name: str
    role: Role
    like: int  # the position of the argument whose dtype a result has
    slot: str


class Operation:
    """The function's parameters, followed by one for each new array that it returns."""

    def __init__(self, function: Callable[..., Any], rule: str, returns: str, traversal: Traversal, **slots: str):
        hints = get_type_hints(function, include_extras=True)
        roles = {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}
        names = list(roles)
        self.rule, self.traversal, self.argument_count = rule, traversal, len(names)
        # The argument whose shape the others must have.
        self.lead = next(name for name in ("var", "param", "x", "grad") if name in roles)
        slots, lead = SLOTS | slots, names.index(self.lead)
        self.parameters = [Parameter(name, role, lead, slots.get(name, name)) for name, role in roles.items()]
        self.results = []
        for name in returns.split():
            if name in roles and roles[name].kind != "input":
                self.results.append(names.index(name))
            else:
                self.results.append(len(self.parameters))
                like = names.index(name) if name in roles else lead
                self.parameters.append(Parameter(name, Role("result"), like, slots.get(name, name)))


_declared: dict[Callable[..., Any], Callable[[], Operation]] = {}


def elementwise(
    rule: str, returns: str, traversal: Traversal = "dense", **slots: str
) -> Callable[[Function], Function]:
    """Names a function's rule, its results (new arrays, unless updated) and any slots unlike its arguments' names."""

    def declare(function: Function) -> Function:
        _declared[function] = partial(Operation, function, rule, returns, traversal, **slots)
        return function

    return declare


@cache
def describe(function: Callable[..., Any]) -> Operation:
    return _declared[function]()


@cache
def _plan(kernel: Any, function: Callable[..., Any]) -> Any:
    return kernel.Plan(describe(function))


def run(function: Callable[..., Any], *arguments: Any) -> Any:
    """`arguments` are those of `function` that have a role, in order."""
    plan = _plan(_native.elementwise, function)
    results = plan.run(arguments, cpu.thread_count())
    if results is None:
        operation = describe(function)
        if (axes := _memory_order(operation, arguments)) is not None:
            pairs = zip(arguments, operation.parameters, strict=True)
            turned = (value.transpose(axes) if each.role.kind == "input" else value for value, each in pairs)
            return run(function, *turned).transpose(np.argsort(axes))
        results = plan.run(_checked(operation, arguments), cpu.thread_count(), True)
    if results is None:
        raise RuntimeError(f"the arguments of {function.__name__} changed while they were being checked")
    return results


def _memory_order(operation: Operation, arguments: tuple[Any, ...]) -> list[int] | None:
    """The transposition that makes all of an allocating activation's inputs C-contiguous, if they need one.

    Its result then keeps their layout, as a ufunc's does. A transposing copy would take many times the arithmetic.
    """
    if operation.parameters[-1].name != "out" or arguments[-1] is not None:
        return None
    inputs = [value for value, each in zip(arguments, operation.parameters, strict=True) if each.role.kind == "input"]
    if not all(type(array) is np.ndarray and array.shape == inputs[0].shape for array in inputs):
        return None
    axes = sorted(range(inputs[0].ndim), key=lambda axis: -inputs[0].strides[axis])
    fits = not inputs[0].flags.c_contiguous and all(array.transpose(axes).flags.c_contiguous for array in inputs)
    return axes if fits else None


def _checked(operation: Operation, arguments: tuple[Any, ...]) -> tuple[object, ...]:
    parameters = operation.parameters[: len(arguments)]
    given = {parameter.name: value for parameter, value in zip(parameters, arguments, strict=True)}
    roles = {parameter.name: parameter.role for parameter in parameters}
    clean = {name: _normalised(name, roles[name], value) for name, value in given.items()}
    lead = clean[operation.lead]
    expected = {name: lead.shape for name, role in roles.items() if role.kind in ("input", "updated")}
    if "indices" in clean:
        _check_rows(clean["indices"], lead)
        clean["indices"] = np.array(clean["indices"], np.int64)
        expected["grad"] = clean["indices"].shape + lead.shape[1:]
    for name, shape in expected.items():
        _checks.shape(name, clean[name].shape, shape)
    read = {name: given[name] for name, role in roles.items() if role.kind in ("input", "indices")}
    if clean.get("out") is not None:
        clean["out"] = checked_out(clean["out"], lead.shape, lead.dtype, read)
    _checks.disjoint({name: clean[name] for name, role in roles.items() if role.kind == "updated"}, read)
    return tuple(clean.values())


def _normalised(name: str, role: Role, value: Any) -> Any:
    if role.kind == "flag":
        return _checks.flag(name, value)
    if role.kind == "number":
        number = _checks.number(name, value, role.low, role.high)
        if np.float32(number) == role.excluded:
            raise ValueError(f"'{name}' must not be {role.excluded:g}, which would divide by zero, but got {number}")
        return number
    if role.kind == "indices":
        return _checks.ndarray(name, np.asarray(value) if isinstance(value, (list, tuple, range)) else value)
    if role.kind == "result":
        return value
    array = _checks.readable(name, value) if role.kind == "input" else _checks.writable(name, value)
    if role.float32 and array.dtype != np.float32:
        raise TypeError(
            f"'{name}' accumulates squares and must be float32, but got {array.dtype}; "
            "convert it with .astype(np.float32)"
        )
    return array


def _check_rows(indices: Array, var: Array) -> None:
    if indices.dtype.kind not in ("iu" if indices.size else "iuf"):  # NumPy takes an empty list for floats
        raise TypeError(f"'indices' must be integers, but got {indices.dtype}")
    if indices.ndim != 1:
        raise ValueError(f"'indices' must have one dimension, but got shape {indices.shape}")
    if var.ndim == 0:
        raise ValueError("'var' must have rows to index, but got shape ()")
    outside = np.flatnonzero((indices < 0) | (indices >= len(var)))
    if outside.size:
        raise IndexError(f"'indices' must be in [0, {len(var)}), but got {indices[outside[0]]} at {outside[0]}")


def checked_out(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any], read: dict[str, Any]) -> Array:
    """The array for an activation's result: a new one, or `out`, which may be exactly an input of its shape."""
    if out is None:
        return np.empty(shape, dtype)
    out = _checks.writable("out", out)
    if out.dtype != dtype:
        raise TypeError(f"'out' must be {dtype}, but got {out.dtype}")
    _checks.shape("out", out.shape, shape)
    for name, array in read.items():
        if np.may_share_memory(out, array) and not (name in ("x", "y", "dy") and _is_exactly(out, array)):
            _checks.disjoint({"out": out}, {name: array})
    return out


def _is_exactly(out: Array, array: Array) -> bool:
    if out is array:
        return True
    alike = (out.shape, out.dtype) == (array.shape, array.dtype) and array.flags.c_contiguous
    return alike and out.ctypes.data == array.ctypes.data
