"""Adafactor on matrices, in three passes over tiles of STRIPS * M rows and N columns."""

import triton
import triton.language as tl

from .columns import (
    BANDS,
    BETA1,
    COLUMN_PARTS,
    COLUMN_STATISTIC,
    COLUMNS,
    DECAY,
    EXP_AVG,
    FIRST_TILE,
    GRAD_SCALE,
    GRADIENT,
    KEY,
    LR,
    MAX_FACTOR,
    MEANS,
    NEW_COLUMNS,
    NEW_ROWS,
    ONE_MINUS_BETA1,
    OUTCOME,
    ROW_PARTS,
    ROW_STATISTIC,
    ROWS,
    STRIPES,
    WEIGHTS,
)
from .formulas import PER_UNIT, decayed, direction, root, row_scale
from .operands import array, count_step, noise_for, own_tile, store, strided
from .totals import leave_totals


@triton.jit
def lay_out_tile(
    job: tl.tensor, tile: tl.tensor, ALIGNED: tl.constexpr, M: tl.constexpr, N: tl.constexpr, STRIPS: tl.constexpr
) -> tuple:
    rows, columns = tl.load(job + ROWS), tl.load(job + COLUMNS)
    if ALIGNED:
        columns = tl.multiple_of(columns, 8)
    bands, stripes = tl.load(job + BANDS), tl.load(job + STRIPES)
    matrix, band, stripe = tile // (bands * stripes), tile // stripes % bands, tile % stripes
    strips = tl.minimum((rows + M - 1) // M - band * STRIPS, STRIPS).to(tl.int32)
    return rows, columns, matrix, band, stripe, strips


@triton.jit
def gather_matrices(
    jobs: tl.tensor,
    numbers: tl.tensor,
    work: tl.tensor,
    totals: tl.tensor,
    TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGNED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    STRIPS: tl.constexpr,
) -> None:
    """Sums the squares of the weights, and those of the unclipped gradient along each row and column."""
    job, _, tile = own_tile(jobs, numbers, work)
    rows, columns, matrix, band, stripe, strips = lay_out_tile(job, tile, ALIGNED, M, N, STRIPS)
    weights, grad = array(job, WEIGHTS, TYPE, ALIGNED), array(job, GRADIENT, GRAD_TYPE, ALIGNED)
    row_parts = array(job, ROW_PARTS, tl.float32, False) + (matrix * tl.load(job + STRIPES) + stripe) * rows
    j = stripe * N + tl.arange(0, N)
    grad_squares, weight_squares = tl.zeros((M, N), tl.float32), tl.zeros((M, N), tl.float32)
    for strip in range(strips):
        i = (band * STRIPS + strip) * M + tl.arange(0, M)
        at, mask = (matrix * rows + i)[:, None] * columns + j[None, :], (i < rows)[:, None] & (j < columns)[None, :]
        grad_at = at if DENSE else strided(job, GRADIENT, matrix, i[:, None], j[None, :])
        weights_at = at if DENSE else strided(job, WEIGHTS, matrix, i[:, None], j[None, :])
        g = tl.load(grad + grad_at, mask, 0.0).to(tl.float32)
        p = tl.load(weights + weights_at, mask, 0.0).to(tl.float32)
        squares = g * g
        grad_squares += squares
        weight_squares += p * p
        tl.store(row_parts + i, tl.sum(squares, 1), i < rows)
    column_sums = tl.sum(grad_squares, 0)
    column_parts = array(job, COLUMN_PARTS, tl.float32, False) + (matrix * tl.load(job + BANDS) + band) * columns
    tl.store(column_parts + j, column_sums, j < columns)
    leave_totals(job, totals, tile, tl.sum(column_sums), tl.sum(weight_squares), 0.0)


@triton.jit
def update_matrices(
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
    ALIGNED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    STRIPS: tl.constexpr,
) -> None:
    """Sums the squares of the update, or applies it."""
    job, k, tile = own_tile(jobs, numbers, work)
    if tl.load(k + OUTCOME) != 0:
        return
    rows, columns, matrix, band, stripe, strips = lay_out_tile(job, tile, ALIGNED, M, N, STRIPS)
    weights, grad = array(job, WEIGHTS, TYPE, ALIGNED), array(job, GRADIENT, GRAD_TYPE, ALIGNED)
    exp_avg, new_rows = array(job, EXP_AVG, STATE_TYPE, ALIGNED), array(job, NEW_ROWS, tl.float32, False)
    j = stripe * N + tl.arange(0, N)
    new_column = tl.load(array(job, NEW_COLUMNS, tl.float32, False) + matrix * columns + j, j < columns, 1.0)
    column_factor, scale = tl.rsqrt(new_column), row_scale(k, tl.load(array(job, MEANS, tl.float32, False) + matrix))
    grad_scale, cap = tl.load(k + GRAD_SCALE), tl.load(k + MAX_FACTOR) * PER_UNIT
    lr, decay, key = tl.load(k + LR), tl.load(k + DECAY), tl.load(job + KEY)
    keep, take = tl.load(k + BETA1), tl.load(k + ONE_MINUS_BETA1)
    update_squares = tl.zeros((M, N), tl.float32)
    for strip in range(strips):
        i = (band * STRIPS + strip) * M + tl.arange(0, M)
        at, mask = (matrix * rows + i)[:, None] * columns + j[None, :], (i < rows)[:, None] & (j < columns)[None, :]
        grad_at = at if DENSE else strided(job, GRADIENT, matrix, i[:, None], j[None, :])
        g = tl.load(grad + grad_at, mask, 0.0).to(tl.float32)
        new_row = tl.load(new_rows + matrix * rows + i, i < rows, 1.0)
        u = direction(g * grad_scale, (scale / root(new_row))[:, None] * column_factor[None, :], cap)
        if APPLY:
            weights_at = at if DENSE else strided(job, WEIGHTS, matrix, i[:, None], j[None, :])
            p = tl.load(weights + weights_at, mask, 0.0).to(tl.float32)
            noise, change = noise_for(at, g, key), u * lr
            if MOMENTUM:
                average = exp_avg + (at if DENSE else strided(job, EXP_AVG, matrix, i[:, None], j[None, :]))
                change = change * take + tl.load(average, mask, 0.0).to(tl.float32) * keep
                store(average, change, noise, mask, STATE_TYPE, True)
            store(weights + weights_at, p - decayed(change, p, decay), noise >> 16, mask, TYPE, STOCHASTIC)
            if stripe == 0:
                row_at = matrix * rows + i if DENSE else strided(job, ROW_STATISTIC, matrix, i, 0)
                tl.store(array(job, ROW_STATISTIC, tl.float32, False) + row_at, new_row, i < rows)
        else:
            update_squares += u * u
    if APPLY:
        if band == 0:
            column_at = matrix * columns + j if DENSE else strided(job, COLUMN_STATISTIC, matrix, 0, j)
            tl.store(array(job, COLUMN_STATISTIC, tl.float32, False) + column_at, new_column, j < columns)
        if tile == 0:
            count_step(job, k)
    else:
        tl.store(totals + 3 * (tl.load(job + FIRST_TILE) + tile) + 2, tl.sum(update_squares))
