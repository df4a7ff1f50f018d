"""The other backends' tests, on the fused one. The interpreter is slow, so the cases are smaller and fewer."""

import pytest
import torch
import transformers.optimization

from fastadafactor.torch import SGD, Adafactor, AdamW, _backward

from . import test_checkpoints, test_contract, test_devices, test_in_backward, test_optimizer
from .fused_support import DEVICE, fused
from .support import SHAPES, parameters

pytest.importorskip("triton")

# On a GPU these would step CPU tensors, and show nothing.
interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="the test chooses its own device")


@pytest.fixture(autouse=True)
def device(monkeypatch):
    from fastadafactor.torch._triton import fused as backend

    launches, launch = [], backend.launch
    monkeypatch.setattr(backend, "launch", lambda *given, **named: launches.append(launch(*given, **named)))
    monkeypatch.setattr(parameters, "__defaults__", (torch.float32, [(20, 136), *SHAPES[1:]], "cpu"))
    with fused() as device:
        yield device
    assert launches


@pytest.mark.parametrize(("kind", "peer", "options"), [case for case in test_devices.PEERS if case[0] is not SGD])
def test_steps_follow_the_peer(device, kind, peer, options):
    test_devices.test_steps_follow_the_peer(device, kind, peer, options)


@pytest.mark.parametrize("name", ["Adafactor", "AdamW"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_clipped_steps_follow_the_formula(device, name, dtype):
    test_devices.test_clipped_steps_follow_the_formula(device, name, dtype)


@interpreted
@pytest.mark.parametrize("scale", [1e-9, 1e-4])
@pytest.mark.parametrize("shape", [(10, 90), (40, 3, 3), (70,)], ids=str)
def test_torchs_floors_bind_as_they_do_there(scale, shape):
    test_devices.test_torchs_floors_bind_as_they_do_there(None, scale, shape, torch.float32)


@interpreted
@pytest.mark.parametrize("shape", [(10, 90), (90, 3, 3)], ids=str)
@pytest.mark.parametrize(("quiet", "loud"), [(0, 1e8), (1e-14, 1e8), (1e-24, 1.0), (1e-5, 1e16)])
def test_factors_are_capped(shape, quiet, loud):
    test_devices.test_the_portable_backend_caps_factors_as_the_kernels_do(None, shape, quiet, loud)


@interpreted
def test_complex_parameters():
    test_devices.test_complex_parameters(AdamW, torch.optim.AdamW, torch.complex64)


def test_groups_have_their_own_options(device):
    test_optimizer.test_groups_have_their_own_options(device)


def test_autograd_learns_of_the_step(device):
    test_optimizer.test_autograd_learns_of_the_step(device, AdamW)


def test_resuming_is_bit_exact(device, monkeypatch):
    monkeypatch.setattr(parameters, "__defaults__", (torch.float32, [(10, 136)], "cpu"))
    test_checkpoints.test_resuming_is_bit_exact(device, Adafactor, torch.bfloat16)


def test_checkpoints_cross_to_transformers(device):
    kinds = Adafactor, transformers.optimization.Adafactor
    test_checkpoints.test_checkpoints_cross_in_both_directions(device, kinds, {}, 1)


def test_momentum_can_be_switched_on(device):
    test_checkpoints.test_momentum_can_be_switched_on(device)


def test_buckets_give_the_bits_of_an_ordinary_run(device, monkeypatch):
    monkeypatch.setattr(_backward, "LEAST_BUCKET", 10_000)
    test_in_backward.test_the_same_on_another_device(device, AdamW, torch.bfloat16)


# A count on a device is not read, so it cannot be refused.
@interpreted
@pytest.mark.parametrize("spoil", [spoil for spoil in test_contract.SPOILS if spoil != "negative step"])
def test_the_fast_check_and_pythons_agree(monkeypatch, spoil):
    check = test_contract.test_the_fast_check_and_pythons_agree.hypothesis.inner_test
    check(monkeypatch, spoil, "table", AdamW, torch.float32, 1)
