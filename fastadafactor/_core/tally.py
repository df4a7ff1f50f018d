"""What an optimizer reports of its steps: the gradients' norm, and the updates that it has skipped."""

import inspect
import math
import warnings
from collections.abc import Iterable
from typing import Any

from .._algorithms.base import Values
from .._native.constants import BAD_GRADIENT, BAD_NORM, BAD_UPDATE, BAD_WEIGHTS, TAKEN_BACK
from .protocols import LaterSkips, Skips

REASONS = {
    BAD_GRADIENT: "the gradient is not finite, or its squares overflow",
    BAD_WEIGHTS: "the weights are not finite, or their squares overflow",
    BAD_UPDATE: "the state is not finite, or the update overflows",
}
NAMES_IN_A_WARNING = 20


def listed(names: list[str]) -> str:
    more = len(names) - NAMES_IN_A_WARNING
    return ", ".join(names[:NAMES_IN_A_WARNING]) + (f" and {more} more" if more > 0 else "")


def explanations(skips: Skips, whole_step: bool) -> Iterable[str]:
    names = {outcome: [name for name, cause in skips if cause == outcome] for outcome in {cause for _, cause in skips}}
    if whole_step:
        culprits = f". In {listed(names[BAD_GRADIENT])}: {REASONS[BAD_GRADIENT]}" if BAD_GRADIENT in names else ""
        yield f"Skipped the whole step, for the global norm is not finite{culprits}"
        return
    for outcome in sorted(names):
        if outcome == TAKEN_BACK:
            yield (
                f"Took back the step of {listed(names[outcome])}, during which it was found that "
                f"{REASONS[BAD_WEIGHTS]}. The finite weights are as before, to rounding; the state counts this gradient"
            )
        else:
            yield f"Skipped {listed(names[outcome])}: {REASONS[outcome]}"


def callers_level() -> int:
    """The stack level, from the caller of this function, of the first frame outside this package and torch."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("fastadafactor", "torch"):
        frame, level = frame.f_back, level + 1
    return level


class Tally:
    def __init__(self) -> None:
        self._skipped = 0
        self._squares: list[Values] = []
        self.continues = False  # whether the next record is another part of the same step
        self._later: list[tuple[list[Skips | LaterSkips], bool]] = []
        self._told: set[tuple[str, int]] = set()

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up(wait=True)
        return self.__dict__

    @property
    def skipped(self) -> int:
        self._catch_up(wait=True)
        return self._skipped

    @property
    def grad_norm(self) -> float | None:
        return math.sqrt(sum(map(float, self._squares))) if self._squares else None

    def record(self, grad_squares: Values, results: list[Skips | LaterSkips], clipped: bool) -> None:
        self._squares = [*self._squares, grad_squares] if self.continues else [grad_squares]
        if self._later:
            self._catch_up(wait=False)
        if not any(results):
            return
        if all(isinstance(result, list) for result in results):
            self._count(results, clipped)
        else:
            self._later.append((results, clipped))

    def _catch_up(self, wait: bool) -> None:
        while self._later and (wait or all(isinstance(each, list) or each.is_ready() for each in self._later[0][0])):
            self._count(*self._later.pop(0))

    def _count(self, results: list[Skips | LaterSkips], clipped: bool) -> None:
        """Warns of each new cause, and as the count passes 10, 100 and so on."""
        skips = [skip for result in results for skip in (result if isinstance(result, list) else result.read())]
        before, self._skipped = self._skipped, self._skipped + len(skips)
        if self._told.issuperset(skips) and len(str(before)) == len(str(self._skipped)):
            return
        self._told.update(skips)
        for text in explanations(skips, clipped and any(cause in (BAD_GRADIENT, BAD_NORM) for _, cause in skips)):
            warnings.warn(f"{text} ({self._skipped} skipped so far)", RuntimeWarning, stacklevel=callers_level())


class Reporting:
    _tally: Tally

    @property
    def skipped(self) -> int:
        """How many parameter updates have been skipped so far, because something was not finite."""
        return self._tally.skipped

    @property
    def grad_norm(self) -> float | None:
        """The norm of all the last step's gradients together, before clipping. `None` before the first step."""
        return self._tally.grad_norm
