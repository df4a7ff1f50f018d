"""Saving and resuming the NumPy classes."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import fastadafactor as fa

from .reference import adafactor_update, step_error
from .support import DTYPES, assert_same_bits, normal

SHAPES = {"dense/kernel": (300, 300), "dense/bias": (7,), "conv": (6, 3, 3), "scale": ()}
KINDS = [(fa.Adafactor, {}), (fa.Adafactor, {"beta1": 0.9}), (fa.AdamW, {"amsgrad": True}), (fa.Lamb, {})]
KINDS += [(fa.SGD, {"momentum": 0.9, "dampening": 0.5}), (fa.Lion, {"state_dtype": "bfloat16"}), (fa.Adam, {})]


def arrays(dtype=np.float32, seed=0):
    return {name: normal(shape, dtype, seed) for name, shape in SHAPES.items()}


@pytest.mark.parametrize(("kind", "options"), KINDS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_resuming_is_bit_exact(kind, options, dtype, tmp_path):
    params = arrays(dtype)
    optimizer = kind(params, lr=0.1, seed=7, **options)
    optimizer.lr = 0.01
    for seed in (1, 2, 3):
        optimizer.step(arrays(dtype, seed))
    state = optimizer.state_dict()
    loaded_params = {name: params[name].copy() for name in reversed(params)}
    copies = [copy.deepcopy((params, optimizer)), pickle.loads(pickle.dumps((params, optimizer)))]
    optimizer.step(arrays(dtype, 4))
    np.savez(tmp_path / "state.npz", **state)  # after that step, since it is a snapshot
    loaded = kind(loaded_params, lr=0.1, **options)
    loaded.load_state_dict(np.load(tmp_path / "state.npz"))
    for other_params, other in [(loaded_params, loaded), *copies]:
        other.step(arrays(dtype, 4))
        for name, param in params.items():
            assert_same_bits(other_params[name], param)


def test_loading_copies():
    optimizer = fa.Adafactor(arrays())
    state = optimizer.state_dict()
    optimizer.load_state_dict(state)
    optimizer.step(arrays(seed=1))
    assert not state["state/conv/exp_avg_sq_row"].any()


@pytest.mark.parametrize(
    ("changed", "error", "pattern"),
    [
        ({"state/scale/exp_avg_sq": None}, ValueError, "lacks 'state/scale/exp_avg_sq'"),
        ({"state/other/step": np.array(1)}, ValueError, "state/other/step"),
        ({"state/conv/exp_avg": np.zeros((6, 3, 3), np.float32)}, ValueError, "exp_avg"),
        ({"state/conv/exp_avg_sq_col": np.zeros((3, 6), np.float32)}, ValueError, "shape"),
        ({"state/scale/exp_avg_sq": np.float32(np.nan)}, ValueError, "finite"),
        ({"state/scale/exp_avg_sq": np.float32(-1)}, ValueError, "negative"),
        ({"state/scale/exp_avg_sq": np.float16(1)}, TypeError, "float32"),
        ({"state/scale/step": np.array(-1)}, ValueError, "step"),
        ({"lr": np.array(np.nan)}, ValueError, "lr"),
        ({"format_version": np.array(2)}, ValueError, "format_version"),
        ({"algorithm": np.array(2)}, ValueError, "Lamb"),
    ],
)
def test_state_that_does_not_fit_is_refused_whole(changed, error, pattern):
    source, optimizer = fa.Adafactor(arrays(), lr=0.1), fa.Adafactor(arrays(), lr=0.1)
    source.step(arrays(seed=1))
    before = optimizer.state_dict()
    with pytest.raises(error, match=pattern):
        optimizer.load_state_dict({k: v for k, v in (source.state_dict() | changed).items() if v is not None})
    for key, value in optimizer.state_dict().items():
        assert_same_bits(value, before[key])


def test_format_1_still_loads():
    """The file holds three steps of `Adafactor(arrays(), lr=0.1, seed=5)` on the gradients of seeds 1 to 3."""
    saved, params = np.load(Path(__file__).parent / "golden/state_format_1.npz"), arrays()
    optimizer = fa.Adafactor(params, lr=1.0)
    optimizer.load_state_dict(saved)
    for key, value in optimizer.state_dict().items():
        assert_same_bits(value, saved[key])
    optimizer.step(arrays(seed=4))
    for name, before in arrays().items():
        state = {}
        for step in (1, 2, 3, 4):
            grad = arrays(seed=step)[name]
            update = adafactor_update(before, grad, state, lr=0.1, beta2=1 - step**-0.8, scale_parameter=True)
        assert step_error(before, params[name], update) < 2e-5
