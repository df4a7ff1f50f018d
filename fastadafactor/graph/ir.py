"""The graph: typed nodes in the order in which they run. No node changes an array."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from .._native.replay import is_c_order


class Declined(Exception):
    """Says why a function, or a formula in it, is left to NumPy."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Declined(otherwise)


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    c_order: bool  # if so, strides shrink from the first axis to the last, and results are C-contiguous
    kind: type  # np.ndarray, or the class of a scalar

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def type_of(value: Any) -> Type:
    if type(value) is np.ndarray:
        return Type(value.shape, value.dtype, is_c_order(value), np.ndarray)
    return Type((), np.dtype(type(value)), True, type(value))


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    function: Any = None  # of the operands' values
    options: dict[str, Any] = field(default_factory=dict)
    is_view: bool = False  # the result may share the first operand's memory


INPUT = Op("input")


class Node(NamedTuple):
    op: Op
    operands: tuple[int, ...]  # positions of earlier nodes
    type: Type | None  # None for what is neither an array nor a number


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    inputs: Sequence[Any]  # the values of the input nodes, in their order: arrays and scalars
    names: Sequence[str | None] = ()  # of the inputs

    def type(self, index: int) -> Type:
        return cast(Type, self.nodes[index].type)

    def __str__(self) -> str:
        """One line a node. Scalar inputs appear as their current values."""
        lines: list[str] = []
        labels: list[str] = []
        inputs = iter(zip(self.inputs, self.names, strict=True))
        for op, operands, type in self.nodes:
            value, name = next(inputs) if op is INPUT else (0, None)
            if op is INPUT and type and not type.shape:
                labels.append(f"{value:.6g}" if isinstance(value, float) else str(value))
                continue
            labels.append(name or f"%{len(lines)}")
            arguments = [labels[index] for index in operands]
            arguments += [f"{key}={option}" for key, option in op.options.items() if option is not None]
            lines.append(f"{labels[-1]}{f': {type}' if type else ''} = {op.name}({', '.join(arguments)})")
        return "\n".join([*lines, f"return {', '.join(labels[index] for index in self.outputs)}"])


class Rewrite:
    """Builds a new graph while a pass walks the old one in order."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.moved: dict[int, int] = {}  # where later users find each old node's value

    def add(self, op: Op, operands: Sequence[int], type: Type | None) -> int:
        self.nodes.append(Node(op, tuple(operands), type))
        return len(self.nodes) - 1

    def copy(self, index: int) -> None:
        node = self.graph.nodes[index]
        self.moved[index] = self.add(node.op, [self.moved[operand] for operand in node.operands], node.type)

    def finish(self) -> Graph:
        outputs = tuple(self.moved[index] for index in self.graph.outputs)
        return Graph(tuple(self.nodes), outputs, self.graph.inputs, self.graph.names)


def without_dead_nodes(graph: Graph) -> Graph:
    live = set(graph.outputs)
    for index in reversed(range(len(graph.nodes))):
        if index in live:
            live.update(graph.nodes[index].operands)
    rewrite = Rewrite(graph)
    for index, node in enumerate(graph.nodes):
        if index in live or node.op is INPUT:
            rewrite.copy(index)
    return rewrite.finish()
