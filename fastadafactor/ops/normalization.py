"""LayerNorm and its gradient. The kernels take plain arguments at once; the checks here run on what they decline."""

from __future__ import annotations

from typing import Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks as checks
from .. import _native
from .._checks import Array
from .._native.cpu import thread_count
from ._driver import checked_out


@overload
def layer_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    begin_norm_axis: int = -1,
    begin_params_axis: int = -1,
    epsilon: float = 1e-7,
    out: Array | None = None,
    return_stats: Literal[False] = False,
) -> Array: ...
@overload
def layer_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    begin_norm_axis: int = -1,
    begin_params_axis: int = -1,
    epsilon: float = 1e-7,
    out: Array | None = None,
    *,
    return_stats: Literal[True],
) -> tuple[Array, Array, Array]: ...
def layer_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    begin_norm_axis: int = -1,
    begin_params_axis: int = -1,
    epsilon: float = 1e-7,
    out: Array | None = None,
    return_stats: bool = False,
) -> Array | tuple[Array, Array, Array]:
    """y = (x − mean) / √(var + epsilon) · gamma + beta, normalised over `x.shape[begin_norm_axis:]`.

    var is the biased variance. gamma and beta have shape `x.shape[begin_params_axis:]`, and x's dtype or float32.
    `out` may be x itself. With `return_stats`, returns (y, mean, var); the statistics are float32, of shape
    `x.shape[:begin_norm_axis]`.
    """
    forward, threads = _native.layer_norm.forward, thread_count()
    result = forward(x, gamma, beta, begin_norm_axis, begin_params_axis, epsilon, out, return_stats, threads)
    if result is not None:
        return result

    rows, norm_axis, params_axis, epsilon = _checked(x, begin_norm_axis, begin_params_axis, epsilon)
    scale, shift = _parameter("gamma", gamma, rows, params_axis), _parameter("beta", beta, rows, params_axis)
    if scale.dtype != shift.dtype:
        scale, shift = scale.astype(np.float32, copy=False), shift.astype(np.float32, copy=False)
    return_stats = checks.flag("return_stats", return_stats)
    if out is None:
        out = rows if rows.flags.owndata and rows is not x else np.empty_like(rows)  # a copy of x is ours to reuse
    else:
        given = {"x": x, "gamma": gamma, "beta": beta}
        read = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
        checked_out(out, rows.shape, rows.dtype, read)
    if rows.size:
        result = forward(rows, scale, shift, norm_axis, params_axis, epsilon, np.asarray(out), return_stats, threads)
        return (out, result[1], result[2]) if return_stats else out
    nothing = np.full(rows.shape[:norm_axis], np.nan, np.float32)
    return (out, nothing, nothing.copy()) if return_stats else out


def layer_norm_grad(
    dy: ArrayLike,
    x: ArrayLike,
    gamma: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    begin_norm_axis: int = -1,
    begin_params_axis: int = -1,
    epsilon: float = 1e-7,
) -> tuple[Array, Array, Array]:
    """The gradients (dx, dgamma, dbeta) of `layer_norm`, from dy and the statistics that it returned.

    With n = (x − mean) / √(var + epsilon) and h = dy · gamma: dx = (h − mean(h) − n · mean(h · n)) / √(var + epsilon),
    dgamma = Σ dy · n and dbeta = Σ dy. dx has x's dtype; dgamma and dbeta have gamma's.
    """
    backward, threads = _native.layer_norm.backward, thread_count()
    result = backward(dy, x, gamma, mean, var, begin_norm_axis, begin_params_axis, epsilon, threads)
    if result is not None:
        return result

    x, norm_axis, params_axis, epsilon = _checked(x, begin_norm_axis, begin_params_axis, epsilon)
    dy = checks.readable("dy", dy)
    if dy.dtype != x.dtype:
        raise TypeError(f"'dy' must have the dtype of 'x', {x.dtype}, but got {dy.dtype}")
    checks.shape("dy", dy.shape, x.shape)
    gamma = _parameter("gamma", gamma, x, params_axis)
    mean, var = _statistic("mean", mean, x, norm_axis), _statistic("var", var, x, norm_axis)
    if x.size == 0:
        return np.empty_like(x), np.zeros_like(gamma), np.zeros_like(gamma)
    return backward(dy, x, gamma, mean, var, norm_axis, params_axis, epsilon, threads)


def _checked(x: object, norm_axis: int, params_axis: int, epsilon: float) -> tuple[Array, int, int, float]:
    x = checks.readable("x", x)
    if x.ndim == 0:
        raise ValueError("'x' must have at least one axis, but got shape ()")
    return (
        x,
        checks.integer("begin_norm_axis", norm_axis, -x.ndim, x.ndim - 1) % x.ndim,
        checks.integer("begin_params_axis", params_axis, -x.ndim, x.ndim - 1) % x.ndim,
        checks.number("epsilon", epsilon, low=0),
    )


def _parameter(name: str, value: object, x: Array, axis: int) -> Array:
    array = checks.readable(name, value)
    if array.dtype not in (x.dtype, np.float32):
        raise TypeError(f"'{name}' must be float32 or have the dtype of 'x', {x.dtype}, but got {array.dtype}")
    checks.shape(name, array.shape, x.shape[axis:])
    return array


def _statistic(name: str, value: object, x: Array, axis: int) -> Array:
    """MindSpore and torch keep the normalised axes as ones, so that shape is taken too."""
    array, shape = checks.readable(name, value), x.shape[:axis]
    if array.shape != shape + (1,) * (x.ndim - axis):
        checks.shape(name, array.shape, shape)
    return array.astype(np.float32, copy=False).reshape(shape)
