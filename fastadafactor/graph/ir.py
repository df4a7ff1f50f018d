"""The graph: typed nodes in the order in which they run. Types and ops are interned, and compare by identity."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

NUMBERS = (float, int, bool)
# NumPy 1 picks a result's dtype by the values of scalars.
VALUE_BASED_CASTING = np.__version__.startswith("1.")


@dataclass(frozen=True, eq=False)
class Type:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    c_order: bool  # strides shrink from the first axis to the last, so results are C-contiguous
    number: type | None  # for a Python number, which takes the dtype of the array beside it
    traceable: bool

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@lru_cache(4096)
def array_type(shape: tuple[int, ...], dtype: np.dtype[Any], c_order: bool) -> Type:
    # Only floats never raise on a value. A float64 scalar is also a Python float, which no stand-in can be.
    floating = dtype.name in ("float32", "float16", "bfloat16") or (dtype.name == "float64" and shape != ())
    return Type(shape, dtype, c_order, None, floating and dtype.isnative and 0 not in shape)


NUMBER_TYPES = {kind: Type((), np.dtype(kind), True, kind, False) for kind in NUMBERS}


def type_of(array: Any) -> Type:
    if array.flags.c_contiguous:
        return array_type(array.shape, array.dtype, True)
    strides = [abs(stride) for size, stride in zip(array.shape, array.strides, strict=True) if size > 1]
    return array_type(array.shape, array.dtype, strides == sorted(strides, reverse=True))


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    function: Any = None  # of the operands' values
    options: dict[str, Any] = field(default_factory=dict)
    pure: "Op | None" = None  # for an update in place of the first operand: the op that makes a new array instead


INPUT = Op("input")


class Node(NamedTuple):
    op: Op
    operands: tuple[int, ...]  # positions of earlier nodes
    type: Type | None  # None for a kernel's tuple of results


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    inputs: Sequence[Any]  # the values of the input nodes, in their order: arguments, captured arrays and scalars
    names: Sequence[str | None] = ()  # of the inputs that are arguments

    def type(self, index: int) -> Type:
        result = self.nodes[index].type
        assert result is not None
        return result

    def __str__(self) -> str:
        """One line a node. Scalar inputs appear as their current values."""
        lines: list[str] = []
        labels: list[str] = []
        inputs = iter(zip(self.inputs, self.names, strict=True))
        for op, operands, type in self.nodes:
            value, name = next(inputs) if op is INPUT else (0, None)
            if op is INPUT and np.ndim(value) == 0:
                labels.append(f"{value:.6g}" if isinstance(value, float) else str(value))
                continue
            labels.append(name or f"%{len(lines)}")
            arguments = [labels[index] for index in operands]
            arguments += [f"{key}={option}" for key, option in op.options.items() if option is not None]
            arguments += ["in_place=True"] if op.pure else []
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

    def copy(self, index: int, op: Op | None = None) -> None:
        node = self.graph.nodes[index]
        self.moved[index] = self.add(op or node.op, [self.moved[operand] for operand in node.operands], node.type)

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
