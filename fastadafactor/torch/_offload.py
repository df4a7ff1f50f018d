"""The backend for weights on a device whose state is on the host.

The device finds the gradients' norms, which settle clipping and skipping before anything moves. Then the weights come
down with their gradients, piece by piece, take an ordinary CPU step, and go back. The device holds their only copy.
"""

import math
import os
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._algorithms.base import Algorithm, Part, Shape, Values
from .._backends.strips import Index, cut, strips
from .._checks import FLOAT32_MAX, Array
from .._core import step as core
from .._core.protocols import Backend, Entry, Place, Skips, State, Totals
from .._native.batch import Slot, sampled_indices
from .._native.constants import BAD_GRADIENT, BAD_NORM
from .._runtime import cgroup_cpu_limit
from . import _streams
from ._front import READING, Homes, HostSum, arithmetic_dtype, placed
from ._ring import Load, Ring, host_memory, room_for
from ._tensors import local, real

if TYPE_CHECKING:
    from ._exchange import Exchange

# In elements. The first piece's copy and the last one's overlap with nothing, so a small model gets small pieces.
LEAST_PIECE, MOST_PIECE, PIECES = 1 << 18, 1 << 24, 24


def share_of_cores() -> int:
    """What a rank's offloaded step may use where torchrun has set one thread, which suits work on a GPU. Else 0."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return 0
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    return max(min(allowed, cgroup_cpu_limit()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def dense_strides(tensor: Tensor, keeps_order: bool) -> tuple[int, ...]:
    if tensor.is_contiguous():
        return tensor.stride()
    order = torch.preserve_format if keeps_order else torch.contiguous_format
    return torch.empty_like(
        torch.empty_strided(tensor.shape, tensor.stride(), device="meta"), memory_format=order
    ).stride()


@cache
def sampled_places(shape: Shape, device: torch.device) -> tuple[Tensor, ...]:
    """Of the weights that key the rounding noise, which is the same for all of a parameter's pieces."""
    axes = np.unravel_index(sampled_indices(math.prod(shape)), shape)
    return tuple(torch.from_numpy(np.ascontiguousarray(indices)).to(device) for indices in axes)


def gradient_squares(grads: list[Tensor]) -> Array:
    """Each one's sum of squares, found where it lies."""
    squares = np.zeros(len(grads))
    kinds: dict[tuple[torch.device, torch.dtype], list[tuple[int, Tensor]]] = {}
    for number, grad in enumerate(grads):
        # A float32 norm on the CPU drifts with its length.
        indices = strips(tuple(grad.shape), grad.numel() if grad.is_cuda else LEAST_PIECE)
        kinds.setdefault((grad.device, grad.dtype), []).extend((number, cut(grad, index)) for index in indices)
    for kind in kinds.values():
        numbers, parts = zip(*kind, strict=True)
        norms = torch.stack(torch._foreach_norm(parts, 2, dtype=arithmetic_dtype(parts[0])))
        np.add.at(squares, list(numbers), norms.cpu().double().square().numpy())
    return squares


