"""Every public function and class, in each dtype, on inputs that nothing was tuned to, on AVX-512 and AVX2."""

import functools
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np

import fastadafactor as fa
from fastadafactor import _native
from tests.kernel_inputs import kernel_inputs
from tests.primitive_table import ACTIVATIONS, ARRAYS, BY_NAME, PRIMITIVES
from tests.support import normal

from . import bench_activations, bench_fuse, bench_layer_norm, bench_primitives
from .bench_primitives import Call, Row, bound, bound_and_checked, main
from .harness import checked, compare, in_float64
from .our_steps import CHECKED_LR, LR, first_step
from .peers import timm_step
from .tables import tensor

INPUTS = {"tiny": (5, 7), "odd": (337, 211), "strided": (613, 389), "large": (2711, 1410)}
KINDS = ["Adafactor", "AdamW", "Adam", "Lamb", "Lion", "SGD"]
CLASSES = {f"{prefix}{kind}": (kind, {}) for kind in KINDS for prefix in ("fa.", "fa.torch.")} | {
    "fa.torch.optim.Adafactor": ("optim.Adafactor", {}),
    "fa.Adafactor, largest axes": ("Adafactor", {"factor": "largest"}),
    "fa.AdamW, bfloat16 state": ("AdamW", {"state_dtype": "bfloat16"}),
    "fa.SGD, momentum": ("SGD", {"momentum": 0.9}),
}
CONVOLUTIONS = {"tiny": (5, 7, 3), "odd": (131, 67, 3, 3), "strided": (211, 97, 11), "large": (421, 363, 5, 5)}
KERNELS = ["fa.FusedAdaFactor", "fa.FusedAdaFactorWithGlobalNorm", "fused_ada_factor", "lamb"]
REDUCTIONS = ["layer_norm", "layer_norm_grad", "reduce_sum", "reduce_mean"]
ACTIVATION_NAMES = [case.name for case in ACTIVATIONS]
SUBJECTS = [*CLASSES, *KERNELS, *REDUCTIONS, "fa.fuse", *ACTIVATION_NAMES, *(case.name for case in PRIMITIVES)]


def laid_out(array: Any, kind: str) -> Any:
    """A strided input is the left half of a matrix twice as wide."""
    if kind != "strided" or array.ndim < 2:
        return array
    doubled = (
        np.hstack([array, array]) if isinstance(array, np.ndarray) else array.repeat(1, 2, *[1] * (array.ndim - 2))
    )
    return doubled[:, : array.shape[1]]


def shape_for(name: str, kind: str) -> tuple[int, ...]:
    return (CONVOLUTIONS if "largest" in name else INPUTS)[kind]


def parameter(name: str, kind: str, dtype: str) -> Any:
    param = tensor(normal(shape_for(name, kind), dtype)).requires_grad_()
    param.grad = laid_out(tensor(normal(shape_for(name, kind), dtype, seed=1)), kind)
    return [param]


def elementwise_values(name: str, kind: str, dtype: str) -> dict[str, Any]:
    if name in ACTIVATION_NAMES:
        return bench_activations.arguments(name, list(INPUTS[kind]), dtype)[0]
    return bench_primitives.arguments(BY_NAME[name], INPUTS[kind], dtype)


def optimizer(name: str, kind: str, dtype: str, lr: float) -> tuple[Call, Any, Any]:
    """The step, its weights and its gradient."""
    shape, (algorithm, options) = shape_for(name, kind), CLASSES.get(name, (name, {}))
    if name.startswith("fa.torch."):
        import fastadafactor.torch.optim

        (param,) = parameter(name, kind, dtype)
        return attrgetter(algorithm)(fastadafactor.torch)([param], lr=lr).step, param, param.grad
    param, grad = normal(shape, dtype), laid_out(normal(shape, dtype, seed=1), kind)
    inputs = list(kernel_inputs(shape, dtype, param=param, gradient=grad, lr=np.float32(lr)).values())
    if name in CLASSES:
        step = functools.partial(getattr(fa, algorithm)([param], lr=lr, **options).step, [grad])
    elif name == "lamb":
        step = functools.partial(fa.ops.lamb, param, *np.zeros((2, *shape), "f"), lr, 0.9, 0.99, 1e-6, 0.0, 1, grad)
    elif name == "fused_ada_factor":
        step = functools.partial(fa.ops.fused_ada_factor, *inputs)
    else:
        kernel = getattr(fa, name.removeprefix("fa."))(shape, dtype)
        step = functools.partial(kernel.launch, [*inputs, np.float32(2)][: kernel.input_count])
    return step, param, grad


