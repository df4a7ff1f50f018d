"""The checks of NumPy parameters and gradients, and the making of their state."""

from importlib import import_module
from typing import Any

import numpy as np

from . import _checks as check
from ._algorithms.base import OPTIONAL_ROLES, Algorithm, Part
from ._backends.portable import Portable
from ._checks import Array
from ._core.protocols import Entry, Place, State

STEP = {"step": Part("step", (), "int")}


def checked_parameter(name: str, value: Any) -> Array:
    if type(value).__module__.partition(".")[0] == "torch" or isinstance(value, dict):
        raise TypeError(
            f"'{name}' must be a NumPy array, but got {type(value).__name__}; "
            "for tensors and parameter groups, import the class from fastadafactor.torch"
        )
    array = check.ndarray(name, value)
    if array.dtype.name not in (*check.STORAGE, "float64") or not array.dtype.isnative:
        raise TypeError(
            f"'{name}' must be float32, float16, bfloat16 or float64, but got {array.dtype}; "
            "convert it with .astype(np.float32)"
        )
    if not array.flags.writeable:
        raise ValueError(f"'{name}' is updated in place and must be writable, but it is read-only")
    return array


def float_array(name: str, value: Any, wide: bool) -> Array:
    """A gradient that a backend can read, from a list, a scalar, or floats of any width or byte order."""
    try:
        array = np.asarray(value) if isinstance(value, (list, tuple, int, float, np.generic)) else value
    except ValueError as error:
        raise ValueError(f"'{name}' must be rectangular: {error}") from None
    array = check.ndarray(name, array)
    from_python = not isinstance(value, (np.ndarray, np.generic))
    if array.dtype.kind not in ("fiu" if from_python else "f") and "float" not in array.dtype.name:
        raise TypeError(f"'{name}' must have a float dtype, but got {array.dtype}")
    if array.dtype.name in (*check.STORAGE, "float64") and array.dtype.isnative:
        return np.asarray(array)
    with np.errstate(over="ignore"):  # the step itself reports infinities
        return np.array(array, np.float64 if wide else np.float32)


def state_parts(algorithm: Algorithm, param: Array) -> dict[str, Part]:
    return {key: part for key, part in algorithm.state(param.shape, param.dtype.name).items() if part.role != "rms"}


def fitted_state(name: str, algorithm: Algorithm, param: Array, state: State, copy: bool = False) -> State:
    """What `algorithm` needs, with the values that `state` has."""
    fitted, parts = {"step": state.get("step", 0)}, state_parts(algorithm, param)
    if parts and not parts.keys() & state.keys() and all(part.role in OPTIONAL_ROLES for part in parts.values()):
        fitted["step"] = 0  # as when SGD is first given momentum
    for key, part in parts.items():
        value = state.get(key)
        if fitted["step"] and (part.role not in OPTIONAL_ROLES if value is None else value.shape != part.shape):
            raise ValueError(f"{name} no longer fits its state: its shape {param.shape} or its factoring has changed")
        if value is not None and value.shape == part.shape and value.dtype.name == part.dtype and not copy:
            fitted[key] = value
            continue
        dtype = import_module("ml_dtypes").bfloat16 if part.dtype == "bfloat16" else part.dtype
        in_its_order = algorithm.follows_memory(part) and not param.flags.c_contiguous
        fitted[key] = np.zeros_like(param, dtype, subok=False) if in_its_order else np.zeros(part.shape, dtype)
        if value is not None and value.shape == part.shape:
            fitted[key][...] = value
    return fitted


class Arrays:
    """The front end of the NumPy classes."""

    tensors: tuple[Any, ...] | None = None
    share_of_cores = 0

    def admit(self, entry: Entry) -> tuple[Entry, Place | None]:
        given, grad, state, algorithm, slot = entry
        param, grad_name = checked_parameter(slot.name, given), "grads" + slot.name.removeprefix("params")
        wide = param.dtype == np.float64
        grad = float_array(grad_name, grad, wide)
        check.shape(grad_name, grad.shape, param.shape)
        parts = state_parts(algorithm, param)
        layout = {key: (value.shape, value.dtype.name) for key, value in (state or {}).items() if key != "step"}
        if layout != {key: (part.shape, part.dtype) for key, part in parts.items()}:
            raise ValueError(
                f"{slot.name} no longer fits its state: it has become {param.dtype} of shape {param.shape}"
            )
        slot.fit(algorithm, param.shape, param.dtype.name, parts | STEP, algorithm.factored_axes(param.shape))
        if not param.size:
            return (param, None, state, algorithm, slot), None
        return (np.asarray(param), grad, state, algorithm, slot), (Portable, algorithm, np.float64) if wide else None

    def commit(self) -> None:
        pass
