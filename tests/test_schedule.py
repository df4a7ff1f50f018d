"""The sharing of work among threads, the floating-point mode that they work in, and many interleaved parameters."""

import numpy as np
import pytest

import fastadafactor as fa

from .support import DTYPES, assert_same_bits, bfloat16, normal

# Large jobs that need different scratch, jobs that others may help with, and small ones.
MODEL = [(1500, 1400), (64,), (300, 300), (2_100_001,), (33, 1000), (8, 8), (700, 3100), (181, 181), (256, 128, 3, 3)]
KINDS = [fa.Adafactor, fa.AdamW, fa.Lamb, fa.Lion]


@pytest.mark.parametrize("kind", KINDS)
def test_neither_threads_nor_company_change_a_bit(kind):
    start, grads = ([normal(shape, bfloat16, seed) for shape in MODEL] for seed in (0, 1))
    grads[2], grads[6] = np.asfortranarray(grads[2]), np.asfortranarray(grads[6])

    def train(threads, steps):
        fa.set_num_threads(threads)
        params = [param.copy() for param in start]
        optimizer = kind(params, lr=0.01)
        for step in steps:
            optimizer.step(step)
        return params

    one_at_a_time = [[grad if grad is chosen else None for grad in grads] for chosen in grads]
    expected = train(1, one_at_a_time * 2)
    for threads in 1, 2, 3, 16, 67:
        for got, want in zip(train(threads, [grads] * 2), expected, strict=True):
            assert_same_bits(got, want)


def subnormals(array):
    array = np.asarray(array, np.float32)
    return np.count_nonzero((array != 0) & (abs(array) < np.finfo(np.float32).tiny))


@pytest.mark.parametrize(
    ("kind", "options"),
    [(fa.AdamW, {}), (fa.Lion, {"betas": (0.9, 0.9)}), (fa.SGD, {"momentum": 0.9}), (fa.Adafactor, {"beta1": 0.9})],
)
@pytest.mark.parametrize("scale", [0, 1e-20])
def test_no_state_becomes_subnormal(isa, kind, options, scale):
    fa.set_num_threads(2)
    shape = (300, 300)
    optimizer = kind([normal(shape)], lr=1e-3, **options)
    (key,) = (key for key in optimizer.state_dict() if key.endswith(("exp_avg", "momentum_buffer")))
    optimizer.load_state_dict(optimizer.state_dict() | {key: normal(shape, scale=1e-37), "state/0/step": np.array(9)})
    for _ in range(3):
        optimizer.step([normal(shape, seed=1, scale=scale)])
    state = [value for value in optimizer.state_dict().values() if value.dtype == np.float32]
    assert state
    assert sum(map(subnormals, state)) == 0
    assert subnormals(np.float32([1e-30]) * np.float32(1e-10)) == 1  # the caller's own mode is back


@pytest.mark.parametrize("kind", [*KINDS, fa.SGD])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
def test_a_subnormal_weight_keeps_its_value(isa, kind, dtype, rounding):
    bits = np.arange(1, 121, dtype=f"u{np.dtype(dtype).itemsize}").reshape(3, 40)
    param = bits.view(dtype).copy()
    kind([param], lr=0.01, weight_decay=0, rounding=rounding).step([np.zeros_like(param)])
    assert_same_bits(param, bits.view(dtype))


PARTS = {
    "columns": lambda a: list(a.T),
    "reversed columns": lambda a: list(a[::-1].T),
    "uneven columns": lambda a: [a[:: 2 + j % 7, j] for j in range(200)],
    "tiles": lambda a: [a[i : i + 4, j : j + 5] for i in range(0, 12, 4) for j in range(0, 200, 5)],
    "every hundredth": lambda a: [a.ravel()[i::100] for i in range(100)],
    "wrapped": lambda a: [a.ravel()[3:-197].reshape(11, 200)[:, j : j + 8] for j in range(0, 200, 8)],
}


@pytest.mark.parametrize("name", PARTS)
def test_interleaved_parameters_are_told_apart_without_comparing_pairs(name, monkeypatch):
    compared, shares_memory = [], np.shares_memory
    monkeypatch.setattr(np, "shares_memory", lambda *pair: compared.append(pair) or shares_memory(*pair))
    params = PARTS[name](np.zeros((12, 200), np.float32))
    fa.SGD(params, lr=1.0).step([np.ones_like(param) for param in params])
    assert all((param == -1).all() for param in params)
    assert len(compared) <= 4 * len(params)


@pytest.mark.parametrize("name", PARTS)
def test_any_overlap_among_many_interleaved_parameters_is_refused(name):
    whole, random = np.zeros((12, 200), np.float32), np.random.default_rng(0)
    refusals = 0
    for _ in range(60):
        params = [part for part in PARTS[name](whole) if random.random() < 0.4]
        intruder = whole.ravel()[random.integers(2000) :: random.choice([1, 100, 199, 200])][: random.integers(1, 4)]
        if any(np.shares_memory(intruder, param) for param in params):
            refusals += 1
            with pytest.raises(ValueError, match="share memory"):
                fa.SGD([*params, intruder])
        else:
            fa.SGD([*params, intruder])
    assert 0 < refusals < 60
