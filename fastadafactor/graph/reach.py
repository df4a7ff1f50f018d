"""What a function can get at besides its traced arguments: its globals, its closure, and all that they hold."""

import array
import dis
import gc
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import islice, pairwise
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

# Libraries that keep no array of the caller's.
TRUSTED = {*sys.stdlib_module_names, "fastadafactor", "ml_dtypes", "numpy", "scipy"}
TRUSTED -= {"builtins", "ctypes", "gc", "importlib", "inspect", "sys"}
# Ways to reach anything at all.
REFLECTIVE = frozenset(["__import__", "__globals__", "eval", "exec", "globals"])
# What tells a stand-in from an array, or needs an array's own memory.
DISCERNING_BUILTINS = ("id", "memoryview", "type")
DISCERNING_NAMES = ("as_tensor", "from_numpy", "frombuffer", "permuted", "shuffle", "__array_interface__")
DRAWS = frozenset(["random", "standard_exponential", "standard_gamma", "standard_normal"])

INERT = frozenset([type(None), type(...), bool, int, float, complex, str, bytes, slice, range, np.ufunc])
# What may be an array's memory, or hold an array without telling the garbage collector.
OPAQUE = (array.array, bytearray, mmap.mmap, ContextVar, np.broadcast, np.nditer, np.void, *weakref.ProxyTypes)
UNKNOWN = object()
MOST_ITEMS = 4096


def is_inert(value: Any) -> bool:
    """Whether the value can neither hold an array nor be a view of one."""
    kind: Any = type(value)
    return _is_inert_type(kind) or (kind is type and _is_trusted(value.__module__, True))


@lru_cache(1024)
def _is_inert_type(kind: Any) -> bool:
    numeric = issubclass(kind, (np.generic, np.dtype)) and kind is not np.void
    return numeric or kind in INERT or kind in (np.random.Generator, type(np.sum), np.finfo)


