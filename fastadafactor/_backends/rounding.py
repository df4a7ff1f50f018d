"""Stochastic rounding in array operations, with noise that is hashed on the device and needs no value from the host."""

import math
from typing import Any

from .._algorithms.base import Values

GOLDEN_RATIO = 0x9E3779B9 - 2**32  # as int32, like all that follows
WIDTH = 1024
SMALLEST_NORMAL_FLOAT16 = 2.0**-14
LARGEST_BFLOAT16_NAN = 0x7FFF0000


def mixed(bits: Values) -> Values:
    """Only the high bits of the result are well mixed."""
    bits = (bits ^ bits >> 15 & 0x1FFFF) * 0x2C1B3C6D
    return (bits ^ bits >> 12 & 0xFFFFF) * 0x297A2D39


def counters_needed(size: int) -> int:
    return 2 * WIDTH + size // WIDTH + 1


def noise_for(shape: tuple[int, ...], keys: Values, counters: Values) -> Values:
    """16 uniform bits for each element of a stack: a hash for its row plus one for its column, in one full-size sum."""
    size = math.prod(shape[1:])
    width = max(min(size, WIDTH), 1)
    lines = mixed(counters[: width - size // -width] + keys[:, None]) >> 16
    noise = lines[:, width:, None] + lines[:, None, :width]
    noise &= 0xFFFF
    return noise.reshape(shape[0], math.prod(noise.shape[1:]))[:, :size].reshape(shape)


def rounded(values: Values, to_float16: bool, noise: Values, xp: Any) -> Values:
    """Each float32 value as one of its two 16-bit neighbours, so that its expectation stays the same."""
    if to_float16:
        # Below this, float16's spacing stops shrinking. So small values are rounded in the binade above.
        offset = xp.sign(values) * (abs(values) < SMALLEST_NORMAL_FLOAT16) * SMALLEST_NORMAL_FLOAT16
        values, noise = values + offset, noise >> 3
    bits = values.view(xp.int32).clip(max=LARGEST_BFLOAT16_NAN)  # the noise would carry a larger NaN over to -0
    bits += noise
    bits &= -(1 << (13 if to_float16 else 16))
    return bits.view(xp.float32) - offset if to_float16 else bits.view(xp.float32)
