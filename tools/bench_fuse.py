"""Times functions under `fa.fuse` beside the same functions in plain NumPy, numexpr and `jax.jit`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import fastadafactor as fa

from .harness import checked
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


def column_sums(xp: Any, x: Any) -> Any:
    return x.sum(0)


def rms_prop(xp: Any, g: Any, m: Any, v: Any, p: Any) -> Any:
    v = B2 * v + (1 - B2) * g * g
    return p - LR * g / (xp.sqrt(v) + EPS), v


def clipped(xp: Any, x: Any) -> Any:
    return x / 2 if x.max() > 1 else x


class Optimizer:
    def __init__(self) -> None:
        self.b1, self.b2, self.lr, self.eps = B1, B2, LR, EPS

    def update(self, xp: Any, g: Any, m: Any, v: Any, p: Any) -> Any:
        m = self.b1 * m + (1 - self.b1) * g
        v = self.b2 * v + (1 - self.b2) * g * g
        return p - self.lr * m / (xp.sqrt(v) + self.eps), m, v


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Adam": adam,
    "Adam, as a method": Optimizer().update,
    "Adam, in place": adam_in_place,
    "LAMB": lamb,
    "LayerNorm": layer_norm,
    "GELU": gelu,
    "RMSProp, no rule": rms_prop,
    "A branch, no formula": clipped,
}
SUMS = {"Column sums": column_sums}
TOLERANCES = {"float32": 1e-6, "float16": 2e-3, "bfloat16": 1e-2}


def arrays(name: str, shape: list[int], dtype: str = "float32") -> list[Any]:
    g, m, v, p = (np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in range(4))
    if name == "LayerNorm":
        made = [g, m[0], p[0]]
    else:
        made = [g] if name in ("GELU", "A branch, no formula", *SUMS) else [g, m, v * v + 0.01, p]
    return [array.astype(getattr(ml_dtypes, dtype, dtype)) for array in made]


def outcome(arguments: list[Any], result: Any) -> list[Any]:
    """A call's results, or the arguments that it updated."""
    return arguments if result is None else list(result) if isinstance(result, tuple) else [result]


def ours(name: str, shape: list[int], dtype: str = "float32") -> Call:
    function = (FUNCTIONS | SUMS)[name]
    fused, given, theirs = fa.fuse(function), arrays(name, shape, dtype), arrays(name, shape, dtype)
    if name in SUMS:  # NumPy's 16-bit sum is the less exact
        theirs = [array.astype(float) for array in theirs]
    expected = outcome(theirs, function(np, *theirs))
    return checked(partial(fused, np, *given), expected, partial(outcome, given), TOLERANCES[dtype])


def plain(name: str, shape: list[int], dtype: str = "float32") -> Call:
    return partial((FUNCTIONS | SUMS)[name], np, *arrays(name, shape, dtype))


def kernel(name: str, shape: list[int]) -> Call:
    """The function of `fa.ops` that does the same work, or where there is none the plain function."""
    given, betas = arrays(name, shape), (B1, 1 - B1, B2, 1 - B2)
    if name.startswith("Adam"):
        g, m, v, p = given
        function = fa.ops.adam_apply_one_assign if name.endswith("in place") else fa.ops.adam_apply_one
        return partial(function, g, v, m, p, LR, *betas, EPS)
    if name == "LAMB":
        g, m, v, p = given
        return partial(
            fa.ops.lamb_next_mv_with_decay, g * g, v, 1 - B2**STEP, g, m, 1 - B1**STEP, p, *betas, DECAY, EPS
        )
    if name == "LayerNorm":
        return partial(fa.ops.layer_norm, *given, epsilon=EPS)
    return partial(fa.ops.gelu, *given) if name == "GELU" else plain(name, shape)


def with_jax(name: str, shape: list[int]) -> Call:
    import jax

    if name in ("Adam, in place", "A branch, no formula"):
        return None
    compiled = partial(jax.jit(partial(FUNCTIONS[name], jax.numpy)), *map(jax.numpy.asarray, arrays(name, shape)))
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


def overhead(name: str, times: dict[str, float]) -> str:
    return f"{(times['fa.fuse'] - times['Kernel']) * 1e6:.1f} µs"


def label(name: str, shape: list[int], dtype: str = "") -> str:
    return f"{name}, {'x'.join(map(str, shape))} {dtype}" if dtype else name


CONTENDERS = {"fa.fuse": ours, "NumPy": plain}
RATIO = {"Against NumPy": ["NumPy"]}
OTHER_INPUTS = [("Adam", (size,), "float32") for size in (7, 5_000, 10_000, 20_000, 70_000, 140_001, 1_100_003)]
OTHER_INPUTS += [(name, (337, 211), "float32") for name in ("Adam, in place", "LAMB", "LayerNorm", "GELU")]
OTHER_INPUTS += [(name, (337, 211), "float16") for name in ("Adam", "LayerNorm", "GELU", *SUMS)]
OTHER_INPUTS += [(name, shape, "bfloat16") for name in ("GELU", *SUMS) for shape in ((5, 7), (337, 211))]
TABLES = {
    "large": Table(
        CONTENDERS | {"numexpr": with_numexpr, "jax.jit": with_jax}, RATIO, [(name, (4096, 1024)) for name in FUNCTIONS]
    ),
    "small": Table(
        CONTENDERS | {"Kernel": kernel}, {}, [(name, (4, 1024)) for name in FUNCTIONS], columns={"Overhead": overhead}
    ),
    "other": Table(CONTENDERS, RATIO, OTHER_INPUTS),
}

if __name__ == "__main__":
    main(TABLES, label, "benchmarks/fuse.md")
