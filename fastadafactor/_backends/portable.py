"""A step in array operations, for what the Cython kernels cannot take: other devices, and float64.

Its arrays are NumPy's, and torch/_portable.py makes them tensors. What is small is computed for all parameters at once,
in vectors with an element for each. No value is read back from a device, so a skip is decided there.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from .._algorithms.base import FACTORED_ROLES, Algorithm, Named, Values, average
from .._core.protocols import Entry, LaterSkips, Skips, Totals
from .._native.batch import Slot
from .._native.constants import BAD_GRADIENT, BAD_NORM, BAD_UPDATE, BAD_WEIGHTS, STEPPED
from . import rounding
from .strips import Index, cut, strips

TOTALS = ("grad", "param", "update")
HASHED_WEIGHTS = 2048


class Job:
    """One parameter. Its arrays have at least one axis, and the factored statistics have all of the parameter's."""

    def __init__(self, entry: Entry, plain: Callable[[Values], Values]) -> None:
        param, grad, state, _, slot = entry
        weights = plain(param)
        self.slot, self.given_state = slot, state or {}
        self.weights, self.grad = (array if array.ndim else array[None] for array in (weights, grad))
        self.whole_shape = slot.shard.shape if slot.shard else tuple(weights.shape)
        self.state: Named = {}
        self.statistics: Named = {}
        self.step = self.given_state["step"] if "step" in slot.parts else 0
        self.rms = self.given_state["RMS"] if "RMS" in slot.parts else None
        for key, part in slot.parts.items():
            if part.role in ("step", "rms"):
                continue
            array = plain(self.given_state[key])
            if part.lost_axis is not None:
                lacks_axis = array.ndim < weights.ndim
                self.statistics[part.role] = array[(slice(None),) * part.lost_axis + (None,)] if lacks_axis else array
            else:
                self.state[part.role] = array if array.ndim else array[None]
        self.k: Named = {}
        self.sums: list[Values] = []  # along each row, along each column, and a share of the mean row statistic
        self.new_statistics: Named = {}
        self.factors: Named = {}


