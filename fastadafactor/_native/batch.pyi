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

class Recipe:
    def __init__(
        self, settings: dict[str, Any], vector_state: Sequence[str], matrix_state: Sequence[str], float32_state: bool
    ) -> None: ...
    def step_size(self, step: float, rms: float) -> float: ...

class Batch:
    labels: list[Any]
    clips: bool
    def __init__(self, capacity: int, export: Callable[[Any], object] | None = None) -> None: ...
    def add(
        self,
        param: object,
        grad: object,
        state: dict[str, Any],
        recipe: Recipe,
        label: object,
        stream: int,
        shard: tuple[int, int, int, int, int, int] | None = None,
    ) -> bool: ...
    @property
    def table(self) -> NDArray[np.float64]: ...
    def suspects(self) -> list[list[tuple[int, str, int, int, tuple[int, ...], tuple[int, ...]]]]: ...
    def clip(self, grad_squares: float) -> None: ...
    def finish(
        self, kernel: Callable[[NDArray[np.float64], int, int], None], phases: int, threads: int
    ) -> list[tuple[Any, int]]: ...
