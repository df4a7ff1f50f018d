"""A step in array operations, for what the Cython kernels cannot take: other devices, and float64.

Its arrays are NumPy's, and torch/_portable.py makes them tensors. Coefficients and totals are vectors with an element
for each parameter. No value is read back from a device, so they stay there, and a skip is decided there. On the host
they are NumPy's, whose small operations cost less.
"""

import math
from contextlib import AbstractContextManager
from copy import copy
from functools import cached_property
from typing import Any, cast

import numpy as np

from .._algorithms.adafactor import AdafactorAlgorithm
from .._algorithms.base import Algorithm, Named, Values, average, plus
from .._core.protocols import Entry, LaterSkips, Skips, Totals
from .._native.batch import Slot
from .._native.constants import BAD_GRADIENT, BAD_NORM, BAD_UPDATE, BAD_WEIGHTS, STEPPED
from . import rounding
from .stacks import Stack, lined_up, stacked, waves
from .strips import Index, cut

FULL_SIZE_ROLES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
MOST_KEPT = 1 << 22  # elements of updates that wait between being measured and applied; the rest are computed again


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

    def packed(self, array: Values) -> Values:
        return np.ascontiguousarray(array)

    def listed(self, values: Values) -> Values:
        return values

    def put(self, target: Values, values: Values) -> None:
        target[...] = values

    def put_each(self, targets: list[Values], values: Values) -> None:
        for target, own in zip(targets, values, strict=True):
            self.put(target, own)

    def sums_along(self, values: Values, axis: int) -> Values:
        return values.sum(axis, keepdims=True)

    def square_sums(self, stack: Stack, values: Values) -> Values:
        return self.total(stack, values * values)

    def report(self, outcomes: Values) -> Skips | LaterSkips:
        return [(slot.name, outcome) for slot, outcome in zip(self.slots, outcomes.tolist(), strict=True) if outcome]

    # The phases.

    def add(self, entry: Entry) -> bool:
        self.entries.append(entry)
        entry[-1].backend = "portable"
        return True

    @cached_property
    def stacks(self) -> list[Stack]:
        return lined_up(stacked(self.entries, self.plain, self.strip, may_turn=self.on_host), self.strip)

    @cached_property
    def slots(self) -> list[Slot]:
        return [slot for stack in self.stacks for slot in stack.slots]

    @property
    def totals(self) -> Totals:
        zeros = np.zeros(len(self.entries))
        return {name: np.array(self.sums.get(name, zeros).tolist()) for name in ("grad", "param", "update")}

    def set_totals(self, totals: Totals) -> None:
        with self.quietly():
            self.sums = {name: self.vector(values) for name, values in totals.items()}

    def measure(self) -> None:
        with self.quietly():
            self.sums["grad"] = self.joined([self.squares_of(stack, "grad") for stack in self.stacks])

    def add_grad_squares(self, total: Values) -> Values:
        with self.quietly():
            own = self.sums["grad"].sum()
            # A number reaches a device without a copy, which would wait for it.
            return float(own) + total if self.on_host else own + self.converted(total)

    def clip(self, grad_squares: Values) -> None:
        vp, limit = self.vp, self.algorithm.options["max_grad_norm"]
        with self.quietly():
            self.norm = norm = vp.sqrt(self.vector(float(grad_squares) if self.on_host else grad_squares))
            if limit is not None:
                scale = vp.where((norm > limit) & (norm < math.inf), limit / norm, 1.0) * self.grad_scale
                self.grad_scale = float(scale) if self.on_host else scale

    def gather(self) -> None:
        algorithm = self.algorithm
        with self.quietly():
            self.steps = self.scalars("step", wide=True) + 1
            self.k = algorithm.constants | dict(algorithm.float64_constants if self.is_float64 else {})
            schedule = algorithm.schedule(self.steps, self.vp)
            schedule = {name: self.vector(each) if hasattr(each, "shape") else each for name, each in schedule.items()}
            self.share_out(schedule, self.k)
            self.k |= schedule
            self.sums["grad"] = self.joined([self.gather_squares(stack) for stack in self.stacks])
            reads_weights = algorithm.needs_weight_norm or "rms" in self.stacks[0].members
            self.sums["param"] = self.joined([self.squares_of(s, "weights") for s in self.stacks if reads_weights])

    def combine(self) -> None:
        with self.quietly():
            measures, self.room = not self.algorithm.elementwise, min(4 * self.strip, MOST_KEPT)
            self.sums["update"] = self.joined([self.update_squares(stack) for stack in self.stacks if measures])

    def apply(self) -> Skips | LaterSkips:
        options, roles = self.algorithm.options, self.stacks[0].members
        with self.quietly():
            sizes = self.vector([stack.whole_size for stack in self.stacks for _ in stack.slots])
            rates, outcomes = self.algorithm.rates(self.k, self.sums, sizes, self.vp), self.outcomes()
            rms, steps = rates.pop("rms", None), outcomes == STEPPED
            all_step = self.on_host and bool(steps.all())
            self.share_out(rates, {"in_place": all_step})
            narrow = any(stack.members["weights"][0].itemsize == 2 for stack in self.stacks)
            needs_noise = (narrow and options["rounding"] == "stochastic") or options["state_dtype"]
            keys = self.noise_keys() if needs_noise else None
            for stack in self.stacks:
                own_steps = None if all_step else self.own(stack, outcomes) == STEPPED
                self.update(stack, own_steps, None if keys is None else keys[stack.place])
                stack.kept, stack.statistics, stack.factors = {}, {}, {}
            if "rms" in roles:
                self.set_scalars("rms", rms if all_step else self.vp.where(steps, rms, self.scalars("rms")))
            self.set_scalars("step", self.steps - 1 + steps)
            return self.report(outcomes)

    def run(self) -> Skips | LaterSkips:
        """The host takes a few parameters at a time through the phases, while they are in its cache."""
        runs = waves(self.stacks, self.strip) if self.on_host else []
        if len(runs) < 2:
            self.gather()
            self.combine()
            return self.apply()
        skips, squares = [], []
        for stacks in runs:
            wave = copy(self)
            wave.stacks, wave.sums = lined_up(stacks, self.strip), {}
            wave.slots = [slot for stack in stacks for slot in stack.slots]
            skips += cast(Skips, wave.run())
            squares.append(wave.sums["grad"])
        self.sums["grad"] = np.concatenate(squares)
        return skips

    # Vectors, with an element for each parameter.

    @property
    def vp(self) -> Any:
        """Their library."""
        return np if self.on_host else self.xp

    def vector(self, values: Values, wide: bool = False) -> Values:
        if self.on_host:
            return np.asarray(values, np.float64 if wide or self.is_float64 else np.float32)
        return self.converted(values, self.widest if wide else None)

    def scalars(self, role: str, wide: bool = False) -> Values:
        each = [own for stack in self.stacks for own in stack.members.get(role, [0] * stack.count)]
        is_read = self.on_host or isinstance(each[0], int)
        return self.vector(list(map(float, each)) if is_read else self.xp.stack(each), wide)

    def set_scalars(self, role: str, values: Values) -> None:
        each = [own for stack in self.stacks for own in stack.members.get(role, ())]
        if each and isinstance(each[0], int):
            for state, value in zip((s for stack in self.stacks for s in stack.states), values.tolist(), strict=True):
                state[role] = int(value)
        elif each:
            self.put_each(each, self.converted(values, each[0].dtype))

    def joined(self, terms: list[list[Values]]) -> Values:
        """Each parameter's sum, from each stack's terms."""
        if not terms:
            return self.vector([0.0] * len(self.slots))
        sums = [own[0] if len(own) == 1 else self.xp.stack(own).sum(0) for own in terms]
        return self.vector(self.listed(sums[0] if len(sums) == 1 else self.xp.concatenate(sums)))

    def own(self, stack: Stack, values: Values) -> Values:
        """A stack's part of a vector, shaped to broadcast."""
        return self.converted(values[stack.place].reshape(-1, *[1] * (len(stack.shape) - 1)))

    def share_out(self, coefficients: Named, numbers: Named) -> None:
        for stack in self.stacks:
            stack.k |= numbers | coefficients
            for name, values in coefficients.items():
                if hasattr(values, "shape"):
                    as_number = self.on_host and not stack.is_small
                    stack.k[name] = values.item(stack.place.start) if as_number else self.own(stack, values)

    def outcomes(self) -> Values:
        """Any NaN, infinity or overflow has spread to the totals."""
        where = self.vp.where
        outcomes = where(self.sums["update"] < math.inf, STEPPED, BAD_UPDATE)
        if self.algorithm.needs_weight_norm:
            outcomes = where(self.sums["param"] < math.inf, outcomes, BAD_WEIGHTS)
        if self.norm is not None:
            outcomes = where(self.norm < math.inf, outcomes, BAD_NORM)
        return where(self.sums["grad"] < math.inf, outcomes, BAD_GRADIENT)

    def noise_keys(self) -> Values:
        """Of the seed, the parameter and the step; and of the gradient, or each new optimizer would replay them."""
        vp, seed = self.vp, self.algorithm.options["seed"]
        converted = np.asarray if self.on_host else self.converted
        self.table = self.converted(rounding.random_table(self.strip), self.xp.int32)
        keys = converted([hash((seed, slot.stream, slot.first_index)) % 2**31 for slot in self.slots], vp.int32)
        for data in (self.steps, self.sums["grad"]):
            keys = rounding.mixed(keys + converted(data, vp.float32).view(vp.int32))
        return self.converted(keys[:, None], self.xp.int32)

    # The work on a stack.

    def whole(self, stack: Stack, role: str) -> Values:
        """A view if the stack has one parameter, and else a copy."""
        if (array := stack.views.get(role)) is None:
            arrays = stack.members[role]
            array = arrays[0][None] if stack.count == 1 else self.xp.stack(arrays)
            array = array.reshape(stack.shapes[role]) if role in stack.shapes else array
            if stack.count == 1:
                stack.views[role] = array
        return array

    def read(self, stack: Stack, role: str, index: Index = ()) -> Values:
        if role in stack.kept:
            return stack.kept[role]
        array = cut(self.whole(stack, role), index)
        if stack.turn and (role == "grad" or role in stack.shapes):
            array = self.xp.moveaxis(self.packed(self.xp.moveaxis(array, *stack.turn)), *stack.turn[::-1])
        array = self.converted(array)
        if stack.keeps and role not in FULL_SIZE_ROLES:
            stack.kept[role] = array
        return array

    def write(self, stack: Stack, role: str, index: Index, values: Values) -> None:
        if stack.count == 1:
            self.put(cut(self.whole(stack, role), index), values)
        else:
            self.put_each(stack.members[role], values.reshape(stack.count, *stack.members[role][0].shape))

    def gradient(self, stack: Stack, index: Index) -> Values:
        grad = self.read(stack, "grad", index)
        return grad if isinstance(self.grad_scale, float) and self.grad_scale == 1 else grad * self.grad_scale

    def summed(self, stack: Stack, values: Values, axis: int) -> Values:
        if values.shape[axis] == 1:
            return values
        if stack.turn:  # or torch would not keep the order in memory
            values, axis = self.xp.moveaxis(values, *stack.turn), stack.turn[0].index(axis)
        if stack.is_small:
            sums = self.converted(values.sum(axis, keepdims=True, dtype=self.widest))
        else:
            sums = self.sums_along(values, axis)
        return self.xp.moveaxis(sums, *stack.turn[::-1]) if stack.turn else sums

    def total(self, stack: Stack, values: Values) -> Values:
        axes = tuple(range(1, values.ndim))
        return self.converted(values.sum(axes, dtype=self.widest if stack.is_small else None)) if axes else values

    def squares_of(self, stack: Stack, role: str) -> list[Values]:
        return [self.square_sums(stack, self.read(stack, role, index)) for index in stack.indices]

    def line_sums(self, stack: Stack, grad: Values) -> list[Values]:
        squares = grad * grad
        return [self.summed(stack, squares, axis) for axis in reversed(stack.axes)]

    def gather_squares(self, stack: Stack) -> list[Values]:
        if not stack.axes:
            return [self.square_sums(stack, self.gradient(stack, index)) for index in stack.indices]
        stack.statistics = {role: self.read(stack, role) for role in stack.shapes}
        for index in stack.indices:
            sums = self.line_sums(stack, self.gradient(stack, index))
            stack.sums = sums if not index else stack.sums or list(map(self.xp.zeros_like, stack.statistics.values()))
            for total, part in zip(stack.sums, sums, strict=True) if index else ():
                own = cut(total, index)
                own += part
        total = self.total(stack, stack.sums[0])
        if shard := stack.slots[0].shard:
            self.offer_sums(stack, shard[1:])
        return [total]

    def offer_sums(self, stack: Stack, buffers: tuple[Values, ...]) -> None:
        """To the other shards, with this one's share of the new mean row statistic."""
        (row_axis, column_axis), area = stack.axes, math.prod(stack.matrix)
        old_rows = stack.statistics["exp_avg_sq_row"] * stack.shape[column_axis]
        stack.sums.append(self.summed(stack, average(stack.k, "beta2", old_rows, stack.sums[0]), row_axis) / area)
        for position, buffer in enumerate(buffers):
            if buffer is not None:
                self.put(buffer, stack.sums[position][0])
                stack.sums[position] = buffer[None]

    def update_squares(self, stack: Stack) -> list[Values]:
        if stack.axes:
            algorithm, k, state = cast(AdafactorAlgorithm, self.algorithm), stack.k, stack.statistics
            algorithm.advance(k, state, stack.sums, stack.matrix, self.xp)
            if stack.slots[0].shard:
                mean_row = stack.sums[2] + k["one_minus_beta2"] * k["epsilon"]
            else:
                mean_row = self.summed(stack, state["exp_avg_sq_row"], stack.axes[0]) / stack.matrix[0]
            stack.factors, stack.sums = algorithm.factors(k, state, mean_row, self.xp), []
        return [self.measured(stack, index) for index in stack.indices]

    def measured(self, stack: Stack, index: Index) -> Values:
        # A factored direction reads neither the weights nor the momentum.
        weights, state = (None, {}) if stack.axes else self.operands(stack, index)
        direction = self.direction(stack, index, weights, state)
        self.room -= math.prod(direction.shape) * (1 + len(state))
        if self.room >= 0:
            stack.directions.append((direction, state))
            stack.kept.pop("grad", None)
        return self.square_sums(stack, direction)

    def operands(self, stack: Stack, index: Index) -> tuple[Values, Named]:
        state = {role: self.read(stack, role, index) for role in FULL_SIZE_ROLES if role in stack.members}
        return self.read(stack, "weights", index), state

    def direction(self, stack: Stack, index: Index, weights: Values, state: Named) -> Values:
        k = stack.k | {name: cut(factor, index) for name, factor in stack.factors.items()}
        return self.algorithm.direction(k, weights, self.gradient(stack, index), state, self.xp)

    def stepped(self, stack: Stack, index: Index, weights: Values, state: Named) -> Values:
        if stack.directions:
            direction, new_state = stack.directions.pop(0)
            state |= new_state
        else:
            direction = self.direction(stack, index, weights, state)
        change = self.algorithm.change(stack.k, weights, direction, state)
        return plus(weights, *change, -1.0, in_place=stack.k["in_place"])

    def update(self, stack: Stack, steps: Values, keys: Values) -> None:
        """`steps` says which parameters do, and is None if all are known to."""
        xp, members, stochastic = self.xp, stack.members, self.algorithm.options["rounding"] == "stochastic"

        def store(role: str, index: Index, old: Values, new: Values, noise: Values = None) -> None:
            dtype = members[role][0].dtype
            if steps is not None:
                new = xp.where(steps, new, old)
            elif new is old and stack.count == 1 and dtype == self.dtype:
                return  # it was not a copy
            if noise is not None and dtype.itemsize == 2:
                new = rounding.rounded(self.converted(new, xp.float32), dtype == xp.float16, noise, xp)
            self.write(stack, role, index, new)

        for number, index in enumerate(stack.indices):
            weights, old_state = self.operands(stack, index)
            state, noise = dict(old_state), None
            new = self.stepped(stack, index, weights, state)
            if keys is not None:
                strip_keys = keys + number if number else keys
                noise = rounding.noise_for(self.converted(new, xp.float32), strip_keys, self.table, xp)
            store("weights", index, weights, new, noise if stochastic else None)
            for role, values in state.items():
                store(role, index, old_state[role], values, noise)
        for role, values in stack.statistics.items():
            store(role, (), None if steps is None else self.read(stack, role), values)
