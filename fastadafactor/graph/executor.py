"""Runs a graph, freeing or reusing each array after its last use."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._native import recycling
from .ir import INPUT, Graph, without_dead_nodes
from .operations import is_elementwise_ufunc

REUSED_ELEMENTS = 1 << 14  # a smaller array is as quickly allocated


class Program:
    """A graph's steps, without the values of its inputs."""

    def __init__(self, graph: Graph) -> None:
        graph = without_dead_nodes(graph)
        last_use = {operand: index for index, node in enumerate(graph.nodes) for operand in node.operands}
        last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))
        self.size, self.outputs = len(graph.nodes), graph.outputs
        self.inputs = [index for index, node in enumerate(graph.nodes) if node.op is INPUT]
        self.is_large = any(type and math.prod(type.shape) >= REUSED_ELEMENTS for _, _, type in graph.nodes)
        self.steps = []
        for index, node in enumerate(graph.nodes):
            if node.op is not INPUT:
                dying = [operand for operand in dict.fromkeys(node.operands) if last_use[operand] == index]
                self.steps.append((index, _step(graph, index, dying), node.operands, dying))

    def run(self, inputs: list[Any]) -> list[Any]:
        """Empties `inputs`, so that they too can be freed early."""
        return recycling.call(self._run, inputs) if self.is_large else self._run(inputs)

    def _run(self, inputs: list[Any]) -> list[Any]:
        values: list[Any] = [None] * self.size
        for index in reversed(self.inputs):
            values[index] = inputs.pop()
        for index, function, operands, dying in self.steps:
            values[index] = function(*map(values.__getitem__, operands))
            for operand in dying:
                values[operand] = None
        return [values[index] for index in self.outputs]


def _step(graph: Graph, index: int, dying: list[int]) -> Callable[..., Any]:
    op, operands, type = graph.nodes[index]
    function = op.function
    if op.pure and operands[0] not in dying:
        return lambda *values: function(*values, out=np.empty_like(values[0]))
    if op.pure:
        return _into(function, 0)
    if type and type.c_order and is_elementwise_ufunc(op) and math.prod(type.shape) >= REUSED_ELEMENTS:
        for operand in dying:
            source = graph.nodes[operand]
            if source.type is type and source.op is not INPUT and not source.op.pure:
                return _into(function, operands.index(operand))
    return function


def _into(ufunc: np.ufunc, position: int) -> Callable[..., Any]:
    return lambda *values: ufunc(*values, out=values[position])


def execute(graph: Graph) -> list[Any]:
    """The values of the graph's outputs. Its inputs are left as they are."""
    updates = any(node.op.pure for node in graph.nodes)
    return Program(graph).run([copy.copy(value) if updates else value for value in graph.inputs])
