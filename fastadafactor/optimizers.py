"""Optimizers that update NumPy arrays in place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import _checkpoint
from ._algorithms import adafactor, adam, lamb, lion, sgd
from ._algorithms.base import Algorithm, Constructor
from ._arrays import Arrays, checked_parameter, fitted_state, state_parts
from ._checks import Array
from ._core import step as core
from ._core.protocols import Entry, State
from ._core.tally import Reporting, Tally
from ._native.batch import Slot

Grads = Iterable[ArrayLike | None] | Mapping[Any, ArrayLike | None]
ARRAYS = Arrays()


def listed(name: str, arrays: Any) -> list[Any]:
    # An array would iterate as its rows, and a set in no fixed order.
    if isinstance(arrays, (np.ndarray, set, str)) or not isinstance(arrays, Iterable):
        raise TypeError(f"'{name}' must be a list or a dict of arrays, but got {type(arrays).__name__}")
    return list(arrays)


class Option:
    """An option as an attribute, which may be set between steps."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: Optimizer | None, owner: type) -> Any:
        return self if optimizer is None else optimizer._algorithm.options[self.name]

    def __set__(self, optimizer: Optimizer, value: Any) -> None:
        optimizer._configure({self.name: value}, optimizer._states)


class Optimizer(Constructor, Reporting):
    """
    `params` is a list or a dict of float32, float16, bfloat16 or float64 arrays, of any strides. Every option is also
    an attribute, which may be set between steps.

    Keyword Args:
        max_grad_norm: Clips by the norm of all gradients together, without changing them.
        rounding: How 16-bit weights are stored. "stochastic" keeps, on average, updates too small to round to.
        seed: Seeds that rounding.
        state_dtype: bfloat16 halves the state that is as large as the parameters.
    """

    lr: Any

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in cls._algorithm_type.option_names():
            if not hasattr(cls, name):
                setattr(cls, name, Option(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not hasattr(getattr(type(self), name, None), "__set__"):
            options = ", ".join(self._algorithm_type.option_names())
            raise AttributeError(f"{type(self).__name__} has no option {name!r}; its options are {options}")
        super().__setattr__(name, value)

    def _start(self, arguments: dict[str, Any]) -> None:
        params, options = self._construct(arguments)
        self._algorithm: Algorithm = self._algorithm_type.configured(options)
        self._by_key = isinstance(params, Mapping)
        named = dict(params) if isinstance(params, Mapping) else dict(enumerate(listed("params", params)))
        if not named:
            raise ValueError("'params' must hold at least one array, but is empty")
        if len(set(map(str, named))) != len(named):
            raise ValueError(f"the keys of 'params' must differ as strings, but got {list(named)}")
        self._keys, self._key_set = list(named), set(named)
        self._slots = [Slot(f"params[{key!r}]", stream) for stream, key in enumerate(named)]
        self._params = [
            checked_parameter(slot.name, param) for slot, param in zip(self._slots, named.values(), strict=True)
        ]
        self._states = self._fitted(self._algorithm, [{}] * len(named))
        self._tally = Tally()
        no_gradients = [np.broadcast_to(np.float32(0), param.shape) for param in self._params]
        core.admit(list(zip(self._params, no_gradients, self._states, repeat(self._algorithm), self._slots)), ARRAYS)

    def _fitted(self, algorithm: Algorithm, states: list[State], copy: bool = False) -> list[State]:
        return [
            fitted_state(slot.name, algorithm, param, state, copy)
            for slot, param, state in zip(self._slots, self._params, states, strict=True)
        ]

    def _configure(self, changes: Mapping[str, Any], states: list[State]) -> None:
        algorithm = self._algorithm_type.configured({**self._algorithm.options, **changes})
        if states is not self._states or algorithm.state_kind is not self._algorithm.state_kind:
            self._states = self._fitted(algorithm, states, copy=states is not self._states)
        self._algorithm = algorithm

    def step(self, grads: Grads) -> None:
        """Updates the parameters in place. `grads` has the form of `params`; a `None` in it skips that parameter."""
        ordered = grads if type(grads) is list and not self._by_key else self._ordered(grads)
        params, algorithm, tally = self._params, self._algorithm, self._tally
        if len(ordered) != len(params):
            raise ValueError(f"'grads' must have {len(params)} entries, one for each parameter, but has {len(ordered)}")
        entries: list[Entry] = list(zip(params, ordered, self._states, repeat(algorithm), self._slots))
        core.step(entries, ARRAYS, tally, algorithm.clips)

    def state_dict(self) -> dict[str, Array]:
        """A flat snapshot of the state, for `np.savez(path, **state)`."""
        return _checkpoint.save(self._algorithm, self._keys, self._states, self._slots)

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Restores a snapshot, with its `lr` and `seed`, or raises and changes nothing."""
        parts = [state_parts(self._algorithm, param) for param in self._params]
        saved = _checkpoint.load(self._algorithm, self._keys, parts, state)
        self._configure(saved.options, saved.states)
        self._slots = saved.slots

    def _ordered(self, grads: Any) -> list[Any]:
        if isinstance(grads, Mapping) != self._by_key:
            form = "dict" if self._by_key else "list"
            raise TypeError(f"'grads' must be a {form}, as 'params' is, but got {type(grads).__name__}")
        if not self._by_key:
            return listed("grads", grads)
        if grads.keys() != self._key_set:
            missing = [key for key in self._keys if key not in grads]
            unknown = [key for key in grads if key not in self._key_set]
            raise ValueError(
                f"'grads' must have the keys of 'params' (None skips one), but lacks {missing} and adds {unknown}"
            )
        return [grads[key] for key in self._keys]


class Adafactor(adafactor.Adafactor, Optimizer): ...


class Adam(adam.Adam, Optimizer): ...


class AdamW(adam.AdamW, Optimizer): ...


class Lamb(lamb.Lamb, Optimizer): ...


class Lion(lion.Lion, Optimizer): ...


class SGD(sgd.SGD, Optimizer): ...
