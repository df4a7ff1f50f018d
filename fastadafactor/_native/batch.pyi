from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALGORITHMS: tuple[str, ...]
OPERAND_NAMES: tuple[str, ...]
PHASE_NORM: int
PHASE_GATHER: int
PHASE_COMBINE: int
PHASE_APPLY: int
PHASE_CORRECT: int

class Recipe:
    def __init__(
        self, settings: dict[str, Any], vector_state: Sequence[str], matrix_state: Sequence[str], float32_state: bool
    ) -> None: ...
    def step_size(self, step: float, rms: float) -> float: ...

class Slot:
    name: str
    stream: int
    def __init__(self, name: str, stream: int, squares: float = 0, probe: float = 0, trusted: bool = False) -> None: ...
    @property
    def remembered(self) -> tuple[float, float, bool]: ...

class Batch:
    slots: list[Slot]
    def __init__(self, capacity: int, export: Callable[[Any], object] | None = None) -> None: ...
    def add(
        self,
        param: object,
        grad: object,
        state: dict[str, Any],
        recipe: Recipe,
        slot: Slot,
        version: int | None = None,
        shard: tuple[int, ...] | None = None,
    ) -> bool: ...
    @property
    def table(self) -> NDArray[np.float64]: ...
    def suspects(self) -> list[list[tuple[int, str, int, int, tuple[int, ...], tuple[int, ...]]]]: ...
    def clip(self, grad_squares: float) -> None: ...
    def finish(
        self, kernel: Callable[[NDArray[np.float64], int, int], None], phases: int, threads: int
    ) -> list[tuple[str, int]]: ...
