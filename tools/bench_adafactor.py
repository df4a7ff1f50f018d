"""Adafactor beside its peers and beside a plain SGD step. Set MINDSPORE_PYTHON to a Python that has it, to add that."""

import os
from typing import Any

import numpy as np

from . import peers
from .harness import ROOT, duration, machine
from .our_steps import LR, Step, in_numpy, on_arrays
from .tables import Table, main
from .workloads import arrays, tensors

FLOOR = "SGD"
MINDSPORE = {"MindSpore": os.environ["MINDSPORE_PYTHON"]} if "MINDSPORE_PYTHON" in os.environ else {}
EAGER = {"transformers": peers.transformers, "torch.optim": peers.torch_optim}
PEERS = {"torch.compile": peers.torch_compile, "optax": peers.optax, **EAGER}
LARGEST_PEERS = {"torch.compile": peers.torch_compile, "optax": peers.optax, "timm": peers.timm}
RESNETS = ["ResNet-50", "ResNet-18"]
MODELS = [(name, dtype) for name in ("T5-small", "4096x4096") for dtype in ("float32", "bfloat16", "float16")]
SHAPES = ["512x512", "64x64", "4194304", "512x512x3x3", "LoRA", "GPT-2", "ResNet-18"]
ODD_SHAPES = ["1000x1001", "77x3001", "1000000x5", "5x1000000", "1000000x1", "100000x17", "100000x40", "100x50000"]
BATCHES = [
    "64x128x128",
    "4096x16x16",
    "3000x20x20",
    "512x512x3",
    "2048x128x3",
    "96x3x7x7",
    "256x128x5x5",
    "512x512x1x1",
]
VARIANTS = ["momentum", "max_grad_norm", "float64 gradients", "transposed gradients", "transposed weights"]


def ours_with(workload: str, dtype: str, variant: str) -> Step:
    params, grads = arrays(workload, dtype)
    if variant == "float64 gradients":
        grads = [grad.astype(np.float64) for grad in grads]
    if variant.startswith("transposed"):
        grads = [np.asfortranarray(grad) for grad in grads]
    if variant == "transposed weights":
        params = [np.asfortranarray(param) for param in params]
    options: Any = {"momentum": {"beta1": 0.9}, "max_grad_norm": {"max_grad_norm": 1.0}}.get(variant, {})
    return on_arrays("Adafactor", params, grads, **options)


def transformers_with(workload: str, dtype: str, variant: str) -> Step:
    import torch
    from transformers.optimization import Adafactor

    params = tensors(workload, dtype)
    for param in params:
        if variant == "transposed weights":
            param.data = param.data.t().contiguous().t()
        if variant.startswith("transposed"):
            param.grad = param.grad.t().contiguous().t()
    optimizer = Adafactor(params, lr=LR, relative_step=False, beta1=0.9 if variant == "momentum" else None)
    if variant == "max_grad_norm":
        return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())
    return optimizer.step


def ours_laid_out(workload: str, dtype: str, layout: str) -> Step:
    return in_numpy("Adafactor", workload, dtype, layout, factor="largest")


def draw(measured: dict[str, dict[str, float]]) -> None:
    import matplotlib.pyplot as plt

    shown = {name: times for name, times in measured.items() if name.startswith("T5")}
    figure, axes = plt.subplots(1, len(shown), figsize=(11, 2.8), layout="constrained")
    for axis, (name, times) in zip(axes, shown.items(), strict=True):
        ranked = sorted(times, key=times.__getitem__, reverse=True)
        colours = [{"fastadafactor": "tab:orange", FLOOR: "0.3"}.get(contender, "0.7") for contender in ranked]
        bars = axis.barh(ranked, [times[contender] for contender in ranked], color=colours)
        axis.bar_label(bars, [duration(times[contender]) for contender in ranked], padding=3)
        axis.set(title=name, xticks=[], xlim=(0, 1.3 * max(times.values())))
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Time of one step. {machine().replace('`', '')}", fontsize="medium")
    figure.savefig(ROOT / "docs/benchmarks/adafactor.png", dpi=110)


def beside_peers(cases: list[Any], more: dict[str, Any], **options: Any) -> Table:
    contenders = {"fastadafactor": peers.ours, FLOOR: peers.sgd_floor, **PEERS, **more}
    return Table(contenders, {"Speed-up": [*PEERS, *more]}, cases, FLOOR, **options)


def float32(workloads: list[str]) -> list[tuple[str, str]]:
    return [(workload, "float32") for workload in workloads]


TABLES = {
    "models": beside_peers(MODELS, dict.fromkeys(MINDSPORE, peers.mindspore), interpreters=MINDSPORE, draw=draw),
    "usual": beside_peers(float32(SHAPES), {}),
    "odd": beside_peers([*float32(ODD_SHAPES), ("1000x1001", "bfloat16"), ("100000x17", "float16")], {}),
    "batched": beside_peers([*float32(BATCHES), ("256x128x5x5", "bfloat16")], {}),
    "largest": Table(
        {"fastadafactor": peers.ours, FLOOR: peers.sgd_floor, **LARGEST_PEERS},
        {"Speed-up": list(LARGEST_PEERS)},
        [(name, "float32", "largest") for name in RESNETS],
        FLOOR,
    ),
    "convolutions": Table(
        {"fastadafactor": ours_laid_out, FLOOR: peers.sgd_floor},
        {},
        [(name, "float32", layout) for name in RESNETS for layout in ("channels_last", "HWIO")]
        + [("ResNet-50", "bfloat16", "OIHW"), ("320x200x5x5", "float32", "OIHW"), ("768x768x31", "float32", "OIHW")],
        FLOOR,
    ),
    "floor": Table(
        {"fastadafactor": peers.ours, FLOOR: peers.sgd_floor}, {}, [("GPT-2", "bfloat16"), ("GPT-2", "float16")], FLOOR
    ),
    "optim": Table(
        {"optim.Adafactor": peers.ours_as_torch_optim, "torch.optim": peers.torch_optim},
        {"Speed-up": ["torch.optim"]},
        [*MODELS[:2], *float32(["LoRA", "64x64"])],
    ),
    "variants": Table(
        {"fastadafactor": ours_with, "transformers": transformers_with},
        {"Speed-up": ["transformers"]},
        [("T5-small", "float32", variant) for variant in VARIANTS],
    ),
    "torch": Table(
        {"fastadafactor.torch": peers.ours_in_torch, "NumPy class": peers.ours, **EAGER},
        {"Speed-up": list(EAGER)},
        [*MODELS[:4], *float32(["4194304", "LoRA", "ResNet-18", "64x64"])],
        "NumPy class",
    ),
}

if __name__ == "__main__":
    main(TABLES, lambda *case: ", ".join(case), "benchmarks/adafactor.md")