def ours(name: str, kind: str, dtype: str) -> Call:
    if name in BY_NAME:
        case, values = BY_NAME[name], elementwise_values(name, kind, dtype)
        values |= {key: laid_out(values[key], kind) for key in ARRAYS & values.keys() - set(case.updated)}
        if name in ACTIVATION_NAMES:
            return checked(bound(case, values), case.expected(values)["out"])
        return bound_and_checked(case, values)
    if name in CLASSES or name in KERNELS:
        # The timed rate is too small to show in the weights, so a twin takes a larger step.
        step, param, grad = optimizer(name, kind, dtype, CHECKED_LR)
        algorithm, options = CLASSES.get(name, ("Lamb" if name == "lamb" else "Adafactor", {"scale_parameter": False}))
        checked(step, first_step(algorithm, param, grad, CHECKED_LR, **options), lambda _: param)
        return optimizer(name, kind, dtype, LR)[0]
    x, given = normal(INPUTS[kind], dtype), laid_out(normal(INPUTS[kind], dtype, seed=1), kind)
    gamma, wide = x[0].copy(), in_float64(given)
    if name == "fa.fuse":
        arguments = np, given, x, x * x + 1, x.copy()
        call = functools.partial(fa.fuse(bench_fuse.adam), *arguments)
        return checked(call, bench_fuse.adam(*arguments))
    statistics = [statistic(in_float64(x), -1).astype(np.float32) for statistic in (np.mean, np.var)]
    options = -1, -1, bench_layer_norm.EPSILON
    arguments, expected = {
        "layer_norm": ((given, gamma, gamma, *options), lambda: bench_layer_norm.exact(given, gamma, gamma)),
        "layer_norm_grad": (
            (given, x, gamma, *statistics, *options),
            lambda: bench_layer_norm.exact_gradient(given, x, gamma),
        ),
        "reduce_sum": ((given, 0), lambda: wide.sum(0)),
        "reduce_mean": ((given, 1), lambda: wide.mean(1)),
    }[name]
    return checked(functools.partial(getattr(fa.ops, name), *arguments), expected())


def ours_on_avx2(name: str, kind: str, dtype: str) -> Call | None:
    if "avx512" not in _native.available_isas:
        return None
    _native.use_isa("avx2")
    return ours(name, kind, dtype)


def reference(name: str, kind: str, dtype: str) -> Call:
    import pytorch_optimizer
    import torch
    import transformers

    shape = INPUTS[kind]
    if name in ACTIVATION_NAMES:
        values = elementwise_values(name, kind, dtype)
        given = {key: laid_out(tensor(values[key]), kind) for key in ("x", "dy", "w") if key in values}
        return bench_activations.torch_kernel(name, None, **given)
    if name in BY_NAME:
        other = bench_primitives.memory_floor if kind == "large" else bench_primitives.numpy_formula
        return other(name, list(shape), dtype)
    if name == "fa.fuse":
        x = normal(shape, dtype)
        return functools.partial(bench_fuse.adam, np, laid_out(x, kind), x, x * x + 1, x)
    params = parameter(name, kind, dtype)
    algorithm, options = CLASSES.get(name, (name.title(), {}))
    if algorithm in ("AdamW", "Adam", "SGD"):
        # torch's fused step misreads a strided gradient, and its fused SGD leaves most 16-bit weights unchanged.
        fused = kind != "strided" and (algorithm != "SGD" or dtype == "float32")
        momentum = options if "momentum" in options else {}
        return getattr(torch.optim, algorithm)(params, lr=LR, fused=fused, **momentum).step
    if algorithm in ("Lamb", "Lion"):
        return getattr(pytorch_optimizer, algorithm)(params, lr=LR).step
    if algorithm == "optim.Adafactor":
        return torch.optim.Adafactor(params, lr=LR).step
    if "factor" in options:
        return timm_step(params)
    if name not in REDUCTIONS:
        return transformers.optimization.Adafactor(params, lr=LR, relative_step=False).step
    x, given, gamma = params[0].detach(), params[0].grad, params[0].detach()[0].clone()
    statistics = torch.native_layer_norm(x, gamma.shape, gamma, gamma, 1e-7)[1:]
    backward = torch.ops.aten.native_layer_norm_backward.default
    return {
        "layer_norm": lambda: torch.layer_norm(given, gamma.shape, gamma, gamma),
        "layer_norm_grad": lambda: backward(given, x, gamma.shape, *statistics, gamma, gamma, [True] * 3),
        "reduce_sum": lambda: given.sum(0),
        "reduce_mean": lambda: given.mean(1),
    }[name]


def speed_up(ratio: float) -> str:
    return f"**{ratio:.2f}**" if ratio < 0.995 else f"{ratio:.{1 if ratio < 10 else 0}f}"


def table(names: list[str], dtype: str) -> Iterator[Row]:
    contenders = {"reference": reference, "best": ours, "avx2": ours_on_avx2}
    timings = compare(contenders, [(name, kind, dtype) for name in names for kind in INPUTS], seconds=0.03)
    for name in names:
        row = {"Function": name}
        for kind, times in zip(INPUTS, timings, strict=False):
            other = times.pop("reference")
            row[kind] = " / ".join(speed_up(other / own) for own in times.values())
        yield row


TABLES = {dtype: functools.partial(table, dtype=dtype) for dtype in ("float32", "float16", "bfloat16")}

if __name__ == "__main__":
    main(__doc__, TABLES, SUBJECTS, "benchmarks/sweep.md")
