"""The formulas that have a kernel, in the ways that people spell them.

A rule's `prepare` sees the types of a match and returns its kernel, which sees the values. Either may decline, and does
wherever the kernel and NumPy could differ by more than rounding. NumPy then runs the formula as it was written.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import _native, ops
from .._checks import STORAGE, Array
from .ir import Graph, require
from .matcher import Match, Pattern, constant, either, named, symbols
from .operations import REDUCTIONS

Kernel = Callable[..., tuple[Any, ...]]

# Below this, no order of the same operations overflows float32.
MODERATE = 1e30


class Rule(NamedTuple):
    name: str
    roots: tuple[Pattern, ...]
    results: str  # the names of the nodes that the kernel computes, in its order
    prepare: Callable[[Graph, Match], Kernel]
    least: int = 4096  # elements from which the kernel saves more time than a plan costs


def require_dtype(graph: Graph, match: Match, *allowed: str) -> None:
    nodes = [*match.covered, *(index for index in match.symbols.values() if graph.type(index).shape)]
    found = sorted({graph.type(index).dtype.name for index in nodes})
    require(len(found) == 1 and found[0] in allowed, f"it computes in {' and '.join(found)}")


def square(x: Any) -> Any:
    return either(x * x, x**2, np.square(x))


def sqrt(x: Any) -> Any:
    return either(np.sqrt(x), x**0.5)


def rsqrt(x: Any) -> Any:
    return either(1 / sqrt(x), x**-0.5, np.reciprocal(sqrt(x)), sqrt(x) ** -1, sqrt(either(1 / x, np.reciprocal(x))))


def over_sqrt(a: Any, b: Any) -> Any:
    return either(a / sqrt(b), a * rsqrt(b))


g, g2, m, v, p, x, gamma, beta = symbols("array", "g g2 m v p x gamma beta")
b1, c1, b2, c2, bias1, bias2, lr, decay, eps, count = symbols("scalar", "b1 c1 b2 c2 bias1 bias2 lr decay eps count")
new_m = named("m", b1 * m + c1 * g)


def lamb() -> tuple[Pattern, Pattern]:
    m_hat, v_hat = new_m / bias1, named("v", b2 * v + either(c2 * g2, c2 * g * g)) / bias2
    update = m_hat / (sqrt(v_hat) + eps) + decay * p
    return named("update", update), named("update_rsqrt", over_sqrt(m_hat, v_hat + eps) + decay * p)


def adam(*, decays: bool, corrects_bias: bool) -> Pattern:
    new_v = named("v", b2 * v + either(c2 * square(g), c2 * g * g))
    m_hat, v_hat = (new_m / bias1, new_v / bias2) if corrects_bias else (new_m, new_v)
    denominator = sqrt(v_hat) + eps
    step = either(lr * (m_hat / denominator), lr * m_hat / denominator, lr / denominator * m_hat)
    return named("p", p - (lr * (m_hat / denominator + decay * p) if decays else step))


def prepare_optimizer(name: str, graph: Graph, match: Match) -> Kernel:
    require_dtype(graph, match, "float32")
    shapes = {graph.type(index).shape for index in match.symbols.values()} - {()}
    require(len(shapes) == 1, f"it broadcasts the shapes {sorted(shapes)}")

    def kernel(**given: Any) -> Any:
        require(given["eps"] >= 1 / MODERATE, "its epsilon is 0 or less")  # where NumPy has NaN, the kernels have 0
        if "bias1" in given:
            require(1e-6 <= given["bias1"] <= 1 >= given["bias2"] >= 1e-6, "a bias correction is outside [1e-6, 1]")
        results = getattr(_native.checked_rules, name)(given, _native.cpu.thread_count())
        require(results, "its values are huge or not finite")
        return results

    return kernel


def layer_norm() -> Pattern:
    def mean(values: Any) -> Any:
        return either(values.reduced("mean"), values.reduced("sum") / count)

    centred = x - named("mean", mean(x))
    spread = named("var", either(x.reduced("var"), mean(square(centred)), centred.reduced("var"))) + eps
    normalized = over_sqrt(centred, spread)
    scaled = either(normalized * gamma, over_sqrt(gamma * centred, spread), centred * over_sqrt(gamma, spread))
    return named("y", either(scaled + beta, scaled, normalized))


def prepare_layer_norm(graph: Graph, match: Match) -> Kernel:
    require_dtype(graph, match, "float32", "float16")
    shape = graph.type(match.symbols["x"]).shape
    covered = [graph.nodes[index].op for index in match.covered]
    require(not any(op.options.get("ddof") for op in covered), "its variance has a ddof")
    reductions = {(op.options["axis"], op.options["keepdims"]) for op in covered if op.name in REDUCTIONS}
    axes = min(reductions)[0]
    axis = len(shape) - len(axes)
    alike = all(each == axes and (keepdims or axis == 0) for each, keepdims in reductions)
    require(alike and axes[:1] == (axis,), "its statistics are not all over the last axes, with keepdims")
    shapes = {graph.type(match.symbols[name]).shape for name in ("gamma", "beta") if name in match.symbols}
    given = shapes.pop() if shapes else shape[axis:]
    first = next((index for index, size in enumerate(given) if size > 1), len(given) - 1)
    fits = not shapes and len(given) <= len(shape) and given[first:] == shape[first - len(given) :]
    require(fits, "its scale and shift do not both have the shape of the last axes")
    dtype, width = graph.type(match.symbols["x"]).dtype, math.prod(shape[axis:])
    least_epsilon, bound = 16 * float(np.finfo(dtype).smallest_subnormal), 0.9 * float(np.finfo(dtype).max) / width
    parameter_shape = given[first:]
    mean_shape, var_shape = (graph.type(match.names[name]).shape for name in ("mean", "var"))

    def kernel(x: Array, eps: float, count: float = width, **affine: Array) -> tuple[Array, Array, Array]:
        require(count == width, "it divides a sum by another number than its length")
        require(least_epsilon <= eps < bound, "its epsilon does not suit its dtype")
        scale = affine["gamma"].reshape(parameter_shape) if "gamma" in affine else np.ones(parameter_shape, dtype)
        shift = affine["beta"].reshape(parameter_shape) if "beta" in affine else np.zeros(parameter_shape, dtype)
        y, mean, var = ops.layer_norm(x, scale, shift, axis, -len(parameter_shape), eps, return_stats=True)
        require(np.maximum(var, abs(mean)).max() < bound, "its sums are not finite in its dtype")
        return y, +mean.astype(dtype).reshape(mean_shape), +var.astype(dtype).reshape(var_shape)  # no views

    return kernel


def gelu() -> Pattern:
    c, k, ck = (constant(value, 1e-6) for value in (math.sqrt(2 / math.pi), 0.044715, 0.0356774081))
    quadratic = named("polynomial", either(k * square(x), k * x * x))

    def cubic(w: Any) -> Any:
        return named("polynomial", either(w * x**3, w * (square(x) * x), w * square(x) * x, w * x * x * x))

    inner = either(c * (x + cubic(k)), c * x * (1 + quadratic), c * (x * (1 + quadratic)), c * x + cubic(ck))
    gate = 1 + np.tanh(inner)
    doubled = named("doubled", x * gate)
    y = either(0.5 * x * gate, x / 2 * gate, x * (0.5 * gate), x * (gate / 2), 0.5 * doubled, doubled / 2)
    return named("y", y)


def prepare_gelu(graph: Graph, match: Match) -> Kernel:
    """A constant from `np.sqrt` makes the result float64, but no more exact than the polynomial before it."""
    source = graph.type(match.symbols["x"]).dtype
    inside, result = (graph.type(match.names[name]).dtype for name in ("polynomial", "y"))
    require(source.name in STORAGE and inside.name in STORAGE, f"it computes in {inside}, from {source}")
    require("doubled" not in match.names or result != np.float16, "twice its result may overflow float16")
    working = source if result == source else np.float32

    def kernel(x: Array) -> tuple[Array]:
        require(abs(ops.reduce_sum(x, None, False, np.float64)) < MODERATE, "its values are huge or not finite")
        return (ops.gelu(x.astype(working, copy=False)).astype(result, copy=False),)

    return kernel


prepare_adam = partial(prepare_optimizer, "adam")
# Earlier rules take precedence.
RULES = [
    Rule("LambNextMVWithDecay", lamb(), "update_rsqrt m v update", partial(prepare_optimizer, "lamb"), 2048),
    Rule("AdamApplyOneWithDecay", (adam(decays=True, corrects_bias=False),), "v m p", prepare_adam),
    Rule("AdamApplyOne", (adam(decays=False, corrects_bias=False),), "v m p", prepare_adam),
    Rule("BiasCorrectedAdamWithDecay", (adam(decays=True, corrects_bias=True),), "v m p", prepare_adam),
    Rule("BiasCorrectedAdam", (adam(decays=False, corrects_bias=True),), "v m p", prepare_adam),
    Rule("LayerNorm", (layer_norm(),), "y mean var", prepare_layer_norm, 0),
    Rule("Gelu", (gelu(),), "y", prepare_gelu, 64),
]
