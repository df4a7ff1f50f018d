"""Times functions under `fa.fuse` beside the same functions in plain NumPy, numexpr and `jax.jit`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fastadafactor as fa

from .tables import Table, main

Call = Callable[[], object] | None
B1, B2, LR, EPS, DECAY, STEP = 0.9, 0.999, 1e-3, 1e-6, 0.01, 10


def adam(xp: Any, g: Any, m: Any, v: Any, p: Any) -> Any:
    m = B1 * m + (1 - B1) * g
    v = B2 * v + (1 - B2) * g * g
    return p - LR * m / (xp.sqrt(v) + EPS), m, v


def adam_in_place(xp: Any, g: Any, m: Any, v: Any, p: Any) -> None:
    m *= B1
    m += (1 - B1) * g
    v *= B2
    v += (1 - B2) * g * g
    p -= LR * m / (xp.sqrt(v) + EPS)


def lamb(xp: Any, g: Any, m: Any, v: Any, p: Any) -> Any:
    m = B1 * m + (1 - B1) * g
    v = B2 * v + (1 - B2) * (g * g)
    m_hat, v_hat, decay = m / (1 - B1**STEP), v / (1 - B2**STEP), DECAY * p
    return m_hat / xp.sqrt(v_hat + EPS) + decay, m, v, m_hat / (xp.sqrt(v_hat) + EPS) + decay


def layer_norm(xp: Any, x: Any, gamma: Any, beta: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + EPS) * gamma + beta


def gelu(xp: Any, x: Any) -> Any:
    return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def sgd(xp: Any, g: Any, m: Any, v: Any, p: Any) -> Any:
    m = B1 * m + g
    return p - LR * m, m


def rms_prop(xp: Any, g: Any, m: Any, v: Any, p: Any) -> Any:
    v = B2 * v + (1 - B2) * g * g
    return p - LR * g / (xp.sqrt(v) + EPS), v


def softplus(xp: Any, x: Any) -> Any:
    return xp.log1p(xp.exp(x))


def chain(xp: Any, x: Any) -> Any:
    for _ in range(50):
        x = 0.5 * x + 1
    return x


# Each function, and the number of NumPy operations in it.
FUNCTIONS = {
    "Adam": (adam, 12),
    "Adam, in place": (adam_in_place, 12),
    "LAMB": (lamb, 18),
    "LayerNorm": (layer_norm, 8),
    "GELU": (gelu, 9),
    "SGD, no rule": (sgd, 4),
    "RMSProp, no rule": (rms_prop, 9),
    "Softplus, no rule": (softplus, 2),
    "Chain, no rule": (chain, 100),
}


def arrays(name: str, shape: list[int]) -> list[Any]:
    g, m, v, p = (np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in range(4))
    if name == "LayerNorm":
        return [g, m[0].copy(), p[0].copy()]
    return [g] if name in ("GELU", "Softplus, no rule", "Chain, no rule") else [g, m, v * v, p]


def ours(name: str, shape: list[int]) -> Call:
    return partial(fa.fuse(FUNCTIONS[name][0]), np, *arrays(name, shape))


def plain(name: str, shape: list[int]) -> Call:
    return partial(FUNCTIONS[name][0], np, *arrays(name, shape))


def with_jax(name: str, shape: list[int]) -> Call:
    import jax

    if name == "Adam, in place":
        return None
    compiled = partial(jax.jit(partial(FUNCTIONS[name][0], jax.numpy)), *map(jax.numpy.asarray, arrays(name, shape)))
    return lambda: jax.block_until_ready(compiled())


def with_numexpr(name: str, shape: list[int]) -> Call:
    """It has one result an expression. Its scalars are float32, or it would compute in float64."""
    import numexpr

    updates = {
        "Adam": ["p - lr * m / (sqrt(v) + eps)"],
        "LAMB": ["m / k1 / sqrt(v / k2 + eps) + decay * p", "m / k1 / (sqrt(v / k2) + eps) + decay * p"],
    }
    if name not in updates:
        return None
    numexpr.set_num_threads(fa.get_num_threads())
    scalars = {"b1": B1, "c1": 1 - B1, "b2": B2, "c2": 1 - B2, "lr": LR, "eps": EPS, "decay": DECAY}
    scalars |= {"k1": 1 - B1**STEP, "k2": 1 - B2**STEP}
    given = {key: np.float32(value) for key, value in scalars.items()}
    given |= zip("gmvp", arrays(name, shape), strict=True)

    def step() -> object:
        m, v = (numexpr.evaluate(text, given) for text in ("b1 * m + c1 * g", "b2 * v + c2 * g * g"))
        return m, v, [numexpr.evaluate(text, given | {"m": m, "v": v}) for text in updates[name]]

    return step


def added_per_operation(name: str, times: dict[str, float]) -> str:
    return f"{(times['fa.fuse'] - times['NumPy']) / FUNCTIONS[name][1] * 1e6:.1f} µs"


CONTENDERS = {"fa.fuse": ours, "NumPy": plain}
TABLES = {
    "large": Table(
        CONTENDERS | {"numexpr": with_numexpr, "jax.jit": with_jax},
        {"Against NumPy": ["NumPy"]},
        [(name, (4096, 1024)) for name in FUNCTIONS],
    ),
    "small": Table(
        CONTENDERS, {}, [(name, (4, 16)) for name in FUNCTIONS], columns={"Added per operation": added_per_operation}
    ),
}

if __name__ == "__main__":
    main(TABLES, lambda name, shape: name, "benchmarks/fuse.md")
