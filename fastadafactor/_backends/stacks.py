"""Parameters that the portable backend steps as one array. Small ones of one kind share the cost of each operation."""

import math
from collections.abc import Callable
from itertools import accumulate

from .._algorithms.base import FACTORED_ROLES, Named, Shape, Values
from .._core.protocols import Entry
from .strips import strips

Plain = Callable[[Values], Values]
MOST_STACKED = 1 << 15  # elements of each
SHORT = 16  # a CPU's vector loops do badly along a last axis below this


class Stack:
    """Its arrays have a first axis that counts its parameters. A large parameter is a stack of one, in strips."""

    def __init__(self, entries: list[Entry], plain: Plain, strip: int, may_turn: bool) -> None:
        self.slots, self.states = [entry[-1] for entry in entries], [entry[2] or {} for entry in entries]
        self.count, self.place, slot = len(entries), slice(0), self.slots[0]
        # By role, what each parameter has.
        self.members = {
            "weights": [plain(entry[0]) for entry in entries],
            "grad": [plain(entry[1]) for entry in entries],
        }
        for key, part in slot.parts.items():
            self.members[part.role] = [state[key] if key == "step" else plain(state[key]) for state in self.states]
        shape = tuple(self.members["weights"][0].shape)
        whole = slot.shard.shape if slot.shard else shape
        self.size, self.whole_size = math.prod(shape), max(math.prod(whole), 1)
        self.is_small = self.size <= min(MOST_STACKED, strip)
        self.axes = [axis + 1 for axis in slot.axes]  # of the rows and of the columns
        self.matrix = tuple(max(whole[axis], 1) for axis in slot.axes)
        self.shape = (self.count, *shape)
        self.shapes: dict[str, Shape] = {
            role: (*self.shape[:axis], 1, *self.shape[axis + 1 :])
            for role, axis in zip(FACTORED_ROLES, reversed(self.axes), strict=False)
        }
        self.indices = list(strips(self.shape, max(strip, self.count)))
        # How `moveaxis` gives the order in memory of the gradient's copy, the statistics and the update.
        self.turn = short_axes_first(self.shape) if may_turn and self.axes else ()
        self.k: Named = {}
        self.sums: list[Values] = []  # along rows, along columns, and a shard's share of the mean row statistic
        self.statistics: Named = {}  # the new ones
        self.factors: Named = {}
        self.views: Named = {}  # of a single parameter's arrays
        self.keeps = False  # whether there is room to keep what it reads, for the later phases
        self.kept: Named = {}
        self.directions: list[tuple[Values, Named]] = []  # of its first strips, each with its new state


def short_axes_first(shape: Shape) -> tuple[Shape, ...]:
    """Only if that leaves a long run. A single axis must be shorter, since it costs torch less."""
    axes = tuple(range(len(shape)))
    short, limit = (2, SHORT) if len(shape) > 3 and shape[-2] <= SHORT else (1, SHORT // 2)
    if shape[-1] >= limit or math.prod(shape[-short:]) == 1 or math.prod(shape[1:-short]) < 4 * SHORT:
        return ()
    return (0, *axes[-short:], *axes[1:-short]), axes


def stacked(entries: list[Entry], plain: Plain, strip: int, may_turn: bool) -> list[Stack]:
    kinds: dict[object, list[Entry]] = {}
    for entry in entries:
        weights, grad, *_, slot = entry
        is_alone = slot.shard or math.prod(grad.shape) > MOST_STACKED
        kinds.setdefault(slot if is_alone else (grad.shape, weights.dtype, grad.dtype), []).append(entry)
    stacks = []
    for own in kinds.values():
        most = max(strip // max(math.prod(own[0][1].shape), 1), 1)
        stacks += [Stack(own[first : first + most], plain, strip, may_turn) for first in range(0, len(own), most)]
    return stacks


def lined_up(stacks: list[Stack], room: int) -> list[Stack]:
    """Gives each its place in a backend's vectors, and the smallest ones room for this many elements."""
    for stack, end in zip(stacks, accumulate(stack.count for stack in stacks), strict=True):
        stack.place = slice(end - stack.count, end)
    for stack in sorted(stacks, key=lambda stack: stack.size):
        room -= stack.count * stack.size
        stack.keeps = room >= 0 and len(stack.indices) == 1
    return stacks


def waves(stacks: list[Stack], limit: int) -> list[list[Stack]]:
    """Runs of at most `limit` elements, or of one stack."""
    runs: list[list[Stack]] = []
    room = -1
    for stack in stacks:
        if room < stack.count * stack.size:
            runs.append([])
            room = limit
        runs[-1].append(stack)
        room -= stack.count * stack.size
    return runs
