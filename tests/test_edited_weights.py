"""Adafactor remembers the weights' RMS between steps. Whatever the caller does to them, the step must be right."""

import numpy as np
import pytest

import fastadafactor as fa

from .reference import adafactor_update, step_error
from .support import DTYPES, assert_same_bits, assert_same_for_any_thread_count, bfloat16, normal

SHAPES = [(70001,), (515, 259), (3, 50001), (50001, 3), (130, 77, 3, 3), (200, 20, 20), (300, 229, 1, 1)]


def scale_all(param):
    param *= 3


def scale_the_end(param):
    param.flat[param.size // 2 :] *= 5


def clear_the_end(param):
    param.flat[4096:] = 0


def settled(shape, dtype=np.float32, order="C", **options):
    """An optimizer that has come to trust what it remembers."""
    param, grad = np.array(normal(shape, dtype), order=order), normal(shape, dtype, seed=1)
    optimizer = fa.Adafactor([param], **{"lr": 0.1} | options)
    for _ in range(3):
        optimizer.step([grad])
    return optimizer, param, grad


def right_update(optimizer, param, grad, **options):
    saved = {key.removeprefix("state/0/"): value for key, value in optimizer.state_dict().items()}
    beta2 = 1 - (saved["step"] + 1) ** -0.8
    return adafactor_update(param, grad, saved, lr=optimizer.lr, beta2=beta2, scale_parameter=True, **options)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("edit", [scale_all, scale_the_end, clear_the_end])
@pytest.mark.parametrize(("order", "weight_decay"), [("C", 0), ("F", 0.3)])
def test_steps_after_an_edit(isa, shape, edit, order, weight_decay):
    optimizer, param, grad = settled(shape, order=order, weight_decay=weight_decay)
    for step in range(4):
        if step < 2:
            edit(param)
        before, update = param.copy(), right_update(optimizer, param, grad, weight_decay=weight_decay)
        optimizer.step([grad])
        assert step_error(before, param, update) < 2e-5


def test_removing_a_huge_weight_costs_the_others_no_precision():
    param, grad = normal((300, 300)), normal((300, 300), seed=1)
    optimizer = fa.Adafactor([param], lr=0.0)
    param[-1, -1] = 1e12
    for _ in range(3):
        optimizer.step([grad])
    param[-1, -1], optimizer.lr = 0, 0.1
    before, update = param.copy(), right_update(optimizer, param, grad)
    optimizer.step([grad])
    assert step_error(before, param, update) < 2e-5


def test_a_corrected_16_bit_step_has_no_bias():
    optimizer, param, grad = settled((500, 500), bfloat16, lr=1e-3)
    scale_the_end(param)
    before, update = param.astype(np.float64), right_update(optimizer, param, grad)
    optimizer.step([grad])
    assert np.vdot(before - param.astype(np.float64), update) / np.vdot(update, update) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_remembering_changes_no_bit(isa, shape, dtype):
    optimizer, param, grad = settled(shape, dtype)
    state, twin = optimizer.state_dict(), param.copy()
    assert state.pop("state/0/memo").view(np.float64)[2] == 1
    forgetful = fa.Adafactor([twin], lr=0.1)
    forgetful.load_state_dict(state)
    optimizer.step([grad])
    forgetful.step([grad])
    assert_same_bits(param, twin)


def test_a_corrected_step_resumes_exactly_on_any_thread_count():
    def train():
        optimizer, param, grad = settled((700, 500))
        scale_the_end(param)
        twin = param.copy()
        resumed = fa.Adafactor([twin], lr=0.1)
        resumed.load_state_dict(optimizer.state_dict())
        optimizer.step([grad])
        resumed.step([grad])
        assert_same_bits(param, twin)
        return [param]

    assert_same_for_any_thread_count(train)


def test_a_nan_written_into_the_weights_does_not_spread():
    optimizer, param, grad = settled((300, 300))
    param[-1, -1] = np.nan
    before = param.copy()
    with pytest.warns(RuntimeWarning, match="Took back.*weights are not finite.*the state counts this gradient"):
        optimizer.step([grad])
    np.testing.assert_allclose(param, before, atol=1e-6)
    before, state = param.copy(), optimizer.state_dict()
    with pytest.warns(RuntimeWarning, match="Skipped.*weights are not finite"):
        optimizer.step([grad])
    assert_same_bits(param, before)
    assert_same_bits(optimizer.state_dict()["state/0/exp_avg_sq_row"], state["state/0/exp_avg_sq_row"])
    assert (optimizer.state_dict()["state/0/step"], optimizer.skipped) == (4, 2)
