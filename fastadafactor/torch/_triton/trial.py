"""Compares a variant's kernels with the portable backend on a small parameter, before they touch a user's."""

import math
from typing import Any

import torch
from torch import Tensor

from ... import _native
from ..._algorithms.adafactor import AdafactorAlgorithm
from ..._algorithms.adam import AdamWAlgorithm
from ..._algorithms.base import Algorithm
from ..._core.protocols import Entry
from ..._core.table import Table
from ..._native.batch import Batch, Slot
from .._portable import PortableTensors
from .._state import state_parts
from .._tensors import dtype_name
from .fallback import portable_for
from .fused import Fused
from .kernels.totals import begin
from .plan import Plan, trait_rows
from .variants import Variant

HOST = torch.device("cpu")
TOLERANCE = 1e-4  # of the largest change


def algorithm_for(variant: Variant) -> Algorithm:
    """Every term counts, and the weights move by much more than they are rounded."""
    formula = variant.formula
    options = {"lr": 1.0, "weight_decay": 0.1, "max_grad_norm": 10.0, "state_dtype": formula.state_dtype}
    options |= {"rounding": "stochastic" if formula.stochastic else "nearest"}
    if formula.elementwise:
        return AdamWAlgorithm.configured(
            options | {"betas": (0.5, 0.7), "eps": 0.01, "amsgrad": formula.amsgrad, "maximize": False}
        )
    return AdafactorAlgorithm.configured(
        options
        | {"eps": (1e-3, 1e-3), "clip_threshold": 0.5, "decay_rate": -0.8, "beta1": 0.5 if formula.momentum else None}
        | {"scale_parameter": True, "relative_step": False, "warmup_init": False}
    )


def shape_for(variant: Variant) -> tuple[int, ...]:
    """It ends in the middle of its second tile."""
    (rows, columns, strips), extra = variant.tile, 8 if variant.aligned else 3
    if variant.family == "slices":
        return strips + 1, rows - (rows > 2), columns - (columns > 2)
    if variant.family == "matrices":
        return rows * strips + 1, columns + extra if rows < columns else columns - extra
    return (columns * strips + extra,)


def entry_for(variant: Variant, algorithm: Algorithm, device: torch.device, widens: bool) -> Entry:
    """Always the same values, which a reference `widens` so that its results are not rounded."""
    generator, shape = torch.Generator(HOST).manual_seed(0), shape_for(variant)

    def filled(shape: tuple[int, ...], dtype: torch.dtype, low: float, high: float) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device=HOST).uniform_(low, high, generator=generator).to(dtype)
        values = values.to(device, torch.float32 if widens else dtype)
        return values if variant.dense or not shape else torch.stack([values, values], -1)[..., 0]

    weights, grad = filled(shape, variant.dtype, -1, 1), filled(shape, variant.grad_dtype, -1, 1)
    parts, slot = state_parts(weights, algorithm, counts_in_int=False), Slot("the trial's parameter", 0)
    state = {key: filled(part.shape, getattr(torch, part.dtype), 0.001, 0.01) for key, part in parts.items()}
    state["step"].fill_(2)
    slot.fit(algorithm, shape, dtype_name(weights.dtype), parts, algorithm.factored_axes(shape))
    return weights, grad, state, algorithm, slot


def arrays_of(entry: Entry) -> dict[str, Tensor]:
    return {name: array.to(HOST, copy=True) for name, array in {"weights": entry[0], **(entry[2] or {})}.items()}


def stepped(backend: PortableTensors, entry: Entry) -> dict[str, Tensor]:
    backend.measure()
    backend.clip(backend.add_grad_squares(0.0))
    backend.run()
    return arrays_of(entry)


def check_target(device: torch.device) -> None:
    if device.type != "cpu" and "Interpreted" in type(begin).__name__:
        raise RuntimeError("TRITON_INTERPRET is set, and the interpreter cannot follow a GPU's addresses")


def try_out(variant: Variant, device: torch.device, reading: tuple[Any, ...]) -> None:
    """Compiles and launches every kernel that the variant needs, and raises unless the step is right."""
    check_target(device)
    algorithm = algorithm_for(variant)
    ours, reference = entry_for(variant, algorithm, device, False), entry_for(variant, algorithm, HOST, True)
    watcher = Batch(_native.optimizers.KERNEL, 1, reading, watches=True)
    watcher.add(ours)
    table = Table(*watcher.table())
    plan = Plan(variant.formula, trait_rows(table), table.strided, device)
    if list(plan.parts) != [variant]:
        raise RuntimeError(f"no trial fits {variant}")
    before, got = arrays_of(reference), stepped(Fused(algorithm, plan, table), ours)
    for name, expected in stepped(portable_for(algorithm, [reference], HOST), reference).items():
        spacing = torch.finfo(got[name].dtype).eps * expected.abs()
        allowed = spacing + TOLERANCE * (expected - before[name]).abs().max()
        if not (excess := float(((got[name] - expected).abs() / allowed).max())) <= 1:
            error = "not finite" if math.isnan(excess) else f"off by {excess:.3g} times the tolerance"
            raise ArithmeticError(f"in a trial of the kernels for {variant.family}, '{name}' came out {error}")
