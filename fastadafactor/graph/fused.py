"""`fuse`, which ties the tracer, the passes and the executor together, and `trace`."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np

from .._native import recycling
from .call import Call, is_plain_tuple, map_tuple
from .executor import Program, execute
from .ir import Graph, Node, without_dead_nodes
from .lazy import Traced
from .passes import apply_fusions, find_fusions, fired_rules, fuse_patterns, raise_reduction_precision
from .reach import is_bare_arithmetic, why_untraceable
from .tracer import Record, Tracer

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MOST_PLANS = 128
MOST_PLANNED_NODES = 1 << 18


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    plans: int


class Fused(Generic[Arguments, Result]):
    """A function whose NumPy operations run on the fused kernels. Make one with `fuse`."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        if not callable(function):
            raise TypeError(f"'function' must be callable, but got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._worth_tracing = not is_bare_arithmetic(function)
        self._plans: dict[tuple[tuple[Record, ...], tuple[int, ...]], Program] = {}
        self._hits = self._misses = 0
        self._lock = threading.Lock()

    @functools.cached_property
    def _obstacle(self) -> str:
        """Found at the first call, when the function's helpers are defined."""
        later = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(check(self._function) for check in later):
            return "a generator or coroutine runs after the call has returned"
        return why_untraceable(self._function)

    def __call__(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if self._worth_tracing and not self._obstacle:
            call = Call(Tracer(self._evaluate), self._function, args, kwargs)
            if not call.nested:  # otherwise the caller's trace takes in this function too
                return call.run()
        return self._function(*args, **kwargs)

    def _evaluate(self, nodes: tuple[Record, ...], outputs: tuple[int, ...], inputs: list[Any]) -> list[Any]:
        program = self._plans.get((nodes, outputs))
        if program is None:
            program = Program(raise_reduction_precision(fuse_patterns(_graph(nodes, outputs, []))))
            with self._lock:
                self._misses += 1
                self._plans[nodes, outputs] = program
                while len(self._plans) > MOST_PLANS or sum(len(key[0]) for key in self._plans) > MOST_PLANNED_NODES:
                    del self._plans[next(iter(self._plans))]
        else:
            self._hits += 1
        return program.run(inputs)

    def explain(self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        """The rewritten graph, the rules that fired, and why anything else ran on NumPy.

        This runs the function on copies of its array arguments. Its other side effects do happen.
        """
        if self._obstacle:
            return f"Rules: none\nNote: the function ran as it is: {self._obstacle}"
        graphs: list[Graph] = []
        notes: list[str] = []

        def evaluate(nodes: tuple[Record, ...], outputs: tuple[int, ...], inputs: list[Any]) -> list[Any]:
            graph = _graph(nodes, outputs, inputs, names)
            fusions, reasons = find_fusions(graph)
            values = execute(raise_reduction_precision(apply_fusions(graph, fusions)))
            reasons += [fusion.declined for fusion in fusions if fusion.declined]
            notes.extend(f"a formula like a kernel's ran on NumPy, since {reason}" for reason in reasons)
            accepted = [fusion for fusion in fusions if not fusion.declined]
            graphs.append(raise_reduction_precision(apply_fusions(graph, accepted)))
            return values

        call, names = _call_on_copies(Tracer(evaluate, notes), self._function, args, kwargs)
        call.run()
        rules = dict.fromkeys(rule for graph in graphs for rule in fired_rules(graph))
        summary = [f"Rules: {', '.join(rules) or 'none'}", *(f"Note: {note}" for note in dict.fromkeys(notes))]
        return "\n\n".join([*map(str, graphs), "\n".join(summary)])

    def cache_info(self) -> CacheInfo:
        """How often a graph had a plan already, how often the passes ran, and how many plans are kept."""
        return CacheInfo(self._hits, self._misses, len(self._plans))

    def cache_clear(self) -> None:
        """Forgets the plans, and frees the arrays' memory that all fused functions keep for reuse."""
        with self._lock:
            self._plans.clear()
            self._hits = self._misses = 0
        recycling.release()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]

    def _reaches(self) -> list[Any]:
        return [self._function]


class _Method(functools.partial[Any]):
    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined]


def fuse(function: Callable[Arguments, Result]) -> Fused[Arguments, Result]:
    """Decorates a function written in NumPy, so that the formulas in it that have a kernel run on that kernel.

    The function runs on every call, and gives the same results but for rounding and wider 16-bit sums.
    """
    return Fused(function)


def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of one call, on copies of the arguments. Its outputs are the returned arrays, then the updated ones.

    Raises ValueError if the function needs a value half way, since that splits it into several graphs.
    """
    notes: list[str] = []

    def refuse(*_: Any) -> list[Any]:
        raise ValueError(
            f"the function is not one graph: {notes[-1] if notes else 'it is too long, or changes np.errstate'}"
        )

    tracer = Tracer(refuse, notes)
    call, names = _call_on_copies(tracer, function, args, kwargs)
    result = function(*call.args, **call.kwargs)
    returned = list(result) if isinstance(result, (tuple, list)) else [] if result is None else [result]
    if not all(isinstance(value, Traced) and value._index >= 0 for value in returned):
        raise ValueError(f"the function must return arrays that it traced, but {notes[-1] if notes else 'does not'}")
    outputs = [value._index for value in returned]
    outputs += [index for value, index in zip(*tracer.detach(), strict=True) if value._value is not None]
    return _graph(tuple(tracer.nodes), tuple(outputs), tracer.inputs, names)


def _graph(
    nodes: tuple[Record, ...], outputs: tuple[int, ...], inputs: list[Any], names: dict[int, str] | None = None
) -> Graph:
    labels = [(names or {}).get(id(value)) for value in inputs]
    return without_dead_nodes(Graph(tuple(map(Node._make, nodes)), outputs, list(inputs), labels))


def _call_on_copies(
    tracer: Tracer, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Call, dict[int, str]]:
    """Also returns the name of each array argument, by the id of its copy."""
    copies: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if id(value) not in copies:
                copies[id(value)] = np.array(value, subok=True)
            return copies[id(value)]
        if type(value) is dict:
            return {key: copied(item) for key, item in value.items()}
        if type(value) is list:
            return [copied(item) for item in value]
        return map_tuple(copied, value) if is_plain_tuple(value) else value

    args, kwargs = copied(args), copied(kwargs)
    code = getattr(inspect.unwrap(function), "__code__", None)
    positional = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
    given = [*zip(positional, args, strict=False), *kwargs.items()]
    names = {id(value): name for name, value in given if type(value) is np.ndarray}
    return Call(tracer, function, args, kwargs), names