class Portable:
    """The parameters of one algorithm, on one device, whose arithmetic has one dtype."""

    xp: Any = np
    strip = 1 << 16  # elements
    on_host = True

    def __init__(self, algorithm: Algorithm, dtype: Any) -> None:
        self.algorithm, self.dtype = algorithm, dtype
        self.jobs: list[Job] = []
        self.slots: list[Slot] = []
        self.grad_scale: Values = algorithm.grad_scale
        self.norm: Values = None  # of all gradients, when clipping
        self.sums: Named = {}

    # What depends on the array library.

    def quietly(self) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")  # the step itself reports what is not finite

    def plain(self, array: Values) -> Values:
        return array

    def converted(self, values: Values, dtype: Any = None) -> Values:
        """Numbers or an array, on this device. It is not copied unless it must be."""
        return np.asarray(values, dtype or self.dtype)

    def count_up(self, length: int) -> Values:
        return np.arange(length, dtype=np.int32)

    def put(self, target: Values, values: Values) -> None:
        target[...] = values

    def square_sum(self, values: Values) -> Values:
        return (values * values).sum()

    def report(self, outcomes: Values) -> Skips | LaterSkips:
        return [(slot.name, outcome) for slot, outcome in zip(self.slots, outcomes.tolist(), strict=True) if outcome]

    # The phases.

    def add(self, entry: Entry) -> bool:
        self.jobs.append(Job(entry, self.plain))
        self.slots.append(entry[-1])
        entry[-1].backend = "portable"
        return True

    @property
    def totals(self) -> Totals:
        return {
            name: np.array(self.sums[name].tolist() if name in self.sums else [0.0] * len(self.jobs)) for name in TOTALS
        }

    def set_totals(self, totals: Totals) -> None:
        self.sums = {name: self.converted(values) for name, values in totals.items()}

    def measure(self) -> None:
        with self.quietly():
            squares = [
                [self.square_sum(self.widened(job.grad, index)) for index in self.strips(job)] for job in self.jobs
            ]
            self.sums["grad"] = self.added(squares)

    def add_grad_squares(self, total: Values) -> Values:
        with self.quietly():
            return self.sums["grad"].sum() + self.converted(total)

    def clip(self, grad_squares: Values) -> None:
        with self.quietly():
            norm, limit = self.xp.sqrt(self.converted(grad_squares)), self.algorithm.options["max_grad_norm"]
            self.norm = norm
            if limit is not None:
                scale = self.xp.where((norm > limit) & self.xp.isfinite(norm), limit / norm, 1.0)
                self.grad_scale = scale * self.grad_scale

    def gather(self) -> None:
        algorithm = self.algorithm
        with self.quietly():
            self.steps = self.xp.stack([self.converted(job.step) for job in self.jobs]) + 1
            self.k = algorithm.constants | algorithm.schedule(self.steps, self.xp)
            if self.dtype == self.xp.float64:
                self.k |= algorithm.float64_constants
            self.share_out(self.k)
            self.sums["grad"] = self.added([self.gather_squares(job) for job in self.jobs])
            self.sums["param"] = self.added([self.weight_squares(job) for job in self.jobs])

    def combine(self) -> None:
        with self.quietly():
            self.sums["update"] = self.added([self.update_squares(job) for job in self.jobs])

    def apply(self) -> Skips | LaterSkips:
        xp, options = self.xp, self.algorithm.options
        with self.quietly():
            sizes = self.converted([max(math.prod(job.whole_shape), 1) for job in self.jobs])
            outcomes = self.outcomes()
            steps = outcomes == STEPPED
            self.share_out(self.algorithm.rates(self.k, self.sums, sizes, xp))
            dithers = options["rounding"] == "stochastic" and any(job.weights.itemsize == 2 for job in self.jobs)
            keys = self.noise_keys() if dithers or options["state_dtype"] else [None] * len(self.jobs)
            for job, job_steps, key in zip(self.jobs, steps.tolist() if self.on_host else steps, keys, strict=True):
                if job_steps is not False:
                    self.update(job, job_steps, key)
            return self.report(outcomes)

    def run(self) -> Skips | LaterSkips:
        self.gather()
        self.combine()
        return self.apply()

    # Their parts.

    def strips(self, job: Job) -> Iterator[Index]:
        return strips(tuple(job.weights.shape), self.strip)

    def widened(self, array: Values, index: Index) -> Values:
        return self.converted(cut(array, index))

    def gradient(self, job: Job, index: Index) -> Values:
        grad = self.widened(job.grad, index)
        return grad if isinstance(self.grad_scale, float) and self.grad_scale == 1 else grad * self.grad_scale

    def added(self, terms: list[list[Values]]) -> Values:
        """A vector with each job's sum."""
        if not any(terms):
            return self.converted([0.0] * len(terms))
        return self.xp.stack([own[0] if len(own) == 1 else self.xp.stack(own).sum() for own in terms])

    def share_out(self, coefficients: Named) -> None:
        for name, values in coefficients.items():
            for job, value in zip(
                self.jobs, values if hasattr(values, "shape") else [values] * len(self.jobs), strict=True
            ):
                job.k[name] = value

    def gather_squares(self, job: Job) -> list[Values]:
        if not job.statistics:
            return [self.square_sum(self.gradient(job, index)) for index in self.strips(job)]
        row_axis, column_axis = job.slot.axes
        for index in self.strips(job):
            grad = self.gradient(job, index)
            squares = grad * grad
            sums = [squares.sum(axis, keepdims=True) for axis in (column_axis, row_axis)]
            if not index:
                job.sums = sums
                break
            job.sums = job.sums or [self.xp.zeros_like(job.statistics[role]) for role in FACTORED_ROLES]
            for total, part in zip(job.sums, sums, strict=True):
                self.put(cut(total, index), cut(total, index) + part)
        squares = job.sums[0].sum(row_axis, keepdims=True)
        old_rows = job.statistics["exp_avg_sq_row"].sum(row_axis, keepdims=True) * job.weights.shape[column_axis]
        area = max(job.whole_shape[row_axis] * job.whole_shape[column_axis], 1)
        job.sums.append(average(job.k, "beta2", old_rows, squares) / area)
        for position, buffer in enumerate(job.slot.shard[1:] if job.slot.shard else ()):
            if buffer is not None:
                self.put(buffer, job.sums[position])
                job.sums[position] = buffer
        return [squares.sum()]

    def weight_squares(self, job: Job) -> list[Values]:
        if not self.algorithm.needs_weight_norm and job.rms is None:
            return []
        return [self.square_sum(self.widened(job.weights, index)) for index in self.strips(job)]

    def update_squares(self, job: Job) -> list[Values]:
        if self.algorithm.elementwise:
            return []
        if job.statistics:
            rows, columns = (max(job.whole_shape[axis], 1) for axis in job.slot.axes)
            job.new_statistics = dict(job.statistics)
            means = job.sums[0] / columns, job.sums[1] / rows, job.sums[2]
            job.factors = self.algorithm.factor(job.k, job.new_statistics, *means)  # type: ignore[attr-defined]
        terms = []
        for index in self.strips(job):
            # A factored direction reads neither the weights nor the momentum.
            weights, state = (None, {}) if job.factors else self.operands(job, index)
            terms.append(self.square_sum(self.direction(job, index, weights, state)))
        return terms

    def operands(self, job: Job, index: Index) -> tuple[Values, Named]:
        return self.widened(job.weights, index), {role: self.widened(array, index) for role, array in job.state.items()}

    def direction(self, job: Job, index: Index, weights: Values, state: Named) -> Values:
        k = job.k | {name: cut(factor, index) for name, factor in job.factors.items()}
        return self.algorithm.direction(k, weights, self.gradient(job, index), state, self.xp)

    def outcomes(self) -> Values:
        """Any NaN, infinity or overflow has spread to the totals."""
        xp = self.xp
        outcomes = xp.where(xp.isfinite(self.sums["update"]), STEPPED, BAD_UPDATE)
        if self.algorithm.needs_weight_norm:
            outcomes = xp.where(xp.isfinite(self.sums["param"]), outcomes, BAD_WEIGHTS)
        if self.norm is not None:
            outcomes = xp.where(xp.isfinite(self.norm), outcomes, BAD_NORM)
        return xp.where(xp.isfinite(self.sums["grad"]), outcomes, BAD_GRADIENT)

    def noise_keys(self) -> Values:
        """Of the seed, the parameter and the step; and of the data, or every new optimizer would replay one noise."""
        xp, seed = self.xp, self.algorithm.options["seed"]
        self.counters = self.count_up(rounding.counters_needed(self.strip)) * rounding.GOLDEN_RATIO
        keys = self.converted([hash((seed, slot.stream, slot.first_index)) % 2**31 for slot in self.slots], xp.int32)
        hashes = []
        for job in self.jobs:
            first = cut(job.weights, next(strips(tuple(job.weights.shape), HASHED_WEIGHTS)))
            bits = self.converted(first, xp.float32).reshape(-1).view(xp.int32)
            hashes.append(((bits >> 13) * self.counters[1 : len(bits) + 1]).sum(dtype=xp.int32))
        for data in (self.steps, self.sums["grad"]):
            keys = rounding.mixed(keys + self.converted(data, xp.float32).view(xp.int32))
        return rounding.mixed(keys + xp.stack(hashes))

    def update(self, job: Job, steps: Values, key: Values) -> None:
        """`steps` is True, or else the device's own verdict."""
        xp, stochastic = self.xp, self.algorithm.options["rounding"] == "stochastic"

        def write(target: Values, old: Values, new: Values, noise: Values = None) -> None:
            new = new if steps is True else xp.where(steps, new, old)
            if noise is not None and target.itemsize == 2:
                new = rounding.rounded(self.converted(new, xp.float32), target.dtype == xp.float16, noise, xp)
            self.put(target, new)

        for number, index in enumerate(self.strips(job)):
            weights, old_state = self.operands(job, index)
            state = dict(old_state)
            change = self.algorithm.change(job.k, weights, self.direction(job, index, weights, state), state)
            noise = None if key is None else rounding.noise_for(weights.shape, key + number, self.counters)
            write(cut(job.weights, index), weights, weights - change, noise if stochastic else None)
            for role, array in job.state.items():
                write(cut(array, index), old_state[role], state[role], noise)
        for role, array in job.statistics.items():
            write(array, array, job.new_statistics[role])
        if job.rms is not None:
            write(job.rms, job.rms, job.k["rms"])
        if not isinstance(job.step, int):
            self.put(job.step, job.step + steps)
        elif "step" in job.slot.parts:
            job.given_state["step"] = job.step + 1
