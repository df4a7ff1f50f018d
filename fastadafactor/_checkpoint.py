"""The flat format in which the NumPy optimizers save their state. docs/optimizers.md describes it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _checks as check
from ._algorithms.base import Algorithm, Part, Shape
from ._algorithms.options import MAX_SEED, MAX_STEP
from ._checks import Array
from ._native.batch import Slot

FORMAT_VERSION = 1
ALGORITHMS = ("Adafactor", "AdamW", "Lamb", "Adam", "SGD", "Lion")
FACTORINGS = ("last", "largest")
RELATIVE_STEPS = -1.0  # in place of an lr of None


class Saved(NamedTuple):
    states: list[dict[str, Any]]
    slots: list[Slot]
    options: Mapping[str, Any]


def save(
    algorithm: Algorithm, names: Sequence[object], states: list[dict[str, Any]], slots: list[Slot]
) -> dict[str, Array]:
    options = algorithm.options
    numbers = {"format_version": FORMAT_VERSION, "algorithm": ALGORITHMS.index(algorithm.name), "seed": options["seed"]}
    if factor := FACTORINGS.index(options.get("factor", "last")):
        numbers["factor"] = factor
    flat = {key: np.array(value, np.int64) for key, value in numbers.items()}
    flat["lr"] = np.array(RELATIVE_STEPS if options["lr"] is None else options["lr"])
    for name, state, slot in zip(names, states, slots, strict=True):
        if any(slot.remembered):
            flat[f"state/{name}/memo"] = np.array(slot.remembered, np.float64).view(np.int64)
        for key, value in (state | {"stream": slot.stream}).items():
            dtype = np.int64 if isinstance(value, int) else np.float64 if value.itemsize == 8 else np.float32
            flat[f"state/{name}/{key}"] = np.array(value, dtype, order="C")
    return flat


def load(
    algorithm: Algorithm, names: Sequence[object], parts: Sequence[dict[str, Part]], flat: Mapping[str, Array]
) -> Saved:
    """All that `flat` holds, once every part is known to fit. The arrays are not copied."""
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

    def statistics(key: str, part: Part) -> Array:
        array = entry(key, part.shape)
        if array.dtype.name not in ("float32", "float64"):
            raise TypeError(f"'{key}' must be float32 or float64, but got {array.dtype}")
        with np.errstate(over="ignore"):
            array = array.astype("float64" if part.dtype == "float64" else "float32", copy=False)
        part.check_range(key, array.min(initial=0), array.max(initial=0))
        return array

    def slot(name: object) -> Slot:
        key = f"state/{name}/memo"
        memo = entry(key, (3,)).astype(np.int64).view(np.float64).tolist() if key in unread else []
        return Slot(f"params[{name!r}]", count(f"state/{name}/stream", MAX_STEP), *memo)

    if (version := count("format_version", MAX_STEP)) != FORMAT_VERSION:
        raise ValueError(f"'format_version' must be {FORMAT_VERSION}, but got {version}; a newer release may read it")
    if (source := ALGORITHMS[count("algorithm", len(ALGORITHMS) - 1)]) != algorithm.name:
        raise ValueError(f"'state' must come from {algorithm.name}, but it comes from {source}")
    algorithm.check_factoring(FACTORINGS[count("factor", 1) if "factor" in unread else 0])
    options: dict[str, Any] = {"seed": count("seed", MAX_SEED), "lr": entry("lr", ())}
    if "relative_step" in algorithm.options:
        relative = bool(options["lr"] == RELATIVE_STEPS)
        options |= {"lr": None, "relative_step": True} if relative else {"relative_step": False, "warmup_init": False}
    slots = [slot(name) for name in names]
    states = [
        {"step": count(f"state/{name}/step", MAX_STEP - 1)}
        | {key: statistics(f"state/{name}/{key}", part) for key, part in own.items()}
        for name, own in zip(names, parts, strict=True)
    ]
    if unread:
        raise ValueError(f"'state' has '{min(map(str, unread))}', which no parameter or option of this optimizer uses")
    return Saved(states, slots, options)
