"""The NumPy classes against their formulas, and what they report and let be set."""

import copy
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import finfo

import fastadafactor as fa

from .reference import LR, UPDATES, Follower, adam_update, relative_error, step_error
from .support import DTYPES, assert_same_bits, bfloat16, normal, run_python

CLASSES = [fa.Adafactor, fa.Adam, fa.AdamW, fa.Lamb, fa.Lion, fa.SGD]
every_class = pytest.mark.parametrize("kind", CLASSES)
SHAPES = [(300, 260), (7,), (6, 4, 3, 3), (), (70001,)]


def arrays(seed, dtype=np.float32, shapes=SHAPES, scale=1.0):
    return [normal(shape, dtype, seed, scale) for shape in shapes]


def wide(values):
    return [np.array(value, np.float64) for value in values]


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("dtype", [*DTYPES, np.float64])
@pytest.mark.parametrize("limit", [None, 30.0])
def test_steps_follow_the_formula_in_every_dtype(isa, name, dtype, limit):
    params, follower = arrays(0, dtype), Follower(name, limit)
    optimizer = getattr(fa, name)(params, lr=LR, max_grad_norm=limit, **UPDATES[name][0])
    assert optimizer.grad_norm is None
    for seed in (1, 2, 3):
        before, grads = wide(params), arrays(seed, dtype, scale=seed**2)
        optimizer.step(grads)
        follower.check(before, wide(grads), wide(params), float(finfo(dtype).eps))
        assert optimizer.grad_norm == pytest.approx(follower.norm, rel=1e-6)


@pytest.mark.parametrize("name", UPDATES)
def test_float64_keeps_its_digits_and_its_state(name):
    (param,), state = arrays(0, np.float64, [(300, 260)]), {}
    optimizer = getattr(fa, name)([param], lr=LR, **UPDATES[name][0])
    for step in (1, 2, 3):
        before, grad = param.copy(), normal(param.shape, np.float64, step) / 3
        saved, optimizer = optimizer.state_dict(), getattr(fa, name)([param], **UPDATES[name][0])
        optimizer.load_state_dict(saved)
        optimizer.step([grad])
        assert step_error(before, param, UPDATES[name][1](before, grad, state, step=step)) < 1e-12


def test_lamb_without_its_trust_ratio_is_adamw(isa):
    (param,), (grad,) = arrays(0, shapes=[(33, 31)]), arrays(1, shapes=[(33, 31)])
    before = np.float64(param)
    fa.Lamb([param], lr=0.1, weight_decay=0.1, trust_ratio=False).step([grad])
    update = adam_update(before, np.float64(grad), {}, lr=0.1, step=1, eps=1e-6, weight_decay=0.1)
    assert step_error(before, param, update) < 2e-5


LARGEST = [
    *[(64, 48, 3, 3), (3, 3, 48, 64), (64, 3, 3, 48), (64, 3, 7, 7), (40, 40, 40), (50, 40, 40), (33, 2, 33, 2, 33)],
    *[(70, 90), (31, 900), (128, 32, 1, 1), (40,), (), (32, 5, 70)],
]


@pytest.fixture(scope="module")
def optax_adafactor(tmp_path_factory):
    """In a process of its own, since jax's threads make every later fork unsafe."""
    pytest.importorskip("optax")
    path = tmp_path_factory.mktemp("optax") / "adafactor.npz"
    run_python(f"""
        import jax, numpy as np, optax
        from tests.test_classes import LARGEST, arrays
        jax.config.update("jax_enable_x64", True)
        optimizer, params = optax.adafactor(0.1, min_dim_size_to_factor=32), arrays(0, np.float64, LARGEST)
        state, update = optimizer.init(params), jax.jit(optimizer.update)
        for seed in (1, 2, 3):
            grads = [grad**3 for grad in arrays(seed, np.float32, LARGEST)]
            updates, state = update([np.float64(grad) for grad in grads], state, params)
            params = [param + np.asarray(change) for param, change in zip(params, updates)]
        np.savez({str(path)!r}, *params)
    """)
    return list(np.load(path).values())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_factoring_the_largest_axes_follows_optax(isa, optax_adafactor, dtype):
    params = arrays(0, dtype, LARGEST)
    optimizer = fa.Adafactor(params, lr=0.1, factor="largest")
    for seed in (1, 2, 3):
        optimizer.step([grad**3 for grad in arrays(seed, shapes=LARGEST)])
    for start, got, expected in zip(wide(arrays(0, shapes=LARGEST)), params, optax_adafactor, strict=True):
        assert step_error(start, got, start - expected) < 2e-5, start.shape