class Host:
    """What an offloading optimizer keeps between steps, beside its state."""

    def __init__(self, homes: Homes) -> None:
        self.homes = homes
        self.piece = LEAST_PIECE
        self.rings: dict[torch.device, Ring] = {}
        self.piece_slots: dict[tuple[Slot, int], Slot] = {}
        self.sums: dict[Tensor, Tensor] = {}  # the memory is kept, since getting it again is slow
        self.share_of_cores = share_of_cores()

    def ring(self, device: torch.device) -> Ring:
        if device not in self.rings:
            self.rings[device] = Ring(_streams.copier_for(device))
        return self.rings[device]

    def prepare(self, params: list[tuple[Tensor, Algorithm]], keeps_sums: bool) -> None:
        """Gets all the buffers that the steps will need, or raises before any weight has moved."""
        self.piece = min(max(sum(param.numel() for param, _ in params) // PIECES, LEAST_PIECE), MOST_PIECE)
        self.piece_slots.clear()
        needed = sum(
            math.prod(part.shape) * getattr(torch, part.dtype).itemsize * local(param).numel() // max(param.numel(), 1)
            for param, algorithm in params
            for part in self.homes.parts(param, algorithm).values()
            if part.dtype != "int"
        ) + keeps_sums * sum(room_for(local(param)) for param, _ in params)
        # Linux would grant it, and kill the process later.
        if needed > (installed := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise MemoryError(f"offloading needs {needed} bytes of host memory, but the machine has {installed}")
        for param, algorithm in params:
            weights = real(param)
            elements = self.piece if algorithm.elementwise else max(weights.numel(), self.piece)
            self.ring(weights.device).reserve(2 * elements * weights.itemsize)
            if keeps_sums:
                self.sum_of(param, getattr(param, "grad_dtype", None) or param.dtype)

    def sum_of(self, param: Tensor, dtype: torch.dtype) -> Tensor:
        total = earlier = self.sums.get(param)
        weights = local(param)
        if total is None or (total.shape, total.dtype) != (weights.shape, dtype):
            with host_memory("a gradient"):
                total = torch.empty_strided(weights.shape, dense_strides(weights, True), dtype=dtype, device="cpu")
            if earlier is not None and earlier.shape == total.shape:  # the model was cast, perhaps within an update
                total.copy_(earlier if total.is_complex() else earlier.real)
            self.sums[param] = total
        return total

    def accumulate(self, grads: list[tuple[Tensor, Tensor, bool]]) -> None:
        """Adds each parameter's gradient to its sum on the host, or starts the sum with it."""
        loads: dict[torch.device, list[Load]] = {}
        for param, grad, is_first in grads:
            total = self.sum_of(param, grad.dtype)
            for index in strips(tuple(grad.shape), self.piece):
                part, own = cut(grad, index), loads.setdefault(grad.device, [Load()])
                if own[-1].size + room_for(part) > 4 * self.piece and own[-1].parts:
                    own.append(Load())
                own[-1].add(part, dense_strides(part, True), goes_back=False)
                own[-1].contents.append((cut(total, index), is_first))
        for device, own in loads.items():
            ring = self.ring(device)
            ring.reserve(max(load.size for load in own))
            with ring.passing(own) as arrivals:
                for load in arrivals:
                    for twin, (total, is_first) in zip(load.twins, load.contents, strict=True):
                        (total.copy_ if is_first else total.add_)(twin)


class Job(NamedTuple):
    weights: Tensor
    grad: Tensor
    state: State
    arrays: State  # its parts, local and real, with the step as an int
    algorithm: Algorithm
    slot: Slot


class Piece(NamedTuple):
    number: int  # of its job
    strip: Index
    slot: Slot
    is_last: bool
    weights: int  # positions in the load
    grad: int | None


class LoadStep(NamedTuple):
    backends: Sequence[Backend]
    peers: "Exchange | None"
    states: list[tuple[State, State]]  # of each parameter that it finishes: its own, and its last piece's


class Pieces:
    """The front end for pieces that have reached the host. Their parameters have been checked."""

    tensors: tuple[Any, ...] | None = READING

    def __init__(self, share_of_cores: int) -> None:
        self.share_of_cores = share_of_cores

    def admit(self, entry: Entry) -> tuple[Entry, Place | None]:
        whole = entry[-1].whole
        parts = whole.parts | {"step": Part("step", (), "int")} if "step" in whole.parts else whole.parts
        return placed(entry, parts, whole.axes)

    def commit(self) -> None:
        pass


class Offload:
    def __init__(self, host: Host, peers: "Exchange | None") -> None:
        self.host, self.peers = host, peers
        self.jobs: list[Job] = []
        self.slots: list[Slot] = []
        self.squares: Any = None
        self.all_squares: float | None = None
        self.loads: dict[torch.device, list[Load]] = {}
        self.filled: dict[torch.device, int] = {}

    def add(self, entry: Entry) -> bool:
        param, grad, state, algorithm, slot = entry
        on_host, state = isinstance(grad, HostSum), state or {}
        arrays = {key: int(state[key]) if key == "step" else real(state[key]) for key in slot.parts}
        job = Job(real(param).detach(), grad.values if on_host else grad, state, arrays, algorithm, slot)
        slot.forget()  # so that its next entry comes here again
        shape, first_index = tuple(job.weights.shape), 0
        is_cut = algorithm.elementwise and math.prod(shape) > self.host.piece
        is_rounded = job.weights.itemsize == 2 or algorithm.options["state_dtype"]
        slot.sample = job.weights[sampled_places(shape, job.weights.device)].cpu() if is_cut and is_rounded else None
        for index in strips(shape, self.host.piece if is_cut else math.prod(shape)):
            weights = cut(job.weights, index)
            # Ranks step a whole tensor together, so they go by a size that they agree on.
            load = self.load_for(weights.device, weights.numel() if algorithm.elementwise else param.numel())
            if (piece_slot := self.host.piece_slots.get((slot, first_index))) is None:
                piece_slot = self.host.piece_slots[slot, first_index] = Slot(slot.name, slot.stream)
            piece_slot.whole, piece_slot.first_index, piece_slot.stream = slot, first_index, slot.stream
            piece_slot.shard = None if algorithm.elementwise else slot.shard
            first_index += weights.numel()
            strides = dense_strides(weights, algorithm.elementwise or bool(slot.axes and not slot.shard))
            positions = (
                load.add(weights, strides, True),
                None if on_host else load.add(cut(job.grad, index), strides, False),
            )
            load.contents.append(Piece(len(self.jobs), index, piece_slot, first_index == math.prod(shape), *positions))
            self.host.ring(weights.device).reserve(load.size)
        self.jobs.append(job)
        self.slots.append(slot)
        slot.backend = "offload"
        return True

    def load_for(self, device: torch.device, elements: int) -> Load:
        loads = self.loads.setdefault(device, [])
        if not loads or self.filled[device] + elements > self.host.piece:
            loads.append(Load())
            self.filled[device] = 0
        self.filled[device] += elements
        return loads[-1]

    @property
    def totals(self) -> Totals:
        return {"grad": self.squares, "param": np.zeros(len(self.jobs)), "update": np.zeros(len(self.jobs))}

    def set_totals(self, totals: Totals) -> None:
        self.squares = totals["grad"]

    def measure(self) -> None:
        self.squares = gradient_squares([job.grad for job in self.jobs])

    def add_grad_squares(self, total: Values) -> Values:
        return float(total) + float(self.squares.sum())

    def clip(self, grad_squares: Values) -> None:
        self.all_squares = float(grad_squares)

    def gather(self) -> None:
        if self.squares is None:
            self.measure()

    def combine(self) -> None:
        pass

    def run(self) -> Skips:
        self.gather()
        return self.apply()

    def apply(self) -> Skips:
        bad = [not squares <= largest_square(job) for job, squares in zip(self.jobs, self.squares, strict=True)]
        if self.all_squares is not None and not self.all_squares <= max(map(largest_square, self.jobs)):
            return [(slot.name, BAD_GRADIENT if own else BAD_NORM) for slot, own in zip(self.slots, bad, strict=True)]
        skips = [(slot.name, BAD_GRADIENT) for slot, own in zip(self.slots, bad, strict=True) if own]
        front = Pieces(self.host.share_of_cores)
        counted: list[tuple[State, State]] = []
        try:
            for device, loads in self.loads.items():
                with self.host.ring(device).passing(loads) as arrivals:
                    # All at once, since between the kernels Python finds its caches cold.
                    steps = [self.prepared(load, bad, front) for load in loads]
                    for _, (backends, peers, states) in zip(arrivals, steps, strict=True):
                        for result in core.advance(backends, self.all_squares, peers)[1]:
                            skips += result if isinstance(result, list) else result.read()
                        counted += states
        finally:
            for state, stepped in counted:
                count_steps(state, stepped)
        return skips

    def prepared(self, load: Load, bad: list[bool], front: Pieces) -> LoadStep:
        entries: list[Entry] = []
        known, shards, states = {}, [], []
        for number, strip, slot, is_last, weights, grad in load.contents:
            if bad[number]:
                continue
            job = self.jobs[number]
            state = {key: value if key == "step" else cut(value, strip) for key, value in job.arrays.items()}
            gradient = cut(job.grad, strip) if grad is None else load.twins[grad]
            entries.append((load.twins[weights], gradient, state, job.algorithm, slot))
            known[slot] = self.squares[number]
            shards += [job.slot] if slot.shard else []
            states += [(job.state, state)] if is_last and "step" in state else []
        backends = core.admit(entries, front)
        for backend in backends:  # so that an elementwise rule does not measure its gradient again
            backend.set_totals({"grad": np.array([known[slot] for slot in backend.slots])})
        return LoadStep(backends, self.peers.among(shards) if self.peers else None, states)


def count_steps(state: State, stepped: State) -> None:
    if isinstance(state["step"], int):
        state["step"] = stepped["step"]
    else:
        state["step"].fill_(stepped["step"])


def largest_square(job: Job) -> float:
    return np.finfo(np.float64).max if job.weights.dtype == torch.float64 else FLOAT32_MAX
