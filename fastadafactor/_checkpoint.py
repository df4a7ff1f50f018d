"""The flat format in which the NumPy optimizers save their state. docs/optimizers.md describes it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _checks as check
from ._checks import Array
from ._core.rules import MAX_SEED, MAX_STEP, Rule, Shape, check_saved_values
from ._native.batch import ALGORITHMS, Slot

FORMAT_VERSION = 1
RELATIVE_STEPS = -1.0  # in place of an lr of None


class Saved(NamedTuple):
    states: list[dict[str, Any]]
    slots: list[Slot]
    options: Mapping[str, Any]


def save(rule: Rule, names: Sequence[object], saved: Saved) -> dict[str, Array]:
    numbers = {"format_version": FORMAT_VERSION, "algorithm": ALGORITHMS.index(rule.algorithm)}
    flat = {key: np.array(value, np.int64) for key, value in (numbers | {"seed": saved.options["seed"]}).items()}
    flat["lr"] = np.array(RELATIVE_STEPS if saved.options["lr"] is None else saved.options["lr"])
    for name, state, slot in zip(names, saved.states, saved.slots, strict=True):
        if any(slot.remembered):
            flat[f"state/{name}/memo"] = np.array(slot.remembered, np.float64).view(np.int64)
        for key, value in (state | {"stream": slot.stream}).items():
            flat[f"state/{name}/{key}"] = np.array(value, np.int64 if isinstance(value, int) else np.float32)
    return flat


def load(rule: Rule, names: Sequence[object], shapes: Sequence[Shape], flat: Mapping[str, Array]) -> Saved:
    """Copies of all that `flat` holds, once every part is known to fit."""
    if not isinstance(flat, Mapping):
        raise TypeError(f"'state' must be a dict from state_dict() or np.load(), but got {type(flat).__name__}")
    unread = set(flat)

    def entry(key: str, shape: Shape) -> Array:
        if key not in unread:
            raise ValueError(f"'state' lacks '{key}': it was saved for other parameters, or with other options")
        unread.remove(key)
        array = np.asarray(flat[key])
        check.shape(key, array.shape, shape)
        return array

    def count(key: str, high: int) -> int:
        return check.integer(key, entry(key, ()).item(), 0, high)

    def statistics(name: object, key: str, shape: Shape) -> Array:
        full_key = f"state/{name}/{key}"
        array = entry(full_key, shape)
        if array.dtype.name != "float32":
            raise TypeError(f"'{full_key}' must be float32, but got {array.dtype}")
        check_saved_values(full_key, key, array)
        return np.array(array, np.float32, order="C")

    def slot(name: object) -> Slot:
        key = f"state/{name}/memo"
        memo = entry(key, (3,)).astype(np.int64).view(np.float64).tolist() if key in unread else []
        return Slot(f"params[{name!r}]", count(f"state/{name}/stream", MAX_STEP), *memo)

    if (version := count("format_version", MAX_STEP)) != FORMAT_VERSION:
        raise ValueError(f"'format_version' must be {FORMAT_VERSION}, but got {version}; a newer release may read it")
    if (algorithm := ALGORITHMS[count("algorithm", len(ALGORITHMS) - 1)]) != rule.algorithm:
        raise ValueError(f"'state' must come from {rule.algorithm}, but it comes from {algorithm}")
    options: dict[str, Any] = {"seed": count("seed", MAX_SEED)}
    if (lr := entry("lr", ())) != RELATIVE_STEPS and rule.options["lr"] is not None:
        options["lr"] = lr
    slots = [slot(name) for name in names]
    states = [
        {"step": count(f"state/{name}/step", MAX_STEP)}
        | {key: statistics(name, key, part) for key, part in rule.state_shapes(shape).items()}
        for name, shape in zip(names, shapes, strict=True)
    ]
    if unread:
        raise ValueError(f"'state' has '{min(map(str, unread))}', which no parameter or option of this optimizer uses")
    return Saved(states, slots, options)
