"""The only outside objects that traced code can touch. Whatever is done to one goes to its tracer, or raises."""

from collections.abc import Callable
from typing import Any

from .ir import Declined
from .operations import BINARY, OPERATORS
from .reads import Value

# Python's hooks, and the methods of the tracer that answer them.
HOOKS = {"getattribute": "attribute", "call": "call", "getitem": "item", "setitem": "assign", "iter": "iterate"}
HOOKS |= {"len": "length", "bool": "truth", "index": "index"}


class StandIn:
    __slots__ = ("tracer", "value")
    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:  # `str` and `format` come here too
        raise Declined(f"it turns {unwrap(self)} into text")


def wrap(tracer: Any, value: Any) -> Any:
    """None stands for itself, so that `is None` holds."""
    if type(value) is not Value:
        return value
    if value.slot >= 0 and value.real is None:
        return None
    stand_in: Any = StandIn()
    stand_in.tracer, stand_in.value = tracer, value
    return stand_in


def unwrap(value: Any) -> Any:
    return object.__getattribute__(value, "value") if type(value) is StandIn else value


def _hook(method: str, *first: Any) -> Callable[..., Any]:
    def hook(self: StandIn, /, *args: Any, **kwargs: Any) -> Any:
        tracer = object.__getattribute__(self, "tracer")
        return wrap(tracer, getattr(tracer, method)(*first, unwrap(self), *args, **kwargs))

    return hook


for name, method in HOOKS.items():
    setattr(StandIn, f"__{name}__", _hook(method))
for name in OPERATORS:
    setattr(StandIn, f"__{name}__", _hook("operate", name))
for name in BINARY:
    setattr(StandIn, f"__r{name}__", _hook("reflect", name))
    setattr(StandIn, f"__i{name}__", _hook("augment", name))
