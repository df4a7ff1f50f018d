"""AdamW against torch, and LAMB against optax and its formula."""

import numpy as np
import pytest

import fastadafactor as fa

from .reference import relative_error
from .support import DTYPES, assert_same_bits, assert_same_for_any_thread_count, bfloat16, normal, run_python

SHAPES = [(), (15,), (16,), (17,), (4097,), (33, 31), (32769,), (300, 400), (4, 3, 2)]


def arrays(seed, dtype=np.float32):
    return [normal(shape, dtype, seed) for shape in SHAPES]


def assert_follows(kind, options, expected):
    params = arrays(0)
    optimizer = kind(params, **options)
    for seed in range(1, 11):
        optimizer.step(arrays(seed))
    for got, want, start in zip(params, expected, arrays(0), strict=True):
        assert relative_error(got - np.float64(start), np.asarray(want) - np.float64(start)) < 5e-5


@pytest.mark.parametrize(
    "options",
    [{}, {"betas": (0.5, 0.7), "eps": 0.1, "weight_decay": 0.3}, {"amsgrad": True, "maximize": True}],
    ids=str,
)
def test_adamw_follows_torch(isa, options):
    torch = pytest.importorskip("torch")
    params = [torch.tensor(array, dtype=torch.float64) for array in arrays(0)]
    optimizer = torch.optim.AdamW(params, lr=0.1, **options)
    for seed in range(1, 11):
        for param, grad in zip(params, arrays(seed), strict=True):
            param.grad = torch.tensor(grad, dtype=torch.float64)
        optimizer.step()
    assert_follows(fa.AdamW, {"lr": 0.1} | options, params)


@pytest.fixture(scope="module")
def optax_lamb(tmp_path_factory):
    """In a process of its own, since jax's threads make every later fork unsafe."""
    pytest.importorskip("optax")
    path = tmp_path_factory.mktemp("optax") / "lamb.npz"
    run_python(f"""
        import jax, numpy as np, optax
        from tests.test_adamw_lamb import arrays
        jax.config.update("jax_enable_x64", True)
        optimizer, params = optax.lamb(0.1, 0.8, 0.99, 1e-2, weight_decay=0.2), arrays(0, np.float64)
        state, update = optimizer.init(params), jax.jit(optimizer.update)
        for seed in range(1, 11):
            updates, state = update(arrays(seed, np.float64), state, params)
            params = [param + np.asarray(change) for param, change in zip(params, updates)]
        np.savez({str(path)!r}, *params)
    """)
    return list(np.load(path).values())


def test_lamb_follows_optax(isa, optax_lamb):
    assert_follows(fa.Lamb, {"lr": 0.1, "betas": (0.8, 0.99), "eps": 1e-2, "weight_decay": 0.2}, optax_lamb)


def test_lamb_moves_zero_weights(isa):
    param = np.zeros(10, np.float32)
    fa.Lamb([param], lr=0.01).step([np.ones(10)])
    np.testing.assert_allclose(param, -0.01, rtol=1e-5)


@pytest.mark.parametrize("kind", [fa.AdamW, fa.Lamb])
def test_nothing_accumulated_is_no_step(isa, kind):
    param = normal((20,))
    kind([param], eps=0, weight_decay=0).step([np.zeros(20)])
    assert_same_bits(param, normal((20,)))


@pytest.mark.parametrize("kind", [fa.AdamW, fa.Lamb])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_small_16_bit_updates_add_up(isa, kind, dtype):
    param, grad = np.ones(4099, dtype), np.full(4099, 1e-3, dtype)
    optimizer = kind([param], lr=1e-4, weight_decay=0)
    for _ in range(200):
        optimizer.step([grad])
    assert param.astype(np.float64).mean() == pytest.approx(0.98, abs=1e-3)


@pytest.mark.parametrize("kind", [fa.AdamW, fa.Lamb])
@pytest.mark.parametrize("dtype", DTYPES)
def test_same_bits_for_any_thread_count(isa, kind, dtype):
    def train():
        params = arrays(0, dtype)
        kind(params).step(arrays(1, dtype))
        return params

    assert_same_for_any_thread_count(train)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [1, 37, 70001])
def test_the_lamb_primitive(isa, dtype, length):
    var, m, grad = (normal((length,), dtype, seed) for seed in range(3))
    v = normal((length,), seed=3) ** 2
    p, g = var.astype(np.float64), grad.astype(np.float64)
    new_m, new_v = 0.9 * m.astype(np.float64) + 0.1 * g, 0.99 * v + 0.01 * g**2
    u = new_m / (1 - 0.9**3) / (np.sqrt(new_v / (1 - 0.99**3)) + 1e-6) + 0.01 * p
    assert fa.ops.lamb(var, m, v, 0.1, 0.9, 0.99, 1e-6, 0.01, np.int32([3]), grad) is var
    tolerance = {np.float32: 1e-6, np.float16: 1e-3, bfloat16: 8e-3}[dtype]
    assert relative_error(var, p - 0.1 * np.linalg.norm(p) / np.linalg.norm(u) * u) < tolerance
    assert relative_error(m, new_m) < tolerance
    assert relative_error(v, new_v) < 1e-6


def test_the_lamb_primitive_refuses():
    var, m, v, grad = (np.ones(4, np.float32) for _ in range(4))
    good = {
        "var": var,
        "m": m,
        "v": v,
        "lr": 0.1,
        "beta1": 0.9,
        "beta2": 0.9,
        "epsilon": 0,
        "decay": 0,
        "global_step": 1,
    }
    for changed, error, pattern in [
        ({"v": v.astype(np.float16)}, TypeError, "'v'"),
        ({"m": var}, ValueError, "overlap"),
        ({"grad": var[::-1]}, ValueError, "overlap"),
        ({"grad": grad[:3]}, ValueError, "shape"),
        ({"global_step": 0}, ValueError, "global_step"),
        ({"beta1": 1}, ValueError, "beta1"),
        ({"grad": grad * np.nan}, FloatingPointError, "not finite"),
    ]:
        with pytest.raises(error, match=pattern):
            fa.ops.lamb(**good | {"grad": grad} | changed)
        assert (var == 1).all() and (m == 1).all() and (v == 1).all()
