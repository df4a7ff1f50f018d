"""Stochastic rounding keeps small updates, without bias, and repeats exactly."""

import numpy as np
import pytest

import fastadafactor as fa

from .support import assert_same_bits, bfloat16

HALVES = [np.float16, bfloat16]


def stepped(start, dtype, lr, steps=1, shape=(300, 200), gradient=1, count=1, **options):
    params = [np.full(shape, start, dtype) for _ in range(count)]
    optimizer = fa.Adafactor(params, lr=lr, scale_parameter=False, **options)
    grads = [np.full(shape, gradient, dtype)] * count
    for _ in range(steps):
        optimizer.step(grads)
    return np.stack(params).astype(np.float64)


@pytest.mark.parametrize("dtype", HALVES)
def test_small_updates_add_up(isa, dtype):
    assert stepped(1, dtype, 1e-4, 1000, (64, 64)).mean() == pytest.approx(0.9, abs=1e-3)
    assert stepped(1, dtype, 1e-4, 1000, (64, 64), rounding="nearest").mean() == 1


@pytest.mark.parametrize("dtype", HALVES)
def test_small_weight_decay_adds_up(isa, dtype):
    assert stepped(1, dtype, 1e-3, 1000, (64, 64), gradient=0, weight_decay=0.01).mean() == pytest.approx(
        0.990, abs=4e-4
    )


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (bfloat16, 1.5, 2**-7),
        (bfloat16, -1.5, 2**-7),
        (np.float16, 1.5, 2**-10),
        (np.float16, -1.5, 2**-10),
        (np.float16, 2**-14, 2**-24),
        (np.float16, -(2**-20), 2**-24),
        (np.float16, 0, 2**-24),
    ],
)
@pytest.mark.parametrize("fraction", [0, 0.02, 0.5, 0.9])
def test_the_chance_of_moving_is_the_fraction_of_the_spacing(isa, dtype, start, spacing, fraction):
    moves = (start - stepped(start, dtype, fraction * spacing)) / spacing
    assert set(np.unique(moves)) == ({0, 1} if fraction else {0})
    assert moves.mean() == pytest.approx(fraction, abs=4 * np.sqrt(fraction / moves.size))


@pytest.mark.parametrize("dtype", HALVES)
def test_noise_is_unrelated_between_elements_parameters_seeds_and_steps(dtype):
    half_spacing = 2**-11 if dtype is np.float16 else 2**-8
    first, second = stepped(1.5, dtype, half_spacing, count=2)
    others = [second, stepped(1.5, dtype, half_spacing, seed=1), stepped(1.5, dtype, half_spacing, steps=2) - first]
    for other in [*others, *(np.roll(first, lag) for lag in (1, 2, 16, 200, 256))]:
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.03
    assert_same_bits(first, stepped(1.5, dtype, half_spacing)[0])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("start", [np.inf, -np.inf, np.nan])
def test_weights_that_are_not_finite_stay_so(isa, dtype, start):
    np.testing.assert_array_equal(stepped(start, dtype, 1e-3), start)
