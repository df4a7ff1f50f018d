"""Finds, reads and writes a job's arrays."""

import triton
import triton.language as tl

from ...._backends import rounding
from .columns import COLUMNS, FIELDS, INNER_SLICES, NEW_RMS, NEW_STEP, NUMBERS, RMS, ROWS, STEP, STRIDES

SMALLEST_NORMAL_FLOAT16 = tl.constexpr(rounding.SMALLEST_NORMAL_FLOAT16)
LARGEST_BFLOAT16_NAN = tl.constexpr(rounding.LARGEST_BFLOAT16_NAN)


@triton.jit
def own_tile(jobs: tl.tensor, numbers: tl.tensor, work: tl.tensor) -> tuple:
    """This program's rows of the two tables, and the number of its tile in that job."""
    item = work + 2 * tl.program_id(0).to(tl.int64)
    index = tl.load(item)
    return jobs + index * FIELDS, numbers + index * NUMBERS, tl.load(item + 1).to(tl.int64)


@triton.jit
def array(job: tl.tensor, FIELD: tl.constexpr, TYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(job + FIELD).to(tl.pointer_type(TYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def strided(job: tl.tensor, operand: tl.tensor, matrix: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """The offset of row i and column j in a slice."""
    strides, inner = job + STRIDES + 4 * operand, tl.load(job + INNER_SLICES)
    start = matrix // inner * tl.load(strides) + matrix % inner * tl.load(strides + 1)
    return start + i * tl.load(strides + 2) + j * tl.load(strides + 3)


@triton.jit
def strided_flat(job: tl.tensor, operand: tl.tensor, position: tl.tensor) -> tl.tensor:
    rows, columns = tl.load(job + ROWS), tl.load(job + COLUMNS)
    return strided(job, operand, position // (rows * columns), position // columns % rows, position % columns)


@triton.jit
def mixed(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 16)


@triton.jit
def noise_for(position: tl.tensor, grad: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The high half is for the weight, and the low half for its state."""
    counter = position.to(tl.uint32) * 0x2C1B3C6D + key.to(tl.uint32)
    return mixed(counter + grad.to(tl.uint32, bitcast=True))


@triton.jit
def store(
    pointer: tl.tensor,
    value: tl.tensor,
    noise: tl.tensor,
    mask: tl.tensor,
    TYPE: tl.constexpr,
    STOCHASTIC: tl.constexpr,
) -> None:
    """Rounds as _backends/rounding.py does, with the low 16 bits of `noise`."""
    if TYPE == tl.bfloat16:
        bits = tl.minimum(value.to(tl.int32, bitcast=True), LARGEST_BFLOAT16_NAN)
        if STOCHASTIC:
            bits += (noise & 0xFFFF).to(tl.int32)
        else:
            bits += 0x7FFF + ((bits >> 16) & 1)
        tl.store(pointer, (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), mask)
    elif TYPE == tl.float16:
        if STOCHASTIC:
            offset = tl.where(value < 0, -SMALLEST_NORMAL_FLOAT16, SMALLEST_NORMAL_FLOAT16)
            offset = tl.where(tl.abs(value) < SMALLEST_NORMAL_FLOAT16, offset, 0.0)
            bits = tl.minimum((value + offset).to(tl.int32, bitcast=True), LARGEST_BFLOAT16_NAN)
            bits += (noise & 0x1FFF).to(tl.int32)
            value = (bits >> 13 << 13).to(tl.float32, bitcast=True) - offset
        tl.store(pointer, value.to(tl.float16), mask)
    else:
        tl.store(pointer, value, mask)


@triton.jit
def count_step(job: tl.tensor, k: tl.tensor) -> None:
    """Writes the parts of the state that are single numbers."""
    tl.store(array(job, STEP, tl.float32, False), tl.load(k + NEW_STEP))
    if tl.load(job + RMS) != 0:
        tl.store(array(job, RMS, tl.float32, False), tl.load(k + NEW_RMS))
