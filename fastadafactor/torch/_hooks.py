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

Handles = dict[int, RemovableHandle]  # by the parameter's id


class Hooks:
    """They hold their optimizer weakly, so one that is dropped stops stepping."""

    def __init__(self, optimizer: object, arrive: Callable[[Tensor], None]) -> None:
        reference = weakref.WeakMethod(arrive)

        def hook(param: Tensor) -> None:
            if method := reference():
                method(param)

        self.hook = torch.compiler.disable(hook)
        self.params: dict[int, Tensor] = {}  # kept alive, so that their ids are safe
        self.handles: Handles = {}
        # A traceback may keep this object beyond its optimizer. A parameter may refer to that, so none is given here.
        weakref.finalize(optimizer, remove, self.handles)

    def watch(self, params: Iterable[Tensor]) -> None:
        """Puts the hook behind any others that a parameter has."""
        for param in params:
            if param.requires_grad and param.is_leaf:
                if earlier := self.handles.get(id(param)):
                    earlier.remove()
                self.handles[id(param)] = param.register_post_accumulate_grad_hook(self.hook)
                # torch.utils.swap_tensors leaves the hooks listed, but uncalled until they are set again.
                param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks
                self.params[id(param)], owners[id(param)] = param, self

    def comes_last(self, param: Tensor) -> bool:
        return next(reversed((param._post_accumulate_grad_hooks or {}).values()), None) is self.hook


owners: weakref.WeakValueDictionary[int, Hooks] = weakref.WeakValueDictionary()


def remove(handles: Handles) -> None:
    for key, handle in handles.items():
        handle.remove()
        if (owner := owners.get(key)) and owner.handles is handles:
            del owners[key]


def release(params: list[Tensor]) -> None:
    """For a new optimizer's parameters, which an older one must stop stepping."""
    for param in params if owners else ():
        if older := owners.pop(id(param), None):
            older.handles.pop(id(param)).remove()
            del older.params[id(param)]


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
