"""Inputs that could be much slower than their neighbours, each beside the neighbour that it should keep up with."""

import functools

import numpy as np

import fastadafactor as fa
from tests.support import normal

from .harness import checked, in_float64
from .our_steps import LR, Step, in_numpy, in_torch, on_arrays
from .tables import Table, main, tensor
from .workloads import arrays, tensors


def with_gradients_times(kind: str, scale: float, steps: int) -> Step:
    params, grads = arrays("1024x1024", "float32")
    step = on_arrays(kind, params, grads)
    grads[0] *= np.float32(scale)
    for _ in range(steps):
        step()
    return step


def torch_sgd(workload: str) -> Step:
    import torch

    return torch.optim.SGD(tensors(workload, "float32"), lr=LR, foreach=True).step


def columns(count: int) -> Step:
    """Steps 2,000 parameters in all, `count` at a time."""
    params, grads = (list(normal((64, count), seed=seed).T) for seed in (0, 1))
    step = on_arrays("AdamW", params, grads)
    return lambda: [step() for _ in range(2000 // count)]


def glu(in_torch: bool) -> Step:
    import torch

    x = normal((1_000_000, 2))
    if in_torch:
        return functools.partial(torch.nn.functional.glu, tensor(x))
    return checked(functools.partial(fa.ops.glu, x), in_float64(x[:, :1]) / (1 + np.exp(-in_float64(x[:, 1:]))))


def pairs() -> dict[str, tuple[functools.partial[Step], ...]]:
    call, rows = functools.partial, {}
    for kind, model, dtype, layout in [
        ("AdamW", "ResNet-50", "float32", "channels_last"),
        ("AdamW", "ResNet-50", "bfloat16", "channels_last"),
        ("AdamW", "T5-small", "float32", "transposed"),
        ("AdamW", "T5-small", "bfloat16", "transposed"),
        ("Adafactor", "T5-small", "float32", "transposed"),
        ("Adafactor", "ResNet-18", "float32", "channels_last"),
        ("Lamb", "ResNet-18", "float32", "channels_last"),
    ]:
        plain = call(in_torch, kind, model, dtype)
        rows[f"{kind}, {model}, {dtype}, {layout}; contiguous"] = call(plain, layout), plain
    for shape, square in ("16384x64x1", "1024x1024"), ("32768x1x31", "1008x1008"):
        rows[f"Adafactor, {shape}; {square}"] = tuple(
            call(in_numpy, "Adafactor", s, "float32") for s in (shape, square)
        )
    for kind, name, scale, steps in [
        ("AdamW", "after 1,500 zero gradients", 0, 1500),
        ("AdamW", "gradients near 1e-20", 1e-18, 1500),
        ("Adafactor", "gradients near 1e-20", 1e-18, 1500),
    ]:
        rows[f"{kind}, {name}; usual ones"] = tuple(call(with_gradients_times, kind, s, steps) for s in (scale, 1))
    tiny = "800 tiny tensors"
    for kind in "Adafactor", "AdamW", "SGD":
        rows[f"{kind}, {tiny}; torch's foreach SGD"] = call(in_torch, kind, tiny, "float32"), call(torch_sgd, tiny)
    rows["AdamW, 2,000 columns of a matrix; 200, ten times"] = call(columns, 2000), call(columns, 200)
    rows["glu, 1000000x2; torch's"] = call(glu, False), call(glu, True)
    return rows


def awkward(name: str) -> Step:
    return pairs()[name][0]()


def neighbour(name: str) -> Step:
    return pairs()[name][1]()


TABLES = {"cliffs": Table({"first": awkward, "second": neighbour}, {}, [(name,) for name in pairs()], "second")}

if __name__ == "__main__":
    main(TABLES, str, "benchmarks/cliffs.md")
