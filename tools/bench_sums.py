"""Times `reduce_sum` beside torch, and beside NumPy accumulating in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
import numpy as np

import fastadafactor as fa

from .harness import checked
from .tables import Table, main, tensor

Axes = list[int] | None


def array(dtype: str, shape: list[int], transposed: bool) -> Any:
    x = np.random.default_rng(0).standard_normal(shape[::-1] if transposed else shape, np.float32).astype(dtype)
    return x.T if transposed else x


def ours(axes: Axes, *case: Any) -> Callable[[], object]:
    x = array(*case)
    return checked(partial(fa.ops.reduce_sum, x, axes), x.sum(axes and tuple(axes), np.float64))


def with_torch(axes: Axes, *case: Any) -> Callable[[], object]:
    return partial(tensor(array(*case)).sum, axes)


def with_numpy(axes: Axes, *case: Any) -> Callable[[], object]:
    return partial(array(*case).sum, axes and tuple(axes), np.float32)


def label(axes: Axes, dtype: str, shape: list[int], transposed: bool) -> str:
    over = "all axes" if axes is None else f"axis {axes[0] if len(axes) == 1 else tuple(axes)}"
    return f"{dtype} {'x'.join(map(str, shape))}{' transposed' * transposed}, {over}"


USUAL = [("float16", (64, 768)), ("float16", (1000, 1001))]
USUAL += [(dtype, (4096, 4096)) for dtype in ("float16", "bfloat16", "float32")] + [("float16", (8192, 8192))]
UNUSUAL = [
    ([0], (500_000, 3), False),
    ([1], (500_000, 3), False),
    ([1], (60_000, 33), False),
    ([0], (3, 1_000_001), False),
    ([1], (3, 1_000_001), False),
    ([1], (64, 512, 100), False),
    ([1], (50_000, 8, 4), False),
    ([0, 2, 3], (32, 64, 28, 28), False),
    ([0, 2, 3], (512, 512, 3, 3), False),
    ([0], (2000, 1500), True),
    ([1], (2000, 1500), True),
]
CASES = {
    "usual": [(axes, dtype, shape, False) for dtype, shape in USUAL for axes in ([0], [1], None)],
    "unusual": [(axes, dtype, *layout) for dtype in ("float16", "float32") for axes, *layout in UNUSUAL],
}
CONTENDERS = {"fastadafactor": ours, "torch": with_torch, "NumPy": with_numpy}
RATIOS = {"Against torch": ["torch"], "Against NumPy": ["NumPy"]}

if __name__ == "__main__":
    main({name: Table(CONTENDERS, RATIOS, cases) for name, cases in CASES.items()}, label, "benchmarks/sums.md")
