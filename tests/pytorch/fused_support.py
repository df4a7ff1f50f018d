"""Runs the fused backend on a GPU if there is one, and else under Triton's interpreter on CPU tensors."""

from contextlib import contextmanager

import pytest
import torch

from fastadafactor.torch import _front, _state, _triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def use_fused(patch, device=DEVICE):
    """Without a GPU, treats the CPU as one."""
    if device == "cpu":
        patch(_triton, "is_on_gpu", lambda _: True)
        patch(_front, "runs_in_kernels", lambda *_: False)
        patch(_front, "state_parts", lambda param, algorithm, _: _state.state_parts(param, algorithm, False))


@contextmanager
def fused():
    """Gives the device to use. The portable backend must not stand in unnoticed."""
    with pytest.MonkeyPatch.context() as patches:
        use_fused(patches.setattr)
        patches.setattr(_triton, "failure", _triton.Failure())
        yield DEVICE
        assert _triton.failure.cause is None or _triton.failure.told


def backends(optimizer):
    return list(optimizer.backends.values())


def refuse(patch, name, applying=None):
    """Makes the launches of one kernel fail, once it has passed its trial."""
    from fastadafactor.torch._triton import fused

    launch = fused.launch

    def refusing(kernel, programs, arguments, warps):
        if kernel.__name__ == name and applying in (None, arguments.get("APPLY")):
            raise RuntimeError("too many resources requested for launch")
        launch(kernel, programs, arguments, warps)

    patch(fused, "launch", refusing)
