"""Optimizers that update NumPy arrays in place."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from . import _checkpoint
from . import _checks as check
from ._checks import Array
from ._core import rules
from ._core.rules import Rule
from ._core.step import refuse_overlap, take_step
from ._native.batch import Batch, Slot

Params = Iterable[Array] | Mapping[Any, Array]
Grads = Iterable[ArrayLike | None] | Mapping[Any, ArrayLike | None]
Rounding = Literal["stochastic", "nearest"]


def listed(name: str, arrays: Any) -> list[Any]:
    # An array would iterate as its rows, and a set in no fixed order.
    if isinstance(arrays, (np.ndarray, set, str)) or not isinstance(arrays, Iterable):
        raise TypeError(f"'{name}' must be a list or a dict of arrays, but got {type(arrays).__name__}")
    return list(arrays)


def float_array(name: str, value: Any) -> Array:
    """A gradient that the kernels cannot read as it is: a list, a scalar, or floats of another width or byte order."""
    try:
        array = np.asarray(value) if isinstance(value, (list, tuple, int, float, np.generic)) else value
    except ValueError as error:
        raise ValueError(f"'{name}' must be rectangular: {error}") from None
    array = check.ndarray(name, array)
    from_python = not isinstance(value, (np.ndarray, np.generic))
    if array.dtype.kind not in ("fiu" if from_python else "f") and "float" not in array.dtype.name:
        raise TypeError(f"'{name}' must have a float dtype, but got {array.dtype}")
    with np.errstate(over="ignore"):  # the step itself reports infinities
        return array.astype(np.float32)


class Optimizer:
    """What `Adafactor`, `AdamW` and `Lamb` have in common."""

    def __init__(
        self, params: Params, make_rule: Callable[[Mapping[str, Any]], Rule], options: Mapping[str, Any]
    ) -> None:
        self._make_rule = make_rule
        self._rule = make_rule(options)
        self._by_key = isinstance(params, Mapping)
        named = dict(params) if isinstance(params, Mapping) else dict(enumerate(listed("params", params)))
        if not named:
            raise ValueError("'params' must hold at least one array, but is empty")
        if len(set(map(str, named))) != len(named):
            raise ValueError(f"the keys of 'params' must differ as strings, but got {list(named)}")
        self._keys = list(named)
        self._key_set = set(named)
        self._params = list(named.values())
        self._slots = [Slot(f"params[{key!r}]", stream) for stream, key in enumerate(named)]
        self._states: list[dict[str, Any]] = []
        batch = Batch(len(named))
        for index, param in enumerate(self._params):
            param = check.writable(self._slots[index].name, param, contiguous=False)
            shapes = self._rule.state_shapes(param.shape)
            self._states.append({"step": 0} | {key: np.zeros(shape, np.float32) for key, shape in shapes.items()})
            no_gradient = np.broadcast_to(np.float32(0), param.shape)
            batch.add(param, no_gradient, self._states[index], self._rule.recipe, self._slots[index])
        refuse_overlap(batch)

    @property
    def lr(self) -> float | None:
        """The learning rate, which may be set between steps. It is `None` with Adafactor's relative steps."""
        return self._rule.options["lr"]

    @lr.setter
    def lr(self, value: float | None) -> None:
        self._rule = self._make_rule({**self._rule.options, "lr": value})

    def step(self, grads: Grads) -> None:
        """Updates the parameters in place. `grads` has the form of `params`; a `None` in it skips that parameter."""
        ordered = grads if type(grads) is list and not self._by_key else self._ordered(grads)
        params, states, slots, recipe = self._params, self._states, self._slots, self._rule.recipe
        if len(ordered) != len(params):
            raise ValueError(f"'grads' must have {len(params)} entries, one for each parameter, but has {len(ordered)}")
        batch = Batch(len(params))
        for index, grad in enumerate(ordered):
            if grad is not None and not batch.add(params[index], grad, states[index], recipe, slots[index]):
                self._add_converted(batch, index, grad)
        refuse_overlap(batch)
        take_step(batch, self._rule.clips)

    def state_dict(self) -> dict[str, Array]:
        """A flat snapshot of the state, for `np.savez(path, **state)`."""
        return _checkpoint.save(
            self._rule, self._keys, _checkpoint.Saved(self._states, self._slots, self._rule.options)
        )

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Restores a snapshot, with its `lr` and `seed`, or raises and changes nothing."""
        saved = _checkpoint.load(self._rule, self._keys, [param.shape for param in self._params], state)
        rule = self._make_rule({**self._rule.options, **saved.options})
        self._rule, self._states, self._slots = rule, saved.states, saved.slots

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

    def _add_converted(self, batch: Batch, index: int, grad: object) -> None:
        slot, grad_name = self._slots[index], f"grads[{self._keys[index]!r}]"
        param = check.writable(slot.name, self._params[index], contiguous=False)
        array = float_array(grad_name, grad)
        check.shape(grad_name, array.shape, param.shape)
        if not batch.add(param, array, self._states[index], self._rule.recipe, slot):
            raise ValueError(f"{slot.name} no longer fits its state: its shape has changed to {param.shape}")


class Adafactor(Optimizer):
    """Adafactor (Shazeer and Stern 2018), with the arithmetic of transformers and MindSpore.

    Args:
        params: A list or dict of float32, float16 or bfloat16 arrays, of any strides.
        lr: The learning rate, or `None` for relative steps: min(0.01, 1/√step).
        eps: What is added to each squared gradient, and the least scale that `scale_parameter` uses.
        clip_threshold: The update is scaled down until its RMS is at most this.
        decay_rate: The statistics decay by 1 − step^−|decay_rate|.
        beta1: The momentum of the update. It costs a float32 copy of the parameters.
        weight_decay: Decoupled weight decay, scaled by the learning rate.
        scale_parameter: Whether the learning rate is multiplied by each parameter's RMS.
        relative_step: Whether to use relative steps. `None` means when `lr` is `None`.
        warmup_init: Whether relative steps rise from 1e-6 · step.
        max_grad_norm: Clips by the norm of all gradients together, without changing them.
        rounding: How 16-bit weights are stored. "stochastic" keeps, on average, updates too small to round to.
        seed: Seeds that rounding.
    """

    def __init__(
        self,
        params: Params,
        lr: float | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool | None = None,
        warmup_init: bool = False,
        *,
        max_grad_norm: float | None = None,
        rounding: Rounding = "stochastic",
        seed: int = 0,
    ) -> None:
        super().__init__(params, rules.adafactor, locals())


class AdamW(Optimizer):
    """AdamW, as `torch.optim.AdamW`. `max_grad_norm`, `rounding` and `seed` are as in `Adafactor`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        amsgrad: bool = False,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        rounding: Rounding = "stochastic",
        seed: int = 0,
    ) -> None:
        super().__init__(params, rules.adamw, locals())


class Lamb(Optimizer):
    """LAMB, as `optax.lamb`. `max_grad_norm`, `rounding` and `seed` are as in `Adafactor`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        max_grad_norm: float | None = None,
        rounding: Rounding = "stochastic",
        seed: int = 0,
    ) -> None:
        super().__init__(params, rules.lamb, locals())
