"""Parameters that are not factored, in tiles of STRIPS * N elements: Adam's, and Adafactor's vectors."""

import triton
import triton.language as tl

from .columns import (
    BETA1,
    BETA2,
    DECAY,
    EPSILON,
    EXP_AVG,
    EXP_AVG_SQ,
    GRAD_SCALE,
    GRADIENT,
    KEY,
    L2,
    LR,
    MAX_EXP_AVG_SQ,
    MAX_FACTOR,
    ONE_MINUS_BETA1,
    ONE_MINUS_BETA2,
    OUTCOME,
    SIZE,
    UNBIAS1,
    WEIGHT_DECAY,
    WEIGHTS,
)
from .formulas import FLOOR, PER_UNIT, at_least, decayed, direction, root
from .operands import array, count_step, noise_for, own_tile, store, strided_flat
from .totals import leave_totals


@triton.jit
def lay_out_run(job: tl.tensor, tile: tl.tensor, ALIGNED: tl.constexpr, N: tl.constexpr, STRIPS: tl.constexpr) -> tuple:
    size = tl.load(job + SIZE)
    if ALIGNED:
        size = tl.multiple_of(size, 8)
    return size, tl.minimum((size + N - 1) // N - tile * STRIPS, STRIPS).to(tl.int32)


@triton.jit
def update_vectors(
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
    N: tl.constexpr,
    STRIPS: tl.constexpr,
) -> None:
    """Finds Adafactor's totals, or applies its update."""
    job, k, tile = own_tile(jobs, numbers, work)
    if tl.load(k + OUTCOME) != 0:
        return
    size, strips = lay_out_run(job, tile, ALIGNED, N, STRIPS)
    weights, grad = array(job, WEIGHTS, TYPE, ALIGNED), array(job, GRADIENT, GRAD_TYPE, ALIGNED)
    exp_avg, exp_avg_sq = array(job, EXP_AVG, STATE_TYPE, ALIGNED), array(job, EXP_AVG_SQ, STATE_TYPE, ALIGNED)
    keep1, take1 = tl.load(k + BETA1), tl.load(k + ONE_MINUS_BETA1)
    keep2, take2, epsilon = tl.load(k + BETA2), tl.load(k + ONE_MINUS_BETA2), tl.load(k + EPSILON)
    grad_scale, cap = tl.load(k + GRAD_SCALE), tl.load(k + MAX_FACTOR) * PER_UNIT
    lr, decay, key = tl.load(k + LR), tl.load(k + DECAY), tl.load(job + KEY)
    grad_squares, weight_squares = tl.zeros((N,), tl.float32), tl.zeros((N,), tl.float32)
    update_squares = tl.zeros((N,), tl.float32)
    for strip in range(strips):
        at = (tile * STRIPS + strip) * N + tl.arange(0, N)
        mask = at < size
        weight = weights + (at if DENSE else strided_flat(job, WEIGHTS, at))
        square = exp_avg_sq + (at if DENSE else strided_flat(job, EXP_AVG_SQ, at))
        given = tl.load(grad + (at if DENSE else strided_flat(job, GRADIENT, at)), mask, 0.0).to(tl.float32)
        p, second = tl.load(weight, mask, 0.0).to(tl.float32), tl.load(square, mask, 0.0).to(tl.float32)
        g = given * grad_scale
        second = at_least((g * g + epsilon) * take2 + second * keep2, FLOOR)
        u = direction(g, tl.rsqrt(second) * PER_UNIT, cap)
        if APPLY:
            noise, change = noise_for(at, given, key), u * lr
            if MOMENTUM:
                average = exp_avg + (at if DENSE else strided_flat(job, EXP_AVG, at))
                change = change * take1 + tl.load(average, mask, 0.0).to(tl.float32) * keep1
                store(average, change, noise, mask, STATE_TYPE, True)
            store(square, second, noise, mask, STATE_TYPE, True)
            store(weight, p - decayed(change, p, decay), noise >> 16, mask, TYPE, STOCHASTIC)
        else:
            grad_squares += given * given
            weight_squares += p * p
            update_squares += u * u
    if APPLY:
        if tile == 0:
            count_step(job, k)
    else:
        leave_totals(job, totals, tile, tl.sum(grad_squares), tl.sum(weight_squares), tl.sum(update_squares))


@triton.jit
def measure_gradients(
    jobs: tl.tensor,
    numbers: tl.tensor,
    work: tl.tensor,
    totals: tl.tensor,
    GRAD_TYPE: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGNED: tl.constexpr,
    N: tl.constexpr,
    STRIPS: tl.constexpr,
) -> None:
    job, _, tile = own_tile(jobs, numbers, work)
    size, strips = lay_out_run(job, tile, ALIGNED, N, STRIPS)
    grad, squares = array(job, GRADIENT, GRAD_TYPE, ALIGNED), tl.zeros((N,), tl.float32)
    for strip in range(strips):
        at = (tile * STRIPS + strip) * N + tl.arange(0, N)
        g = tl.load(grad + (at if DENSE else strided_flat(job, GRADIENT, at)), at < size, 0.0).to(tl.float32)
        squares += g * g
    leave_totals(job, totals, tile, tl.sum(squares), 0.0, 0.0)


@triton.jit
def apply_adam(
    jobs: tl.tensor,
    numbers: tl.tensor,
    work: tl.tensor,
    AMSGRAD: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    STATE_TYPE: tl.constexpr,
    DENSE: tl.constexpr,
    ALIGNED: tl.constexpr,
    N: tl.constexpr,
    STRIPS: tl.constexpr,
) -> None:
    job, k, tile = own_tile(jobs, numbers, work)
    if tl.load(k + OUTCOME) != 0:
        return
    size, strips = lay_out_run(job, tile, ALIGNED, N, STRIPS)
    weights, grad = array(job, WEIGHTS, TYPE, ALIGNED), array(job, GRADIENT, GRAD_TYPE, ALIGNED)
    exp_avg, exp_avg_sq = array(job, EXP_AVG, STATE_TYPE, ALIGNED), array(job, EXP_AVG_SQ, STATE_TYPE, ALIGNED)
    max_exp_avg_sq = array(job, MAX_EXP_AVG_SQ, STATE_TYPE, ALIGNED)
    keep1, take1 = tl.load(k + BETA1), tl.load(k + ONE_MINUS_BETA1)
    keep2, take2, epsilon = tl.load(k + BETA2), tl.load(k + ONE_MINUS_BETA2), tl.load(k + EPSILON)
    grad_scale, l2, unbias = tl.load(k + GRAD_SCALE), tl.load(k + L2), tl.load(k + UNBIAS1)
    lr, decay, key = tl.load(k + LR), tl.load(k + WEIGHT_DECAY), tl.load(job + KEY)
    for strip in range(strips):
        at = (tile * STRIPS + strip) * N + tl.arange(0, N)
        mask = at < size
        weight = weights + (at if DENSE else strided_flat(job, WEIGHTS, at))
        average = exp_avg + (at if DENSE else strided_flat(job, EXP_AVG, at))
        square = exp_avg_sq + (at if DENSE else strided_flat(job, EXP_AVG_SQ, at))
        given = tl.load(grad + (at if DENSE else strided_flat(job, GRADIENT, at)), mask, 0.0).to(tl.float32)
        p, first = tl.load(weight, mask, 0.0).to(tl.float32), tl.load(average, mask, 0.0).to(tl.float32)
        second = tl.load(square, mask, 0.0).to(tl.float32)
        g, noise = decayed(given * grad_scale, p, l2), noise_for(at, given, key)
        first, second = g * take1 + first * keep1, g * g * take2 + second * keep2
        store(average, first, noise, mask, STATE_TYPE, True)
        store(square, second, noise, mask, STATE_TYPE, True)
        if AMSGRAD:
            largest = max_exp_avg_sq + (at if DENSE else strided_flat(job, MAX_EXP_AVG_SQ, at))
            second = at_least(second, tl.load(largest, mask, 0.0).to(tl.float32))
            store(largest, second, noise, mask, STATE_TYPE, True)
        denominator = root(second) + epsilon
        u = tl.where(denominator == 0, 0.0, first * unbias / denominator)  # no step where nothing has accumulated
        store(weight, p - decayed(u, p, decay) * lr, noise >> 16, mask, TYPE, STOCHASTIC)
    if tile == 0:
        count_step(job, k)
