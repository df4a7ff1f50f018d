"""A step in array operations, for what the Cython kernels cannot take: other devices, and float64.

Its arrays are NumPy's, and torch/_portable.py makes them tensors. Coefficients and totals are vectors with an element
for each parameter. No value is read back from a device, so a skip is decided there.
"""

import math
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np

from .._algorithms.base import FACTORED_ROLES, Algorithm, Named, Values, average
from .._core.protocols import Entry, LaterSkips, Skips, Totals
from .._native.batch import Slot
from .._native.constants import BAD_GRADIENT, BAD_NORM, BAD_UPDATE, BAD_WEIGHTS, STEPPED
from . import rounding
from .stacks import Stack, stacked
from .strips import Index, cut

FULL_SIZE_ROLES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
HASHED_WEIGHTS = 2048


class Portable:
    """The parameters of one algorithm, on one device, whose arithmetic has one dtype."""

    xp: Any = np
    strip = 1 << 16  # elements
    on_host = True
    # For what is computed beside other parameters. How that rounds depends on which they are, and must not show.
    widest: Any = np.float64

    def __init__(self, algorithm: Algorithm, dtype: Any) -> None:
        self.algorithm, self.dtype = algorithm, dtype
        self.is_float64 = dtype == self.xp.float64
        self.entries: list[Entry] = []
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

    def put_each(self, targets: list[Values], values: Values) -> None:
        for target, own in zip(targets, values, strict=True):
            self.put(target, own)

    def square_sums(self, stack: Stack, values: Values) -> Values:
        return self.summed(stack, (values * values).reshape(stack.count, math.prod(values.shape[1:])), 1)[:, 0]

    def report(self, outcomes: Values) -> Skips | LaterSkips:
        return [(slot.name, outcome) for slot, outcome in zip(self.slots, outcomes.tolist(), strict=True) if outcome]

    # The phases.

    def add(self, entry: Entry) -> bool:
        self.entries.append(entry)
        entry[-1].backend = "portable"
        return True

    @cached_property
    def stacks(self) -> list[Stack]:
        with self.quietly():
            return list(stacked(self.entries, self.plain, self.strip))

    @cached_property
    def slots(self) -> list[Slot]:
        return [slot for stack in self.stacks for slot in stack.slots]

    @property
    def totals(self) -> Totals:
        zeros = np.zeros(len(self.entries))
        return {name: np.array(self.sums.get(name, zeros).tolist()) for name in ("grad", "param", "update")}

    def set_totals(self, totals: Totals) -> None:
        self.sums = {name: self.converted(values) for name, values in totals.items()}

    def measure(self) -> None:
        with self.quietly():
            self.sums["grad"] = self.joined([self.squares_of(stack, "grad") for stack in self.stacks])

    def add_grad_squares(self, total: Values) -> Values:
        with self.quietly():
            own = self.sums["grad"].sum()
            # A number reaches a device without a copy, which would wait for it.
            return float(own) + total if self.on_host else own + self.converted(total)

    def clip(self, grad_squares: Values) -> None:
        xp, limit = self.xp, self.algorithm.options["max_grad_norm"]
        with self.quietly():
            self.norm = norm = xp.sqrt(self.converted(grad_squares))
            if limit is not None:
                self.grad_scale = xp.where((norm > limit) & xp.isfinite(norm), limit / norm, 1.0) * self.grad_scale

    def gather(self) -> None:
        algorithm = self.algorithm
        with self.quietly():
            self.steps = self.xp.concatenate([self.steps_taken(stack) for stack in self.stacks]) + 1
            self.k = algorithm.constants | dict(algorithm.float64_constants if self.is_float64 else {})
            for name, values in algorithm.schedule(self.steps, self.xp).items():
                self.k[name] = self.converted(values) if hasattr(values, "shape") else values
            self.share_out(self.k)
            self.sums["grad"] = self.joined([self.gather_squares(stack) for stack in self.stacks])
            reads_weights = algorithm.needs_weight_norm or "rms" in self.stacks[0].members
            self.sums["param"] = self.joined([self.squares_of(s, "weights") for s in self.stacks if reads_weights])

    def combine(self) -> None:
        with self.quietly():
            measures = not self.algorithm.elementwise
            self.sums["update"] = self.joined([self.update_squares(stack) for stack in self.stacks if measures])

    def apply(self) -> Skips | LaterSkips:
        options = self.algorithm.options
        with self.quietly():
            sizes = [max(math.prod(stack.whole_shape), 1) for stack in self.stacks for _ in stack.slots]
            self.share_out(self.algorithm.rates(self.k, self.sums, self.converted(sizes), self.xp))
            outcomes = self.outcomes()
            steps = outcomes == STEPPED
            narrow = any(stack.members["weights"][0].itemsize == 2 for stack in self.stacks)
            keys = (
                self.noise_keys()
                if (narrow and options["rounding"] == "stochastic") or options["state_dtype"]
                else None
            )
            all_step = self.on_host and bool(steps.all())
            for stack in self.stacks:
                self.update(stack, None if all_step else stack.own(steps), None if keys is None else keys[stack.place])
            return self.report(outcomes)

    def run(self) -> Skips | LaterSkips:
        self.gather()
        self.combine()
        return self.apply()

    # Their parts.

    def read(self, stack: Stack, role: str, index: Index = (), dtype: Any = None) -> Values:
        arrays = stack.members[role]
        return self.converted(cut(arrays[0][None] if stack.count == 1 else self.xp.stack(arrays), index), dtype)

    def write(self, stack: Stack, role: str, index: Index, values: Values) -> None:
        arrays = stack.members[role]
        if index:
            self.put(cut(arrays[0][None], index), values)
        else:
            self.put_each(arrays, values.reshape(stack.count, *arrays[0].shape))

    def gradient(self, stack: Stack, index: Index) -> Values:
        grad = self.read(stack, "grad", index)
        return grad if isinstance(self.grad_scale, float) and self.grad_scale == 1 else grad * self.grad_scale

    def steps_taken(self, stack: Stack) -> Values:
        counts = stack.members.get("step", [0] * stack.count)
        return (
            self.converted(counts, self.widest)
            if isinstance(counts[0], int)
            else self.read(stack, "step", (), self.widest)
        )

    def summed(self, stack: Stack, values: Values, axis: int) -> Values:
        return self.converted(values.sum(axis, keepdims=True, dtype=self.widest if stack.is_small else None))

    def joined(self, terms: list[list[Values]]) -> Values:
        """Each parameter's sum, from each stack's terms."""
        if not terms:
            return self.converted([0.0] * len(self.entries))
        return self.xp.concatenate([own[0] if len(own) == 1 else self.xp.stack(own).sum(0) for own in terms])

    def share_out(self, coefficients: Named) -> None:
        for stack in self.stacks:
            stack.k |= {name: stack.own(values) for name, values in coefficients.items()}

    def squares_of(self, stack: Stack, role: str) -> list[Values]:
        return [self.square_sums(stack, self.read(stack, role, index)) for index in stack.indices]

    def old_statistics(self, stack: Stack) -> Named:
        lost_axes = zip(FACTORED_ROLES, reversed(stack.axes), strict=False)
        return {role: self.read(stack, role).reshape(stack.shape_without(axis)) for role, axis in lost_axes}

    def gather_squares(self, stack: Stack) -> list[Values]:
        if not stack.axes:
            return [self.square_sums(stack, self.gradient(stack, index)) for index in stack.indices]
        (row_axis, column_axis), stack.statistics = stack.axes, self.old_statistics(stack)
        for index in stack.indices:
            grad = self.gradient(stack, index)
            squares = grad * grad
            sums = [self.summed(stack, squares, axis) for axis in (column_axis, row_axis)]
            stack.sums = sums if not index else stack.sums or list(map(self.xp.zeros_like, stack.statistics.values()))
            for total, part in zip(stack.sums, sums, strict=True) if index else ():
                self.put(cut(total, index), cut(total, index) + part)
        row_sums, columns = stack.sums[0], stack.shape[column_axis - 1]
        new_rows = average(stack.k, "beta2", stack.statistics["exp_avg_sq_row"] * columns, row_sums)
        area = math.prod(stack.whole_shape[axis - 1] for axis in stack.axes)
        stack.sums.append(self.summed(stack, new_rows, row_axis) / max(area, 1))
        for position, buffer in enumerate(stack.slots[0].shard[1:] if stack.slots[0].shard else ()):
            if buffer is not None:
                self.put(buffer, stack.sums[position][0])
                stack.sums[position] = buffer[None]
        return [self.summed(stack, row_sums.reshape(stack.count, math.prod(row_sums.shape[1:])), 1)[:, 0]]

    def update_squares(self, stack: Stack) -> list[Values]:
        if stack.axes:
            rows, columns = (max(stack.whole_shape[axis - 1], 1) for axis in stack.axes)
            means = stack.sums[0] / columns, stack.sums[1] / rows, stack.sums[2]
            stack.factors = self.algorithm.factor(stack.k, stack.statistics, *means)  # type: ignore[attr-defined]
        terms = []
        for index in stack.indices:
            # A factored direction reads neither the weights nor the momentum.
            weights, state = (None, {}) if stack.axes else self.operands(stack, index)
            terms.append(self.square_sums(stack, self.direction(stack, index, weights, state)))
        return terms

    def operands(self, stack: Stack, index: Index) -> tuple[Values, Named]:
        state = {role: self.read(stack, role, index) for role in FULL_SIZE_ROLES if role in stack.members}
        return self.read(stack, "weights", index), state

    def direction(self, stack: Stack, index: Index, weights: Values, state: Named) -> Values:
        k = stack.k | {name: cut(factor, index) for name, factor in stack.factors.items()}
        return self.algorithm.direction(k, weights, self.gradient(stack, index), state, self.xp)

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
        """Of the seed, the parameter and the step; and of the gradient, or each new optimizer would replay them."""
        xp, seed = self.xp, self.algorithm.options["seed"]
        self.counters = self.count_up(rounding.counters_needed(self.strip) + HASHED_WEIGHTS) * rounding.GOLDEN_RATIO
        keys = self.converted([hash((seed, slot.stream, slot.first_index)) % 2**31 for slot in self.slots], xp.int32)
        for data in (self.steps, self.sums["grad"]):
            keys = rounding.mixed(keys + self.converted(data, xp.float32).view(xp.int32))
        return keys

    def noise(self, keys: Values, weights: Values) -> Values:
        """For a strip. It also depends on a sample of the weights, which move even if the gradient stays the same."""
        size = math.prod(weights.shape[1:])
        sample = weights.reshape(len(keys), size)[:, :: size // HASHED_WEIGHTS | 1]
        bits = self.converted(sample, self.xp.float32).view(self.xp.int32) >> 13
        keys = keys + (bits * self.counters[1 : bits.shape[1] + 1]).sum(1, dtype=self.xp.int32)
        return rounding.noise_for(tuple(weights.shape), rounding.mixed(keys), self.counters)

    def update(self, stack: Stack, steps: Values, keys: Values) -> None:
        """`steps` says which parameters do, and is None if all are known to."""
        xp, members, stochastic = self.xp, stack.members, self.algorithm.options["rounding"] == "stochastic"

        def store(role: str, index: Index, old: Values, new: Values, noise: Values = None) -> None:
            new = new if steps is None else xp.where(steps, new, old)
            if noise is not None and (target := members[role][0]).itemsize == 2:
                new = rounding.rounded(self.converted(new, xp.float32), target.dtype == xp.float16, noise, xp)
            self.write(stack, role, index, new)

        for number, index in enumerate(stack.indices):
            weights, old_state = self.operands(stack, index)
            state = dict(old_state)
            change = self.algorithm.change(stack.k, weights, self.direction(stack, index, weights, state), state)
            noise = None if keys is None else self.noise(keys + number, weights)
            if steps is None and stack.count == 1 and members["weights"][0].dtype == self.dtype:
                weights -= change  # they were not copied
            else:
                store("weights", index, weights, weights - change, noise if stochastic else None)
            for role, values in state.items():
                store(role, index, old_state[role], values, noise)
        old_statistics = stack.statistics if steps is None else self.old_statistics(stack)
        for role, values in stack.statistics.items():
            store(role, (), old_statistics[role], values)
        if "rms" in members:
            store("rms", (), None if steps is None else self.read(stack, "rms").reshape(steps.shape), stack.k["rms"])
        if "step" in members:
            self.count_steps(stack, 1 if steps is None else steps.reshape(-1))

    def count_steps(self, stack: Stack, taken: Values) -> None:
        counts = self.steps[stack.place] - 1 + taken
        if isinstance(stack.members["step"][0], int):
            for state, count in zip(stack.states, counts.tolist(), strict=True):
                state["step"] = int(count)
        else:
            self.write(stack, "step", (), self.converted(counts, self.xp.float32))
