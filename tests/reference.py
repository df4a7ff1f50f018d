"""The optimizers' formulas in float64, written for clarity."""

import numpy as np

FLOOR = 1e-30


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


def adafactor_update(
    param, grad, state, *, lr, beta2, eps=(1e-30, 1e-3), clip=1.0, beta1=None, weight_decay=0.0, scale_parameter=False
):
    """What to subtract from `param`. Replaces the entries of `state`, which may start empty."""
    param, grad = np.asarray(param, np.float64), np.asarray(grad, np.float64)
    squares = grad**2 + eps[0]

    def average(key, sample, keep, floor=-np.inf):
        state[key] = np.maximum(keep * np.asarray(state.get(key, 0), np.float64) + (1 - keep) * sample, floor)
        return state[key]

    if grad.ndim >= 2:
        row = average("exp_avg_sq_row", squares.mean(-1), beta2)
        column = average("exp_avg_sq_col", squares.mean(-2), beta2, FLOOR)
        row_factor = np.sqrt(row / np.maximum(row.mean(-1, keepdims=True), FLOOR))
        update = grad / np.maximum(row_factor[..., None] * np.sqrt(column)[..., None, :], FLOOR)
    else:
        update = grad / np.sqrt(average("exp_avg_sq", squares, beta2, FLOOR))
    if scale_parameter:
        lr *= max(eps[1], rms(param))
    update *= lr / max(rms(update) / clip, 1)
    if beta1 is not None:
        update = average("exp_avg", update, beta1)
    return update + weight_decay * lr * param


def relative_error(got, expected):
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm((got - expected).ravel()) / max(np.linalg.norm(expected.ravel()), 1e-300)


def step_error(before, after, update):
    """The norm of a step's error, over the norm of the right update."""
    return relative_error(np.asarray(before, np.float64) - np.asarray(after, np.float64), update)
