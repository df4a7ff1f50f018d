"""Checks on tensors, and the making of state tensors. A DTensor is checked and made through its local shard."""

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._core.rules import Shape

STORAGE = (torch.float32, torch.float16, torch.bfloat16)


def is_sharded(tensor: object) -> bool:
    # By attribute, since importing DTensor takes a second and fails in builds without torch.distributed.
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Tensor:
    if not is_sharded(tensor):
        return tensor
    shard = tensor._local_tensor
    return shard.wait() if hasattr(shard, "wait") else shard  # a collective may still be filling it


def exports_faithfully(param: Tensor, grad: Tensor) -> bool:
    """DLPack hides a lazy negation, and a freed storage behind an offset."""
    if grad.is_neg() or grad.layout is not torch.strided:
        return False
    if param.storage_offset() or grad.storage_offset():
        return bool(param.untyped_storage().nbytes() and grad.untyped_storage().nbytes())
    return True


def check_memory(name: str, tensor: Tensor) -> None:
    """Raises unless a kernel can read the tensor's elements from its address."""
    tensor = local(tensor)
    if tensor.device.type != "cpu":
        raise ValueError(f"{name} must be on the CPU, but is on '{tensor.device}'")
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} must be a dense tensor, but is {kind}; sparse ones are not supported")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} must be a plain tensor or a DTensor, but is a {type(tensor).__name__}")
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, held = (tensor.storage_offset() + reach + 1) * tensor.element_size(), tensor.untyped_storage().nbytes()
    if tensor.numel() and held < needed:
        raise ValueError(f"{name} needs {needed} bytes of storage, but has {held}: its storage was freed or resized")


def check_parameter(name: str, param: Tensor, elementwise: bool) -> None:
    if not elementwise and (hasattr(param, "_is_flat_param") or hasattr(param, "_fsdp_flattened")):
        raise TypeError(f"{name} was flattened by FSDP1, which hides its shape and other shards; use fully_shard")
    check_memory(name, param)
    if param.dtype not in STORAGE:
        raise TypeError(
            f"{name} must be float32, float16 or bfloat16, but got {param.dtype}; convert it with .to(torch.float32)"
        )
    if param.is_neg():
        raise ValueError(f"{name} must not be a lazily negated view; use .resolve_neg()")


def readable_gradient(name: str, param: Tensor, grad: Tensor) -> Tensor:
    name = f"the gradient of {name}"
    check_memory(name, grad)
    if not grad.is_floating_point():
        raise TypeError(f"{name} must have a float dtype, but got {grad.dtype}")
    if grad.shape != param.shape:
        raise ValueError(f"{name} must have shape {tuple(param.shape)}, but got {tuple(grad.shape)}")
    grad = grad.detach().resolve_neg()
    return grad if grad.dtype in (*STORAGE, torch.float64) else grad.float()


def zero_state(param: Tensor, key: str, shape: Shape) -> Tensor:
    if is_sharded(param) and key != "RMS":
        from . import _shards

        return _shards.zero_state(param, key, shape)
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


def copied_state(name: str, param: Tensor, key: str, shape: Shape, value: Any) -> Tensor:
    """`value` in a new float32 tensor, laid out for `param`."""
    value = torch.as_tensor(value).detach()
    check.shape(name, value.shape, shape)
    if value.dtype == torch.float16:
        # torch's own load_state_dict casts state to the weights' dtype, where it may have overflowed.
        value = value.clamp(torch.finfo(value.dtype).min, torch.finfo(value.dtype).max)
    state = zero_state(param, key, shape)
    if is_sharded(state) or is_sharded(value):
        from . import _shards

        value = _shards.matching_part(value, state)
    local(state).copy_(value)
    return state
