"""Resuming, and exchanging checkpoints with transformers and torch."""

import copy
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers.optimization
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from fastadafactor.torch import SGD, Adafactor, Adam, AdamW, Lamb, Lion, optim

from .support import (
    assert_close,
    assert_equal,
    assert_same_update,
    clones,
    every_class,
    parameters,
    through_a_file,
    train,
)

Theirs = transformers.optimization.Adafactor
GOLDEN = Path(__file__).parent.parent / "golden"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@every_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_resuming_is_bit_exact(device, kind, dtype):
    optimizer = kind(parameters(dtype, device=device), lr=np.float64(0.01), seed=3)
    params = train(optimizer, [1, 2, 3], scale=1e3)
    optimizer.param_groups[0]["lr"] = np.float32(0.02)
    resumed = kind(clones(params), lr=1.0)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    # torch cannot copy a lazy tensor's storage.
    others = [resumed] + ([] if device == "lazy" else [copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))])
    train(optimizer, [4, 5], scale=1e3)
    for other in others:
        assert_equal(train(other, [4, 5], scale=1e3), params)
        assert_equal(other.state_dict()["state"], optimizer.state_dict()["state"])


@every_class
def test_empty_state_loads_and_hooks_run(device, kind):
    optimizer, seen = kind(parameters(device=device), lr=0.1), []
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
        ((Adam, torch.optim.Adam), {"lr": 0.1, "weight_decay": 0.1}),
        ((SGD, torch.optim.SGD), {"lr": 0.1, "momentum": 0.9}),
        ((optim.Adafactor, torch.optim.Adafactor), {"lr": 0.1, "d": 2.0}),
    ],
)
@pytest.mark.parametrize("direction", [1, -1])
def test_checkpoints_cross_in_both_directions(device, kinds, options, direction):
    source_kind, target_kind = kinds[::direction]
    source_device, target_device = (device, "cpu")[::direction]
    source = source_kind(parameters(device=source_device), **options)
    target = target_kind(clones(train(source, [1, 2]), target_device))
    target.load_state_dict(through_a_file(source.state_dict()))
    assert_close(train(target, [3, 4]), train(source, [3, 4]))
    got, expected = target.state_dict()["state"], source.state_dict()["state"]
    assert_close(got, expected)
    assert type(got[0].get("step")) is type(expected[0].get("step"))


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


def test_momentum_can_be_switched_on(device):
    optimizer = Adafactor(parameters(device=device), lr=0.1)
    before = clones(train(optimizer, [1]))
    optimizer.param_groups[0]["beta1"] = 0.9
    params = train(optimizer, [2])
    assert_close(optimizer.state[params[0]]["exp_avg"], before[0] - params[0])


@pytest.mark.parametrize("kind", [Adafactor, AdamW, Lamb])
def test_format_1_still_loads(device, kind):
    """Release 0.1.0 saved these after three steps with `max_grad_norm=5.0, seed=7`, and then took a fourth."""
    saved = torch.load(GOLDEN / "torch_state_format_1.pt", weights_only=True)[kind.__name__]
    optimizer = kind(clones(saved["weights"], device))
    optimizer.load_state_dict(saved["state_dict"])
    loaded, (saved_group,) = optimizer.state_dict(), saved["state_dict"]["param_groups"]
    assert saved_group.items() <= loaded["param_groups"][0].items()
    assert_equal(
        {key: state | {"step": int(state["step"])} for key, state in loaded["state"].items()},
        saved["state_dict"]["state"],
    )
    assert_same_update(train(optimizer, [4]), saved["weights_after"], saved["weights"])


def linear(kind, steps, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 3)
    optimizer = kind(model.parameters(), **options)
    train(optimizer, range(1, steps + 1))
    optimizer.zero_grad()
    return model, optimizer


def load_distributed(folder, name, model, optimizer, **options):
    saved = {name: get_optimizer_state_dict(model, optimizer)}
    dcp.load(saved, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**options))
    set_optimizer_state_dict(model, optimizer, saved[name])


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        ((Adafactor, Theirs), {"lr": 0.1, "relative_step": False}),
        ((Adafactor, Theirs), {}),
        ((AdamW, torch.optim.AdamW), {"lr": 0.1}),
        ((Adam, torch.optim.Adam), {"lr": 0.1}),
        ((SGD, torch.optim.SGD), {"lr": 0.1, "momentum": 0.9}),
        ((optim.Adafactor, torch.optim.Adafactor), {"lr": 0.1}),
    ],
)
@pytest.mark.parametrize("direction", [1, -1])
def test_distributed_checkpoints_cross_in_both_directions(tmp_path, kinds, options, direction):
    source_kind, target_kind = kinds[::direction]
    (model, source), (other_model, target) = linear(source_kind, 3, **options), linear(target_kind, 0, **options)
    dcp.save({"optimizer": get_optimizer_state_dict(model, source)}, checkpoint_id=tmp_path)
    load_distributed(tmp_path, "optimizer", other_model, target)
    other_model.load_state_dict(model.state_dict())
    assert_close(train(target, [4]), train(source, [4]))


