"""Resuming, and exchanging checkpoints with transformers and torch."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers.optimization

from fastadafactor.torch import Adafactor, AdamW

from .support import assert_equal, clones, every_class, parameters, through_a_file, train

Theirs = transformers.optimization.Adafactor


@every_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_resuming_is_bit_exact(kind, dtype):
    optimizer = kind(parameters(dtype), lr=np.float64(0.01), seed=3)
    params = train(optimizer, [1, 2, 3], scale=1e3)
    optimizer.param_groups[0]["lr"] = np.float32(0.02)
    resumed = kind(clones(params), lr=1.0)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    others = [resumed, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    train(optimizer, [4, 5], scale=1e3)
    for other in others:
        assert_equal(train(other, [4, 5], scale=1e3), params)
        assert_equal(other.state_dict()["state"], optimizer.state_dict()["state"])


@every_class
def test_empty_state_loads_and_hooks_run(kind):
    optimizer, seen = kind(parameters(), lr=0.1), []
    empty = optimizer.state_dict()
    train(optimizer, [1])
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.load_state_dict(empty)
    assert seen == [4, 4, 0, 0]


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        ((Adafactor, Theirs), {}),
        ((Adafactor, Theirs), {"lr": 0.1, "relative_step": False, "beta1": 0.9, "scale_parameter": False}),
        ((AdamW, torch.optim.AdamW), {"lr": 0.1}),
        ((AdamW, torch.optim.AdamW), {"lr": 0.1, "amsgrad": True, "fused": True}),
    ],
)
@pytest.mark.parametrize("direction", [1, -1])
def test_checkpoints_cross_in_both_directions(kinds, options, direction):
    source_kind, target_kind = kinds[::direction]
    source = source_kind(parameters(), **options)
    target = target_kind(clones(train(source, [1, 2])))
    target.load_state_dict(through_a_file(source.state_dict()))
    torch.testing.assert_close(train(target, [3, 4]), train(source, [3, 4]))
    for got, expected in zip(target.state.values(), source.state.values(), strict=True):
        assert got.pop("step") == expected.pop("step") == 4
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 1), (torch.float16, 1e3)])
def test_16_bit_state_from_transformers(dtype, scale):
    source = Theirs(parameters(dtype), beta1=0.9)
    params = train(source, [1, 2], scale)
    source.load_state_dict(source.state_dict())  # casts the state to 16 bits
    target = Adafactor(clones(params))
    target.load_state_dict(through_a_file(source.state_dict()))
    expected = source.state_dict()["state"][0]["exp_avg_sq_row"].float().clamp(max=65504)
    assert_equal(target.state_dict()["state"][0]["exp_avg_sq_row"], expected)
    assert all(param.isfinite().all() for param in train(target, [3], scale))


@pytest.mark.parametrize(
    ("spoil", "pattern"),
    [
        (lambda saved: saved["state"][2].update(exp_avg_sq_row=torch.ones(3)), "shape"),
        (lambda saved: saved["state"][2].pop("exp_avg_sq_col"), "lacks 'exp_avg_sq_col'"),
        (lambda saved: saved["state"][1]["exp_avg_sq"].fill_(torch.nan), "finite"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "groups"),
        (lambda saved: saved["param_groups"][0].update(clip_threshold=-1), "clip_threshold"),
    ],
)
def test_state_that_does_not_fit_is_refused_whole(spoil, pattern):
    source, target = Adafactor(parameters(), lr=0.1), Adafactor(parameters(), lr=0.5)
    train(source, [1])
    saved, before = source.state_dict(), target.state_dict()
    spoil(saved)
    with pytest.raises(ValueError, match=pattern):
        target.load_state_dict(saved)
    assert target.state_dict() == before


def test_momentum_can_be_switched_on():
    optimizer = Adafactor(parameters(), lr=0.1)
    before = clones(train(optimizer, [1]))
    optimizer.param_groups[0]["beta1"] = 0.9
    params = train(optimizer, [2])
    torch.testing.assert_close(optimizer.state[params[0]]["exp_avg"], before[0] - params[0])
