"""Runs a function's code cut off from the program: its arguments, globals and closure are all stand-ins.

So tracing changes nothing, and it stops at the first thing that is not known to be part of a formula.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from .._native.replay import class_attribute, closure_variable, plain_attribute, plain_global
from .bytecode import global_names
from .ir import Op, require
from .operations import FUNCTIONS, OPERATORS, REDUCTIONS, VIEWS, with_options
from .reads import LITERALS, Reads, Value, is_real
from .recorder import Recorder
from .stand_ins import unwrap, wrap

MOST_STEPS = 1 << 16
BUILTINS = {abs, enumerate, iter, len, list, max, min, next, range, tuple, zip}  # they only use a stand-in's hooks
MATH = {float, int, *(each for each in vars(math).values() if type(each) is BuiltinFunctionType)}
NAMED = {getattr(np, name): name for name in (*REDUCTIONS, *VIEWS)} | {np.asarray: "astype"}
KNOWN = set(map(id, [*BUILTINS, *MATH, *NAMED, *FUNCTIONS]))  # hashing an unknown object would run its code


class Tracer:
    """`wrapper` is the class of fused functions, which are traced as the functions that they wrap."""

    def __init__(self, wrapper: type) -> None:
        self.wrapper, self.reads, self.recorder = wrapper, Reads(), Recorder()

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, named = (Value(each, self.reads.new_slot()) for each in (args, kwargs))
        return self.call(self.reads.constant(function), *self.iterate(given), **self._keywords(named))

    def value(self, operand: Any) -> Value:
        require(len(self.reads.slots) + len(self.recorder.nodes) < MOST_STEPS, "it is too long")
        kind = type(operand := unwrap(operand))
        require(kind is Value or kind in LITERALS, f"it has a {kind.__name__} in place of an array or a number")
        return operand if kind is Value else self.reads.constant(operand)

    def static(self, option: Any) -> Any:
        """An axis, a shape, an index, a flag or a dtype. The plan holds only for this value of it."""
        if type(option) is slice:
            return slice(*map(self.static, (option.start, option.stop, option.step)))
        if type(option) is tuple or self.value(option).holds(tuple):
            return tuple(map(self.static, wrap(self, option)))
        value = self.value(option)
        is_option = (value.holds(*LITERALS) and not value.holds(float)) or is_real(value.real)
        require(is_option, f"it has {value} in place of an axis, an index or a dtype")
        return self.reads.pin(value)

    def operate(self, name: str, *operands: Any) -> Value:
        op, values = OPERATORS[name], [self.value(each) for each in operands]
        if all(each.holds(*LITERALS) for each in values):
            # Containers take a NaN for equal to itself, by an identity that stand-ins lack.
            require(name != "eq" or self.truth(self.reads.read(op.function, values[0], values[0])), "it compares a NaN")
            return self.reads.read(op.function, *values)
        return self.recorder.record(op, *values)

    def reflect(self, name: str, right: Value, left: Any) -> Value:
        return self.operate(name, left, right)

    def augment(self, name: str, target: Value, operand: Any) -> Value:
        result = self.operate(name, target, operand)
        is_mutable = target.is_array and self.recorder.type(target).kind is np.ndarray
        return self.recorder.update(target, result) if is_mutable else result

    def truth(self, value: Value) -> bool:
        require(value.holds(*LITERALS, tuple, list), f"it branches on {value}")
        return self.reads.pin(self.reads.read(bool, value))

    def index(self, value: Value) -> int:
        return operator.index(self.static(value))

    def attribute(self, owner: Value, name: str) -> Any:
        if name == "reduce" and owner.real is np.add and self.reads.pin(owner):
            return Value(lambda x, /, axis=0, **options: self._apply("sum", np.sum, x, axis, **options))
        if not owner.is_array:
            return self.reads.read(plain_attribute, owner, name, self.wrapper, name=f"{owner.name}.{name}")
        shape, dtype, _, _ = self.recorder.type(owner)
        facts = {"shape": shape, "ndim": len(shape), "size": math.prod(shape), "dtype": self.reads.constant(dtype)}
        if name in (*REDUCTIONS, *VIEWS, "astype"):
            return Value(partial(self._apply, name, lambda x, *args, **named: getattr(x, name)(*args, **named), owner))
        require(name in (*facts, "T"), f"it uses `.{name}` of an array")
        return facts[name] if name in facts else self._apply("transpose", np.transpose, owner)

    def _apply(self, name: str, function: Callable[..., Any], operand: Any, /, *args: Any, **kwargs: Any) -> Value:
        x, kwargs = self.value(operand), {key: self.static(each) for key, each in kwargs.items()}
        op = with_options(name, function, len(self.recorder.type(x).shape), *self.static(args), **kwargs)
        return self.recorder.record(op, x)

    def length(self, value: Value) -> int:
        if value.is_array:
            return self.recorder.type(value).shape[0]
        for name in () if value.holds(tuple, list) else ("__len__", "__iter__", "__getitem__"):  # as of a named tuple
            hook = self.reads.read(class_attribute, value, name, name=f"{value.name}.{name}")
            require(self.reads.pin(hook) is vars(tuple)[name], f"it looks into {value}, a {type(value.real).__name__}")
        return self.reads.pin(self.reads.read(len, value))

    def iterate(self, value: Value) -> Iterator[Any]:
        return iter([wrap(self, self.item(value, index)) for index in range(self.length(value))])

    def _keywords(self, value: Value) -> dict[str, Any]:
        keys = () if value.real is None else self.static(self.reads.read(tuple, value))
        return {key: wrap(self, self.item(value, key)) for key in keys}

    def item(self, owner: Value, key: Any) -> Value:
        if owner.is_array:
            return self._apply("index", operator.getitem, owner, key)
        index, is_container = self.value(key), owner.holds(dict) or self.length(owner)
        require(is_container and index.holds(*LITERALS), f"it indexes {owner} with {index}")
        return self.reads.read(operator.getitem, owner, index, name=owner.name and f"{owner.name}[{index.real!r}]")

    def assign(self, target: Value, key: Any, value: Any) -> None:
        require(target.is_array and self.static(key) in (..., slice(None)), f"it assigns to a part of {target}")
        self.recorder.update(target, self.value(value))

    def call(self, callee: Value, /, *args: Any, **kwargs: Any) -> Any:
        function, read = callee.real, self.reads.read
        if callee.slot < 0:  # a method of an array
            return function(*args, **kwargs)
        if callee.holds(FunctionType):
            return self._call_sealed(callee, args, kwargs)
        if callee.holds(self.wrapper):
            return self.call(read(getattr, callee, "_function"), *args, **kwargs)
        if callee.holds(MethodType):
            instance = wrap(self, read(getattr, callee, "__self__"))
            return self.call(read(getattr, callee, "__func__"), instance, *args, **kwargs)
        if id(function) in KNOWN or is_real(function):
            return self._call_known(self.reads.pin(callee), args, kwargs)
        hook = self.reads.pin(read(class_attribute, callee, "__call__", name=callee.name))
        require(hook is vars(partial)["__call__"], f"it calls {callee}")
        inner, given, named = (read(vars(partial)[name].__get__, callee) for name in ("func", "args", "keywords"))
        return self.call(inner, *self.iterate(given), *args, **self._keywords(named) | kwargs)

    def _call_known(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in BUILTINS:
            return function(*args, **kwargs)
        if function in NAMED:
            return self._apply(NAMED[function], function, *args, **kwargs)
        name, values = function.__name__, [self.value(each) for each in args]
        require(kwargs.keys() <= ({"out"} if type(function) is np.ufunc else set()), f"`{name}` has other options")
        if function in MATH:
            require(all(each.slot >= 0 and is_real(type(each.real)) for each in values), f"`{name}` needs a number")
            return self.reads.read(function, *values)
        require(function is not bool and len(values) == FUNCTIONS.get(function, 1), f"it calls `{name}` in another way")
        result = self.recorder.record(Op(name if function in FUNCTIONS else "astype", function), *values)
        return self.recorder.update(self.value(kwargs["out"]), result) if kwargs else result

    def _call_sealed(self, callee: Value, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        read = self.reads.read
        code = self.reads.pin(read(getattr, callee, "__code__"))
        names = global_names(code, code.co_freevars)
        space = {name: wrap(self, read(plain_global, callee, name, name=name)) for name in names}
        closure = [read(closure_variable, callee, index, name=name) for index, name in enumerate(code.co_freevars)]
        cells = tuple(CellType(wrap(self, each)) for each in closure)
        sealed = FunctionType(code, space | {"__builtins__": {}}, closure=cells)
        sealed.__defaults__ = tuple(wrap(self, read(getattr, callee, "__defaults__")) or ())
        sealed.__kwdefaults__ = self._keywords(read(getattr, callee, "__kwdefaults__"))
        for name, argument in [*zip(code.co_varnames[: code.co_argcount], args, strict=False), *kwargs.items()]:
            if type(value := unwrap(argument)) is Value:
                value.name = value.name or name
        return sealed(*args, **kwargs)
