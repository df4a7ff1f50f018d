"""Turns any of a torch optimizer's gradients into a step of the core."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._algorithms.base import Algorithm
from .._core import step as core
from .._core.protocols import Entry, State
from .._core.tally import Tally
from ._front import Homes, HostSum, Tensors
from ._groups import Configurations, Given, Roster, is_inside_zero_redundancy
from ._offload import Host, Offload, share_of_cores
from ._ring import host_memory
from ._tensors import is_sharded, local

if TYPE_CHECKING:
    from ._exchange import Exchange, Exchanges

Gradients = list[tuple[Tensor, Any]]  # each parameter, and its gradient or a HostSum
OnCommit = Callable[[], None] | None


def placed_like(param: Any, grad: Any, name: str) -> Any:
    if isinstance(grad, HostSum):
        return grad
    if is_sharded(grad) != is_sharded(param):
        raise TypeError(f"{name} and its gradient must both be DTensors, or neither")
    if is_sharded(grad) and grad._spec.placements != param._spec.placements:
        return grad.redistribute(placements=param.placements)
    return grad


class Stepper:
    """`passes` is the number of backward passes in an update, if the weights are stepped during them, or else 0."""

    def __init__(self, optimizer: Any, homes: Homes, tally: Tally, passes: int) -> None:
        self.optimizer = weakref.proxy(optimizer)
        self.homes, self.tally, self.passes = homes, tally, passes
        self.host = Host(homes) if homes.offload else None
        self.holds_a_part = is_inside_zero_redundancy()
        self.configurations = Configurations(optimizer._algorithm_type)
        self.given = Given()
        self.algorithms: list[Algorithm] = []
        self.clips = False
        self.forget()

    def forget(self) -> None:
        self.roster = Roster([], self.given, None)
        self.exchanges: Exchanges | None = None
        self.spare_states: dict[Tensor, State] = {}

    def survey(self) -> None:
        """Takes in the parameters and each group's options, as they are now."""
        # A graph would replay this step's rate, and its copies from host memory that has since been reused.
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a step cannot be captured in a CUDA graph; capture only the forward and backward passes, "
                "without in_backward=True, and call step() after each replay"
            )
        optimizer, configured = self.optimizer, self.configurations.algorithm
        groups = optimizer.param_groups
        self.algorithms = [configured(number, optimizer._options(group)) for number, group in enumerate(groups)]
        self.clips = False
        for algorithm in self.algorithms:
            if algorithm.clips:
                self.clips = True
                self.check_clipping()
        if not self.roster.matches(groups):
            roster = Roster(groups, self.given, self.roster)
            if self.host:
                self.prepare(self.host, roster)
            self.roster, self.exchanges = roster, None
        for number, cause in self.roster.flattened.items():
            if self.clips or not self.algorithms[number].elementwise:
                needs = "max_grad_norm" if self.algorithms[number].elementwise else self.algorithms[number].name
                raise TypeError(f"{cause}, which hides the shapes and other shards that {needs} needs; use fully_shard")

    def check_clipping(self, origin: str = "") -> None:
        if self.passes and not self.host:
            raise ValueError(
                "'max_grad_norm' needs every gradient before any weight moves, but in_backward=True steps each as it "
                f"comes; leave one out, or add offload=True{origin}"
            )
        if self.holds_a_part:
            raise ValueError(
                "'max_grad_norm' needs all the gradients, but ZeroRedundancyOptimizer gives each rank a part; "
                f"call torch.nn.utils.clip_grad_norm_ instead{origin}"
            )

    def prepare(self, host: Host, roster: Roster) -> None:
        """Gets all of the host's memory at once, since during backward it would run out half way."""
        remote = [
            (param, algorithm)
            for params, algorithm in zip(roster.params, self.algorithms, strict=True)
            for param in params
            if param.requires_grad and self.homes.offloads(param)
        ]
        host.prepare(remote, keeps_sums=self.passes > 1 or (self.passes == 1 and self.clips))
        with host_memory("the optimizer's state"):
            self.spare_states = {
                param: self.spare_states.get(param) or self.homes.fitted(roster.name(param), param, algorithm, {})
                for param, algorithm in remote
                if not self.optimizer.state.get(param)
            }

    def send_to_host(self, gradients: list[tuple[Tensor, Tensor, bool]]) -> list[HostSum]:
        """Takes each parameter, its gradient, and whether that is the first of its sum."""
        assert self.host
        shards = [
            (param, local(placed_like(param, grad, self.roster.name(param))).detach().to_dense(), is_first)
            for param, grad, is_first in gradients
        ]
        self.host.accumulate(shards)
        return [HostSum(self.host.sums[param]) for param, *_ in gradients]

    def step_all(self) -> None:
        roster, state_of = self.roster, self.optimizer.state.get
        entries: list[Entry] = [
            (param, grad, state_of(param), algorithm, slot)
            for params, slots, algorithm in zip(roster.params, roster.slots, self.algorithms, strict=True)
            for param, slot in zip(params, slots, strict=True)
            if (grad := param.grad) is not None
        ]
        self.run(entries, roster.sharded, None)

    def step_some(self, gradients: Gradients, expected: list[Tensor], on_commit: OnCommit) -> None:
        """Every rank must expect the same parameters, of which those without a gradient are left alone."""
        places, state_of = self.roster.places, self.optimizer.state.get
        entries: list[Entry] = [
            (param, grad, state_of(param), self.algorithms[places[id(param)][0]], places[id(param)][1])
            for param, grad in gradients
        ]
        self.run(entries, list(filter(is_sharded, expected)) if self.roster.sharded else [], on_commit)

    def run(self, entries: list[Entry], shards: list[Tensor], on_commit: OnCommit) -> None:
        peers = self.peers_of(shards) if shards else None
        if peers or self.spare_states:
            entries = [
                (
                    param,
                    placed_like(param, grad, slot.name),
                    state or self.spare_states.pop(param, None),
                    algorithm,
                    slot,
                )
                for param, grad, state, algorithm, slot in entries
            ]
        offload = (Offload, self.host, peers) if self.host else None
        front = Tensors(entries, self.optimizer.state, self.homes, offload, on_commit)
        if peers and any(member.is_beside_device for member in peers.members):
            front.share_of_cores = share_of_cores()
        core.step(entries, front, self.tally, self.clips, peers)

    def peers_of(self, shards: list[Tensor]) -> "Exchange":
        from ._exchange import Exchanges

        self.exchanges, places = self.exchanges or Exchanges(self.homes), self.roster.places
        trained = [(param, *places[id(param)]) for param in shards if param.requires_grad or param.grad is not None]
        return self.exchanges.for_step([(param, self.algorithms[number], slot) for param, number, slot in trained])
