"""Turns the tiles' sums into new row and column statistics. Shards add their sums before the last of these kernels."""

import triton
import triton.language as tl

from .columns import (
    BETA2,
    COLUMNS,
    EPSILON,
    FIELDS,
    MEAN_PARTS,
    MEANS,
    NEW_ROWS,
    NUMBERS,
    ONE_MINUS_BETA2,
    ROW_PARTS,
    ROW_STATISTIC,
    ROW_SUMS,
    ROWS,
    STRIPES,
    WHOLE_COLUMNS,
    WHOLE_ROWS,
)
from .formulas import FLOOR, at_least, clipped_squares
from .operands import array, own_tile, strided

LINES = tl.constexpr(1024)  # of one program


@triton.jit
def own_lines(jobs: tl.tensor, numbers: tl.tensor, work: tl.tensor) -> tuple:
    """This program's rows (axis 0) or columns (axis 1) in one slice, and their old statistics."""
    item = work + 4 * tl.program_id(0).to(tl.int64)
    index, axis = tl.load(item), tl.load(item + 1)
    matrix, chunk = tl.load(item + 2).to(tl.int64), tl.load(item + 3).to(tl.int64)
    job, k = jobs + index * FIELDS, numbers + index * NUMBERS
    length, line = tl.load(job + ROWS + axis), chunk * LINES + tl.arange(0, LINES)
    at = strided(job, ROW_STATISTIC + axis, matrix, line, line)  # its stride along the lost axis is 0
    old = tl.load(array(job + axis, ROW_STATISTIC, tl.float32, False) + at, line < length, 0.0)
    return job, k, axis, matrix, chunk, length, line, old


@triton.jit
def add_lines(jobs: tl.tensor, numbers: tl.tensor, work: tl.tensor) -> None:
    """Also finds the rows' share of the mean of their new statistics."""
    job, k, axis, matrix, chunk, length, line, old = own_lines(jobs, numbers, work)
    count = tl.load(job + STRIPES - axis)
    parts = array(job + axis, ROW_PARTS, tl.float32, False) + matrix * count * length
    sums = tl.zeros((8, LINES), tl.float32)
    for first in range(0, count, 8):
        part = first + tl.arange(0, 8)
        mask = (part < count)[:, None] & (line < length)[None, :]
        sums += tl.load(parts + part[:, None] * length + line[None, :], mask, 0.0)
    squares = clipped_squares(k, tl.sum(sums, 0))
    tl.store(array(job + axis, ROW_SUMS, tl.float32, False) + matrix * length + line, squares, line < length)
    if axis == 0:
        whole_columns = tl.load(job + WHOLE_COLUMNS).to(tl.float32)
        kept = tl.load(k + BETA2) * (tl.load(job + COLUMNS).to(tl.float32) / whole_columns)
        shares = old * kept + squares / whole_columns * tl.load(k + ONE_MINUS_BETA2)
        share = tl.sum(shares / tl.load(job + WHOLE_ROWS).to(tl.float32))
        tl.store(array(job, MEAN_PARTS, tl.float32, False) + matrix * ((length + LINES - 1) // LINES) + chunk, share)


@triton.jit
def add_means(jobs: tl.tensor, numbers: tl.tensor, work: tl.tensor) -> None:
    """One program for each slice."""
    job, _, matrix = own_tile(jobs, numbers, work)
    chunks = (tl.load(job + ROWS) + LINES - 1) // LINES
    parts, mean = array(job, MEAN_PARTS, tl.float32, False) + matrix * chunks, tl.zeros((128,), tl.float32)
    for first in range(0, chunks, 128):
        chunk = first + tl.arange(0, 128)
        mean += tl.load(parts + chunk, chunk < chunks, 0.0)
    tl.store(array(job, MEANS, tl.float32, False) + matrix, tl.sum(mean))


@triton.jit
def finish_lines(jobs: tl.tensor, numbers: tl.tensor, work: tl.tensor) -> None:
    """Leaves the new statistics in scratch."""
    job, k, axis, matrix, _, length, line, old = own_lines(jobs, numbers, work)
    at = matrix * length + line
    squares = tl.load(array(job + axis, ROW_SUMS, tl.float32, False) + at, line < length, 0.0)
    sample = squares / tl.load(job + WHOLE_COLUMNS - axis).to(tl.float32) + tl.load(k + EPSILON)
    new = sample * tl.load(k + ONE_MINUS_BETA2) + old * tl.load(k + BETA2)
    if axis == 1:
        new = at_least(new, FLOOR)
    tl.store(array(job + axis, NEW_ROWS, tl.float32, False) + at, new, line < length)
