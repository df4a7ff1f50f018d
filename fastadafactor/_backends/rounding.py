"""Stochastic rounding in array operations, with noise that is hashed on the device and needs no value from the host."""

import itertools
import math
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .._algorithms.base import Values, plus

GOLDEN_RATIO = 0x9E3779B9 - 2**32  # as int32, like all that follows
WIDTH = 1024
SAMPLED = 2048  # at most this many weights of a strip go into its noise
SMALLEST_NORMAL_FLOAT16 = 2.0**-14
LARGEST_BFLOAT16_NAN = 0x7FFF0000


def mixed(bits: Values) -> Values:
    """Only the high bits of the result are well mixed."""
    bits = (bits ^ bits >> 15 & 0x1FFFF) * 0x2C1B3C6D
    return (bits ^ bits >> 12 & 0xFFFFF) * 0x297A2D39


@cache
def random_table(strip: int) -> Values:
    """Two rows of odd numbers, enough for the noise of a strip with this many elements."""
    counters = np.arange(1, 8 * (WIDTH + strip // WIDTH) + 1, dtype=np.int32) * GOLDEN_RATIO
    return mixed(mixed(counters)).reshape(2, -1) | 1


def noise_for(weights: Values, keys: Values, table: Values, xp: Any) -> Values:
    """16 uniform bits for each element of a stack: a hash for its column xor one for its diagonal, in one pass.

    They also depend on a sample of the float32 weights, which move even if the gradient stays the same.
    """
    count, size = weights.shape[0], math.prod(weights.shape[1:])
    # With a common factor, the sample would keep to a few columns.
    stride = next(step for step in itertools.count(size // SAMPLED + 1) if math.gcd(step, size) == 1)
    sample = weights.reshape(count, size)[:, ::stride].view(xp.int32) >> 13
    keys = keys + (sample * table[0, : sample.shape[1]]).sum(1, keepdims=True, dtype=xp.int32)
    width = max(min(size, weights.shape[-1] if WIDTH // 2 <= weights.shape[-1] <= 2 * WIDTH else WIDTH), 1)
    rows = max(-(size // -width), 1)
    used = 2 * (width + rows - 1)
    lines = (table[0, :used] ^ keys) * table[1, :used] >> 16 & 0xFFFF
    # With a hash for each row instead, any two rows would round alike. With a slope of 1, torch would transpose.
    rest = lines[:, width:]
    diagonals = sliding_window_view(rest, width, 1)[:, ::2] if xp is np else rest.unfold(1, width, 2)
    noise = diagonals ^ lines[:, None, :width]
    return (noise if rows * width == size else noise.reshape(count, -1)[:, :size]).reshape(weights.shape)


def rounded(values: Values, to_float16: bool, noise: Values, xp: Any) -> Values:
    """Each float32 value as one of its two 16-bit neighbours, so that its expectation stays. It writes over them."""
    if to_float16:
        # Below this, float16's spacing stops shrinking. So small values are rounded in the binade above.
        offset = xp.sign(values)
        offset *= abs(values) < SMALLEST_NORMAL_FLOAT16
        values, noise = plus(values, offset, SMALLEST_NORMAL_FLOAT16, in_place=True), noise >> 3
    bits = values.view(xp.int32)
    xp.clip(bits, None, LARGEST_BFLOAT16_NAN, out=bits)  # the noise would carry a larger NaN over to -0
    bits += noise
    bits &= -(1 << (13 if to_float16 else 16))
    values = bits.view(xp.float32)
    return plus(values, offset, -SMALLEST_NORMAL_FLOAT16, in_place=True) if to_float16 else values
