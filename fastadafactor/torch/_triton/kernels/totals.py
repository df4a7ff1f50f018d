"""The kernels that have one program for each job."""

import triton
import triton.language as tl

from .columns import (
    FIELDS,
    FIRST_TILE,
    ITEM_SIZE,
    KEY,
    NEW_STEP,
    NUMBERS,
    SIZE,
    STEP,
    TILES,
    TOTALS,
    WEIGHTS,
)
from .operands import array, mixed, strided_flat

HASHED_WEIGHTS = tl.constexpr(2048)
BLOCK = tl.constexpr(1024)


@triton.jit
def begin(jobs: tl.tensor, numbers: tl.tensor) -> None:
    """Reads the step count, and keys the noise. Without a sample of the weights, each new optimizer would replay it."""
    job, k = jobs + tl.program_id(0) * FIELDS, numbers + tl.program_id(0) * NUMBERS
    step = tl.load(array(job, STEP, tl.float32, False)) + 1
    tl.store(k + NEW_STEP, step)
    position = tl.arange(0, HASHED_WEIGHTS)
    size = tl.load(job + SIZE)
    sampled = position.to(tl.int64) * (tl.maximum(size // HASHED_WEIGHTS - 1, 0) | 1)  # odd, so as to cross the columns
    halves = strided_flat(job, WEIGHTS, sampled) * (tl.load(job + ITEM_SIZE) // 2)
    bits = tl.load(array(job, WEIGHTS, tl.int16, False) + halves, sampled < size, 0)
    hashed = tl.sum(mixed(((position << 16) + bits.to(tl.int32)).to(tl.uint32)))
    stream = tl.load(job + KEY)
    key = mixed(mixed(stream.to(tl.uint32)) + (stream >> 32).to(tl.uint32))
    key = mixed(mixed(key + step.to(tl.uint32, bitcast=True)) + hashed.to(tl.uint32))
    tl.debug_barrier()  # every thread must have read the stream
    tl.store(job + KEY, key.to(tl.int64))


@triton.jit
def leave_totals(
    job: tl.tensor, totals: tl.tensor, tile: tl.tensor, grad: tl.tensor, weights: tl.tensor, update: tl.tensor
) -> None:
    own = totals + 3 * (tl.load(job + FIRST_TILE) + tile)
    tl.store(own, grad)
    tl.store(own + 1, weights)
    tl.store(own + 2, update)


@triton.jit
def add_totals(jobs: tl.tensor, numbers: tl.tensor, totals: tl.tensor) -> None:
    """Adds the sums of squares of a job's tiles."""
    job, k = jobs + tl.program_id(0) * FIELDS, numbers + tl.program_id(0) * NUMBERS
    tiles, own = tl.load(job + TILES), totals + 3 * tl.load(job + FIRST_TILE)
    grad, weights = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    update = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, tiles, BLOCK):
        tile = first + tl.arange(0, BLOCK)
        grad += tl.load(own + 3 * tile, tile < tiles, 0.0)
        weights += tl.load(own + 3 * tile + 1, tile < tiles, 0.0)
        update += tl.load(own + 3 * tile + 2, tile < tiles, 0.0)
    tl.store(k + TOTALS, tl.sum(grad))
    tl.store(k + TOTALS + 1, tl.sum(weights))
    tl.store(k + TOTALS + 2, tl.sum(update))
