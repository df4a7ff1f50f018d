"""Adafactor in every implementation that the benchmark times. Each takes a workload and a dtype, and returns a step."""

import functools
import sys
from importlib.util import find_spec, module_from_spec
from typing import Any

import numpy as np

from .our_steps import LR, Step, in_numpy, in_torch
from .workloads import arrays, factored_axes, shapes_of, tensors


def ours(workload: str, dtype: str, factor: str = "last") -> Step:
    return in_numpy("Adafactor", workload, dtype, factor=factor)


def ours_in_torch(workload: str, dtype: str) -> Step:
    return in_torch("Adafactor", workload, dtype)


def ours_as_torch_optim(workload: str, dtype: str) -> Step:
    return in_torch("optim.Adafactor", workload, dtype)


def sgd_floor(workload: str, dtype: str, *_: str) -> Step:
    import torch

    params = tensors(workload, dtype)
    return functools.partial(torch._foreach_add_, [p.data for p in params], [p.grad for p in params], alpha=-LR)


def transformers(workload: str, dtype: str) -> Step:
    from transformers.optimization import Adafactor

    return Adafactor(tensors(workload, dtype), lr=LR, relative_step=False).step


def torch_optim(workload: str, dtype: str) -> Step:
    import torch

    return torch.optim.Adafactor(tensors(workload, dtype), lr=LR).step


def timm_step(params: list[Any]) -> Step:
    """timm's packages import torchvision, which its optimizers do not need, so their own code is not run."""
    for package in "timm", "timm.optim":
        sys.modules.setdefault(package, module_from_spec(find_spec(package)))
    from timm.optim.adafactor_bv import AdafactorBigVision

    return AdafactorBigVision(params, lr=LR, min_dim_size_to_factor=32, momentum=None).step


def timm(workload: str, dtype: str, factor: str) -> Step:
    return timm_step(tensors(workload, dtype))


def torch_compile(workload: str, dtype: str, factor: str = "last") -> Step:
    return compiled_step(tensors(workload, dtype), factor)


def compiled_step(params: list[Any], factor: str = "last") -> Step:
    import torch

    def update(p: Any, grad: Any, state: list[Any], beta2: Any, axes: tuple[int, ...]) -> None:
        g, weights = grad.float(), p.float()
        squares = g * g + 1e-30
        if axes:
            row, column = (s.lerp_(squares.mean(axis), 1 - beta2) for s, axis in zip(state, axes[::-1], strict=True))
            u = g * (row / row.mean(axes[0], True)).rsqrt().unsqueeze(axes[1]) * column.rsqrt().unsqueeze(axes[0])
        else:
            u = g * state[0].lerp_(squares, 1 - beta2).rsqrt()
        rate = LR * weights.square().mean().sqrt().clamp(min=1e-3) / u.square().mean().sqrt().clamp(min=1)
        p.copy_(weights - rate * u)

    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = 100
    compiled, beta2 = torch.compile(update, dynamic=False, fullgraph=True), torch.tensor(0.9, device=params[0].device)
    calls = []
    for p in params:
        axes = factored_axes(tuple(p.shape), factor)
        shapes = [p.shape[:axis] + p.shape[axis + 1 :] for axis in axes[::-1]] or [p.shape]
        calls.append((p.data, p.grad, [torch.zeros(shape, device=p.device) for shape in shapes], beta2, axes))
    return lambda: [compiled(*call) for call in calls]


def optax(workload: str, dtype: str, factor: str = "last") -> Step | None:
    import jax
    import optax

    if dtype == "float16":  # its eps underflows
        return None
    params, grads = jax.device_put(arrays(workload, dtype))
    optimizer = optax.adafactor(LR, min_dim_size_to_factor=32 if factor == "largest" else 1)

    @functools.partial(jax.jit, donate_argnums=0)
    def update(carried: Any, grads: Any) -> Any:
        updates, state = optimizer.update(grads, carried[1], carried[0])
        return optax.apply_updates(carried[0], updates), state

    carried = params, optimizer.init(params)

    def step() -> None:
        nonlocal carried
        carried = jax.block_until_ready(update(carried, grads))

    return step


def mindspore(workload: str, dtype: str) -> Step | None:
    import mindspore as ms

    if dtype == "bfloat16":
        return None
    kernel = ms.ops.FusedAdaFactor(enable_scale_parameter=True)
    scalars = [ms.Tensor(np.array(value, np.float32)) for value in ([1e-30, 1e-3], 1, 0, 0.9, 0, LR)]
    calls = []
    for shape, param, grad in zip(shapes_of(workload), *arrays(workload, dtype), strict=True):
        state = [(1,), shape[:-1], shape[:-2] + shape[-1:], (1,)] if len(shape) >= 2 else [(1,), (1,), (1,), shape]
        written = [ms.Parameter(ms.Tensor(array)) for array in (param, *(np.zeros(part, dtype) for part in state))]
        calls.append((*scalars, ms.Tensor(grad), *written))
    # Calls are asynchronous, and reading a small statistic waits for them.
    return lambda: ([kernel(*call) for call in calls], calls[-1][-4].asnumpy())
