"""`fuse`, which keeps a function's plans and picks one for each call, and `trace`."""

import copy
import functools
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from .._native.replay import shapes_hash
from .ir import Declined, Graph, without_dead_nodes
from .plan import Plan
from .tracer import Tracer

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MOST_PLANS = 128
MOST_VARIANTS = 32  # for one set of shapes; a function that needs more would spend its time on tracing


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    plans: int


class Fused(Generic[Arguments, Result]):
    """A function whose formulas run on the fused kernels. Make one with `fuse`."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        if not callable(function):
            raise TypeError(f"'function' must be callable, but got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._lock = threading.Lock()
        self.cache_clear()

    def __call__(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        key = shapes_hash(args, kwargs)
        variants = self._plans.get(key, ())
        for plan in variants:
            if (values := plan.match(args, kwargs)) is not None:
                self._hits += 1
                break
        else:
            if len(variants) >= MOST_VARIANTS:
                return self._function(*args, **kwargs)
            plan = self._new_plan(key, args, kwargs)
            values = plan.match(args, kwargs)
        if plan.is_fused and values is not None:
            try:
                outputs = plan.compute(values)
            except Exception:  # nothing has changed yet, so the function itself can raise the error at its own line
                pass
            else:
                return plan.finish(values, *outputs)
        return self._function(*args, **kwargs)

    def _new_plan(self, key: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
        plan = Plan(Tracer(Fused), self._function, args, kwargs)
        with self._lock:
            self._misses += 1
            self._plans[key] = (*self._plans.get(key, ()), plan)
            while sum(map(len, self._plans.values())) > MOST_PLANS:
                del self._plans[next(iter(self._plans))]
        return plan

    def explain(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        """The rewritten graph, the rules that fire, and why anything else runs on NumPy. It changes nothing."""
        plan = Plan(tracer := Tracer(Fused), self._function, args, kwargs)
        variants = self._plans.get(shapes_hash(args, kwargs), ())
        if len(variants) >= MOST_VARIANTS and not any(each.match(args, kwargs) for each in variants):
            plan.obstacle = f"it has {MOST_VARIANTS} plans for these shapes already"
        return plan.explain(tracer, plan.match(args, kwargs) or [])

    def cache_info(self) -> CacheInfo:
        """How often a call had a plan already, how often the function was traced, and how many plans are kept."""
        with self._lock:
            return CacheInfo(self._hits, self._misses, sum(map(len, self._plans.values())))

    def cache_clear(self) -> None:
        """Forgets the plans."""
        with self._lock:
            self._plans: dict[int, tuple[Plan, ...]] = {}
            self._hits = self._misses = 0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]


class _Method(functools.partial[Any]):
    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined]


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