@lru_cache(1024)
def _is_trusted(module: object, as_class: bool = False) -> bool:
    return str(module).partition(".")[0] in TRUSTED or (as_class and module == "builtins")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@lru_cache(4096)
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """None if the code may reach anything."""
    names = set()
    for each in _nested(code):
        steps = [(step.opname, step.argval) for step in dis.get_instructions(each)]
        if REFLECTIVE.intersection(each.co_names):
            return None
        if any(name == "IMPORT_NAME" and not _is_trusted(module) for name, module in steps):
            return None
        names |= {value for name, value in steps if name in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")}
    return tuple(names)


def _held_by(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        space = value.__globals__
        names = () if _is_trusted(space.get("__name__")) else _global_names(value.__code__)
        if names is None:
            return [UNKNOWN]
        held = [*map(space.get, names), *(value.__closure__ or ()), *(value.__defaults__ or ())]
        return held + [extra for extra in (value.__kwdefaults__, value.__dict__) if extra]
    if kind is list or kind is tuple:
        return reversed(value)
    if kind is dict or kind is deque:  # another thread may change them, which would end an iteration
        return reversed(gc.get_referents(value)) if len(value) <= MOST_ITEMS else [UNKNOWN]
    if issubclass(kind, ModuleType):
        if _is_trusted(value.__name__):
            return ()
        if value.__name__ in sys.stdlib_module_names:
            return [UNKNOWN]
        return [item for name, item in list(vars(value).items()) if not name.startswith("__")]
    if issubclass(kind, type):
        return () if _is_trusted(value.__module__, True) else [*vars(value).values(), *value.__bases__]
    if issubclass(kind, np.ndarray):
        return [UNKNOWN] if value.dtype.hasobject else gc.get_referents(value)
    if hasattr(kind, "_reaches"):
        return value._reaches()
    if hasattr(kind, "__array__") or hasattr(kind, "from_buffer") or issubclass(kind, OPAQUE):  # tensors, ctypes
        return [UNKNOWN]
    return [value()] if issubclass(kind, weakref.ref) else gc.get_referents(value)


def reachable(roots: Iterable[Any], budget: int) -> Iterator[Any]:
    """Each object that the roots lead to, nearest and newest first. UNKNOWN stands for any that are left out."""
    queue, seen = deque(roots), {}
    while queue:
        value = queue.popleft()
        kind: Any = type(value)
        if kind in INERT or id(value) in seen or _is_inert_type(kind):
            continue
        seen[id(value)] = value
        yield value
        held = list(islice(_held_by(value), budget + 1))
        if len(held) > budget:
            held[-1] = UNKNOWN
        budget = max(budget - len(held), 0)
        queue += held


def reachable_arrays(roots: Iterable[Any], budget: int) -> list[Any] | None:
    """None if there may be others."""
    arrays = []
    for value in reachable(roots, budget):
        if value is UNKNOWN:
            return None
        if issubclass(type(value), np.ndarray):
            arrays.append(value)
    return arrays


def replace_reachable(roots: Iterable[Any], real: Callable[[Any], Any], done: Callable[[], bool], budget: int) -> None:
    """Puts `real(item)` in place of each item of the lists, dicts, variables and attributes in reach, until `done`."""
    for holder in reachable(roots, budget):
        for store, item in islice(_places(holder), budget):
            if (replacement := real(item)) is not item:
                store(replacement)
                del item
                if done():
                    return


def _places(holder: Any) -> Iterator[tuple[Callable[[Any], None], Any]]:
    """For each place in the holder, how to store there and what is there now."""
    kind = type(holder)
    if issubclass(kind, (list, deque)):
        for index in reversed(range(len(holder))):
            yield partial(holder.__setitem__, index), holder[index]
    elif issubclass(kind, dict):
        yield from _entries(holder, list(islice(reversed(holder), MOST_ITEMS)))
    elif kind is FunctionType:
        yield from _entries(holder.__globals__, _global_names(holder.__code__) or ())
    elif kind is CellType:
        if gc.get_referents(holder):
            yield partial(setattr, holder, "cell_contents"), holder.cell_contents
    elif not issubclass(kind, type) and not hasattr(kind, "_reaches"):
        if kind.__dictoffset__:
            yield from _entries(vars(holder), list(vars(holder)))
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if type(slot) is MemberDescriptorType:
                    yield partial(slot.__set__, holder), getattr(holder, name, None)


def _entries(space: dict[Any, Any], keys: Iterable[Any]) -> Iterator[tuple[Callable[[Any], None], Any]]:
    return ((partial(dict.__setitem__, space, key), dict.get(space, key)) for key in keys)


def why_untraceable(function: Any) -> str:
    """What the function, or a helper that it names, does that would tell a stand-in from an array; or ''."""
    queue: list[Any] = [function]
    seen = set()
    while queue:
        value: Any = queue.pop()
        value = value.__func__ if type(value) is MethodType else value
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is CellType or type(value) is partial:
            queue += gc.get_referents(value)
        elif hasattr(type(value), "_reaches"):
            queue += value._reaches()
        elif type(value) is FunctionType and not _is_trusted(value.__globals__.get("__name__")):
            if found := next(_discerning(value.__code__), None):
                return f"{value.__qualname__} uses `{found}`, which needs the arrays themselves"
            queue += _held_by(value)
    return ""


def _discerning(code: CodeType) -> Iterator[str]:
    for each in _nested(code):
        yield from (name for name in each.co_names if name in DISCERNING_NAMES)
        if DRAWS.intersection(each.co_names) and any(
            type(names) is tuple and "out" in names for names in each.co_consts
        ):
            yield "out="
        for before, step in pairwise(dis.get_instructions(each)):
            if step.opname == "LOAD_GLOBAL" and step.argval in DISCERNING_BUILTINS:
                yield step.argval
            elif step.opname == "IS_OP" and before.opname != "LOAD_CONST":
                yield "is"


def is_bare_arithmetic(function: Any) -> bool:
    """Whether the function has neither a call nor a power. Every rule needs one, so tracing it would gain nothing."""
    if type(function) is not FunctionType:
        return False
    steps = dis.get_instructions(function.__code__)
    return not any(step.opname.startswith("CALL") or step.argrepr in ("**", "**=") for step in steps)
