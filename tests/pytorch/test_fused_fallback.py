"""When Triton is missing, fails or is wrong, the step is still whole and right, and there is one warning."""

import warnings
from functools import cache

import pytest
import torch

from fastadafactor.torch import Adafactor, AdamW, _triton

from ..support import run_python
from .fused_support import DEVICE, backends, fused, refuse
from .support import assert_close, assert_equal, assert_same_update, on_cpu, parameters, set_gradients, train

pytest.importorskip("triton")

SHAPES = [(10, 136), (6, 4, 3, 3), (7,), (8,), (7,)]
LAUNCHES = [
    *((Adafactor, name, None) for name in ("begin", "gather_matrices", "add_lines", "add_means", "finish_lines")),
    (Adafactor, "add_totals", None),
    *((Adafactor, f"update_{name}", applying) for name in ("matrices", "slices", "vectors") for applying in (0, 1)),
    (AdamW, "measure_gradients", None),
    (AdamW, "apply_adam", None),
]


def make(kind, device, shapes=SHAPES):
    return kind(parameters(shapes=shapes, device=device), lr=0.1, max_grad_norm=1.0)


def assert_took(optimizer, seeds, shapes=SHAPES):
    twin = make(type(optimizer), "cpu", shapes)
    assert_same_update(optimizer.param_groups[0]["params"], train(twin, seeds), parameters(shapes=shapes))
    assert_close(optimizer.state_dict()["state"], twin.state_dict()["state"], rtol=2e-5, atol=1e-7)


def told(optimizer, seeds):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(optimizer, seeds)
    (warning,) = caught
    assert warning.filename.endswith("support.py")
    assert set(backends(optimizer)) == {"portable"}
    return str(warning.message)


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(_triton, "gpu_for", cache(_triton.Gpu))


@pytest.mark.parametrize(("kind", "kernel", "applying"), LAUNCHES)
def test_a_step_is_finished_whichever_launch_fails(monkeypatch, kind, kernel, applying):
    from fastadafactor.torch._triton import trial

    monkeypatch.setattr(trial, "try_out", lambda *_: None)
    monkeypatch.setattr(_triton, "gpu_for", cache(_triton.Gpu))
    refuse(monkeypatch.setattr, kernel, applying)
    with fused() as device:
        optimizer = make(kind, device)
        train(optimizer, [1])  # a warning here would be an error in the middle of a step
        assert "too many resources" in told(optimizer, [2, 3])
    assert_took(optimizer, [1, 2, 3])


def test_a_variant_that_first_appears_late_is_tried_before_anything_moves(untried, monkeypatch):
    shapes = [(7,), (6, 3, 3)]
    with fused() as device:
        optimizer = make(Adafactor, device, shapes)
        params = optimizer.param_groups[0]["params"]
        set_gradients(params[:1], 1)
        optimizer.step()
        refuse(monkeypatch.setattr, "update_slices", applying=True)
        before = on_cpu((params, optimizer.state_dict()["state"]))
        with pytest.raises(RuntimeWarning, match="portable backend takes over"):
            train(optimizer, [2])
        assert_equal((params, optimizer.state_dict()["state"]), before)
        train(optimizer, [2])
    assert [int(state["step"]) for state in optimizer.state.values()] == [2, 1]


@pytest.mark.parametrize(
    ("kind", "name", "factor"),
    [(Adafactor, "decay", 0.99), (Adafactor, "rms", torch.nan), (AdamW, "unbias1", 1.001), (AdamW, "grad_scale", 1.01)],
)
def test_kernels_that_disagree_are_not_used(untried, monkeypatch, kind, name, factor):
    from fastadafactor.torch._triton.fused import Fused

    publish = Fused.publish
    monkeypatch.setattr(
        Fused, "publish", lambda self, k: publish(self, k | ({name: k[name] * factor} if name in k else {}))
    )
    with fused() as device:
        optimizer = make(kind, device, [(7,)])
        assert "in a trial of the kernels" in told(optimizer, [1, 2])
    assert_took(optimizer, [1, 2], [(7,)])


def test_running_out_of_memory_changes_nothing_and_gives_nothing_up(monkeypatch):
    from fastadafactor.torch._triton import fused as backend

    def exhausted(*_):
        raise torch.OutOfMemoryError

    with fused() as device:
        optimizer = make(AdamW, device, [(7,)])
        with monkeypatch.context() as patches, pytest.raises(torch.OutOfMemoryError):
            patches.setattr(backend, "uploaded", exhausted)
            train(optimizer, [1])
        train(optimizer, [2])
    assert backends(optimizer) == ["triton"]
    assert_took(optimizer, [2], [(7,)])


@pytest.mark.skipif(DEVICE != "cpu", reason="the kernels are not interpreted")
def test_the_interpreter_is_never_given_a_gpus_addresses():
    from fastadafactor.torch._triton import trial

    with pytest.raises(RuntimeError, match="TRITON_INTERPRET"):
        trial.try_out(None, torch.device("cuda"), ())


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [("sys.modules['triton'] = None", "ModuleNotFoundError"), ("os.environ['CC'] = 'false'", "Error")],
    ids=["no triton", "no compiler or no driver"],
)
def test_a_process_in_which_triton_cannot_work(tmp_path, spoil, cause):
    code = f"""
        import os, sys
        {spoil}
        import torch
        from tests.pytorch.fused_support import backends, fused
        from tests.pytorch.support import AdamW, assert_same_update, parameters, train
        with fused() as device:
            optimizer = AdamW(parameters(device=device), lr=0.1)
            got = train(optimizer, [1, 2])
        assert_same_update(got, train(torch.optim.AdamW(parameters(), lr=0.1), [1, 2]), parameters())
        print(*set(backends(optimizer)))
    """
    result = run_python(code, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path), PYTHONWARNINGS="always")
    assert result.stdout.split() == ["portable"]
    (warning,) = [line for line in result.stderr.splitlines() if "takes over" in line]
    assert cause in warning


def test_the_kernels_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("FASTADAFACTOR_TRITON", "0")
    with fused() as device:
        optimizer = make(Adafactor, device)
        train(optimizer, [1, 2])
    assert set(backends(optimizer)) == {"portable"}
    assert_took(optimizer, [1, 2])
