"""Runs an optimizer's kernel on one parameter, for the primitives that need norms of whole arrays."""

from typing import Any

from .. import _checks as check
from .. import _native
from .._algorithms.base import Algorithm, Part
from .._algorithms.options import SHARED_DEFAULTS
from .._checks import Array
from .._core.tally import REASONS
from .._native.batch import Batch, Slot

# For each of the kernel's operands, the primitive's name for it and what the caller passed.
Arguments = dict[str, tuple[str, Any]]
PRIMITIVE_OPTIONS: dict[str, Any] = SHARED_DEFAULTS | {"rounding": "nearest"}


def single_step(operation: str, algorithm: Algorithm, arguments: Arguments, steps_taken: int = 0) -> Array:
    """Returns the updated parameter. Raises where an optimizer would skip it."""
    param_name, grad_name = arguments["param"][0], arguments["grad"][0]
    param = check.writable(*arguments["param"])
    grad = check.readable(*arguments["grad"])
    check.shape(grad_name, grad.shape, param.shape)
    written, parts = {param_name: param}, {"step": Part("step", (), "int")}
    state: dict[str, Any] = {"step": steps_taken}
    for key, part in algorithm.state(param.shape, "float32").items():
        if key in arguments:
            name, value = arguments[key]
            state[key] = written[name] = check.writable(name, value)
            check.shape(name, value.shape, part.shape)
            parts[key] = Part(part.role, part.shape, value.dtype.type.__name__)
    batch, slot = Batch(_native.optimizers.KERNEL, 1), Slot(param_name, 0)
    slot.fit(algorithm, param.shape, param.dtype.type.__name__, parts, algorithm.factored_axes(param.shape))
    batch.add_viewed((param, grad, state, algorithm, slot))
    if grad is not arguments["grad"][1] or batch.suspects():
        check.disjoint(written, {grad_name: arguments["grad"][1]})
    for _, outcome in batch.run():
        raise FloatingPointError(f"For '{operation}', {REASONS[outcome]}; nothing was changed")
    return param
