"""Every function of fa.ops with seeded arguments, for the tests that must hold for all of them."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import fastadafactor as fa

from .primitive_table import BY_NAME, Case, library_function
from .support import normal

Arguments = dict[str, Any]
Shape = tuple[int, ...]


class Operation(NamedTuple):
    function: Callable[..., Any]
    arguments: Callable[[Shape, Any], Arguments]  # by keyword, for a shape of two or more axes and a dtype
    written: tuple[str, ...] = ()

    def outcome(self, arguments: Arguments) -> list[Any]:
        """What the call returns, and then what it has updated."""
        results = self.function(**arguments)
        return [*(results if isinstance(results, tuple) else [results]), *map(arguments.get, self.written)]


def _primitive(case: Case) -> Operation:
    function = library_function(case)
    spelling = dict(zip(case.inputs, inspect.signature(function).parameters, strict=False))

    def arguments(shape: Shape, dtype: Any) -> Arguments:
        return {spelling.get(name, name): value for name, value in case.values(shape, dtype).items()}

    return Operation(function, arguments, tuple(map(spelling.get, case.updated)))


def _with_out(operation: Operation) -> Operation:
    def arguments(shape: Shape, dtype: Any) -> Arguments:
        given = operation.arguments(shape, dtype)
        return given | {"out": np.zeros(operation.outcome(given)[0].shape, dtype)}

    return Operation(operation.function, arguments, ("out",))


def _lamb(shape: Shape, dtype: Any) -> Arguments:
    arrays = {"var": normal(shape, dtype), "grad": normal(shape, dtype, 1), "m": normal(shape, seed=2)}
    scalars = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "epsilon": 1e-3, "decay": 0.05, "global_step": 3}
    return arrays | scalars | {"v": abs(normal(shape, seed=3))}


def _adafactor(shape: Shape, dtype: Any) -> Arguments:
    scalars = {"epsilon": (1e-30, 1e-3), "clip_threshold": 1.0, "beta1": 0.9, "beta2t": 0.8, "weight_decay": 0.0}
    arrays = {"param": normal(shape, dtype), "gradient": normal(shape, dtype, 1), "exp_avg": normal(shape, dtype, 2)}
    rows, columns = abs(normal(shape[:-1], dtype, 3)), abs(normal(shape[:-2] + shape[-1:], dtype, 4))
    state = {"exp_avg_sq_row": rows, "exp_avg_sq_col": columns, "exp_avg_sq": None}
    return scalars | arrays | state | {"lr": 0.1, "enable_first_moment": True, "enable_scale_parameter": True}


def _layer_norm(shape: Shape, dtype: Any) -> Arguments:
    gamma, beta = normal(shape[1:], dtype, 1), normal(shape[1:], dtype, 2)
    return {"x": normal(shape, dtype), "gamma": gamma, "beta": beta, "begin_params_axis": 1, "return_stats": True}


def _layer_norm_grad(shape: Shape, dtype: Any) -> Arguments:
    arrays = {"dy": normal(shape, dtype, 1), "x": normal(shape, dtype), "gamma": normal(shape[1:], dtype, 2)}
    return arrays | {"mean": normal(shape[:-1], seed=3), "var": abs(normal(shape[:-1], seed=4)), "begin_params_axis": 1}


def _sum(function: Callable[..., Any], axis: int | None) -> Operation:
    """Small integers, whose sum is the same in any order."""
    return Operation(function, lambda shape, dtype: {"x": np.rint(normal(shape, scale=4)).astype(dtype), "axis": axis})


_ADAFACTOR_STATE = ("param", "exp_avg", "exp_avg_sq_row", "exp_avg_sq_col")
OPERATIONS = {library_function(case).__name__: _primitive(case) for case in BY_NAME.values()} | {
    "relu_mask": Operation(fa.ops.relu_mask, lambda shape, dtype: {"x": normal(shape, dtype)}),
    "lamb": Operation(fa.ops.lamb, _lamb, ("var", "m", "v")),
    "fused_ada_factor": Operation(fa.ops.fused_ada_factor, _adafactor, _ADAFACTOR_STATE),
    "fused_ada_factor_with_global_norm": Operation(
        fa.ops.fused_ada_factor_with_global_norm,
        lambda shape, dtype: _adafactor(shape, dtype) | {"global_norm": 2.0},
        _ADAFACTOR_STATE,
    ),
    "layer_norm": Operation(fa.ops.layer_norm, _layer_norm),
    "layer_norm_grad": Operation(fa.ops.layer_norm_grad, _layer_norm_grad),
    **{
        f"{function.__name__}, axis {axis}": _sum(function, axis)
        for function in (fa.ops.reduce_sum, fa.ops.reduce_mean)
        for axis in (0, -1, None)
    },
}
OPERATIONS |= {
    f"{name}, out": _with_out(operation)
    for name, operation in OPERATIONS.items()
    if "out" in inspect.signature(operation.function).parameters
}
