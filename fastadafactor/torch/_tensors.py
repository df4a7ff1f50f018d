"""Checks on tensors. A DTensor is checked through its local shard."""

from typing import Any

import torch
from torch import Tensor

from .._algorithms.base import Algorithm

STORAGE = (torch.float32, torch.float16, torch.bfloat16)
FLOATS = (*STORAGE, torch.float64)


def is_sharded(tensor: object) -> bool:
    # By attribute, since importing DTensor takes a second and fails in builds without torch.distributed.
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Tensor:
    if not is_sharded(tensor):
        return tensor
    shard = tensor._local_tensor
    return shard.wait() if hasattr(shard, "wait") else shard  # a collective may still be filling it


def real(tensor: Any) -> Tensor:
    """The local shard, with a complex number as a pair of real ones, which is how torch's optimizers step it."""
    tensor = local(tensor)
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """MPS has no float64, and a copy that converts on its way to or from there can give garbage."""
    if tensor.is_mps:
        return tensor.to(device).to(dtype)
    return tensor.to(dtype).to(device)


def has_own_memory(tensor: Tensor) -> bool:
    """False for a subclass that computes its elements, or keeps them elsewhere."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def addressable(value: object) -> Tensor | None:
    tensor = local(value)
    return tensor if isinstance(tensor, Tensor) and has_own_memory(tensor) else None


def check_memory(name: str, tensor: Tensor) -> None:
    """Raises unless the tensor's elements can be read."""
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} must be a dense tensor, but is {kind}; sparse ones are not supported")
    if tensor.numel() and (tensor.is_cpu or tensor.is_cuda) and has_own_memory(tensor):
        reach = tensor.numel() - 1
        if not tensor.is_contiguous():
            reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        needed, held = (tensor.storage_offset() + reach + 1) * tensor.itemsize, tensor.untyped_storage().nbytes()
        if held < needed:
            raise ValueError(
                f"{name} needs {needed} bytes of storage, but has {held}: its storage was freed or resized"
            )


def check_writable(name: str, tensor: Tensor) -> None:
    check_memory(name, tensor)
    if tensor.is_neg() or tensor.is_conj():
        raise ValueError(f"{name} must not be a lazily negated view; use .resolve_neg() or .resolve_conj()")
    if tensor._is_zerotensor():
        raise ValueError(f"{name} is an immutable tensor of zeros; use .clone()")


def check_parameter(name: str, weights: Tensor, algorithm: Algorithm) -> None:
    check_writable(name, weights)
    if weights.dtype not in FLOATS and not (weights.is_complex() and algorithm.takes_complex):
        raise TypeError(
            f"{name} must be float32, float16, bfloat16 or float64 for {algorithm.name}, but got {weights.dtype}"
        )
    if weights.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"Inplace update to inference tensor outside InferenceMode is not allowed, and {name} is one; clone it"
        )


def readable_gradient(name: str, weights: Tensor, grad: Tensor, algorithm: Algorithm, device: torch.device) -> Tensor:
    name = f"the gradient of {name}"
    if grad.is_sparse and algorithm.takes_sparse:
        grad = grad.to_dense()
    if grad._is_zerotensor():  # it has no memory
        grad = torch.zeros((), dtype=grad.dtype, device=grad.device).expand(grad.shape)
    check_memory(name, grad)
    if not (grad.is_complex() if weights.is_complex() else grad.is_floating_point()):
        raise TypeError(f"{name} must have a dtype like {weights.dtype}, but got {grad.dtype}")
    if grad.shape != weights.shape:
        raise ValueError(f"{name} must have shape {tuple(weights.shape)}, but got {tuple(grad.shape)}")
    if grad.device != device:
        raise ValueError(f"{name} must be on '{device}', but is on '{grad.device}'")
    grad = real((grad.detach() if grad.requires_grad else grad).resolve_conj().resolve_neg())
    return grad if grad.dtype in FLOATS else grad.float()
