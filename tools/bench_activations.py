"""Times the activations against torch, and GELU against a copy of the same arrays too."""

import functools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from tests.primitive_table import ACTIVATIONS, BY_NAME

from .bench_primitives import Call, Row, bound, main
from .harness import checked, compare, duration
from .tables import tensor

SHAPES = [(8, 8), (64, 768), (1001, 333), (512, 3072), (4096, 4096)]
DTYPES = ["float32", "float16", "bfloat16"]


def arguments(name: str, shape: list[int], dtype: str) -> tuple[dict[str, Any], np.ndarray]:
    """The inputs, and an array for the result."""
    values = BY_NAME[name].values(tuple(shape), ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    return values, np.ones(values["x"].shape if name == "GluGrad" else shape, dtype)


def ours(name: str, shape: list[int], dtype: str, allocating: bool) -> Call:
    values, out = arguments(name, shape, dtype)
    return checked(bound(BY_NAME[name], values, out=None if allocating else out), BY_NAME[name].expected(values)["out"])


def in_torch(name: str, shape: list[int], dtype: str, allocating: bool) -> Call:
    values, out = arguments(name, shape, dtype)
    given = {key: tensor(values[key]) for key in ("x", "dy", "w") if key in values}
    return torch_kernel(name, None if allocating else tensor(out), **given)


def torch_kernel(name: str, out: Any, x: Any = None, dy: Any = None, w: Any = None) -> Call:
    import torch

    aten = torch.ops.aten
    forward, backward = ({}, {}) if out is None else ({"out": out}, {"grad_input": out})
    signs = dy.flip(0) if name == "ReluGradV2" else None
    return {
        "Relu": lambda: torch.clamp_min(x, 0, **forward),
        "ReluGradV2": lambda: aten.threshold_backward(dy, signs, 0, **backward),
        "Relu6Grad": lambda: aten.hardtanh_backward(dy, x, 0, 6, **backward),
        "PRelu": lambda: torch.prelu(x, w),
        "CeluV2": lambda: aten.elu(x, 0.3, 1, 1 / 0.3, **forward),
        "SeLU": lambda: aten.elu(x, 1.67326324, 1.05070098, **forward),
        "Gelu": lambda: torch.nn.functional.gelu(x, approximate="tanh", **forward),
        "GeluGrad": lambda: aten.gelu_backward(dy, x, approximate="tanh", **backward),
        # torch has no FastGELU. SiLU is the same function without the factor 1.702, so it costs no more.
        "FastGelu": lambda: aten.silu(x, **forward),
        "FastGeluGrad": lambda: aten.silu_backward(dy, x, **backward),
        "GLU": lambda: aten.glu(x, -1, **forward),
        "GluGrad": lambda: aten.glu_backward(dy, x, -1, **backward),
    }[name]


def copy(name: str, shape: list[int], dtype: str, allocating: bool) -> Call:
    """For a gradient, which reads two arrays, a sum of them."""
    import torch

    values, out = arguments(name, shape, dtype)
    x, dy, out = (
        torch.from_numpy(a.ravel()[: a.size & ~1].view(np.int32)) for a in (values["x"], values.get("dy", out), out)
    )
    return functools.partial(torch.add, x, dy, out=out) if "dy" in values else functools.partial(out.copy_, x)


def torch_table(names: list[str], dtype: str) -> Iterator[Row]:
    # torch's PReLU has no `out`, so both allocate.
    cases = [(name, shape, dtype, name == "PRelu") for name in names for shape in SHAPES]
    timings = compare({"ours": ours, "torch": in_torch}, cases, seconds=0.05)
    for name in names:
        row = {"Activation": name}
        for shape, times in zip(SHAPES, timings, strict=False):
            row["x".join(map(str, shape))] = f"{duration(times['ours'])}, {times['torch'] / times['ours']:.1f}x"
        yield row


def gelu_table(names: list[str]) -> Iterator[Row]:
    names = [name for name in names if name.startswith("Gelu")]
    cases = [(name, shape, "float32", new) for name in names for shape in SHAPES[-2:] for new in (False, True)]
    timings = compare({"ours": ours, "torch": in_torch, "copy": copy}, cases, seconds=0.1)
    for (name, shape, _, allocating), times in zip(cases, timings, strict=True):
        yield {
            "Activation": name,
            "Shape": "x".join(map(str, shape)),
            "Result": "new" if allocating else "`out=`",
            "fastadafactor": duration(times["ours"]),
            "Speed-up on torch": f"{times['torch'] / times['ours']:.1f}x",
            "Time / copy": "" if allocating else f"{times['ours'] / times['copy']:.2f}",
        }


TABLES = {dtype: functools.partial(torch_table, dtype=dtype) for dtype in DTYPES} | {"copy": gelu_table}

if __name__ == "__main__":
    main(__doc__, TABLES, [case.name for case in ACTIVATIONS], "benchmarks/activations.md")
