"""Patterns, written as NumPy formulas on symbols, and the backtracking matcher."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .ir import Graph

COMMUTATIVE = ("add", "multiply")


@dataclass(frozen=True, eq=False)
class Pattern(np.lib.mixins.NDArrayOperatorsMixin):
    kind: str  # an op's name, or one of: array, scalar, constant, either, named
    operands: tuple["Pattern", ...] = ()
    name: str = ""
    value: float = 0
    tolerance: float = 0

    def reduced(self, name: str) -> Any:
        return Pattern(name, (self,))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> "Pattern":
        patterns = (each if isinstance(each, Pattern) else constant(each) for each in operands)
        return Pattern(ufunc.__name__, tuple(patterns))


def symbols(kind: str, names: str) -> list[Any]:
    """An "array" that recurs is the same node. A "scalar" that recurs has equal values."""
    return [Pattern(kind, name=name) for name in names.split()]


def constant(value: float, tolerance: float = 0) -> Any:
    return Pattern("constant", value=value, tolerance=tolerance)


def either(*spellings: Pattern) -> Any:
    return Pattern("either", spellings)


def named(name: str, pattern: Pattern) -> Any:
    return Pattern("named", (pattern,), name)


@dataclass(frozen=True)
class Match:
    """Scalars change from call to call, so what they must be is recorded here and checked on each."""

    symbols: dict[str, int] = field(default_factory=dict)
    names: dict[str, int] = field(default_factory=dict)
    roots: tuple[int, ...] = ()
    covered: frozenset[int] = frozenset()
    constants: tuple[tuple[int, Pattern], ...] = ()
    equal: tuple[tuple[int, int], ...] = ()


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.users: list[list[int]] = [[] for _ in graph.nodes]
        for index, node in enumerate(graph.nodes):
            for operand in node.operands:
                self.users[operand].append(index)

    def matches(self, roots: Sequence[Pattern], index: int, so_far: Match) -> Iterator[Match]:
        """Every match with the first root at `index`. Later roots are sought downstream of the nodes named so far."""
        for match in self._bind(roots[0], index, so_far):
            match = replace(match, roots=(*match.roots, index))
            if len(roots) == 1:
                yield match
                continue
            for candidate in self._downstream(min(match.names.values()), _depth(roots[1])):
                yield from self.matches(roots[1:], candidate, match)

    def _downstream(self, index: int, depth: int) -> list[int]:
        found = level = {index}
        for _ in range(depth):
            level = {user for each in level for user in self.users[each]} - found
            found = found | level
        return sorted(found)

    def _bind(self, pattern: Pattern, index: int, match: Match) -> Iterator[Match]:
        op, operands, type = self.graph.nodes[index]
        is_scalar = type is not None and type.shape == ()
        if pattern.kind == op.name:
            match = replace(match, covered=match.covered | {index})
            orders = {operands: None, operands[::-1]: None} if op.name in COMMUTATIVE else [operands]
            for order in orders:
                yield from self._bind_each(pattern.operands, order, match)
        elif pattern.kind == "either":
            for spelling in pattern.operands:
                yield from self._bind(spelling, index, match)
        elif pattern.kind == "named":
            for bound in self._bind(pattern.operands[0], index, match):
                yield replace(bound, names={pattern.name: index} | bound.names)
        elif pattern.kind == "constant" and is_scalar:
            yield replace(match, constants=(*match.constants, (index, pattern)))
        elif pattern.kind == ("scalar" if is_scalar else "array"):
            earlier = match.symbols.get(pattern.name, index)
            if earlier == index:
                yield replace(match, symbols=match.symbols | {pattern.name: index})
            elif is_scalar:
                yield replace(match, equal=(*match.equal, (earlier, index)))

    def _bind_each(self, patterns: Sequence[Pattern], indices: Sequence[int], match: Match) -> Iterator[Match]:
        if not patterns:
            yield match
            return
        for bound in self._bind(patterns[0], indices[0], match):
            yield from self._bind_each(patterns[1:], indices[1:], bound)


def _depth(pattern: Pattern) -> int:
    is_op = bool(pattern.operands) and pattern.kind not in ("either", "named")
    return is_op + max(map(_depth, pattern.operands), default=0)
