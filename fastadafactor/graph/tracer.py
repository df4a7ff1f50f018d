"""Records operations on stand-ins, and computes them when a value is needed.

A result may be put off only while nobody could tell. So everything pending is computed before NumPy runs anything that
is not recorded; an array that can change unseen is copied when it is read; and an update in place waits only if its
array has no other name.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import ops
from .ir import INPUT, NUMBER_TYPES, VALUE_BASED_CASTING, Op, Type, array_type, type_of
from .lazy import Memory, Traced, TracedArray, TracedScalar
from .operations import in_place, is_elementwise_ufunc, result_type
from .reach import is_inert

Record = tuple[Op, tuple[int, ...], Type]
Evaluate = Callable[[tuple[Record, ...], tuple[int, ...], list[Any]], list[Any]]

# Rather than copy a captured array larger than this, compute its use at once.
LARGEST_CAPTURE = 1 << 18
# Pending work is computed when it grows past these.
MOST_NODES = 1 << 16
MOST_CAPTURED_BYTES = 1 << 23
PASSIVE_ERROR_MODES = frozenset(["warn", "ignore"])
LARGEST_INT = 1 << 63  # a larger one may fail to convert
NUMBER_NODES = {kind: (INPUT, (), type) for kind, type in NUMBER_TYPES.items()}

# Changes with np.errstate. NumPy 2's context variable is read in a tenth of the time that np.geterr takes.
error_stamp = getattr(getattr(sys.modules.get("numpy._core.umath"), "_extobj_contextvar", None), "get", np.geterr)


class Tracer:
    """One call of a traced function."""

    def __init__(self, evaluate: Evaluate, notes: list[str] | None = None) -> None:
        self.evaluate, self.notes = evaluate, notes
        self.lock = threading.RLock()  # the function may hand stand-ins to other threads
        self.open = True
        self.errors: Any = None  # the np.errstate of everything pending
        self.stamp: Any = None
        self.recording = False
        self.failure: BaseException | None = None
        self.settled: list[weakref.ref[Traced]] = []
        self._clear()

    def _clear(self) -> None:
        self.nodes: list[Record] = []
        self.known: dict[Record, int] = {}
        self.inputs: list[Any] = []
        self.involved: list[weakref.ref[Traced]] = []
        self.copies: dict[int, tuple[Any, Any, int]] = {}
        self.captured_bytes = 0

    def note(self, text: str) -> None:
        if self.notes is not None:
            self.notes.append(text)

    def stand_in(self, array: Any, type: Type) -> TracedArray:
        traced = TracedArray(self, type, array, -1)
        self.settled.append(weakref.ref(traced))
        return traced

    def record(self, op: Op, operands: Sequence[Any]) -> Traced | None:
        """A stand-in for the result, or None if NumPy must run the operation now."""
        with self.lock:
            node = self._node(op, operands)
            if node is None:
                return None
            result = (TracedArray if node[2].shape else TracedScalar)(self, node[2], None, self._add(node))
            self.involved.append(weakref.ref(result))
            if self.captured_bytes > MOST_CAPTURED_BYTES or result._index > MOST_NODES:
                self.flush()
            return result

    def record_update(self, target: Any, op: Op, operands: Sequence[Any]) -> Traced | None:
        """Records `op(*operands, out=target)` and returns the target, or returns None."""
        with self.lock:
            if not (is_elementwise_ufunc(op) and self._may_wait(target)):
                return None
            node = self._node(op, operands)
            if node is None or node[2].shape != target._type.shape or node[2].dtype != target._type.dtype:
                return None
            if operands[0] is target:
                self.nodes.append((in_place(op), node[1], target._type))
                self._point(target, len(self.nodes) - 1)
            elif node[2] is target._type and node[2].c_order:
                self._point(target, self._add(node))
            else:
                return None
            if self.captured_bytes > MOST_CAPTURED_BYTES or target._index > MOST_NODES:
                self.flush()
            return target

    def record_assignment(self, target: Traced, value: Any) -> bool:
        """Records `target[...] = value`, if the value is a new array that is still pending."""
        with self.lock:
            if not (self._may_wait(target) and type(value) is TracedArray and value._tracer is self):
                return False
            if value._index < 0 or value._type is not target._type or not value._type.c_order:
                return False
            op = self.nodes[value._index][0]
            if op is INPUT or op.pure:
                return False
            self._point(target, value._index)
            return True

    def _may_wait(self, target: Any) -> bool:
        if type(target) is not TracedArray or target._tracer is not self or target._memory is not None:
            return False
        return target._value is None or target._value.flags.writeable

    def _point(self, traced: Traced, index: int) -> None:
        if traced._index < 0:
            self.involved.append(weakref.ref(traced))
        traced._index = index

    def _add(self, node: Record) -> int:
        index = self.known.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def _input(self, value: Any, type: Type) -> int:
        self.inputs.append(value)
        self.nodes.append((INPUT, (), type))
        return len(self.nodes) - 1

    def _node(self, op: Op, operands: Sequence[Any]) -> Record | None:
        if error_stamp() != self.stamp and self.open:
            self._adopt_error_state()
        if not self.recording:
            return None
        indices, types, nodes = [], [], self.nodes
        for operand in operands:
            kind = type(operand)
            if (kind is TracedArray or kind is TracedScalar) and operand._tracer is self:
                index = operand._index
                if index < 0:
                    index = self._read(operand)
            elif (kind is float or (kind is int and abs(operand) < LARGEST_INT)) and not VALUE_BASED_CASTING:
                index = len(nodes)  # `_input`, without the cost of a call
                self.inputs.append(operand)
                nodes.append(NUMBER_NODES[kind])
            elif (index := self._capture(operand, operands)) < 0:
                return None
            indices.append(index)
            types.append(nodes[index][2])
        result = result_type(op, *types)
        return None if result is None else (op, tuple(indices), result)

    def _adopt_error_state(self) -> None:
        self.flush()
        self.stamp, self.errors = error_stamp(), np.geterr()
        self.recording = PASSIVE_ERROR_MODES.issuperset(self.errors.values())
        if not self.recording:
            self.note("np.errstate asks to stop at an error, so each operation ran at once")

    def _read(self, traced: Traced) -> int:
        if traced._memory is not None and traced._memory.exposed:
            return self._copy(traced._value)
        traced._index = self._input(traced._value, traced._type)
        self.involved.append(weakref.ref(traced))
        return traced._index

    def _capture(self, value: Any, operands: Sequence[Any]) -> int:
        """The input node for an operand that is no stand-in, or -1. Each use of a scalar is an input of its own."""
        kind = type(value)
        if kind is np.ndarray and value.ndim == 0:
            kind = type(value := value[()]) if value.dtype.kind in "fiub" else kind
        is_number = kind is float or (kind in NUMBER_TYPES and abs(value) < LARGEST_INT)
        if is_number or (issubclass(kind, np.generic) and is_real(value.dtype)):
            if VALUE_BASED_CASTING:
                return self._input(value, NUMBER_TYPES[float]) if _leaves_dtype(value, operands) else -1
            return self._input(value, NUMBER_TYPES[kind] if is_number else array_type((), value.dtype, True))
        if kind is not np.ndarray or not is_real(value.dtype):
            return -1
        if value.nbytes > LARGEST_CAPTURE:
            self.note("a large array that is not an argument was used, so pending work was computed at once")
            self.captured_bytes += MOST_CAPTURED_BYTES + 1
            return self._input(value, type_of(value))
        self.captured_bytes += value.nbytes
        return self._copy(value)

    def _copy(self, array: Any) -> int:
        _, copy, index = self.copies.get(id(array), (None, None, -1))
        if copy is None or not _same_bits(array, copy):
            if copy is not None:
                self.captured_bytes += array.nbytes
            copy = array.copy("K")
            index = self._input(copy, type_of(copy))
            self.copies[id(array)] = array, copy, index
        return index

    def detach(self) -> tuple[list[Traced], tuple[int, ...]]:
        """Ends the graph. Returns the stand-ins that are still in use and await a value, and their nodes."""
        waiting, outputs = [], []
        for ref in self.involved:
            if (traced := ref()) is not None:
                if self.nodes[traced._index][0] is not INPUT:
                    waiting.append(traced)
                    outputs.append(traced._index)
                traced._index = -1
        return waiting, tuple(outputs)

    def flush(self) -> None:
        with self.lock:
            if not self.nodes:
                return
            nodes, inputs = tuple(self.nodes), self.inputs
            waiting, outputs = self.detach()
            self._clear()
            if not waiting:
                return
            try:
                if error_stamp() == self.stamp:
                    values = self.evaluate(nodes, outputs, inputs)
                else:
                    with np.errstate(**self.errors):
                        values = self.evaluate(nodes, outputs, inputs)
            except BaseException as error:
                self.failure = error
                for traced in waiting:
                    traced._tracer = Failed(error)  # type: ignore[assignment]
                raise
            self._deliver(waiting, values)

    def _deliver(self, waiting: list[Traced], values: list[Any]) -> None:
        taken = set()
        for traced, value in zip(waiting, values, strict=True):
            if traced._value is None:
                # Equal formulas share a node, but each must have an array of its own.
                traced._value = value.copy("K") if id(value) in taken else value
                taken.add(id(value))
                self.settled.append(weakref.ref(traced))
            elif traced._value is not value:
                _assign(traced._value, value)

    def close(self) -> None:
        """Stand-ins that outlive the call hand everything to NumPy."""
        with self.lock:
            self.open = self.recording = False
            self.flush()

    def value(self, traced: Traced) -> Any:
        self.flush()
        return traced._value

    def expose(self, traced: Traced, reason: str) -> Any:
        self.note(f"{reason}: what is done with it runs on NumPy")
        value = self.value(traced)
        _share(traced).exposed = True
        return value

    def on_numpy(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function` on the real values, and traces on from its result."""
        self.note(f"{name.strip('_')} ran on NumPy")
        self.flush()
        operands: list[Traced] = []
        others: list[Any] = []

        def real(value: Any) -> Any:
            kind = type(value)
            if kind is TracedArray or kind is TracedScalar:
                if value._tracer is not self:
                    return real(value._tracer.expose(value, "use in another traced call"))
                operands.append(value)
                return value._value
            if kind is tuple or kind is list:
                return kind(map(real, value))
            if not is_inert(value):
                others.append(value)
            return value

        args, kwargs = real(args), {key: real(value) for key, value in kwargs.items()}
        foreign = any(type(other) is not np.ndarray or other.dtype.hasobject for other in others)
        if foreign:  # it may keep what it is given
            for traced in operands:
                _share(traced).exposed = True
        result = function(*args, **kwargs)
        for traced in operands:
            traced._type = type_of(traced._value)
        if foreign or not self.open:
            return self._same_stand_in(result, operands)
        return self._adopt(result, operands, others, Memory(False))

    def _same_stand_in(self, result: Any, operands: list[Traced]) -> Any:
        return next((traced for traced in operands if result is traced._value and self.open), result)

    def _adopt(self, result: Any, operands: list[Traced], others: list[Any], new_memory: Memory) -> Any:
        """Puts stand-ins in place of the arrays in a result. Where it cannot, whatever they view is exposed."""
        kind = type(result)
        if is_inert(result) or (kind is list and result and type(result[0]) is float):
            return result
        if kind is tuple or kind is list:
            return kind([self._adopt(item, operands, others, new_memory) for item in result])
        if (same := self._same_stand_in(result, operands)) is not result:
            return same
        is_array = kind is np.ndarray and not result.dtype.hasobject
        viewed = {_share(traced) for traced in operands if not is_array or _may_view(result, traced._value)}
        if is_array and not viewed and result.base is not None:
            viewed = {new_memory}
        is_traceable = is_array and result.ndim > 0 and type_of(result).traceable
        if not is_traceable or len(viewed) > 1 or any(_may_view(result, other) for other in others):
            for memory in viewed:
                memory.exposed = True
            return result
        adopted = self.stand_in(result, type_of(result))
        adopted._memory = viewed.pop() if viewed else None
        return adopted


