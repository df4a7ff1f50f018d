"""The front end of the torch classes: checks what the fast check has declined, and chooses its backend."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .._algorithms.base import Algorithm, Part
from .._core.protocols import Entry, Place, State
from . import _tensors, _triton
from ._portable import PortableTensors
from ._state import fitted_state, state_parts
from ._tensors import STORAGE, dtype_name, has_own_memory, local, real

HOST = torch.device("cpu")
# DLPack's table of C functions is several times quicker than its capsules, but older torch lacks it.
READING = Tensor, torch.nn.Parameter, _tensors.addressable, getattr(Tensor, "__dlpack_c_exchange_api__", to_dlpack)


class HostSum(NamedTuple):
    """A gradient that has left its parameter's device."""

    values: Tensor


def is_addressable(weights: Tensor, grad: Tensor, state: State) -> bool:
    tensors = [weights, grad, *(local(value) for value in state.values() if isinstance(value, Tensor))]
    return weights.dtype in STORAGE and all(map(has_own_memory, tensors))


def runs_in_kernels(weights: Tensor, grad: Tensor, state: State) -> bool:
    return weights.is_cpu and is_addressable(weights, grad, state)


def is_remote(weights: Tensor) -> bool:
    return not weights.is_cpu


def arithmetic_dtype(weights: Tensor) -> torch.dtype:
    return torch.float64 if weights.dtype == torch.float64 else torch.float32


def placed(entry: Entry, parts: dict[str, Part], axes: tuple[int, ...]) -> tuple[Entry, Place | None]:
    """For checked weights that lie beside their state."""
    param, grad, state, algorithm, slot = entry
    weights, used = real(param), {key: (state or {})[key] for key in parts}
    is_direct = _triton.is_on_gpu(weights) and is_addressable(weights, grad, used)
    direct = _triton.gpu_for(weights.device, READING) if is_direct else None
    slot.fit(algorithm, tuple(weights.shape), dtype_name(weights.dtype), parts, axes, direct)
    if param.is_complex():
        entry = weights, grad, {key: real(value) for key, value in used.items()}, algorithm, slot
    if runs_in_kernels(weights, grad, used):
        return entry, None
    return entry, (PortableTensors, algorithm, arithmetic_dtype(weights), weights.device)


class Homes:
    """Where and in what form an optimizer keeps its state."""

    def __init__(self, offload: bool, counts_in_int: bool) -> None:
        self.offload, self.counts_in_int = offload, counts_in_int

    def offloads(self, param: Tensor) -> bool:
        return self.offload and is_remote(local(param))

    def device(self, param: Tensor) -> torch.device:
        return HOST if self.offload else local(param).device

    def parts(self, param: Tensor, algorithm: Algorithm) -> dict[str, Part]:
        return state_parts(param, algorithm, self.counts_in_int and self.device(param) == HOST)

    def fitted(self, name: str, param: Tensor, algorithm: Algorithm, given: State, copy: bool = False) -> State:
        return fitted_state(name, param, algorithm, self.parts(param, algorithm), self.device(param), given, copy)


class Tensors:
    """One step's front end. State that it makes is installed only once every check has passed."""

    tensors: tuple[Any, ...] | None = READING
    share_of_cores = 0

    def __init__(
        self,
        entries: list[Entry],
        states: dict[Tensor, State],
        homes: Homes,
        offload: Place | None,
        on_commit: Callable[[], None] | None,
    ) -> None:
        self.entries, self.states, self.homes, self.offload, self.on_commit = entries, states, homes, offload, on_commit
        self.new_states: list[tuple[Tensor, State]] = []

    def admit(self, entry: Entry) -> tuple[Entry, Place | None]:
        param, given_grad, given_state, algorithm, slot = entry
        weights, homes, on_host = local(param), self.homes, isinstance(given_grad, HostSum)
        _tensors.check_parameter(slot.name, weights, algorithm)
        grad, device = (given_grad.values, HOST) if on_host else (local(given_grad), weights.device)
        grad = _tensors.readable_gradient(slot.name, weights, grad, algorithm, device)
        parts = homes.parts(param, algorithm)
        state = fitted_state(slot.name, param, algorithm, parts, homes.device(param), given_state or {}, copy=False)
        if state and state is not self.states.get(param):
            self.new_states.append((param, state))
        axes = algorithm.factored_axes(tuple(param.shape))
        if self.offload and homes.offloads(param):
            slot.fit(algorithm, tuple(weights.shape), dtype_name(weights.dtype), parts, axes)  # for the overlap check
            return (param, HostSum(grad) if on_host else grad, state, algorithm, slot), self.offload
        return placed((param, grad, state, algorithm, slot), parts, axes)

    def commit(self) -> None:
        if self.on_commit:
            self.on_commit()
        if self.new_states:
            self.states.update(self.new_states)
        # Autograd must learn of the writes, or a backward through an old graph would be silently wrong.
        torch.autograd.graph.increment_version([entry[0] for entry in self.entries])
