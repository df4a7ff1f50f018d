"""The stand-ins that a traced function gets in place of arrays. What they cannot record, they hand to NumPy."""

import operator
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from .ir import Op, Type
from .operations import POWER_OPERATOR, REDUCTIONS, UFUNCS, parse_cast, parse_reduction

if TYPE_CHECKING:
    from .tracer import Tracer

METHODS = {getattr(np, name): name for name in (*REDUCTIONS, "astype") if hasattr(np, name)}
PROPERTIES = {np.shape: "shape", np.ndim: "ndim", np.size: "size"}


class Memory:
    """Stands for memory that has several names. It is exposed if one of them is a real array, whose use goes unseen."""

    __slots__ = ("exposed",)

    def __init__(self, exposed: bool) -> None:
        self.exposed = exposed


class Traced:
    __slots__ = ("__weakref__", "_index", "_memory", "_tracer", "_type", "_value")

    def __init__(self, tracer: "Tracer", type: Type, value: Any, index: int) -> None:
        self._tracer, self._type = tracer, type
        self._value = value  # the real array, once there is one; it is stale while an update is pending
        self._index = index  # the node that holds the current value, or -1
        self._memory: Memory | None = None

    def _reaches(self) -> list[Any]:
        return [self._value]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """What `isinstance` goes by."""
        return np.ndarray if type(self) is TracedArray else self._type.dtype.type

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)

    def __getattr__(self, name: str) -> Any:
        # NumPy must not find __array_interface__ here, or it would pass over __array__.
        if name.startswith("__") or not hasattr(self.__class__, name):
            raise AttributeError(f"'numpy.{self.__class__.__name__}' object has no attribute '{name}'")
        if callable(getattr(self.__class__, name)):
            return partial(self._call, name)
        return self._tracer.on_numpy(f".{name}", getattr, self, name)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.on_numpy(f".{name}()", _call_method, self, name, *args, **kwargs)

    def _record_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        op = (
            parse_cast(*args, **kwargs)
            if name == "astype"
            else parse_reduction(name, len(self._type.shape), *args, **kwargs)
        )
        if name == "astype" and op and op.options["dtype"] == self.dtype and not kwargs.get("copy", True):
            return self
        return self._tracer.record(op, (self,)) if op else None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        converts = dtype is not None and dtype != self.dtype and copy is not False
        source = self._record_method("astype", dtype) if converts else None
        array = self._tracer.expose(self if source is None else source, "conversion to a real array")
        return np.asarray(array, dtype) if copy is None else np.array(array, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **kwargs: Any) -> Any:
        result = None
        if method == "__call__" and (op := UFUNCS.get(ufunc)):
            if not kwargs:
                result = self._tracer.record(op, operands)
            elif len(kwargs) == 1 and "out" in kwargs:
                result = self._tracer.record_update(kwargs["out"][0], op, operands)
        elif method == "reduce" and ufunc is np.add and operands[0] is self:
            result = self._record_method("sum", **{"axis": 0} | kwargs)
        if result is None:
            return self._tracer.on_numpy(ufunc.__name__, getattr(ufunc, method), *operands, **kwargs)
        return result

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in PROPERTIES and len(args) == 1 and not kwargs:
            return getattr(self, PROPERTIES[function])
        if function in METHODS and args and args[0] is self:
            result = self._record_method(METHODS[function], *args[1:], **kwargs)
            if result is not None:
                return result
        given = (each if type(each) in (list, tuple) else [each] for each in (*args, *kwargs.values()))
        if not any(item is self for items in given for item in items):
            # This stand-in lies where it will not be replaced, so calling the function would come straight back here.
            return getattr(function, "__wrapped__", function)(*args, **kwargs)
        return self._tracer.on_numpy(function.__name__, function, *args, **kwargs)


class TracedScalar(Traced):
    """Stands in for a NumPy scalar."""

    __slots__ = ()


