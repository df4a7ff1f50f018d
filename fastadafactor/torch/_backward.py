"""Steps each parameter during backward, as soon as its gradient is whole, and refuses the loops in which it cannot."""

import threading
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .._algorithms.base import Algorithm
from . import _hooks, _streams
from ._groups import Roster
from ._stepper import Gradients, Stepper
from ._tensors import is_sharded

# Gradients wait in a bucket of a 16th of the model, within these bytes, so that they share a step's fixed cost.
LEAST_BUCKET, MOST_BUCKET, MOST_OFFLOADED_BUCKET = 1 << 19, 1 << 25, 1 << 28
MOVED = "Some weights have already moved in this update"
# The stream that made a bucket's gradients, and whether they are shards. Ranks must step the same shards together,
# whichever of their plain tensors have gradients.
Origin = tuple[Any, bool]


class Bucket:
    def __init__(self) -> None:
        self.gradients: Gradients = []
        self.size = 0


class InBackward:
    """The course of one update: its backward passes, and the `step` that ends it."""

    def __init__(self, optimizer: object, stepper: Stepper) -> None:
        self.stepper, self.hooks = stepper, _hooks.Hooks(optimizer, self.arrive)
        self.lock = threading.RLock()  # each GPU runs hooks on a thread of its own
        self.checked = stepper.roster
        self.limit = LEAST_BUCKET
        self.have_had_gradients: set[int] = set()  # whose .grad an ordinary loop would still hold, by id
        self.placeholder: Tensor | None = None  # the parameter that has been given an empty state
        self.restart()

    def restart(self) -> None:
        # autograd's tasks: one for each pass, and one for each reentrant checkpoint within it
        self.task, self.tasks, self.tasks_to_flush = -1, set[int](), set[int]()
        self.passes, self.keeps_graph, self.is_state_replaced = 0, False, False
        self.arrivals: dict[int, int] = {}  # by the parameter's id
        self.buckets: dict[Origin, Bucket] = {}
        self.waiting: dict[Tensor, Any] = {}  # gradients that have left .grad, for a later pass or for `step`
        self.stepped: list[Tensor] = []
        self.used: dict[int, Algorithm] = {}  # by the group's number
        self.zeroed: set[int] = set()  # whose .grad would be zeros, after zero_grad(set_to_none=False)
        if self.placeholder is not None and not self.stepper.optimizer.state.get(self.placeholder):
            self.stepper.optimizer.state.pop(self.placeholder, None)
        self.placeholder = None

    def start_over(self, params: list[Tensor]) -> None:
        """For a new run, after one that was interrupted, or after accelerate has swapped the parameters for shards."""
        self.let_go()
        _hooks.release(params)
        self.hooks.watch(params)

    def let_go(self) -> None:
        """Leaves gradients in `.grad`, until `start_over` or a `step` that finds them there."""
        self.restart()
        _hooks.release(list(self.hooks.params.values()))

    def refusal(self, reason: str) -> RuntimeError:
        outcome = f"{MOVED}, which only step() can end" if self.stepped else "No weight has moved"
        return RuntimeError(f"With in_backward=True, {reason}. {outcome}")

    def one_too_many(self, what: str) -> RuntimeError:
        return self.refusal(
            f"{what} than accumulation_steps={self.stepper.passes} before step(). Raise accumulation_steps if the loop "
            "accumulates, or runs an FSDP2 module twice for one loss; discard gradients with the optimizer's "
            "zero_grad(), not the model's; pass use_reentrant=False if checkpoints share a weight; delete this "
            "optimizer if another has replaced it"
        )

    def begin_task(self, task: int) -> None:
        stepper = self.stepper
        if task not in self.tasks and not _hooks.is_in_a_nested_backward():
            if self.passes == stepper.passes:
                raise self.one_too_many("there were more backward passes")
            self.passes += 1
        stepper.survey()
        self.check_nothing_changed()
        if self.checked is not stepper.roster:
            self.check_wrappers(stepper.roster)
            size = sum(param.numel() * param.itemsize for param in self.hooks.params.values())
            self.limit = max(min(size // 16, MOST_OFFLOADED_BUCKET if stepper.host else MOST_BUCKET), LEAST_BUCKET)
            self.checked = stepper.roster
        # A graph is kept to be used again, which needs the weights as they were.
        self.keeps_graph = task >= 0 and torch._C._autograd._get_current_graph_task_keep_graph()
        self.task = task
        self.tasks.add(task)

    def check_wrappers(self, roster: Roster) -> None:
        for cause in roster.flattened.values():
            raise self.refusal(f"{cause}, and its gradient is reduced only after it would be used; use fully_shard")
        if _hooks.is_under_ddp(roster):
            raise self.refusal(
                "a gradient would be used before DistributedDataParallel (DDP) averages it; use fully_shard"
            )

    def check_nothing_changed(self) -> None:
        """Of what backward has used."""
        if self.is_state_replaced:
            raise self.refusal("a checkpoint was loaded after backward had used the old state. Load it after step()")
        places = self.stepper.roster.places
        for key in map(id, self.stepped) if self.checked is not self.stepper.roster else ():
            number, slot = self.checked.places[key]
            if key not in places or places[key][0] != number:
                raise self.refusal(f"{slot.name} left its group after backward had stepped it")
        for number, used in self.used.items():
            now = self.stepper.algorithms[number]
            for name, value in now.options.items() if now is not used else ():
                if value != used.options[name]:
                    raise self.refusal(
                        f"'{name}' of param_groups[{number}] was set to {value!r} after backward had used "
                        f"{used.options[name]!r}. Set options, and step schedulers, after step() or before backward"
                    )

    def arrive(self, param: Tensor) -> None:
        with self.lock:
            stepper, task = self.stepper, torch._C._current_graph_task_id()
            if task != self.task or task < 0:
                self.begin_task(task)
            key, grad = id(param), param.grad
            if grad is None or key not in stepper.roster.places:
                return
            count = self.arrivals[key] = self.arrivals.get(key, 0) + 1
            if count > stepper.passes:
                raise self.one_too_many(f"{stepper.roster.name(param)} got more gradients")
            # Another hook must find the whole sum in .grad.
            is_shared = len(param._post_accumulate_grad_hooks or ()) > 1
            if count < stepper.passes:
                if is_shared or not stepper.homes.offloads(param):
                    return
            elif self.keeps_graph or (is_shared and not self.hooks.comes_last(param)):
                return
            is_a_shard = bool(stepper.roster.sharded) and is_sharded(grad)
            origin = _streams.stream_of(grad, is_a_shard), is_a_shard
            bucket = self.buckets.get(origin) or self.buckets.setdefault(origin, Bucket())
            bucket.gradients.append((param, grad))
            bucket.size += param.numel() * param.itemsize
            param.grad = None
            if bucket.size >= self.limit or task < 0:
                self.flush(origin, may_step=not stepper.clips)
            elif task not in self.tasks_to_flush:
                self.tasks_to_flush.add(task)
                torch.autograd.Variable._execution_engine.queue_callback(lambda: self.end_task(task))

    def end_task(self, task: int) -> None:
        with self.lock:
            self.tasks_to_flush.discard(task)
            self.flush_all(may_step=not self.stepper.clips)

    def flush_all(self, may_step: bool) -> None:
        for origin in list(self.buckets):
            with _streams.working_on(origin[0]):
                self.flush(origin, may_step)

    def flush(self, origin: Origin, may_step: bool) -> None:
        stepper, gradients = self.stepper, self.buckets.pop(origin).gradients
        whole = [param for param, _ in gradients if may_step and self.arrivals[id(param)] >= stepper.passes]
        self.collect(gradients, set(map(id, whole)))
        if not whole:
            return
        whole = list(dict.fromkeys(whole)) if stepper.host else whole

        def note_the_move() -> None:
            for param in whole:
                number = stepper.roster.places[id(param)][0]
                self.used[number] = stepper.algorithms[number]
                del self.waiting[param]
            self.stepped += whole

        stepper.tally.continues = moved_before = bool(self.stepped)
        try:
            stepper.step_some([(param, self.waiting[param]) for param in whole], whole, note_the_move)
        except Exception as error:
            if moved_before:
                error.add_note(f"{MOVED}.")
            raise

    def collect(self, gradients: Gradients, about_to_step: set[int]) -> None:
        """Adds to what waits. An offloaded parameter's gradient waits on the host, unless it is used at once."""
        leaving: list[tuple[Tensor, Tensor, bool]] = []
        begun = set()
        for param, grad in gradients:
            earlier = self.waiting.get(param)
            is_alone = earlier is None and self.arrivals.get(id(param)) == 1
            if self.stepper.homes.offloads(param) and not (is_alone and id(param) in about_to_step):
                leaving.append((param, grad, earlier is None and param not in begun))
                begun.add(param)
            else:
                self.waiting[param] = grad if earlier is None else earlier + grad
        if leaving:
            self.waiting.update(zip([param for param, *_ in leaving], self.stepper.send_to_host(leaving), strict=True))
            # torch.distributed.checkpoint steps an optimizer that shows neither state nor gradients.
            if not (state := self.stepper.optimizer.state):
                self.placeholder = leaving[0][0]
                state[self.placeholder] = {}

    def end(self) -> None:
        """Applies whatever is left."""
        stepper = self.stepper
        params, stepped = list(chain.from_iterable(stepper.roster.params)), set(map(id, self.stepped))
        self.flush_all(may_step=False)  # of a backward that raised
        for param in params if self.zeroed else ():
            if id(param) in self.zeroed and id(param) not in stepped and self.waiting.get(param, param.grad) is None:
                param.grad = torch.zeros_like(param, dtype=getattr(param, "grad_dtype", None))
        found = [(param, grad) for param in params if (grad := param.grad) is not None]
        missed = [param for param, _ in found if id(param) not in self.arrivals or not self.hooks.comes_last(param)]

        def clear() -> None:
            self.have_had_gradients.update(self.arrivals, map(id, missed))
            self.restart()
            for param, _ in found:
                param.grad = None

        try:
            self.check_what_is_left([param for param, _ in found], stepped)
        except RuntimeError as error:
            clear()  # or both step() and zero_grad() would be refused for ever
            error.add_note("step() has ended the update, and dropped the rest of its gradients.")
            raise
        for param, grad in found:
            if param in self.waiting:
                self.collect([(param, grad)], set())
                param.grad = None
        gradients = (
            [(param, grad) for param in params if (grad := self.waiting.get(param, param.grad)) is not None]
            if found or self.waiting
            else []
        )
        stepper.tally.continues = bool(stepped)
        stepper.step_some(gradients, [param for param in stepper.roster.sharded if id(param) not in stepped], clear)
        self.hooks.watch(missed)

    def check_what_is_left(self, found: list[Tensor], stepped: set[int]) -> None:
        self.check_nothing_changed()
        roster, again = self.stepper.roster, [param for param in found if id(param) in stepped]
        if again or (not self.keeps_graph and any(param in self.waiting for param in found)):
            self.check_wrappers(roster)  # a model that was wrapped later gets its gradients back in this way
        for param in again:
            raise self.refusal(f"{roster.name(param)} was given a gradient after backward had stepped it")

    def discard(self, set_to_none: bool) -> None:
        if self.stepped:
            raise self.refusal(
                "zero_grad() cannot discard a gradient that backward has used. Keep away gradients that are not meant "
                "for this optimizer, with requires_grad_(False) or backward(inputs=...)"
            )
        self.have_had_gradients = set() if set_to_none else self.have_had_gradients.union(self.arrivals)
        self.restart()
        self.zeroed = self.have_had_gradients.copy()
