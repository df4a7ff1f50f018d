"""Builds the graph of a traced function. An update in place only points its array at a new node."""

from types import NoneType
from typing import Any

import numpy as np

from .ir import INPUT, Graph, Node, Op, Type, require, type_of
from .operations import result_type, sample
from .reads import Value, is_real

COPY = Op("copy", np.copy)


class Recorder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Value] = []
        self._known: dict[object, int] = {}
        self._owners: dict[int, Value] = {}

    def add(self, op: Op, operands: tuple[int, ...], result: Type | None = None) -> int:
        if result and result.kind is not NoneType:
            require(is_real(result.dtype) and 0 not in result.shape, f"it computes with {result}")
        self.nodes.append(Node(op, operands, result))
        return len(self.nodes) - 1

    def node(self, value: Value) -> int:
        """An operand that is not in the graph yet becomes an input."""
        if value.node < 0:
            is_number = value.holds(int, float, bool, NoneType)
            require(is_number or value.is_array, f"it computes with {value}, of type {type(value.real).__name__}")
            value.node = self.add(INPUT, (), type_of(value.real))
            self.inputs.append(value)
        return value.node

    def type(self, value: Value) -> Any:
        return self.nodes[self.node(value)].type

    def record(self, op: Op, *operands: Value) -> Value:
        types = [self.type(each) for each in operands]
        pairs = zip(operands, types, strict=True)
        samples = [each.real if each.slot >= 0 and not type.shape else sample(type, op.is_view) for each, type in pairs]
        with np.errstate(all="ignore"):
            tried = op.function(*samples)
        if tried is samples[0] and op.name in ("astype", "squeeze"):  # given nothing to do, they return their operand
            return operands[0]
        if op.is_view:
            require(not self.is_updated(operands[0]), f"it takes a view of {operands[0]}, which it updates")
            self.claim(operands[0]).is_shared = True
        result, indices = result_type(op, types, tried), tuple(each.node for each in operands)
        key = op.name, op.function is np.power, repr(op.options), indices, result  # `**` has shortcuts of its own
        if key not in self._known:
            self._known[key] = self.add(op, indices, result)
        return Value(node=self._known[key], is_shared=op.is_view)

    def claim(self, value: Value) -> Value:
        """Equal formulas share a node, but an array that is viewed or returned needs memory of its own."""
        op, operands, result = self.nodes[self.node(value)]
        if self._owners.setdefault(value.node, value) is not value and self.type(value).kind is np.ndarray:
            value.node = self.add(op, operands, result) if op.is_view else self.add(COPY, (value.node,), result)
        return value

    def update(self, target: Value, value: Value) -> Value:
        """Records `target[...] = value`."""
        wanted, given = self.type(target), self.type(value)
        require(not target.is_shared, f"it updates {target}, which is a view or has one")
        require(wanted.shape and wanted.c_order, f"it updates {target}, which is transposed or has no axes")
        require(given == wanted, f"it updates {target} with another dtype, shape or layout")
        is_borrowed = self.nodes[value.node].op is INPUT or value.is_shared
        target.node = (self.record(COPY, value) if is_borrowed else value).node
        return target

    def is_updated(self, value: Value) -> bool:
        return value.slot >= 0 and self.nodes[value.node].op is not INPUT

    def graph(self, results: list[int]) -> Graph:
        """Its outputs are the results, then the new elements of the inputs that are updated."""
        outputs = (*results, *(each.node for each in self.inputs if self.is_updated(each)))
        inputs, names = [each.real for each in self.inputs], [each.name for each in self.inputs]
        return Graph(tuple(self.nodes), outputs, inputs, names)
