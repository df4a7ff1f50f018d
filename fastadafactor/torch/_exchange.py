"""The all-reduces of a sharded step. Each carries every parameter's numbers, so their count is fixed."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._algorithms.base import Algorithm, Shape
from .._core.protocols import Totals
from .._native.batch import Slot
from ._front import Homes, arithmetic_dtype
from ._shards import shard_number, split_axes
from ._tensors import local, real


class Shard(NamedTuple):
    """The whole parameter's shape, and where a backend leaves the sums that other shards add to."""

    shape: Shape
    row_sums: Tensor | None = None
    column_sums: Tensor | None = None
    slice_sums: Tensor | None = None


class Channel(NamedTuple):
    group: Any
    devices: tuple[torch.device, ...]  # on which it can reduce

    def add(self, values: Tensor) -> Tensor:
        sent = values if values.device in self.devices else values.to(self.devices[0])
        dist.all_reduce(sent, group=self.group)
        return sent.to(values.device)


def channel_of(param: Any, mesh_axis: int) -> Channel:
    group = param.device_mesh.get_group(mesh_axis)
    backend = dist.get_backend_config(group)
    devices = [device for device in (torch.device("cpu"), local(param).device) if f"{device.type}:" in backend]
    if not devices:
        raise ValueError(
            f"the mesh's process group must reduce CPU tensors, but has the backend {backend!r}: "
            "call init_process_group('cpu:gloo,cuda:nccl')"
        )
    return Channel(group, tuple(devices))


class Member:
    """A DTensor parameter's part in the exchange. Making it marks the slot as a shard's."""

    def __init__(self, param: Any, slot: Slot, algorithm: Algorithm, homes: Homes) -> None:
        mesh, axes = param.device_mesh, split_axes(slot.name, param)
        cuts = [(axis, channel_of(param, index)) for index, axis in enumerate(axes) if mesh.size(index) > 1]
        self.slot, self.layout, self.offloaded = slot, layout_of(param, algorithm), homes.offloads(param)
        self.channels, self.holders = [channel for _, channel in cuts], mesh.size()
        self.replicas = math.prod(channel.group.size() for axis, channel in cuts if axis is None)
        self.is_beside_device = mesh.device_type != "cpu" and local(param).is_cpu
        self.sums: list[tuple[Tensor, list[Channel]]] = []
        factored, buffers = algorithm.factored_axes(tuple(param.shape)), []
        # Row sums cross the ranks that split the columns, column sums those that split the rows, and means both.
        for lost in (factored[1:], factored[:1], factored) if factored else ():
            channels = [channel for axis, channel in cuts if axis in lost]
            buffers.append(
                self.buffer(real(param), factored, lost, channels, homes.device(param)) if channels else None
            )
        slot.shard = Shard(tuple(param.shape) + (2,) * param.is_complex(), *buffers)
        slot.stream = slot.stream % 2**32 + (shard_number(param, axes) << 32)

    def buffer(self, weights: Tensor, factored: Shape, lost: Shape, channels: list[Channel], device: Any) -> Tensor:
        """Shaped like the weights without the `lost` axes, and laid out with the factored axes last."""
        order = [axis for axis in range(weights.ndim) if axis not in factored] + list(factored)
        shape = [1 if axis in lost else weights.shape[axis] for axis in order]
        buffer = torch.zeros(shape, dtype=arithmetic_dtype(weights), device=device)
        self.sums.append((buffer.view(-1), channels))
        return buffer.permute(np.argsort(order).tolist())


def layout_of(param: Any, algorithm: Algorithm) -> tuple[object, ...]:
    shard = param._local_tensor
    return param._spec, shard.dtype, shard.device, algorithm.state_kind


class Exchange:
    """Laid out for all its members, with a gradient or not, so that the ranks' messages always agree."""

    def __init__(self, members: list[Member], has_offloaded_sums: bool = False) -> None:
        self.members, self._rows = members, {member.slot: row for row, member in enumerate(members)}
        self._sums: dict[tuple[Channel, object, object], list[Tensor]] = defaultdict(list)
        self._totals: dict[Channel, list[int]] = defaultdict(list)
        for row, member in enumerate(members):
            for channel in member.channels:
                self._totals[channel].append(row)
            for buffer, channels in member.sums if has_offloaded_sums or not member.offloaded else ():
                for channel in channels:
                    self._sums[channel, buffer.device, buffer.dtype].append(buffer)
        # The last row is for the plain tensors' part of the global norm. Every rank is taken to hold the same ones.
        plain_replicas = math.prod(channel.group.size() for channel in self._totals)
        self._replicas = np.array([member.replicas for member in members] + [plain_replicas])[:, None]
        self._holders = np.array([member.holders for member in members])

    def among(self, slots: Sequence[Slot]) -> "Exchange | None":
        """For the offloaded parameters that are on the host at the moment."""
        members = [self.members[self._rows[slot]] for slot in slots if slot in self._rows]
        return Exchange(members, has_offloaded_sums=True) if members else None

    def add_sums(self) -> None:
        for (channel, *_), buffers in self._sums.items():
            if (joined := torch.cat(buffers)).numel():
                torch._foreach_copy_(buffers, channel.add(joined).split([len(buffer) for buffer in buffers]))

    def add_totals(self, slots: Sequence[Slot], totals: Totals) -> tuple[Totals, float]:
        rows = np.array([self._rows.get(slot.whole or slot, -1) for slot in slots], int)
        shared = rows >= 0
        table = np.zeros((len(self.members) + 1, len(totals) + 1))
        *columns, holders = table.T
        named = dict(zip(totals, columns, strict=True))
        for name, values in totals.items():
            named[name][rows[shared]] = values[shared]
        named["grad"][-1] = totals["grad"][~shared].sum()
        table /= self._replicas
        holders[rows[shared]] = 1
        for channel, own in self._totals.items():
            table[[*own, -1]] = channel.add(torch.from_numpy(table[[*own, -1]])).numpy()
        for row in np.flatnonzero((holders[:-1] != 0) & (holders[:-1] != self._holders)):
            raise RuntimeError(f"{self.members[row].slot.name} has a gradient on some ranks only; nothing was changed")
        whole = {name: np.where(shared, named[name][rows], values) for name, values in totals.items()}
        return whole, float(named["grad"].sum())


class Exchanges:
    """Keeps an optimizer's members, and its last exchange, for as long as they fit the parameters."""

    def __init__(self, homes: Homes) -> None:
        self.homes = homes
        self.members: dict[Slot, Member] = {}
        self.last = Exchange([])

    def for_step(self, shards: list[tuple[Any, Algorithm, Slot]]) -> Exchange:
        members = []
        for param, algorithm, slot in shards:
            member = self.members.get(slot)
            if member is None or member.layout != layout_of(param, algorithm):
                member = self.members[slot] = Member(param, slot, algorithm, self.homes)
            members.append(member)
        if members != self.last.members:
            self.last = Exchange(members)
        return self.last
