"""Runs both sides of each row in docs/migrating.md."""

import importlib
import importlib.util
import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import optax
import pytest
import torch
import transformers.optimization

import fastadafactor.torch
from fastadafactor.torch import Adafactor, optim

from .support import assert_equal, assert_same_update, clones, parameters, through_a_file, train

TESTS = Path(__file__).parent.parent
GOLDEN = dict(np.load(TESTS / "golden/migrations.npz"))
TABLES = re.findall(r"^\| Theirs \| Ours \|\n.*\n((?:\|.*\n)+)", (TESTS.parent / "docs/migrating.md").read_text(), re.M)
ROWS = [tuple(row.strip("|` ").split("` | `")) for table in TABLES for row in table.splitlines()]
# On both sides of each library's least size to factor, and a convolution.
SHAPES = [(7,), (15, 40), (16, 40), (17, 40), (127, 130), (130, 128), (32, 24, 3, 3)]


@pytest.fixture(scope="module")
def timm():
    """timm's optimizers alone. The package's `__init__` needs torchvision, which is not installed."""
    spec = importlib.util.find_spec("timm")
    if spec is None:
        pytest.skip("timm is not installed")
    package, classes = importlib.util.module_from_spec(spec), {}
    with mock.patch.dict(sys.modules, timm=package):
        sys.modules["timm.optim"] = importlib.util.module_from_spec(importlib.util.find_spec("timm.optim"))
        for module, name in [("adafactor", "Adafactor"), ("adafactor_bv", "AdafactorBigVision"), ("lion", "Lion")]:
            classes[name] = getattr(importlib.import_module(f"timm.optim.{module}"), name)
    return SimpleNamespace(optim=SimpleNamespace(**classes))


def made_by(call, **names):
    ours = {name: getattr(fastadafactor.torch, name) for name in [*fastadafactor.torch.__all__, "optim"]}
    libraries = {"math": math, "optax": optax, "torch": torch, "transformers": transformers}
    return eval(call, ours | libraries | {name: GOLDEN[name].item() for name in ("lr", "decay")} | names)


def after_torch_steps(call, start, steps, **names):
    optimizer = made_by(call, params=(params := clones(start)), **names)
    for grads in steps:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.clone()
        optimizer.step()
    return params


def after_optax_steps(call, start, steps):
    rule, params = made_by(call), [param.detach().numpy() for param in start]
    state, update = rule.init(params), jax.jit(rule.update)
    for grads in steps:
        updates, state = update([grad.numpy() for grad in grads], state, params)
        params = optax.apply_updates(params, updates)
    return [torch.tensor(np.array(param)) for param in params]


def recorded(name):
    return [torch.tensor(GOLDEN[f"{name}/{number}"]) for number in range(3)]


def test_every_library_has_a_table():
    assert len(TABLES) == 7


@pytest.mark.parametrize(("theirs", "ours"), ROWS, ids=[theirs for theirs, _ in ROWS])
def test_both_calls_take_the_same_steps(request, theirs, ours):
    if f"{theirs}/0" in GOLDEN:
        start, steps, expected = recorded("start"), list(zip(*recorded("grads"), strict=True)), recorded(theirs)
    else:
        generator, start = torch.Generator().manual_seed(1), [0.3 * param for param in parameters(shapes=SHAPES)]
        steps = [[torch.randn(shape, generator=generator) * 1.5**step for shape in SHAPES] for step in range(8)]
        if theirs.startswith("optax"):
            expected = after_optax_steps(theirs, start, steps)
        else:
            names = {"timm": request.getfixturevalue("timm")} if theirs.startswith("timm") else {}
            expected = after_torch_steps(theirs, start, steps, **names)
    assert_same_update(after_torch_steps(ours, start, steps), expected, start)


def test_timms_rate_goes_50_times_further(timm):
    def distance(kind):
        (param,) = train(kind([torch.nn.Parameter(torch.full((40, 40), 0.02))], lr=1e-3), [1])
        return (param - 0.02).norm().item()

    assert distance(timm.optim.Adafactor) / distance(Adafactor) == pytest.approx(50, rel=1e-3)


@pytest.mark.parametrize(
    ("source", "kind", "variant"),
    [
        *(
            (f"timm.optim.{name}", kind, f"timm's {name}$")
            for name in ("Adafactor", "AdafactorBigVision")
            for kind in (Adafactor, optim.Adafactor)
        ),
        ("torch.optim.Adafactor", Adafactor, "torch.optim.Adafactor"),
        ("transformers.optimization.Adafactor", optim.Adafactor, "transformers' Adafactor"),
    ],
)
def test_another_variants_checkpoint_is_refused_by_name(timm, source, kind, variant):
    theirs, ours = made_by(source, timm=timm)(parameters()), kind(parameters())
    train(theirs, [1]), train(ours, [2])
    before = through_a_file(ours.state_dict())
    with pytest.raises(ValueError, match=f"it comes from {variant}"):
        ours.load_state_dict(through_a_file(theirs.state_dict()))
    assert_equal(ours.state_dict()["state"], before["state"])
    assert ours.state_dict()["param_groups"] == before["param_groups"]
