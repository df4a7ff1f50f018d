"""Which optimizer steps a parameter during backward, and what can be seen of that backward from a hook."""

import gc
import weakref
from collections.abc import Callable, Iterable
from inspect import currentframe

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ._groups import Roster

Handles = dict[int, tuple[Tensor, RemovableHandle]]  # by id, which is safe while they keep the parameter alive


class Hooks:
    """They hold their optimizer weakly, so one that is dropped stops stepping."""

    def __init__(self, arrive: Callable[[Tensor], None]) -> None:
        reference = weakref.WeakMethod(arrive)

        def hook(param: Tensor) -> None:
            if method := reference():
                method(param)

        self.hook = torch.compiler.disable(hook)
        self.handles: Handles = {}
        weakref.finalize(self, remove, self.handles)

    def watch(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if id(param) not in self.handles and param.requires_grad and param.is_leaf:
                self.handles[id(param)] = param, param.register_post_accumulate_grad_hook(self.hook)
                owners[id(param)] = self


owners: weakref.WeakValueDictionary[int, Hooks] = weakref.WeakValueDictionary()


def remove(handles: Handles) -> None:
    for _, handle in handles.values():
        handle.remove()


def release(params: list[Tensor]) -> None:
    """For a new optimizer's parameters, which an older one must stop stepping."""
    for param in params if owners else ():
        if older := owners.pop(id(param), None):
            older.handles.pop(id(param))[1].remove()


def check_not_taken(roster: Roster, own: Hooks | None) -> None:
    for key, (_, slot) in roster.places.items():
        if owners.get(key, own) is not own:
            raise RuntimeError(
                f"{slot.name} is stepped by another optimizer with in_backward=True, which takes its gradient and may "
                "have moved it already"
            )


def is_in_a_nested_backward() -> bool:
    """As a reentrant checkpoint starts one."""
    frame = currentframe()
    while frame and frame.f_code.co_filename != BackwardCFunction.apply.__code__.co_filename:
        frame = frame.f_back
    return frame is not None


def is_under_ddp(roster: Roster) -> bool:
    """DDP leaves no mark on its parameters, so its modules are searched for."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False

    def is_found() -> bool:
        modules = [each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)]
        return any(id(param) in roster.places for each in modules for param in vars(each).get("_module_parameters", ()))

    if is_found():
        gc.collect()  # it may have been dropped
        return is_found()
    return False
