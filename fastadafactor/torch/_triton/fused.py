"""The phases of a step, as launches of the kernels. Their number does not depend on that of the parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._algorithms.base import Algorithm, Named, Values
from ..._core.protocols import LaterSkips, Skips
from ..._core.table import Table
from .._portable import PortableTensors
from .kernels import columns as column
from .kernels.lines import add_lines, add_means, finish_lines
from .kernels.totals import add_totals, begin
from .plan import SCRATCH, Plan, uploaded
from .variants import FAMILIES, Variant

TOTALS = ("grad", "param", "update")
GOLDEN_RATIO = 0x9E3779B97F4A7C15
COEFFICIENTS = {name: number for number, name in enumerate(column.COEFFICIENTS)}
# The default of the first differs between versions. The second would stop at a hash when TRITON_DEBUG is set.
COMPILER_OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}
SHARED_SUMS = slice(column.ROW_SUMS.value, column.MEANS.value + 1)


def launch(kernel: Any, programs: int, arguments: dict[str, Any], warps: int) -> None:
    """Arguments are constants and whole allocations, so Triton never compiles a kernel again for other values."""
    kernel[(programs,)](*[arguments[name] for name in kernel.arg_names], num_warps=warps, **COMPILER_OPTIONS)


class Fused(PortableTensors):
    """What is one number for each parameter, such as its rate or its outcome, is left to the portable backend."""

    def __init__(self, algorithm: Algorithm, plan: Plan, table: Table) -> None:
        super().__init__(algorithm, torch.float32, plan.device)
        self.on_host = False  # also under the interpreter, so that it takes a GPU's paths
        self.plan, self.entries, self.slots = plan, table.entries, [entry[-1] for entry in table.entries]
        self.scratch, tile_totals = (
            torch.empty(length + 1, dtype=torch.float32, device=self.device)
            for length in (plan.scratch, 3 * plan.tiles)
        )
        constants = algorithm.constants | {"grad_scale": algorithm.grad_scale}
        numbers = np.zeros((len(self.slots), column.NUMBERS.value), np.float32)
        with np.errstate(over="ignore"):
            numbers[:, : len(COEFFICIENTS)] = [constants.get(name, 0) for name in COEFFICIENTS]
        self.numbers = uploaded(numbers, self.device)
        self.tables = {"jobs": self.jobs_of(table), "numbers": self.numbers, "totals": tile_totals}
        self.sums = {name: self.numbers[:, column.TOTALS.value + place] for place, name in enumerate(TOTALS)}
        self.begun = False

    def jobs_of(self, table: Table) -> Tensor:
        jobs, shared_sums = self.plan.fields.copy(), table.addresses[:, SHARED_SUMS]
        jobs[:, : SCRATCH.start] = table.addresses[:, : SCRATCH.start]
        jobs[:, SCRATCH] += self.scratch.data_ptr()
        np.copyto(jobs[:, SHARED_SUMS], shared_sums, where=shared_sums != 0)
        jobs[:, column.KEY] = table.streams ^ (self.algorithm.options["seed"] * GOLDEN_RATIO % 2**63)
        return uploaded(jobs, self.device)

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Triton launches on the current device, and its interpreter computes in NumPy."""
        with torch.no_grad(), torch.cuda.device(self.device) if self.numbers.is_cuda else np.errstate(all="ignore"):
            yield

    def publish(self, coefficients: Named) -> None:
        for name, values in coefficients.items():
            target = self.numbers[:, COEFFICIENTS[name]]
            (target.copy_ if isinstance(values, Tensor) else target.fill_)(values)

    def for_jobs(self, kernel: Any) -> None:
        launch(kernel, len(self.slots), self.tables, warps=8)

    def for_items(self, kernel: Any, work: Tensor, warps: int, **constants: Any) -> None:
        if kernel is not None and len(work):
            launch(kernel, len(work), self.tables | constants | {"work": work}, warps)

    def for_tiles(self, variant: Variant, stage: str) -> None:
        family, work = FAMILIES[variant.family], self.plan.parts[variant].work
        self.for_items(getattr(family, stage), work, family.warps, APPLY=stage == "apply", **variant.constants())

    def begin(self) -> None:
        """What clipping does not change, and so is done once."""
        if self.begun:
            return
        self.for_jobs(begin)
        for variant in self.plan.parts:
            self.for_tiles(variant, "gather")
        scheduled = self.algorithm.schedule(self.numbers[:, column.NEW_STEP.value].to(self.widest), torch)
        self.k = self.algorithm.constants | scheduled
        self.publish(scheduled)
        if self.algorithm.elementwise:
            self.for_jobs(add_totals)
        self.begun = True

    def measure(self) -> None:
        with self.quietly():
            self.begin()
            if not self.algorithm.elementwise:
                for variant in self.plan.parts:
                    if not FAMILIES[variant.family].gather:
                        self.for_tiles(variant, "measure")
                self.for_jobs(add_totals)

    def clip(self, grad_squares: Values) -> None:
        super().clip(grad_squares)
        self.publish({"grad_scale": self.grad_scale})

    def gather(self) -> None:
        with self.quietly():
            self.begin()
            self.for_items(add_lines, self.plan.lines, warps=8)
            self.for_items(add_means, self.plan.slices, warps=4)

    def combine(self) -> None:
        if self.algorithm.elementwise:
            return
        with self.quietly():
            self.for_items(finish_lines, self.plan.lines, warps=8)
            for variant in self.plan.parts:
                self.for_tiles(variant, "measure")
            self.for_jobs(add_totals)

    def decide(self) -> Skips | LaterSkips:
        """Settles each parameter's rate, and whether it is skipped."""
        with self.quietly():
            outcomes = self.outcomes()
            self.publish(self.algorithm.rates(self.k, self.sums, self.plan.sizes, torch) | {"outcome": outcomes})
            return self.report(outcomes)

    def apply_to(self, variant: Variant) -> None:
        """One launch, which changes the weights and all the state of a variant's parameters."""
        with self.quietly():
            self.for_tiles(variant, "apply")

    def apply(self) -> Skips | LaterSkips:
        skips = self.decide()
        for variant in self.plan.parts:
            self.apply_to(variant)
        return skips
