"""The rewrites: formulas become kernels, and 16-bit sums accumulate wide."""

from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from .. import ops
from .._native.replay import symbol_values
from .executor import Program
from .ir import INPUT, Declined, Graph, Op, Rewrite, Type, require, without_dead_nodes
from .matcher import Match, Matcher
from .rules import RULES, Rule

FLOAT32 = np.dtype(np.float32)
WIDE_REDUCTIONS = {"sum": ops.reduce_sum, "mean": ops.reduce_mean}
RULES_BY_OP = {rule.name: rule.name for rule in RULES}
RULES_BY_OP |= {f"reduce_{name}": "RaiseReductionPrecision" for name in WIDE_REDUCTIONS}


class Fusion:
    """A matched formula, called with the values of its operands. If the kernel declines them, NumPy runs it."""

    def __init__(self, matcher: Matcher, rule: Rule, match: Match) -> None:
        graph = matcher.graph
        self.rule, self.match, self.kernel = rule, match, rule.prepare(graph, match)
        self.covered = sorted(match.covered)
        leaves = [*match.symbols.values(), *(pair[0] for pair in match.constants), *(pair[1] for pair in match.equal)]
        self.operands = sorted(set(leaves))
        require(all(graph.type(index).c_order for index in self.operands), "an array is transposed or broadcast")
        require(match.covered.isdisjoint(self.operands), "it takes one of its own steps as an operand")
        self.scalars = [index for index in self.operands if graph.type(index).shape == ()]
        self.results = [match.names[name] for name in rule.results.split()]
        early = (user for step in self.covered for user in matcher.users[step] if user < self.covered[-1])
        require(not any(graph.nodes[user].op.is_view for user in early), "a step is viewed before the formula ends")
        self.declined = ""  # why the last call ran on NumPy

        alone = Rewrite(Graph(graph.nodes, tuple(self.results), ()))
        for index in self.operands:
            alone.moved[index] = alone.add(INPUT, (), graph.type(index))
        for index in self.covered:
            alone.copy(index)
        self.as_written = Program(raise_reduction_precision(alone.finish()))

    def __call__(self, *operands: Any) -> Any:
        given = symbol_values(operands, self.operands, self.scalars, self.match)
        try:
            require(type(given) is dict, given)
            return self.kernel(**given)
        except Declined as reason:
            self.declined = str(reason)
        return self.as_written.run(list(operands))


def find_fusions(graph: Graph) -> tuple[list[Fusion], list[str]]:
    """The formulas that go to kernels, and why others do not. Two may share steps, but not a final result."""
    matcher, fusions, reasons = Matcher(graph), [], []
    covered: set[int] = set()
    roots: set[int] = set()
    for rule in RULES:
        # Backwards, so that a formula is found before the shorter ones inside it.
        for index in reversed(range(len(graph.nodes))):
            for match in matcher.matches(rule.roots, index, Match()) if index not in covered else ():
                if not (covered.isdisjoint(match.roots) and roots.isdisjoint(match.covered)):
                    continue
                try:
                    fusions.append(Fusion(matcher, rule, match))
                except Declined as reason:
                    reasons.append(str(reason))
                    continue
                covered |= match.covered
                roots.update(match.roots)
                break
    return fusions, reasons


def apply_fusions(graph: Graph, fusions: Iterable[Fusion]) -> Graph:
    """Puts each kernel after its formula's last step. Only later nodes use its results, so no cycle can form."""
    ending_at = {fusion.covered[-1]: fusion for fusion in fusions}
    rewrite = Rewrite(graph)
    for index in range(len(graph.nodes)):
        rewrite.copy(index)
        if fusion := ending_at.get(index):
            operands = [rewrite.moved[operand] for operand in fusion.operands]
            kernel = rewrite.add(Op(fusion.rule.name, fusion), operands, None)
            for position, result in enumerate(fusion.results):
                pick = Op("result", itemgetter(position), {"index": position})
                rewrite.moved[result] = rewrite.add(pick, [kernel], graph.type(result))
            # Steps that are also used elsewhere start from the kernel's results.
            for step in fusion.covered:
                if step not in fusion.results:
                    rewrite.copy(step)
    return without_dead_nodes(rewrite.finish())


def fuse_patterns(graph: Graph) -> Graph:
    """Replaces LAMB, Adam, LayerNorm and GELU formulas with their kernels."""
    return apply_fusions(graph, find_fusions(graph)[0])


def raise_reduction_precision(graph: Graph) -> Graph:
    """Sums and means of 16-bit arrays give float32. A cast to float32 takes that; other users get it cast back."""
    rewrite = Rewrite(graph)
    wide: dict[int, int] = {}
    taken: set[int] = set()  # two casts must not give one array
    for index, (op, operands, type) in enumerate(graph.nodes):
        if type and op.name == "astype" and type.dtype == FLOAT32 and operands[0] in wide:
            total = wide[operands[0]]
        elif type and op.name in WIDE_REDUCTIONS and _is_raised(graph.type(operands[0]).dtype, type.dtype):
            # Only NumPy's own sum keeps the layout of a transposed operand.
            function = WIDE_REDUCTIONS[op.name] if type.c_order else getattr(np, op.name)
            options: dict[str, Any] = op.options | {"dtype": FLOAT32}
            raised = Op(f"reduce_{op.name}", partial(function, **options), options)
            wide_type = Type(type.shape, FLOAT32, type.c_order, np.ndarray if type.shape else np.float32)
            total = wide[index] = rewrite.add(raised, [rewrite.moved[operands[0]]], wide_type)
        else:
            rewrite.copy(index)
            continue
        if rewrite.nodes[total].type != type or total in taken:
            cast = partial(np.array, dtype=type.dtype) if type.kind is np.ndarray else type.kind
            total = rewrite.add(Op("astype", cast), [total], type)
        taken.add(total)
        rewrite.moved[index] = total
    return without_dead_nodes(rewrite.finish())


def _is_raised(source: np.dtype[Any], result: np.dtype[Any]) -> bool:
    return source.name in ("float16", "bfloat16") and result in (source, FLOAT32)


def fired_rules(graph: Graph) -> list[str]:
    """The rules whose work a rewritten graph shows."""
    return list(dict.fromkeys(RULES_BY_OP[op.name] for op, _, _ in graph.nodes if op.name in RULES_BY_OP))