class Failed:
    """The tracer of a stand-in whose computation raised."""

    open = False

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError("this array has no value, as computing it raised an error in fa.fuse") from self.error


def is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fiub" or dtype.type.__name__ == "bfloat16"


def owner_of(array: Any) -> Any:
    while issubclass(type(array.base), np.ndarray):
        array = array.base
    return array


def _may_view(array: Any, other: Any) -> bool:
    return np.may_share_memory(owner_of(array), owner_of(other))


def _share(traced: Traced) -> Memory:
    if traced._memory is None:
        traced._memory = Memory(False)
    return traced._memory


def _assign(target: Any, value: Any) -> None:
    if target.nbytes > LARGEST_CAPTURE and target.dtype == np.float32 and target.flags.carray:
        ops.dynamic_assign(target, value)  # on all threads
    else:
        target[...] = value


def _same_bits(array: Any, copy: Any) -> bool:
    if array.shape != copy.shape or array.dtype != copy.dtype:
        return False
    if array.nbytes <= LARGEST_CAPTURE:
        return array.tobytes() == copy.tobytes()
    return np.array_equal(array.view(f"u{array.itemsize}"), copy.view(f"u{array.itemsize}"))


def _leaves_dtype(scalar: Any, operands: Sequence[Any]) -> bool:
    """Under NumPy 1, whether a scalar's value fits the dtype of the arrays beside it."""
    arrays = [operand for operand in operands if type(operand) is TracedArray]
    return bool(arrays) and all((np.ones(1, array.dtype) * scalar).dtype == array.dtype for array in arrays)
