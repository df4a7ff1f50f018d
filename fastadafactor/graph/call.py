"""One traced call: stand-ins go in for the arguments, and real arrays come out wherever they ended up."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .ir import type_of
from .lazy import Memory, TracedArray, TracedScalar
from .reach import is_inert, reachable_arrays, replace_reachable
from .tracer import Tracer, owner_of

# Looking at one object takes as long as copying this many bytes.
BYTES_PER_OBJECT = 2048
LEAST_OBJECTS = 48


class Call:
    def __init__(
        self, tracer: Tracer, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.tracer, self.function = tracer, function
        self.arguments: dict[int, TracedArray] = {}
        self.roots: list[Any] = [function]  # all else that the function is given
        self.nested = False
        self.args = list(map(self._stand_in, args))
        self.kwargs = {key: self._stand_in(value) for key, value in kwargs.items()} if kwargs else kwargs
        if self.arguments and not self.nested:
            self._find_aliases()

    def _stand_in(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            if (known := self.arguments.get(id(value))) is not None:
                return known
            array_type = type_of(value)
            if array_type.traceable and array_type.shape:
                self.arguments[id(value)] = traced = self.tracer.stand_in(value, array_type)
                return traced
        elif kind is float or is_inert(value):
            return value
        elif kind is TracedArray or kind is TracedScalar:
            if not value._tracer.open:
                return self._stand_in(value._tracer.value(value))
            self.nested = True
        elif is_plain_tuple(value):
            return map_tuple(self._stand_in, value)
        if self.tracer.notes is not None and (what := _holds_arrays(value)):
            self.tracer.note(f"an argument is {what}, so what is done with it alone runs on NumPy")
        self.roots.append(value)
        return value

    def _find_aliases(self) -> None:
        groups: dict[int, list[TracedArray]] = {}
        owners, size = [], 0
        for traced in self.arguments.values():
            owner = traced._value
            size += owner.nbytes
            if owner.base is not None:
                owner = owner_of(owner)
            if id(owner) not in groups:
                owners.append(owner)
            groups.setdefault(id(owner), []).append(traced)
        others = reachable_arrays(self.roots, LEAST_OBJECTS + size // BYTES_PER_OBJECT)
        borrowed = [owner for owner in owners if owner.base is not None]
        if others == [] and not borrowed and len(groups) == len(self.arguments):
            return
        for owner in owners:
            # Borrowed memory, such as a file's or a tensor's, may have several owners.
            peers = [peer for peer in (borrowed if owner.base is None else owners) if peer is not owner]
            exposed = others is None or any(np.may_share_memory(owner, owner_of(other)) for other in others + peers)
            if exposed:
                self.tracer.note("an argument may be within the function's reach by another name, so it was copied")
            if exposed or len(groups[id(owner)]) > 1:
                memory = Memory(exposed)
                for traced in groups[id(owner)]:
                    traced._memory = memory

    def run(self) -> Any:
        result = None
        try:
            result = self.function(*self.args, **self.kwargs)
        except TypeError as error:
            if "Traced" in str(error):
                error.add_note("fa.fuse passes stand-ins for arrays. Use np.asarray(x) where code needs a real one.")
            raise
        finally:
            self.tracer.close()
            result = self._real(result)
            del self.args, self.kwargs, self.arguments
            if not self._all_replaced():
                budget = 1024 + 16 * len(self.tracer.settled)
                replace_reachable([result, *self.roots], self._real, self._all_replaced, budget)
        if self.tracer.failure:
            raise RuntimeError(
                "the function went on after an error that left its arrays with no value"
            ) from self.tracer.failure
        return result

    def _real(self, value: Any) -> Any:
        kind = type(value)
        if kind is TracedArray or kind is TracedScalar:
            return value._value if value._tracer is self.tracer else value
        return map_tuple(self._real, value) if is_plain_tuple(value) else value

    def _all_replaced(self) -> bool:
        settled = self.tracer.settled
        while settled and settled[-1]() is None:
            settled.pop()
        return not settled


def _holds_arrays(value: Any) -> str:
    """A description of an argument that is or holds an array, or ''."""
    if isinstance(value, np.ndarray):
        return f"a {type(value).__name__} of {value.dtype} with shape {value.shape}"
    return f"a {type(value).__name__}" if reachable_arrays([value], LEAST_OBJECTS) != [] else ""


def is_plain_tuple(value: Any) -> bool:
    kind = type(value)
    return kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make") and not hasattr(value, "__dict__"))


def map_tuple(function: Callable[[Any], Any], value: Any) -> Any:
    """The same tuple if no item changes."""
    items = list(map(function, value))
    if not any(map(operator.is_not, items, value)):
        return value
    return tuple(items) if type(value) is tuple else value._make(items)
