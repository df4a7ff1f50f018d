"""Parameters that the portable backend steps as one array. Small ones of one kind share the cost of each operation."""

import math
from collections.abc import Callable, Iterator

from .._algorithms.base import Named, Shape, Values
from .._core.protocols import Entry
from .strips import Index, strips

MOST_STACKED = 1 << 15  # elements of each


class Stack:
    """Its arrays have a first axis that counts its parameters. A large parameter is a stack of one, in strips."""

    def __init__(self, entries: list[Entry], start: int, plain: Callable[[Values], Values], strip: int) -> None:
        self.slots, self.states = [entry[-1] for entry in entries], [entry[2] or {} for entry in entries]
        self.count, self.place, slot = len(entries), slice(start, start + len(entries)), self.slots[0]
        # By role, what each parameter has.
        self.members = {
            "weights": [plain(entry[0]) for entry in entries],
            "grad": [plain(entry[1]) for entry in entries],
        }
        for key, part in slot.parts.items():
            self.members[part.role] = [
                state[key] if part.role == "step" else plain(state[key]) for state in self.states
            ]
        self.shape: Shape = tuple(self.members["weights"][0].shape)
        self.whole_shape = slot.shard.shape if slot.shard else self.shape
        self.axes = tuple(axis + 1 for axis in slot.axes)  # of the rows and of the columns
        self.is_small = math.prod(self.shape) <= min(MOST_STACKED, strip)
        self.indices = [self.with_first_axis(index) for index in strips(self.shape, strip)]
        self.k: Named = {}
        self.sums: list[Values] = []  # along each row, along each column, and a share of the mean row statistic
        self.statistics: Named = {}  # the new ones
        self.factors: Named = {}

    @staticmethod
    def with_first_axis(index: Index) -> Index:
        return (slice(None), *index) if index else ()

    def own(self, values: Values) -> Values:
        """Its part of a vector with an element for each of the backend's parameters, shaped to broadcast."""
        return values[self.place].reshape(-1, *[1] * len(self.shape)) if hasattr(values, "shape") else values

    def shape_without(self, axis: int) -> Shape:
        return tuple(1 if place == axis else length for place, length in enumerate((self.count, *self.shape)))


def stacked(entries: list[Entry], plain: Callable[[Values], Values], strip: int) -> Iterator[Stack]:
    kinds: dict[object, list[Entry]] = {}
    for entry in entries:
        weights, grad, *_, slot = entry
        is_alone = slot.shard or math.prod(grad.shape) > MOST_STACKED
        kinds.setdefault(slot if is_alone else (grad.shape, weights.dtype, grad.dtype), []).append(entry)
    start = 0
    for own in kinds.values():
        most = max(strip // max(math.prod(own[0][1].shape), 1), 1)
        for first in range(0, len(own), most):
            yield Stack(own[first : first + most], start + first, plain, strip)
        start += len(own)