class TracedArray(Traced):
    """Stands in for a NumPy array."""

    __slots__ = ()
    __array_priority__ = 0.0
    __hash__ = None  # type: ignore[assignment]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self._call("__getitem__", index) for index in range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> None:
        whole = key is Ellipsis or (type(key) is slice and key.start is key.stop is key.step is None)
        if not (whole and self._tracer.record_assignment(self, value)):
            self._tracer.on_numpy("assignment to items", operator.setitem, self, key, value)


def _call_method(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def _method(name: str) -> Callable[..., Any]:
    def method(self: Traced, *args: Any, **kwargs: Any) -> Any:
        result = self._record_method(name, *args, **kwargs)
        return self._call(name, *args, **kwargs) if result is None else result

    return method


def _operator(function: Callable[..., Any], op: Op | None) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        tracer = operands[0]._tracer
        result = tracer.record(op, operands) if op else None
        return tracer.on_numpy(function.__name__, function, *operands) if result is None else result

    return method


def _reflected(function: Callable[..., Any], op: Op | None) -> Callable[..., Any]:
    def method(self: Traced, other: Any) -> Any:
        result = self._tracer.record(op, (other, self)) if op else None
        return self._tracer.on_numpy(function.__name__, function, other, self) if result is None else result

    return method


def _augmented(function: Callable[..., Any], op: Op | None) -> Callable[..., Any]:
    def method(self: Traced, other: Any) -> Any:
        result = self._tracer.record_update(self, op, (self, other)) if op else None
        return self._tracer.on_numpy(function.__name__, function, self, other) if result is None else result

    return method


def _attribute(name: str) -> property:
    def get(self: Traced) -> Any:
        if name in ("shape", "dtype"):
            return getattr(self._type if self._value is None else self._value, name)
        return self.__getattr__(name)

    return property(get, lambda self, value: self._tracer.on_numpy(f".{name}", setattr, self, name, value))


def _add_methods() -> None:
    binary = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "matmul": np.matmul}
    binary |= {"floordiv": np.floor_divide, "mod": np.remainder}
    recorded = {name: UFUNCS[ufunc] for name, ufunc in binary.items()} | {"pow": POWER_OPERATOR}
    for name in (*recorded, "and", "or", "xor", "lshift", "rshift"):
        op, function = recorded.get(name), getattr(operator, f"__{name}__")
        setattr(Traced, f"__{name}__", _operator(function, op))
        setattr(Traced, f"__r{name}__", _reflected(function, op))
        setattr(TracedArray, f"__i{name}__", _augmented(getattr(operator, f"__i{name}__"), op))
    for name, ufunc in {"neg": np.negative, "pos": np.positive, "abs": np.absolute}.items():
        setattr(Traced, f"__{name}__", _operator(getattr(operator, name), UFUNCS[ufunc]))
    setattr(Traced, "__rdivmod__", _reflected(divmod, None))  # noqa: B010

    forwarded = [getattr(operator, name) for name in ("lt", "le", "eq", "ne", "gt", "ge", "invert", "index", "getitem")]
    for function in (*forwarded, bool, int, float, complex, bytes, str, repr, format, round, divmod):
        setattr(Traced, f"__{function.__name__}__", _operator(function, None))
    setattr(TracedScalar, "__hash__", _operator(hash, None))  # noqa: B010
    setattr(TracedScalar, "__iter__", None)  # noqa: B010
    # Not __buffer__: from Python 3.12, NumPy would take that in place of __array__.
    for name in ("copy", "deepcopy", "contains", "reduce_ex", "dlpack", "dlpack_device", "array_namespace"):
        if hasattr(np.ndarray, f"__{name}__"):
            owner = Traced if hasattr(np.generic, f"__{name}__") else TracedArray
            setattr(owner, f"__{name}__", partialmethod(Traced._call, f"__{name}__"))
    for name in (*REDUCTIONS, "astype"):
        setattr(Traced, name, _method(name))
    for name in ("shape", "dtype", "strides", "real", "imag", "flat"):
        setattr(Traced, name, _attribute(name))


_add_methods()
