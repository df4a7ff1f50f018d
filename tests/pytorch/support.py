import io

import pytest
import torch

from fastadafactor.torch import Adafactor, AdamW, Lamb

every_class = pytest.mark.parametrize("kind", [Adafactor, AdamW, Lamb])
SHAPES = [(300, 260), (7,), (6, 4, 3, 3), ()]


def parameters(dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]


def train(optimizer, seeds, scale=1.0):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for param in params:
            param.grad = (torch.randn(param.shape, generator=generator) * scale).to(param.dtype)
        optimizer.step()
    return params


def clones(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def through_a_file(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