@pytest.mark.parametrize(("kind", "peer"), [(Adafactor, Theirs), (AdamW, torch.optim.AdamW)])
def test_distributed_checkpoints_of_format_1_still_load(tmp_path, kind, peer):
    """Release 0.1.0 saved three steps of each. Its AdamW had no `decoupled_weight_decay`."""
    zipfile.ZipFile(GOLDEN / "torch_distributed_format_1.zip").extractall(tmp_path)
    model, optimizer = linear(kind, 0, lr=1.0)
    load_distributed(tmp_path, kind.__name__, model, optimizer, allow_partial_load=kind is AdamW)
    _, expected = linear(peer, 3, lr=0.01, **{"relative_step": False} if kind is Adafactor else {})
    assert optimizer.param_groups[0]["lr"] == 0.01
    for got, state in zip(optimizer.state.values(), expected.state.values(), strict=True):
        assert_close(
            {key: got[key] for key in state if key != "RMS"}, {key: state[key] for key in state if key != "RMS"}
        )


@pytest.mark.parametrize("schedule", [False, True])
def test_making_the_state_for_a_distributed_checkpoint_moves_nothing(schedule):
    model, optimizer = linear(Adafactor, 0, weight_decay=0.1)
    if schedule:
        transformers.optimization.AdafactorSchedule(optimizer)
    before = clones(model.parameters())
    assert len(get_optimizer_state_dict(model, optimizer)["state"]) == 2
    assert_equal(list(model.parameters()), before)
    assert not torch.equal(train(optimizer, [1])[0], before[0])


def test_state_has_its_parameters_strides():
    def run(first_kind):
        (param,) = parameters(shapes=[(8, 6, 3, 3)])
        param.data = param.data.to(memory_format=torch.channels_last)
        optimizers = first_kind([param], lr=0.1), torch.optim.AdamW([param], lr=0.1, fused=True)
        for seed, optimizer in enumerate(optimizers):
            saved = optimizers[0].state_dict()
            saved["param_groups"][0]["fused"] = True
            optimizer.load_state_dict(saved)
            param.grad = torch.empty_like(param).copy_(parameters(shapes=[(2, 8, 6, 3, 3)])[0].data[seed].flip(0))
            optimizer.step()
        return param

    assert_close(run(AdamW), run(torch.optim.AdamW))


@every_class
def test_state_of_no_parameter_and_extra_entries_are_kept(kind):
    source, target = kind(parameters(), lr=0.1), kind(parameters(), lr=0.1)
    source.state[train(source, [1])[0]]["extra"] = 3
    source.state["epochs"], source.state["more"] = 5, {"a": 1}
    target.load_state_dict(source.state_dict())
    assert (target.state["epochs"], target.state["more"], target.state[train(target, [2])[0]]["extra"]) == (
        5,
        {"a": 1},
        3,
    )


def test_the_constructor_decides_the_factoring_and_the_state_dtype():
    last, largest = (Adafactor(parameters(), lr=0.1, factor=factor) for factor in ("last", "largest"))
    for source, target in [(last, largest), (largest, last), (Theirs(parameters()), largest)]:
        with pytest.raises(ValueError, match="saved with factor="):
            target.load_state_dict(source.state_dict())
    narrow, full = AdamW(parameters(), state_dtype=torch.bfloat16), AdamW(parameters())
    train(narrow, [1])
    saved = through_a_file(narrow.state_dict())
    full.load_state_dict(saved)
    narrow.load_state_dict(full.state_dict())
    assert_equal(narrow.state_dict()["state"], saved["state"])
    assert full.state_dict()["state"][0]["exp_avg"].dtype == torch.float32
    assert narrow.state_dict()["param_groups"] == full.state_dict()["param_groups"]


def test_another_variants_checkpoint_is_named():
    for source, target, pattern in [
        (torch.optim.Adafactor, Adafactor, r"torch\.optim"),
        (Theirs, optim.Adafactor, "transformers"),
    ]:
        with pytest.raises(ValueError, match=f"comes from {pattern}"):
            target(parameters()).load_state_dict(source(parameters()).state_dict())


def test_torchs_sparse_momentum_loads():
    def run(kind):
        (param,) = parameters(shapes=[(5, 3)])
        source, target = torch.optim.SGD([param], lr=0.1, momentum=0.9), kind([param])
        torch.nn.functional.embedding(torch.tensor([1, 1, 3]), param, sparse=True).sum().backward()
        source.step()
        target.load_state_dict(source.state_dict())
        target.step()
        return param

    assert_close(run(SGD), run(torch.optim.SGD))


def test_numbers_in_a_checkpoint_load_under_another_default_device():
    source, target = (Adafactor(parameters(shapes=[(4, 6)])) for _ in range(2))
    train(source, [1])
    saved = source.state_dict()
    saved["state"][0] = saved["state"][0] | {"RMS": 0.5}
    with torch.device("meta"):
        target.load_state_dict(saved)
    assert target.state_dict()["state"][0]["RMS"] == 0.5


@pytest.mark.parametrize(
    ("source", "target"),
    [(torch.optim.AdamW, Adafactor), (torch.optim.AdamW, optim.Adafactor), (torch.optim.AdamW, SGD), (SGD, Lion)],
)
def test_another_familys_checkpoint_is_refused(source, target):
    saver, loader = source(parameters(), lr=0.5), target(parameters(), lr=0.1)
    train(saver, [1])
    with pytest.raises(ValueError, match="checkpoint does not fit"):
        loader.load_state_dict(saver.state_dict())
    assert loader.param_groups[0]["lr"] == 0.1
