"""Makes a parameter's state, and fits given state to it."""

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._algorithms.base import OPTIONAL_ROLES, Algorithm, Part
from .._algorithms.options import MAX_STEP
from .._core.protocols import State
from ._tensors import check_memory, check_writable, dtype_name, is_sharded, local, moved, real


def state_parts(param: Tensor, algorithm: Algorithm, counts_in_int: bool) -> dict[str, Part]:
    dtype = dtype_name(real(param).dtype)
    parts = algorithm.state(tuple(param.shape), dtype)
    if param.is_complex():
        parts = {
            key: part._replace(dtype="float64" if dtype == "float64" else "float32") for key, part in parts.items()
        }
    # torch's SGD keeps no count, but rounding noise needs one.
    if algorithm.needs_step or dtype in ("float16", "bfloat16") or (parts and algorithm.options["state_dtype"]):
        parts = {"step": Part("step", (), "int" if counts_in_int else "float32")} | parts
    return parts


def stored_dtype(param: Tensor, part: Part) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, part.dtype)
    return dtype.to_complex() if param.is_complex() and part.role != "step" else dtype


def local_shape(param: Tensor, part: Part) -> tuple[int, ...]:
    if part.role in ("step", "rms"):
        return ()
    shape, lost = tuple(local(param).shape), part.lost_axis
    return shape if lost is None else shape[:lost] + (1,) * (len(part.shape) == len(shape)) + shape[lost + 1 :]


def zero_state(param: Tensor, part: Part, algorithm: Algorithm, device: torch.device) -> Tensor:
    weights, dtype, shape = local(param), stored_dtype(param, part), local_shape(param, part)
    with torch.inference_mode(False):
        if algorithm.follows_memory(part) and shape and not weights.is_contiguous():
            state = torch.zeros_like(
                weights, dtype=dtype, device=device
            )  # torch's fused kernels count on equal strides
        else:
            state = torch.zeros(shape, dtype=dtype, device=device)
        if not is_sharded(param) or part.role in ("step", "rms"):
            return state
        from . import _shards

        return _shards.as_state_of(param, part, state)


def copy_into(state: Tensor, name: str, part: Part, value: Any) -> None:
    value = (value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")).detach()
    if value.is_sparse:  # torch's SGD keeps the momentum of sparse gradients so
        value = value.to_dense()
    check.shape(name, value.shape, part.shape)
    if value.dtype == torch.float16:
        # torch's own load_state_dict casts state to the weights' dtype, where it may have overflowed.
        value = value.clamp(torch.finfo(value.dtype).min, torch.finfo(value.dtype).max)
    if is_sharded(state) or is_sharded(value):
        from . import _shards

        value = _shards.matching_part(value, state)
    target = local(state)
    check_memory(name, value)
    target.copy_(moved(value, target.device, target.dtype))
    if part.role != "rms" and target.numel() and not target.is_meta:
        part.check_range(name, real(target).min().item(), real(target).max().item())


def fits(value: Any, param: Tensor, part: Part, device: torch.device) -> bool:
    if part.dtype == "int":
        return type(value) is int and 0 <= value < MAX_STEP
    if not isinstance(value, Tensor) or value.shape != part.shape or local(value).shape != local_shape(param, part):
        return False
    if value.dtype != stored_dtype(param, part) or local(value).device != device:
        return False
    return part.role != "step" or not value.is_cpu or 0 <= value.item() < MAX_STEP


def holds_an_array(value: object) -> bool:
    return any(map(holds_an_array, value.values())) if isinstance(value, dict) else getattr(value, "ndim", 0) > 0


def fitted_state(
    name: str,
    param: Tensor,
    algorithm: Algorithm,
    parts: dict[str, Part],
    device: torch.device,
    given: State,
    copy: bool,
) -> State:
    """`given` itself if it has all the parts as the backends want them, else a new dict. Other entries are kept."""
    # torch.distributed.checkpoint leaves an empty dict for a key that it does not find.
    present = {key: value for key in parts if (value := given.get(key)) is not None and not isinstance(value, dict)}
    arrays = parts.keys() - {"step"}
    is_new = not (present.keys() & arrays if arrays else present)
    if copy and is_new and arrays and any(key not in parts and holds_an_array(value) for key, value in given.items()):
        raise ValueError(f"the state of {name} lacks {sorted(arrays)}, and has another optimizer's {list(given)}")
    # Only a second moment's correction needs the count.
    optional = OPTIONAL_ROLES if "exp_avg_sq" in algorithm.roles.values() else (*OPTIONAL_ROLES, "step")
    changes: State = {}
    for key, part in parts.items():
        value, label = present.get(key), f"the {key} of {name}"
        if value is None and (present or (copy and given)) and part.role not in optional:
            raise ValueError(f"the state of {name} lacks '{key}', and has only {list(given)}")
        if value is not None and not copy and not (is_new and part.role == "step") and fits(value, param, part, device):
            if part.dtype != "int":
                check_writable(label, local(value))
        elif part.role == "step":
            steps = 0 if is_new else 1 if value is None else int(check.number(label, value, 0, MAX_STEP - 1))
            changes[key] = steps if part.dtype == "int" else zero_state(param, part, algorithm, device).fill_(steps)
        else:
            changes[key] = zero_state(param, part, algorithm, device)
            if value is not None:
                copy_into(changes[key], label, part, value)
    return {**given, **changes} if changes or copy else given