def test_each_factoring_refuses_the_others_state():
    last, largest = (fa.Adafactor([normal((40, 40))], factor=factor) for factor in ("last", "largest"))
    for source, target in [(last, largest), (largest, last)]:
        with pytest.raises(ValueError, match="saved with factor="):
            target.load_state_dict(source.state_dict())
    largest.load_state_dict(largest.state_dict())


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float64])
def test_a_bfloat16_second_moment_decays(isa, dtype):
    optimizer = fa.AdamW([np.ones(4099, dtype)], state_dtype=bfloat16)
    optimizer.step([np.full(4099, 30.0)])
    for _ in range(1000):
        optimizer.step([np.zeros(4099, dtype)])
    assert optimizer._states[0]["exp_avg_sq"].dtype == bfloat16
    assert optimizer.state_dict()["state/0/exp_avg_sq"].mean() == pytest.approx(0.9 * 0.999**1000, rel=0.02)


def test_adafactors_bfloat16_state_is_the_full_size_part_and_has_no_bias(isa):
    def trained(**options):
        optimizer = fa.Adafactor(arrays(0, shapes=[(60, 70), (4099,)]), lr=0.01, beta1=0.999, **options)
        for step in range(1000):
            optimizer.step([np.full(shape, 0.997**step, np.float32) for shape in [(60, 70), (4099,)]])
        return optimizer

    narrow, full = trained(state_dtype="bfloat16"), trained().state_dict()
    assert [[key for key in state if getattr(state[key], "dtype", 0) == bfloat16] for state in narrow._states] == [
        ["exp_avg"],
        ["exp_avg", "exp_avg_sq"],
    ]
    for key in ("state/0/exp_avg", "state/1/exp_avg", "state/1/exp_avg_sq"):
        assert narrow.state_dict()[key].mean() == pytest.approx(full[key].mean(), rel=0.02)


@pytest.mark.parametrize("kind", [fa.AdamW, fa.Lion])
def test_a_checkpoint_loads_into_either_state_dtype(kind):
    params, twins = arrays(0), arrays(0)
    narrow, resumed, full = kind(params, state_dtype=bfloat16), kind(twins, state_dtype=bfloat16), kind(arrays(0))
    narrow.step(arrays(1))
    full.load_state_dict(narrow.state_dict())
    resumed.load_state_dict(full.state_dict())
    for twin, param in zip(twins, params, strict=True):
        twin[...] = param
    narrow.step(arrays(2))
    resumed.step(arrays(2))
    for key, value in narrow.state_dict().items():
        assert_same_bits(resumed.state_dict()[key], value)


