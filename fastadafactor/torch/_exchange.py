"""The all-reduces of a sharded step. Each carries every parameter's numbers, so their count is fixed."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._checks import Array
from .._native.batch import Slot
from ._shards import shard_number, split_axes
from ._tensors import is_sharded, local

ShardInfo = tuple[int, ...]


class Member(NamedTuple):
    row: int  # among the totals
    slot: Slot
    shard: ShardInfo


class Reduction:
    """Sums, in each process group, the entries of an array that were assigned to it."""

    def __init__(self) -> None:
        self.length = 0
        self._ranges: dict[Any, list[range]] = defaultdict(list)
        self._indices: dict[Any, Array | slice] = {}

    def reserve(self, length: int, groups: list[Any]) -> int:
        for group in groups:
            self._ranges[group].append(range(self.length, self.length + length))
        self.length += length
        return self.length - length

    def close(self) -> None:
        for group, ranges in self._ranges.items():
            indices = np.concatenate([np.arange(part.start, part.stop) for part in ranges])
            if len(indices):
                self._indices[group] = slice(None) if len(indices) == self.length else indices

    def run(self, values: Array) -> None:
        for group, indices in self._indices.items():
            part = values[indices]
            dist.all_reduce(torch.from_numpy(part), group=group)
            values[indices] = part


def cpu_group(mesh: Any, axis: int) -> Any:
    group = mesh.get_group(axis)
    if "cpu:" not in (backend := dist.get_backend_config(group)):
        raise ValueError(
            f"the mesh's process group must reduce CPU tensors, but has the backend {backend!r}: "
            "call init_process_group('cpu:gloo,cuda:nccl')"
        )
    return group


class Exchange:
    """Laid out for all trainable DTensors, with a gradient or not, so that the ranks' buffers always agree."""

    def __init__(self, params: list[Any], slots: list[Slot], factored: bool) -> None:
        self.factored = factored
        self._sums, self._totals = Reduction(), Reduction()
        self._names: list[str] = []
        every_group: dict[Any, int] = {}
        replicas, holders, placed = [], [], []
        for param, slot in zip(params, slots, strict=True):
            if not self._takes_part(param):
                continue
            mesh, axes = param.device_mesh, split_axes(slot.name, param)
            cuts = [(axis, cpu_group(mesh, index)) for index, axis in enumerate(axes) if mesh.size(index) > 1]
            every_group |= {group: group.size() for _, group in cuts}
            replicas.append(math.prod(group.size() for axis, group in cuts if axis is None))
            holders.append(mesh.size())
            self._names.append(slot.name)
            offsets = self._reserve_sums(param, cuts) if factored and param.ndim >= 2 else [None] * 3
            row = self._totals.reserve(1, [group for _, group in cuts])
            placed.append((param, row, Slot(slot.name, slot.stream + (shard_number(param, axes) << 32)), offsets))
        # The last row is for the plain tensors' part of the global norm. Every rank is taken to hold the same ones.
        self._totals.reserve(1, list(every_group))
        self._replicas = np.array([*replicas, math.prod(every_group.values())])[:, None]
        self._holders = np.array(holders)
        self._sums.close()
        self._totals.close()
        self._buffer = np.zeros(self._sums.length, np.float32)
        self._members = {}
        for param, row, slot, offsets in placed:
            addresses = [0 if offset is None else self._buffer.ctypes.data + 4 * offset for offset in offsets]
            matrix = param.shape[-2:] if param.ndim >= 2 else (1, 1)
            self._members[param] = Member(row, slot, (param.numel(), *matrix, *addresses))
        self._layout = self._layout_of(params)
        self._jobs: list[int] = []
        self._rows: list[int] = []

    @staticmethod
    def _takes_part(param: Any) -> bool:
        return is_sharded(param) and (param.requires_grad or param.grad is not None) and param.numel() > 0

    @classmethod
    def _layout_of(cls, params: list[Any]) -> list[object]:
        return [(id(param), param._spec) if cls._takes_part(param) else None for param in params]

    def _reserve_sums(self, param: Any, cuts: list[tuple[int | None, Any]]) -> list[int | None]:
        """Row sums cross the ranks that split the columns, column sums those that split the rows, and means both."""
        *slices, rows, columns = local(param).shape
        across_rows = [group for axis, group in cuts if axis == param.ndim - 2]
        across_columns = [group for axis, group in cuts if axis == param.ndim - 1]
        wanted = [(rows, across_columns), (columns, across_rows), (1, across_rows + across_columns)]
        return [self._sums.reserve(math.prod(slices) * length, groups) if groups else None for length, groups in wanted]

    @classmethod
    def for_step(cls, last: "Exchange | None", params: list[Any], slots: list[Slot], factored: bool) -> "Exchange":
        exchange = last if last and last._layout == cls._layout_of(params) else cls(params, slots, factored)
        exchange._jobs, exchange._rows = [], []
        exchange._buffer.fill(0)
        return exchange

    def join(self, param: Any, grad: Any, slot: Slot, job: int) -> tuple[Tensor, Slot, ShardInfo | None]:
        """Notes that `param` is to be the batch's next job, and returns what that job is made of."""
        if is_sharded(grad) != is_sharded(param):
            raise TypeError(f"{slot.name} and its gradient must both be DTensors, or neither")
        member = self._members.get(param)
        if member is None:
            return grad, slot, None
        if grad._spec.placements != param._spec.placements:
            grad = grad.redistribute(placements=param.placements)
        self._jobs.append(job)
        self._rows.append(member.row)
        return grad, member.slot, member.shard

    def _reduced(self, totals: Array, plain: float = 0.0) -> Array:
        """The whole parameters' totals, a row for each, from this rank's, a row for each job."""
        rows = np.zeros((self._totals.length, totals.shape[1] + 1))
        rows[self._rows, :-1], rows[-1, 0] = totals[self._jobs], plain
        rows /= self._replicas
        rows[self._rows, -1] = 1
        self._totals.run(rows)
        for row in np.flatnonzero((rows[:-1, -1] != 0) & (rows[:-1, -1] != self._holders)):
            raise RuntimeError(f"{self._names[row]} has a gradient on some ranks only; nothing was changed")
        return rows[:, :-1]

    def sum_gradient_squares(self, table: Array) -> float:
        return float(self._reduced(table[:, :1], np.delete(table[:, 0], self._jobs).sum()).sum())

    def exchange_sums(self) -> None:
        self._sums.run(self._buffer)

    def exchange_totals(self, totals: Array) -> None:
        totals[self._jobs] = self._reduced(totals)[self._rows]
