"""Runs a graph, freeing each array after its last use."""

from typing import Any

from .ir import INPUT, Declined, Graph


class Program:
    """A graph's steps, without the values of its inputs. Outputs after the first `kept` are computed and dropped."""

    def __init__(self, graph: Graph, kept: int | None = None) -> None:
        self.size, self.outputs = len(graph.nodes), graph.outputs[:kept]
        self.inputs = [index for index, node in enumerate(graph.nodes) if node.op is INPUT]
        last_use = {each: index for index, node in enumerate(graph.nodes) for each in node.operands}
        last_use |= dict.fromkeys(self.outputs, self.size)
        self.steps = []
        for index, (op, operands, type) in enumerate(graph.nodes):
            if op is not INPUT:
                dying = [each for each in operands if last_use[each] == index]
                target = index if index in last_use else -1  # a spare slot
                self.steps.append((target, op.function, operands, type and type.dtype, dying))

    def run(self, inputs: list[Any]) -> list[Any]:
        values: list[Any] = [None] * (self.size + 1)
        for index, value in zip(self.inputs, inputs, strict=True):
            values[index] = value
        for target, function, operands, dtype, dying in self.steps:
            arguments = tuple(map(values.__getitem__, operands))
            for each in dying:  # first, since NumPy reuses the memory of an operand that nothing else holds
                values[each] = None
            values[target] = function(*arguments)
            if dtype is not None and values[target].dtype != dtype:  # as in NumPy 1, or with `**`
                raise Declined("the dtype of a result depends on the value of a scalar")
        return [values[index] for index in self.outputs]


def execute(graph: Graph) -> list[Any]:
    """The values of the graph's outputs. Its inputs are left as they are."""
    return Program(graph).run(list(graph.inputs))