@pytest.mark.parametrize("kind", [fa.Adafactor, fa.AdamW])
@pytest.mark.parametrize("steps_each", [1, 10])
@pytest.mark.parametrize("moving", [np.s_[:], np.s_[40:], np.s_[:, 96:]], ids=["all", "last rows", "last columns"])
def test_new_optimizers_do_not_replay_their_noise(kind, steps_each, moving):
    whole, grad = np.ones((64, 128), bfloat16), np.zeros((64, 128), bfloat16)
    param, grad[moving] = whole[moving], 1
    options = {"scale_parameter": False} if kind is fa.Adafactor else {"weight_decay": 0}
    for _ in range(1000 // steps_each):
        optimizer = kind([whole], lr=1e-4, **options)
        for _ in range(steps_each):
            optimizer.step([grad])
    # Each weight takes a binomial number of moves of 2^-8, whose deviation is 0.02.
    assert abs(np.float64(param) - 0.9).max() < 0.1
    assert np.float64(param).mean() == pytest.approx(0.9, abs=2e-3)
    assert np.float64(param).std() == pytest.approx(0.0195, rel=0.06)


def test_an_optimizer_for_each_parameter_shares_no_noise():
    def moves(seed):
        """The weights are the same, and only the gradients differ."""
        param, grad = np.full(60000, 1.5, bfloat16), abs(normal(60000, seed=seed)) + 1
        fa.AdamW([param], lr=2**-8, weight_decay=0).step([grad])
        return np.float64(param)

    assert abs(np.corrcoef(moves(1), moves(2))[0, 1]) < 0.03


@every_class
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("limit", [None, 1.0])
def test_a_dead_run_is_counted_and_warns_again(kind, dtype, limit):
    params = arrays(0, dtype, [(3,), (4,)])
    optimizer = kind(params, lr=1e-3, max_grad_norm=limit)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(1000):
            optimizer.step([np.full(3, np.nan), np.ones(4)])
    each = 2 if limit else 1
    assert optimizer.skipped == copy.deepcopy(optimizer).skipped == 1000 * each
    assert [str(warning.message).rpartition("(")[2] for warning in caught] == [
        f"{count} skipped so far)" for count in (each, 10, 100, 1000)
    ]
    assert np.isnan(optimizer.grad_norm)
    assert np.array_equal(params[1], normal((4,), dtype)) == bool(limit)


CHANGES = [
    *((kind, {"weight_decay": 0.5, "max_grad_norm": 0.1, "seed": 3, "state_dtype": bfloat16}) for kind in CLASSES),
    (fa.Adafactor, {"beta1": 0.5, "scale_parameter": False, "eps": (0.1, 0.1), "factor": "largest"}),
    (fa.AdamW, {"amsgrad": True, "betas": (0.5, 0.5), "maximize": True, "rounding": "nearest"}),
    (fa.SGD, {"momentum": 0.9, "dampening": 0.5}),
    (fa.Lamb, {"trust_ratio": False}),
]


@pytest.mark.parametrize(("kind", "changes"), CHANGES, ids=str)
def test_assigned_options_take_effect(kind, changes):
    params, twins = arrays(0, np.float16), arrays(0, np.float16)
    optimizer, twin = kind(params, lr=0.1), kind(twins, lr=0.1, **changes)
    for name, value in changes.items():
        setattr(optimizer, name, value)
        assert getattr(optimizer, name) == getattr(twin, name)
    for seed in (1, 2):
        optimizer.step(arrays(seed))
        twin.step(arrays(seed))
    for param, expected in zip(params, twins, strict=True):
        assert_same_bits(param, expected)


def test_options_that_are_switched_on_during_a_run():
    (param,) = arrays(0, shapes=[(8, 6, 3, 3)])
    optimizer = fa.Adafactor([param], lr=0.1)
    optimizer.step([param * 2])
    optimizer.beta1, before = 0.9, param.copy()
    optimizer.step([param * 2])
    assert relative_error(optimizer.state_dict()["state/0/exp_avg"], before - param) < 2e-5
    for name, value, error in [
        ("factor", "largest", ValueError),
        ("weight_decay", -1, ValueError),
        ("learning_rate", 0.1, AttributeError),
        ("skipped", 0, AttributeError),
    ]:
        with pytest.raises(error):
            setattr(optimizer, name, value)
    assert (optimizer.factor, optimizer.weight_decay) == ("last", 0)


@pytest.mark.parametrize(("saved", "own"), [({"lr": 1e-5}, {}), ({"lr": 1e-5}, {"warmup_init": True}), ({}, {"lr": 1})])
def test_the_saved_rate_replaces_the_constructors(saved, own):
    params, twins = arrays(0), arrays(0)
    source, target = fa.Adafactor(params, **saved), fa.Adafactor(twins, **own)
    target.load_state_dict(source.state_dict())
    assert target.lr == saved.get("lr")
    source.step(arrays(1))
    target.step(arrays(1))
    assert_same_bits(twins[0], params[0])


@every_class
def test_a_reshaped_parameter_is_refused(kind):
    param = normal((4, 6))
    optimizer = kind([param], **{"momentum": 0.9} if kind is fa.SGD else {})
    optimizer.step([normal((4, 6))])
    param.resize((6, 4), refcheck=False)
    with pytest.raises(ValueError, match="no longer fits"):
        optimizer.step([normal((6, 4))])


@every_class
def test_torchs_arguments_point_to_its_classes(kind):
    torch = pytest.importorskip("torch")
    for params in (torch.nn.Linear(2, 2).parameters(), [{"params": []}]):
        with pytest.raises(TypeError, match=r"fastadafactor\.torch"):
            kind(params)
    with pytest.raises(TypeError, match="in_backward"):
        kind([normal((3,))], in_backward=True)


@every_class
def test_an_infinite_weight_stays_so_without_decay(isa, kind):
    param = np.float32([1, -np.inf])
    options = {"scale_parameter": False} if kind is fa.Adafactor else {"trust_ratio": False} if kind is fa.Lamb else {}
    kind([param], lr=0.1, weight_decay=0, **options).step([np.ones(2)])
    np.testing.assert_allclose(param, [0.9, -np.inf], rtol=1e-5)


SPOILS = {
    "nothing": lambda param, grad: grad,
    "read-only": lambda param, grad: param.setflags(write=False) or grad,
    "reshaped": lambda param, grad: param.resize((6, 4), refcheck=False) or grad.reshape(6, 4),
    "integers": lambda param, grad: grad.astype(np.int32),
    "swapped bytes": lambda param, grad: grad.astype(">f4"),
    "masked": lambda param, grad: np.ma.masked_less(grad, 0),
    "matrix": lambda param, grad: grad.view(type("Subclass", (np.ndarray,), {})),
    "transposed": lambda param, grad: grad.T,
    "list": lambda param, grad: grad.tolist(),
    "itself": lambda param, grad: param[::-1],
}


@given(st.sampled_from(CLASSES), st.sampled_from(list(SPOILS)), st.sampled_from(DTYPES), st.integers(0, 2))
def test_the_fast_check_and_pythons_agree(kind, spoil, dtype, steps_before):
    def verdict(forgets):
        param = normal((4, 6), dtype)
        optimizer = kind([param], lr=0.1)
        for _ in range(steps_before):
            optimizer.step([normal((4, 6), seed=1)])
        grad = SPOILS[spoil](param, normal((4, 6), seed=2))
        if forgets:  # a copied slot has not been fitted, so the fast check declines
            optimizer._slots = copy.deepcopy(optimizer._slots)
        try:
            optimizer.step([grad])
        except (TypeError, ValueError) as error:
            return str(error), param.tobytes()
        return "stepped", param.tobytes()

    assert verdict(False) == verdict(True)
