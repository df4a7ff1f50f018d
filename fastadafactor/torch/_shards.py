"""How a DTensor parameter is cut, and the state that goes with a shard."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from .._algorithms.base import Part
from ._tensors import local


def split_axes(name: str, param: Any) -> list[int | None]:
    """For each axis of the mesh, the parameter's axis that it splits, or None where it holds replicas."""
    if param.device_mesh.get_coordinate() is None:
        raise ValueError(f"{name} lies on a mesh that this rank is not part of")
    for placement in param.placements:
        if type(placement) not in (Replicate, Shard, _StridedShard):
            raise ValueError(f"{name} must be sharded or replicated, but has the placement {placement!r}")
    return [None if placement.is_replicate() else placement.dim % param.ndim for placement in param.placements]


def shard_number(param: Any, axes: list[int | None]) -> int:
    """The same for replicas, and different for shards."""
    number = 0
    for axis, size, coordinate in zip(axes, param.device_mesh.shape, param.device_mesh.get_coordinate(), strict=True):
        if axis is not None:
            number = number * size + coordinate
    return number


def placement_without(placement: Placement, axis: int | None, lost: int, keeps_axis: bool) -> Placement:
    if axis == lost:
        return Replicate()
    if axis is None or axis < lost or keeps_axis:
        return placement
    if isinstance(placement, _StridedShard):
        return _StridedShard(axis - 1, split_factor=placement.split_factor)
    return Shard(axis - 1)


def as_state_of(param: Any, part: Part, shard: Tensor) -> Tensor:
    placements = param.placements
    if part.lost_axis is not None:
        cuts = zip(placements, split_axes("a parameter", param), strict=True)
        placements = tuple(placement_without(*cut, part.lost_axis, shard.ndim == param.ndim) for cut in cuts)
    strides = torch.empty(part.shape, device="meta").stride()
    spec = DTensorSpec(param.device_mesh, placements, TensorMeta(torch.Size(part.shape), strides, shard.dtype))
    # Not DTensor.from_local, which would move an offloaded parameter's state to the mesh's GPU.
    return DTensor(shard, spec, requires_grad=False)


def matching_part(value: Any, state: Any) -> Tensor:
    """The part of a saved `value` that belongs in this rank's `state`."""
    if not isinstance(state, DTensor):
        return value.full_tensor()
    if isinstance(value, DTensor):
        return local(value if value.placements == state.placements else value.redistribute(placements=state.placements))
    if state.device_mesh.device_type == local(state).device.type or _StridedShard in map(type, state.placements):
        return local(distribute_tensor(value, state.device_mesh, state.placements, src_data_rank=None))
    # Offloaded state, which `distribute_tensor` would move to the device.
    mesh: Any = state.device_mesh
    for placement, size, coordinate in zip(state.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if isinstance(placement, Shard):
            length = -(-value.shape[placement.dim] // size)
            value = value[(slice(None),) * placement.dim + (slice(coordinate * length, (coordinate + 1) * length),)]
    return value
