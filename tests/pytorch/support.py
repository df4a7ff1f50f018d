import io

import pytest
import torch
import torch._lazy
from torch.utils._pytree import tree_map_only

from fastadafactor.torch import SGD, Adafactor, AdamW, Lamb, Lion, _front, _portable, _triton, optim


class MomentumSGD(SGD):
    def __init__(self, params, momentum=0.9, dampening=0.1, **options):
        super().__init__(params, momentum=momentum, dampening=dampening, **options)


KINDS = [Adafactor, AdamW, Lamb, Lion, MomentumSGD, optim.Adafactor]
every_class = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind._algorithm_type.name)
SHAPES = [(300, 260), (7,), (6, 4, 3, 3), ()]


def use_portable(patch, strip):
    """CPU tensors take the way of a GPU's that have no fused kernel."""
    patch(_front, "runs_in_kernels", lambda *_: False)
    patch(_triton, "is_on_gpu", lambda _: True)
    patch(_triton, "has_kernels", lambda _: False)
    patch(_portable, "HOST_STRIP", strip)


def parameters(dtype=torch.float32, shapes=SHAPES, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(dtype).to(device)) for shape in shapes]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_gradients(params, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = (torch.randn(param.shape, generator=generator) * scale).to(param.dtype).to(param.device)


def settle(params):
    """Ends the lazy device's trace of a step."""
    if any(param.device.type == "lazy" for param in params):
        torch._lazy.mark_step()


def train(optimizer, seeds, scale=1.0):
    params = params_of(optimizer)
    for seed in seeds:
        set_gradients(params, seed, scale)
        optimizer.step()
        settle(params)
    return params


def on_cpu(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu().clone(), tree)


def wide(tensors):
    return [tensor.double().numpy() for tensor in on_cpu(list(tensors))]


def clones(params, device=None):
    return [torch.nn.Parameter(on_cpu(param).to(device or param.device)) for param in params]


def through_a_file(state):
    buffer = io.BytesIO()
    torch.save(on_cpu(state), buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def assert_close(got, expected, **tolerances):
    torch.testing.assert_close(on_cpu(got), on_cpu(expected), **tolerances)


def assert_equal(got, expected):
    assert_close(got, expected, rtol=0, atol=0)


def assert_same_update(got, expected, start, tolerance=2e-5):
    for ours, theirs, before in zip(*map(on_cpu, (got, expected, start)), strict=True):
        rounding = torch.finfo(ours.dtype).eps * theirs.norm()
        assert (ours - theirs).norm() <= tolerance * (theirs - before).norm() + rounding, ours.shape
