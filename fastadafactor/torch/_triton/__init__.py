"""The fused backend for NVIDIA GPUs. Triton is imported only when a step first needs it."""

import os
from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..._algorithms.base import Algorithm
from ..._core.protocols import Backend
from ..._core.table import Table
from .fallback import Failure, Guarded, portable_for

failure = Failure()


def is_on_gpu(weights: Tensor) -> bool:
    return weights.is_cuda and torch.version.hip is None


def has_kernels(algorithm: Algorithm) -> bool:
    return algorithm.rule == "adafactor" or (algorithm.rule == "adam" and algorithm.elementwise)


class Gpu:
    """Makes the backends for one device's checked entries. Nothing has been changed yet when it is called."""

    def __init__(self, device: torch.device, reading: tuple[Any, ...]) -> None:
        self.device, self.reading = device, reading
        self.tried: set[Hashable] = set()

    def __call__(self, algorithm: Algorithm, table: Table) -> list[Backend]:
        if has_kernels(algorithm) and os.environ.get("FASTADAFACTOR_TRITON") != "0":
            try:
                if failure.cause is None:
                    return self.fused_backends(algorithm, table)
            except torch.OutOfMemoryError:  # no fault of Triton's, and the caller may free some and try again
                raise
            except Exception as error:
                failure.note(error)
            failure.tell()
        return [portable_for(algorithm, table.entries, self.device)]

    def fused_backends(self, algorithm: Algorithm, table: Table) -> list[Backend]:
        from . import fused, plans, trial, variants

        plan = plans.plan_for(variants.formula_of(algorithm), table, self.device)
        for variant in plan.parts:
            if variant not in self.tried:
                trial.try_out(variant, self.device, self.reading)
                self.tried.add(variant)
        backends: list[Backend] = []
        if plan.taken:
            backends.append(Guarded(fused.Fused(algorithm, plan, table.among(plan.taken)), failure))
        if plan.left:
            backends.append(portable_for(algorithm, table.among(plan.left).entries, self.device))
        return backends


gpu_for = cache(Gpu)
