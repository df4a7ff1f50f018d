"""What one trace leaves: the reads that a call must repeat, and the program that then replaces the function."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from .. import ops
from .._native import replay
from .executor import Program
from .ir import INPUT, Declined, Graph, Op, require
from .passes import Fusion, apply_fusions, find_fusions, fired_rules, raise_reduction_precision
from .reads import Value
from .tracer import Tracer

MOST_IDLE_READS = 256  # that are repeated only to learn that the function runs as it is
MOST_HELD = 8  # times its largest array, in updates that wait for the end of a call
THREADED_COPY = 1 << 17  # elements from which a copy is worth waking the threads for
PASSIVE = product(("warn", "ignore"), repeat=3)  # NumPy's default comes first
PASSIVE_MODES = [{"divide": a, "over": b, "under": "ignore", "invalid": c} for a, b, c in PASSIVE]


class Plan:
    """It keeps none of the call's arrays."""

    def __init__(self, tracer: Tracer, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        self.is_fused, self.widens, self.obstacle, self.loss, recorder = False, False, "", "", tracer.recorder
        try:
            graph = recorder.graph([_node(tracer, tracer.run(function, args, kwargs), {})])
        except Exception as error:
            self.obstacle = _reason(error)
        else:
            self.inputs = [each.slot for each in recorder.inputs]
            self.updated = [each.slot for each in recorder.inputs if recorder.is_updated(each)]
            # A step whose result is not used still runs, since it may raise.
            used = {operand for node in graph.nodes for operand in node.operands}.union(graph.outputs)
            unused = [index for index, node in enumerate(graph.nodes) if node.op is not INPUT and index not in used]
            self.graph = replace(graph, outputs=(*graph.outputs, *unused), inputs=())
            self.fusions, self.reasons = find_fusions(self.graph)
            rewritten = raise_reduction_precision(apply_fusions(self.graph, self.fusions))
            self.program, rules = Program(rewritten, len(graph.outputs)), fired_rules(rewritten)
            self.widens = "RaiseReductionPrecision" in rules  # then NumPy is less exact, however fast
            self.loss = _loss(graph, self.fusions) if rules and not self.widens else ""
            self.is_fused = bool(rules) and not self.loss
        self.slots, self.reads = tracer.reads.slots, tracer.reads.steps[: None if self.is_fused else MOST_IDLE_READS]

    def match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """The values of the slots, if a trace of this call would give this plan."""
        return replay.run(self.reads, self.slots, args, kwargs)

    def compute(self, values: list[Any]) -> list[Any]:
        """The result, then the new elements of the updated arrays. It changes nothing."""
        require(np.geterr() in PASSIVE_MODES, "np.errstate asks about errors that a kernel does not report")
        is_apart = not self.updated or replay.may_update(values, self.inputs, self.updated)
        require(is_apart, "an array that it updates is read-only, or may overlap another")
        return self.program.run([values[slot] for slot in self.inputs])

    def finish(self, values: list[Any], result: Any, *updates: Any) -> Any:
        for slot, update in zip(self.updated, updates, strict=True):
            if update.size >= THREADED_COPY and update.dtype == np.float32 and values[slot].flags.carray:
                ops.dynamic_assign(values[slot], update)
            else:
                values[slot][...] = update
        return result

    def explain(self, tracer: Tracer, values: list[Any]) -> str:
        try:
            require(not self.obstacle, self.obstacle)
            if self.is_fused:
                self.compute(values)
        except Exception as error:
            return f"Rules: none\nNote: the function runs as it is, since {_reason(error)}"
        graph = replace(self.graph, inputs=[each.real for each in tracer.recorder.inputs])
        graph = raise_reduction_precision(apply_fusions(graph, [each for each in self.fusions if not each.declined]))
        reasons = dict.fromkeys([*self.reasons, *(each.declined for each in self.fusions if each.declined)])
        notes = "".join(f"\nNote: a formula like a kernel's runs on NumPy, since {reason}" for reason in reasons)
        notes += self.loss and f"\nNote: the function is faster as it is, and runs so, since {self.loss}"
        return f"{graph}\n\nRules: {', '.join(fired_rules(graph)) or 'none'}{notes}"


def _loss(graph: Graph, fusions: list[Fusion]) -> str:
    """Why the kernels would not pay, if so. The graph's outputs after the first are its updates."""
    sizes = [math.prod(node.type.shape) if node.type else 0 for node in graph.nodes]
    if all(sizes[fusion.results[0]] < fusion.rule.least for fusion in fusions):
        return "its arrays are small"
    is_hoarding = sum(sizes[index] for index in graph.outputs[1:]) > MOST_HELD * max(sizes)
    return "it would hold copies of many updated arrays; fuse the step of one parameter" if is_hoarding else ""


def _node(tracer: Tracer, result: Any, built: dict[int, tuple[int, Any]]) -> int:
    """The node that gives a function's result. `built` has its containers so far, which it keeps alive, by id."""
    kind, recorder = type(result), tracer.recorder
    if kind in (tuple, list, dict):
        if id(result) not in built:
            items = tuple(_node(tracer, each, built) for each in (result.items() if kind is dict else result))
            built[id(result)] = recorder.add(Op(kind.__name__, lambda *items: kind(items)), items), result
        return built[id(result)][0]
    if (value := tracer.value(result)).slot < 0:
        return recorder.claim(value).node
    recorder.inputs.append(Value(None, value.slot, value.name, recorder.add(INPUT, ())))  # the object itself
    return recorder.inputs[-1].node


def _reason(error: Exception) -> str:
    return str(error) if type(error) is Declined else f"it met {error!r}"
