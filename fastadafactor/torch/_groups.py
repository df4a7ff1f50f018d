"""Parameter groups: their options, which anyone may write to between steps, and their parameters."""

import sys
from collections.abc import Iterator, Mapping
from inspect import currentframe
from operator import is_
from typing import Any

from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from .._algorithms.base import Algorithm, Shape
from .._native.batch import Slot
from ._tensors import is_sharded

Group = dict[str, Any]
IMMUTABLE = (float, int, bool, str, type(None))
# An option that only one variant of Adafactor has, and that variant.
VARIANTS = {
    "eps_scale": "timm's Adafactor",
    "beta2_cap": "timm's AdafactorBigVision",
    "beta2_decay": "torch.optim.Adafactor, which fastadafactor.torch.optim.Adafactor replaces",
    "clip_threshold": "transformers' Adafactor, which fastadafactor.torch.Adafactor replaces",
}
# Each class has exactly one of these options.
FAMILIES = ("betas", "momentum", "clip_threshold", "beta2_decay")


def is_immutable(value: object) -> bool:
    return type(value) in IMMUTABLE or (type(value) is tuple and all(map(is_immutable, value)))


def holds_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, (tuple, list)) and any(map(holds_tensor, value)))


def check_variant(saved: Group, kind: type[Algorithm]) -> None:
    option = next((option for option in VARIANTS if option in saved), None)
    if option and option not in kind.checks:
        raise ValueError(f"the checkpoint does not fit {kind.name}: it comes from {VARIANTS[option]}")
    # Users add keys to groups, so another family's option counts only in place of this one's.
    found = [option for option in FAMILIES if option in saved]
    if found and not any(option in kind.checks for option in found):
        raise ValueError(f"the checkpoint does not fit {kind.name}: it comes from an optimizer with {found[0]!r}")


class Configurations:
    """Each group's algorithm, made again only when an option may have changed."""

    def __init__(self, kind: type[Algorithm]) -> None:
        self.kind, self.names = kind, kind.option_names()
        self.latest: dict[int, tuple[list[object], Algorithm]] = {}

    def algorithm(self, number: int, given: Mapping[str, Any]) -> Algorithm:
        values = list(map(given.get, self.names))
        seen, algorithm = self.latest.get(number, ((), None))
        if algorithm is None or not all(map(is_, values, seen)):
            algorithm = self.kind.configured(given)
            self.latest[number] = [value if is_immutable(value) else object() for value in values], algorithm
        return algorithm


def is_inside_zero_redundancy() -> bool:
    """ZeroRedundancyOptimizer builds an optimizer for each rank's own parameters, and leaves no mark on it."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    # Holding this function's own frame would make a cycle, in which a dropped optimizer lives on.
    frame = currentframe() if module else None
    while module and frame and frame.f_globals is not vars(module):
        frame = frame.f_back
    return bool(module and frame)


class Given:
    """The parameters that the groups came with, to tell when they have been swapped for flat tensors."""

    def __init__(self) -> None:
        self.ids: set[int] = set()
        self.shapes: list[list[Shape]] = []  # by the group's number

    def add(self, params: list[Tensor]) -> None:
        self.ids.update(map(id, params))
        self.shapes.append([() if is_lazy(param) else tuple(param.shape) for param in params])

    def were_flattened(self, number: int, params: list[Tensor]) -> bool:
        shapes = self.shapes[number] if number < len(self.shapes) else []
        if not shapes or not params or any(id(param) in self.ids or is_lazy(param) for param in params):
            return False
        if any(param.ndim != 1 for param in params):
            return False
        if len(params) > 1:  # a slice of each
            return any(not isinstance(param, Parameter) and param.shape not in shapes for param in params)
        is_resized_vector = len(shapes) == 1 and len(shapes[0]) == 1 and isinstance(params[0], Parameter)
        return shapes != [params[0].shape] and not is_resized_vector


def parameter_names(groups: list[Group]) -> Iterator[str]:
    for number, group in enumerate(groups):
        names = group.get("param_names", ())
        for index in range(len(group["params"])):
            yield repr(names[index]) if index < len(names) else f"param_groups[{number}]['params'][{index}]"


class Roster:
    """The parameters as they were at the last step, and a slot for each."""

    def __init__(self, groups: list[Group], given: Given, earlier: "Roster | None") -> None:
        self.params = [list(group["params"]) for group in groups]
        self.slots: list[list[Slot]] = [[] for _ in groups]
        self.places: dict[int, tuple[int, Slot]] = {}  # by id: the group's number, and the slot
        self.flattened: dict[int, str] = {}  # by the group's number: what has hidden its shapes
        self.sharded: list[Tensor] = []
        names = parameter_names(groups)
        for number, params in enumerate(self.params):
            for param in params:
                name, stream = next(names), len(self.places)
                if id(param) in self.places:
                    raise ValueError(
                        f"{self.places[id(param)][1].name} and {name} share memory; give tied weights once"
                    )
                slot = earlier.places[id(param)][1] if earlier and id(param) in earlier.places else Slot(name, stream)
                slot.name, slot.stream = name, stream
                self.slots[number].append(slot)
                self.places[id(param)] = number, slot
                if is_sharded(param):
                    self.sharded.append(param)
                if hasattr(param, "_is_flat_param") or hasattr(param, "_fsdp_flattened"):
                    self.flattened[number] = f"{name} was flattened by FSDP1"
            if given.were_flattened(number, params):
                self.flattened[number] = f"param_groups[{number}] was swapped for flat tensors, as by DeepSpeed ZeRO"

    def name(self, param: Tensor) -> str:
        return self.places[id(param)][1].name

    def matches(self, groups: list[Group]) -> bool:
        if len(groups) != len(self.params):
            return False
        for group, params in zip(groups, self.params, strict=True):
            if len(group["params"]) != len(params) or not all(map(is_, group["params"], params)):
                return False
        return True
