"""The activations against torch and its autograd."""

import numpy as np
import pytest
import torch

import fastadafactor as fa

from ..support import normal


@pytest.mark.parametrize(
    ("backward", "forward"),
    [
        (lambda dy, x: fa.ops.relu_grad_v2(dy, fa.ops.relu_mask(x)), torch.relu),
        (fa.ops.relu6_grad, torch.nn.functional.relu6),
        (fa.ops.gelu_grad, torch.nn.GELU("tanh")),
        (fa.ops.fast_gelu_grad, lambda x: x * torch.sigmoid(1.702 * x)),
        (lambda dy, x: fa.ops.glu_grad(dy, x, axis=1), torch.nn.GLU(1)),
    ],
)
def test_gradients_match_autograd(backward, forward, isa):
    x = normal((5, 6, 37), scale=4)
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    y = forward(leaf)
    dy = normal(y.shape, seed=1)
    y.backward(torch.tensor(dy, dtype=torch.float64))
    np.testing.assert_allclose(backward(dy, x), leaf.grad, rtol=1e-6, atol=1e-6)


def test_celu_with_a_negative_alpha(isa):
    x = np.float32([-200, -88.5, -3, 0, 2])
    np.testing.assert_allclose(fa.ops.celu(x, alpha=-1.0), torch.celu(torch.tensor(x), -1.0), rtol=1e-5)
