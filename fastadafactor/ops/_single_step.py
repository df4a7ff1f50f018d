"""Runs an optimizer's kernel on one parameter, for the primitives that need norms of whole arrays."""

from typing import Any

from .. import _checks as check
from .. import _native
from .._checks import Array
from .._core.rules import Rule
from .._core.step import REASONS, WHOLE_STEP
from .._native import cpu
from .._native.batch import Batch, Slot

# For each of the kernel's operands, the primitive's name for it and what the caller passed.
Arguments = dict[str, tuple[str, Any]]


def single_step(operation: str, rule: Rule, arguments: Arguments, steps_taken: int = 0) -> Array:
    """Returns the updated parameter. Raises where an optimizer would skip it."""
    param_name, grad_name = arguments["param"][0], arguments["grad"][0]
    param = check.writable(*arguments["param"])
    grad = check.readable(*arguments["grad"])
    check.shape(grad_name, grad.shape, param.shape)
    written = {param_name: param}
    state: dict[str, Any] = {"step": steps_taken}
    for key, shape in rule.state_shapes(param.shape).items():
        name, value = arguments[key]
        state[key] = written[name] = check.writable(name, value)
        check.shape(name, value.shape, shape)
    batch = Batch(1)
    batch.add(param, grad, state, rule.recipe, Slot(param_name, 0))
    if grad is not arguments["grad"][1] or batch.suspects():
        check.disjoint(written, {grad_name: arguments["grad"][1]})
    for _, outcome in batch.finish(_native.optimizers.run, WHOLE_STEP, cpu.thread_count()):
        raise FloatingPointError(f"For '{operation}', {REASONS[outcome]}; nothing was changed")
    return param
