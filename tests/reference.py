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


def lion_update(param, grad, state, *, lr, betas=(0.9, 0.99), weight_decay=0.0):
    """Algorithm 2 of Chen et al. 2023."""
    momentum = state.get("exp_avg", 0.0)
    state["exp_avg"] = betas[1] * momentum + (1 - betas[1]) * grad
    return lr * (np.sign(betas[0] * momentum + (1 - betas[0]) * grad) + weight_decay * param)


def adam_update(param, grad, state, *, lr, step, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, trust_ratio=False):
    """AdamW's, or with the trust ratio LAMB's."""
    first = state["exp_avg"] = betas[0] * state.get("exp_avg", 0.0) + (1 - betas[0]) * grad
    second = state["exp_avg_sq"] = betas[1] * state.get("exp_avg_sq", 0.0) + (1 - betas[1]) * grad**2
    update = first / (1 - betas[0] ** step) / (np.sqrt(second / (1 - betas[1] ** step)) + eps) + weight_decay * param
    norms = rms(param), rms(update)
    return lr * update * (norms[0] / norms[1] if trust_ratio and all(norms) else 1)


def sgd_update(param, grad, state, *, lr, momentum):
    state["momentum_buffer"] = momentum * state.get("momentum_buffer", 0.0) + grad
    return lr * state["momentum_buffer"]


# Each class's options, and its update from the weights, the gradient, the state and the step.
LR = 0.1
UPDATES = {
    "Adafactor": (
        {"clip_threshold": 0.5, "weight_decay": 0.1, "eps": (1e-6, 1e-3)},
        lambda *given, step: adafactor_update(
            *given, lr=LR, beta2=1 - step**-0.8, clip=0.5, weight_decay=0.1, eps=(1e-6, 1e-3), scale_parameter=True
        ),
    ),
    "AdamW": ({"eps": 1e-3}, lambda *given, step: adam_update(*given, lr=LR, step=step, eps=1e-3, weight_decay=1e-2)),
    "Lamb": (
        {"eps": 1e-3, "weight_decay": 0.1},
        lambda *given, step: adam_update(*given, lr=LR, step=step, eps=1e-3, weight_decay=0.1, trust_ratio=True),
    ),
    # With round betas, some blends of 16-bit gradients are exactly 0, and their sign is that of a rounding error.
    "Lion": (
        {"weight_decay": 0.1, "betas": (0.8731, 0.9873)},
        lambda *given, step: lion_update(*given, lr=LR, weight_decay=0.1, betas=(0.8731, 0.9873)),
    ),
    "SGD": ({"momentum": 0.9}, lambda *given, step: sgd_update(*given, lr=LR, momentum=0.9)),
}


class Follower:
    """Checks each step of an optimizer that has `UPDATES[name]`'s options, from the weights that it really had."""

    def __init__(self, name, max_grad_norm=None):
        self.update, self.limit, self.step, self.states = UPDATES[name][1], max_grad_norm or np.inf, 0, {}

    def check(self, befores, grads, afters, spacing):
        """Float64 arrays. `spacing` is the epsilon of the weights' dtype, within which each may have been rounded."""
        self.step += 1
        self.norm = np.sqrt(sum(np.sum(grad**2) for grad in grads))
        for index, (before, grad, after) in enumerate(zip(befores, grads, afters, strict=True)):
            clipped = grad * min(1, self.limit / self.norm)
            update = self.update(before, clipped, self.states.setdefault(index, {}), step=self.step)
            allowed = spacing * np.maximum(abs(before - update), 2.0**-14) + 2e-5 * np.maximum(abs(update), rms(update))
            assert (abs(before - update - after) <= allowed).all(), (index, before.shape)
            if before.size > 10_000:  # the rounding has no bias
                error, noise = before - update - after, spacing * rms(before) / np.sqrt(before.size)
                assert abs(np.mean(error * np.sign(update))) <= 2 * noise + 2e-5 * rms(update)
