"""The log of all that a traced function learns from outside. A later call that reads the same does the same."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from .._native.replay import Unknown
from .ir import require, type_of

LITERALS = (int, float, bool, str, NoneType, EllipsisType)
REAL = {int, float, bool, *(np.dtype(code).type for code in "?efdg" + np.typecodes["AllInteger"])}


@dataclass(eq=False)
class Value:
    """An object that was read, which has a slot, or an array that the graph computes."""

    real: Any = None
    slot: int = -1
    name: str = ""
    node: int = -1  # holds its current elements, once it is in the graph
    is_shared: bool = False  # it is a view, or has one

    def __str__(self) -> str:
        return f"`{self.name}`" if self.name else "a computed value"

    def holds(self, *kinds: type) -> bool:
        return self.slot >= 0 and type(self.real) in kinds

    @property
    def is_array(self) -> bool:
        """NumPy's scalars count. Subclasses do not, since they may have their own arithmetic."""
        kind = type(self.real)
        return self.node >= 0 > self.slot or kind is np.ndarray or (issubclass(kind, np.generic) and is_real(kind))


def is_real(dtype: Any) -> bool:
    """Whether it is a dtype of real numbers, or the class of their scalars."""
    if issubclass(type(dtype), np.dtype):
        return dtype.isnative and is_real(dtype.type)
    return type(dtype) is type and (dtype in REAL or (dtype.__module__, dtype.__name__) == ("ml_dtypes", "bfloat16"))


class Reads:
    def __init__(self) -> None:
        self.slots: list[Any] = []  # constants, and None where a call puts its own value
        self.steps: list[tuple[Callable[..., Any], tuple[int, ...], int, Any]] = []  # as `replay.run` takes them
        self._known: dict[object, Value] = {}

    def new_slot(self, constant: Any = None) -> int:
        self.slots.append(constant)
        return len(self.slots) - 1

    def constant(self, real: Any) -> Value:
        key = repr(real) if type(real) in LITERALS else id(real)  # 1, 1.0 and True are equal, as are 0.0 and -0.0
        if key not in self._known:
            self._known[key] = Value(real, self.new_slot(real))
        return self._known[key]

    def read(self, function: Callable[..., Any], *operands: Any, name: str = "", expected: Any = None) -> Value:
        """Calls a function that has no side effects. On later calls its result must have the same type."""
        values = [each if type(each) is Value else self.constant(each) for each in operands]
        slots = tuple(value.slot for value in values)
        require(-1 not in slots, "it uses an array's method as an object")
        if (key := (function, slots, expected)) not in self._known:
            slot = self.new_slot()
            try:
                real = function(*(value.real for value in values))
            except Exception:
                self.steps.append((function, slots, slot, False))
                raise
            expected = expected or (type_of(real) if type(real) is np.ndarray else type(real))
            self.steps.append((function, slots, slot, expected))
            require(type(real) is not Unknown, f"`{name}` is neither stored data nor a Python function")
            self._known[key] = Value(real, slot, name)
        return self._known[key]

    def pin(self, value: Value) -> Any:
        """The real object, which later calls must then have too."""
        by_value = value.holds(int, str) or issubclass(type(value.real), np.dtype)
        self.read(operator.eq if by_value else operator.is_, value, value.real, expected=True)
        return value.real
