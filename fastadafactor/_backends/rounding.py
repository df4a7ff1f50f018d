"""Stochastic rounding in array operations, with noise that is hashed on the device and needs no value from the host."""

import math
from functools import cache
from typing import Any

import numpy as np

from .._algorithms.base import Values, plus

GOLDEN_RATIO = 0x9E3779B9 - 2**32  # as int32, like all that follows
WIDTH = 1024
SAMPLED = 2048  # about this many weights of a strip go into its noise
SMALLEST_NORMAL_FLOAT16 = 2.0**-14
LARGEST_BFLOAT16_NAN = 0x7FFF0000


def mixed(bits: Values) -> Values:
    """Only the high bits of the result are well mixed."""
    bits = (bits ^ bits >> 15 & 0x1FFFF) * 0x2C1B3C6D
    return (bits ^ bits >> 12 & 0xFFFFF) * 0x297A2D39


@cache
def random_table(strip: int) -> Values:
    """Two rows of odd numbers, enough for the noise of a strip with this many elements."""
    counters = np.arange(4 * SAMPLED + strip // WIDTH * 4, dtype=np.int32) * GOLDEN_RATIO
    return mixed(mixed(counters)).reshape(2, -1) | 1


def noise_for(weights: Values, keys: Values, table: tuple[Values, ...], xp: Any) -> Values:
    """16 uniform bits for each element of a stack: a hash for its row xor one for its column, in one full-size pass.

    They also depend on a sample of the float32 weights, which move even if the gradient stays the same.
    """
    (salts, multipliers), count, size = table, weights.shape[0], math.prod(weights.shape[1:])
    sample = weights.reshape(count, size)[:, :: size // SAMPLED | 1].view(xp.int32) >> 13
    keys = keys + (sample * salts[: sample.shape[1]]).sum(1, keepdims=True, dtype=xp.int32)
    width = max(min(size, weights.shape[-1] if WIDTH // 2 <= weights.shape[-1] <= 2 * WIDTH else WIDTH), 1)
    used = width - size // -width
    lines = (salts[:used] ^ keys) * multipliers[:used] >> 16 & 0xFFFF
    noise = lines[:, width:, None] ^ lines[:, None, :width]
    return (noise.reshape(count, -1)[:, :size] if size % width else noise).reshape(weights.shape)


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
