"""How a DTensor parameter is cut, and the state that goes with a shard."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from .._core.rules import Shape
from ._tensors import local

# The parameter's axis that each factored statistic lacks.
REDUCED_AXIS = {"exp_avg_sq_row": -1, "exp_avg_sq_col": -2}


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


def placement_without(placement: Placement, axis: int | None, lost: int) -> Placement:
    if axis is None or axis < lost:
        return placement
    if axis == lost:
        return Replicate()
    if isinstance(placement, _StridedShard):
        return _StridedShard(axis - 1, split_factor=placement.split_factor)
    return Shard(axis - 1)


def zero_state(param: Any, key: str, shape: Shape) -> Tensor:
    placements, local_shape = param.placements, list(local(param).shape)
    if key in REDUCED_AXIS:
        lost = param.ndim + REDUCED_AXIS[key]
        del local_shape[lost]
        axes = split_axes("a parameter", param)
        placements = tuple(placement_without(*cut, lost) for cut in zip(placements, axes, strict=True))
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    spec = DTensorSpec(param.device_mesh, placements, TensorMeta(torch.Size(shape), strides, torch.float32))
    # Not DTensor.from_local, which would move an offloaded parameter's state to the mesh's GPU.
    return DTensor(torch.zeros(local_shape, dtype=torch.float32, device="cpu"), spec, requires_grad=False)


def matching_part(value: Any, state: Any) -> Tensor:
    """The part of a saved `value` that belongs in this rank's `state`."""
    if not isinstance(state, DTensor):
        return value.full_tensor()
    if not isinstance(value, DTensor):
        return local(distribute_tensor(value, state.device_mesh, state.placements, src_data_rank=None))
    return local(value if value.placements == state.placements else value.redistribute(placements=state.placements))
