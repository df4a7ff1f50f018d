"""Adafactor on matrices so small that a program holds many of them whole, such as a convolution's 3 x 3."""

import triton
import triton.language as tl

from .columns import (
    BETA1,
    BETA2,
    COLUMN_STATISTIC,
    COLUMNS,
    DECAY,
    EPSILON,
    EXP_AVG,
    GRAD_SCALE,
    GRADIENT,
    KEY,
    LR,
    MAX_FACTOR,
    ONE_MINUS_BETA1,
    ONE_MINUS_BETA2,
    OUTCOME,
    ROW_STATISTIC,
    ROWS,
    SLICES,
    WEIGHTS,
)
from .formulas import FLOOR, PER_UNIT, at_least, clipped_squares, decayed, direction, root, row_scale
from .operands import array, count_step, noise_for, own_tile, store, strided
from .totals import leave_totals


@triton.jit
def update_slices(
    jobs: tl.tensor,
    numbers: tl.tensor,
    work: tl.tensor,
    totals: tl.tensor,
    APPLY: tl.constexpr,
    MOMENTUM: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    STATE_TYPE: tl.constexpr,
    DENSE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    STRIPS: tl.constexpr,
) -> None:
    """Finds the totals of STRIPS slices of at most M x N, or applies their update."""
    job, k, tile = own_tile(jobs, numbers, work)
    if tl.load(k + OUTCOME) != 0:
        return
    slices, rows, columns = tl.load(job + SLICES), tl.load(job + ROWS), tl.load(job + COLUMNS)
    s = (tile * STRIPS + tl.arange(0, STRIPS))[:, None, None]
    i, j = tl.arange(0, M)[None, :, None], tl.arange(0, N)[None, None, :]
    in_rows, in_columns = (s < slices) & (i < rows), (s < slices) & (j < columns)
    at, mask = (s * rows + i) * columns + j, in_rows & in_columns
    weights = array(job, WEIGHTS, TYPE, False) + (at if DENSE else strided(job, WEIGHTS, s, i, j))
    grad = array(job, GRADIENT, GRAD_TYPE, False) + (at if DENSE else strided(job, GRADIENT, s, i, j))
    row_at = s * rows + i if DENSE else strided(job, ROW_STATISTIC, s, i, 0)
    column_at = s * columns + j if DENSE else strided(job, COLUMN_STATISTIC, s, 0, j)
    row = array(job, ROW_STATISTIC, tl.float32, False) + row_at
    column = array(job, COLUMN_STATISTIC, tl.float32, False) + column_at
    g, p = tl.load(grad, mask, 0.0).to(tl.float32), tl.load(weights, mask, 0.0).to(tl.float32)

    keep, take, epsilon = tl.load(k + BETA2), tl.load(k + ONE_MINUS_BETA2), tl.load(k + EPSILON)
    squares = g * g
    row_means = clipped_squares(k, tl.sum(squares, 2, keep_dims=True)) / columns.to(tl.float32)
    column_means = clipped_squares(k, tl.sum(squares, 1, keep_dims=True)) / rows.to(tl.float32)
    kept_row = tl.load(row, in_rows, 0.0) * keep
    new_row = (row_means + epsilon) * take + kept_row
    new_column = at_least((column_means + epsilon) * take + tl.load(column, in_columns, 0.0) * keep, FLOOR)
    scale = row_scale(k, tl.sum((row_means * take + kept_row) / rows.to(tl.float32), 1, keep_dims=True))
    factor = scale / root(new_row) * tl.rsqrt(new_column)
    u = direction(g * tl.load(k + GRAD_SCALE), factor, tl.load(k + MAX_FACTOR) * PER_UNIT)

    if APPLY:
        noise, change = noise_for(at, g, tl.load(job + KEY)), u * tl.load(k + LR)
        if MOMENTUM:
            average = array(job, EXP_AVG, STATE_TYPE, False) + (at if DENSE else strided(job, EXP_AVG, s, i, j))
            old = tl.load(average, mask, 0.0).to(tl.float32)
            change = change * tl.load(k + ONE_MINUS_BETA1) + old * tl.load(k + BETA1)
        tl.debug_barrier()  # several threads may hold one statistic, and all must have read it
        if MOMENTUM:
            store(average, change, noise, mask, STATE_TYPE, True)
        tl.store(row, new_row, in_rows)
        tl.store(column, new_column, in_columns)
        store(weights, p - decayed(change, p, tl.load(k + DECAY)), noise >> 16, mask, TYPE, STOCHASTIC)
        if tile == 0:
            count_step(job, k)
    else:
        leave_totals(job, totals, tile, tl.sum(squares), tl.sum(p * p), tl.sum(u * u))
