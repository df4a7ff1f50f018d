"""The arithmetic that several kernels share, as _algorithms/ has it. `k` points to a job's coefficients."""

import triton
import triton.language as tl

from ...._algorithms import adafactor
from .columns import EPSILON, GRAD_SCALE, MEAN_FLOOR, ONE_MINUS_BETA2

FLOOR, UNIT = tl.constexpr(adafactor.FLOOR), tl.constexpr(adafactor.UNIT)
PER_UNIT = tl.constexpr(1 / adafactor.UNIT)


@triton.jit
def at_least(values: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """A NaN must reach the totals, and `tl.maximum` would drop it."""
    return tl.where(values < floor, floor, values)


@triton.jit
def root(values: tl.tensor) -> tl.tensor:
    """A GPU's own root takes a subnormal for 0."""
    tiny = values < FLOOR
    return tl.sqrt(tl.where(tiny, values * UNIT * UNIT, values)) * tl.where(tiny, PER_UNIT, 1.0)


@triton.jit
def clipped_squares(k: tl.tensor, squares: tl.tensor) -> tl.tensor:
    """The scale's own square could underflow."""
    scale = tl.load(k + GRAD_SCALE)
    return squares * scale * scale


@triton.jit
def row_scale(k: tl.tensor, mean_row: tl.tensor) -> tl.tensor:
    """What is divided by the root of a row's statistic. `mean_row` lacks this step's epsilon."""
    mean_row += tl.load(k + ONE_MINUS_BETA2) * tl.load(k + EPSILON)
    return root(at_least(mean_row, tl.load(k + MEAN_FLOOR))) * PER_UNIT


@triton.jit
def direction(grad: tl.tensor, factor: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return grad * tl.where(factor > cap, cap, factor)


@triton.jit
def decayed(change: tl.tensor, weights: tl.tensor, decay: tl.tensor) -> tl.tensor:
    """Without decay, an infinite weight must not become NaN."""
    return tl.where(decay == 0, change, change + weights * decay)
