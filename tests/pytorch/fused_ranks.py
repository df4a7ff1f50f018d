"""What each rank of test_fused_shards.py runs: `python -m tests.pytorch.fused_ranks RANK FOLDER CHECK...`."""

import datetime
import sys
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from fastadafactor.torch import Adafactor, AdamW, _triton

from .fused_support import DEVICE, backends, fused, refuse
from .support import assert_close, assert_same_update, parameters, set_gradients

RANK, FOLDER = int(sys.argv[1]), sys.argv[2]
# Shards that are uneven, empty on one rank, small, and whole along the factored axes.
CUTS = [((21, 40), 0), ((10, 81), 1), ((1, 40), 0), ((5, 4), 1), ((5, 3, 3), 0), ((7,), 0), ((3, 3), None)]


def spread(tensor, axis):
    placement = Replicate() if axis is None else Shard(axis)
    return distribute_tensor(tensor.detach().to(DEVICE, copy=True), MESH, [placement], src_data_rank=None)


def compare(kind, cuts, seeds, spoil=lambda *_: None, around_step=fused, **options):
    """The shards take fused steps, and the whole tensors the CPU's."""
    shapes, axes = zip(*cuts, strict=True)
    plain = parameters(shapes=shapes)
    sharded = [torch.nn.Parameter(spread(*each)) for each in zip(plain, axes, strict=True)]
    optimizer, twin = (kind(params, lr=0.1, **options) for params in (sharded, plain))
    for seed in seeds:
        set_gradients(plain, seed)
        spoil(plain)
        for param, whole, axis in zip(sharded, plain, axes, strict=True):
            param.grad = spread(whole.grad, axis)
        twin.step()
        with around_step():
            optimizer.step()
    assert_same_update([param.full_tensor() for param in sharded], plain, parameters(shapes=shapes))
    for param, whole in zip(sharded, plain, strict=True):
        for key, value in optimizer.state[param].items():
            value = value.full_tensor() if hasattr(value, "full_tensor") else value
            assert_close(value, torch.as_tensor(twin.state[whole][key]).float(), rtol=2e-5, atol=1e-7)
    assert optimizer.skipped == twin.skipped
    assert optimizer.grad_norm == pytest.approx(twin.grad_norm, rel=1e-6, nan_ok=True)
    return optimizer


def shards():
    for kind, options in ((Adafactor, {"clip_threshold": 0.5}), (AdamW, {"max_grad_norm": 1.0, "eps": 0.01})):
        used = backends(compare(kind, CUTS, [1, 2], **options))
        assert used == ["portable" if RANK and shape[0] == 1 else "triton" for shape, _ in CUTS]


def nan_on_one_rank():
    def spoil(params):
        params[0].grad[-1, -1] = torch.nan

    with pytest.warns(RuntimeWarning, match="Skipped"):
        assert compare(Adafactor, CUTS[:2], [1], spoil).skipped == 1


def a_launch_fails_on_one_rank():
    """Before, between and after the exchanges."""
    for kernel, applying in (("add_means", None), ("finish_lines", None), ("update_matrices", True)):

        @contextmanager
        def failing(kernel=kernel, applying=applying):
            with fused(), pytest.MonkeyPatch.context() as patches:
                if RANK:
                    refuse(patches.setattr, kernel, applying)
                yield
                _triton.failure.told = True

        optimizer = compare(Adafactor, CUTS[:2], [1], around_step=failing, max_grad_norm=1.0)
        assert set(backends(optimizer)) == {"portable" if RANK else "triton"}


def rounding_noise():
    for axis in (0, None):
        param = torch.nn.Parameter(spread(torch.ones(400, dtype=torch.bfloat16), axis))
        param.grad = torch.ones_like(param)
        with fused():
            AdamW([param], lr=2**-9).step()
        own = param.detach().to_local().cpu()
        parts = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(parts, own)
        assert torch.equal(*parts) == (axis is None)


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    dist.init_process_group("gloo", f"file://{FOLDER}/store", datetime.timedelta(seconds=120), 2, RANK)
    if DEVICE == "cuda":
        torch.cuda.set_device(RANK % torch.cuda.device_count())
    MESH = init_device_mesh(DEVICE, (2,))
    for name in sys.argv[3:]:
        globals()[name]()
        print(name, flush=True)
    dist.barrier()
    dist.destroy_process_group()
