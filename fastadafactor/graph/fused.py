"""`fuse`, which keeps a function's plans and picks one for each call, and `trace`."""

import copy
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce, update_wrapper
from types import MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from .._native.replay import MOST_VARIANTS, Dispatcher, Plans
from .ir import Declined, Graph, without_dead_nodes
from .plan import Plan
from .tracer import Tracer

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    plans: int


class Fused(Dispatcher, Generic[Arguments, Result]):
    """A function whose formulas run on the fused kernels. Make one with `fuse`."""

    __call__: Callable[Arguments, Result]

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        if not callable(function):
            raise TypeError(f"'function' must be callable, but got {type(function).__name__}")
        update_wrapper(self, function, updated=())
        self._function = function.__func__ if type(function) is staticmethod else function
        self._binds = hasattr(function, "__get__") and type(function) not in (staticmethod, MethodType, partial)
        self._plans = Plans()

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
        return Plan(Tracer(Fused), self._function, args, kwargs)

    def explain(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        """The rewritten graph, the rules that fire, and why anything else runs on NumPy. It changes nothing."""
        plan = Plan(tracer := Tracer(Fused), self._function, args, kwargs)
        if self._plans.is_crowded(args, kwargs):
            plan.obstacle = f"it has {MOST_VARIANTS} plans for these shapes already"
        return plan.explain(tracer, plan.match(args, kwargs) or [])

    def cache_info(self) -> CacheInfo:
        """How often a call had a plan already, how often the function was traced, and how many plans are kept."""
        return CacheInfo(self._plans.hits, self._plans.misses, self._plans.count)

    def cache_clear(self) -> None:
        """Forgets the plans."""
        self._plans = Plans()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return _Method(self, instance) if self._binds and instance is not None else self

    def __reduce__(self) -> Any:
        """By name, if that leads here. Otherwise the function is copied, and with a bound method its object."""
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), found)
        return name if found is self else (Fused, (self._function,))


class _Method(partial[Any]):
    __doc__ = property(lambda self: self.func.__doc__)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # `inspect.signature` would show `self`
            raise AttributeError(name)
        return getattr(MethodType(self.func, *self.args), name)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Method and self.func is other.func and self.args[0] is other.args[0]

    def __hash__(self) -> int:
        return hash((self.func, id(self.args[0])))


def fuse(function: Callable[Arguments, Result]) -> Fused[Arguments, Result]:
    """Decorates a function written in NumPy, so that the formulas in it that have a kernel run on that kernel.

    It gives the same results but for rounding and wider 16-bit sums. A function that is no formula runs as it is.
    """
    return Fused(function)


def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of one call, on copies of the arguments. Its outputs are the returned arrays, then the updated ones.

    Raises ValueError if the function is not a formula.
    """
    recorder = (tracer := Tracer(Fused)).recorder
    try:
        result = tracer.run(function, args, kwargs)
        returned = result if type(result) in (tuple, list) else [] if result is None else [result]
        graph = recorder.graph([recorder.node(tracer.value(each)) for each in returned])
    except Declined as error:
        raise ValueError(f"the function is not one graph, since {error}") from None
    return without_dead_nodes(replace(graph, inputs=[copy.copy(each) for each in graph.inputs]))
