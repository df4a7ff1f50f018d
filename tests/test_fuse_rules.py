"""Each rule fires on the usual spellings, and leaves near misses to NumPy."""

import itertools
import math
import random

import numpy as np
import pytest

import fastadafactor as fa

from .formulas import adam, adam_in_place, assert_alike, check, gelu, lamb, layer, layer_norm, state
from .support import assert_same_bits, assert_same_for_any_thread_count, bfloat16, normal

pytestmark = pytest.mark.usefixtures("always_fused")

LAMB, RAISED = "LambNextMVWithDecay", "RaiseReductionPrecision"
C = math.sqrt(2 / math.pi)


def formula(parameters, text):
    return eval(f"lambda {parameters}: ({text})", {"np": np, "C": C})


def commuted_lamb(swaps, rsqrt="1 / np.sqrt(x)"):
    """`swaps` says, for each sum and product in turn, whether to exchange its operands."""

    def update(g2, g, m, v, p):
        order = iter(swaps)

        def add(a, b):
            return b + a if next(order) else a + b

        def mul(a, b):
            return b * a if next(order) else a * b

        v, m = add(mul(v, 0.99), mul(g2, 0.01)), add(mul(m, 0.9), mul(g, 0.1))
        m_hat, v_hat, decay = m / 0.3, v / 0.2, mul(0.1, p)
        second = add(decay, m_hat / add(np.sqrt(v_hat), 0.01))
        return add(decay, mul(inverse_root(add(0.01, v_hat)), m_hat)), m, v, second

    inverse_root = formula("x", rsqrt)
    return update


def lamb_arguments():
    return abs(normal((5, 7), seed=9)), *state()


UPSTREAM_ORDERS = ["000000000000", "110110010000", "010000100100", "110110001111"]


@pytest.mark.parametrize("swaps", [*UPSTREAM_ORDERS, *(f"{n:012b}" for n in random.Random(0).sample(range(4096), 40))])
def test_lamb_in_any_operand_order(swaps):
    assert check(commuted_lamb([bit == "1" for bit in swaps]), lamb_arguments) == LAMB


@pytest.mark.parametrize(
    "rsqrt", ["x ** -0.5", "np.power(x, -0.5)", "np.reciprocal(np.sqrt(x))", "1.0 / x ** 0.5", "np.sqrt(1 / x)"]
)
def test_lamb_with_each_rsqrt(rsqrt):
    assert check(commuted_lamb([False] * 12, rsqrt), lamb_arguments) == LAMB


def lamb_returning(results):
    body = formula("g, m, v, p, mh, vh", results)

    def update(g, m, v, p):
        m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
        return body(g, m, v, p, m / 0.3, v / 0.2)

    return update


FIRST, SECOND = "mh / np.sqrt(vh + 0.01) + 0.1 * p", "mh / (np.sqrt(vh) + 0.01) + 0.1 * p"


@pytest.mark.parametrize("extra", ["mh", "vh", "np.sqrt(vh)", "m * 2", "(vh * mh).sum()", "0.1 * p"])
def test_lamb_computes_intermediates_that_are_used_elsewhere(extra):
    assert check(lamb_returning(f"{FIRST}, {SECOND}, {extra}"), state) == LAMB
    assert check(lamb_returning(f"{extra}, {SECOND}, {FIRST}"), state) == LAMB


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.01", "0.02"),
        ("0.1 * p", "0.2 * p"),
        ("* p", "* g"),
        ("mh", "m / 0.4"),
        ("vh", "v / 0.4"),
        ("mh", "g"),
        (") +", ") -"),
    ],
)
def test_lamb_declines_results_that_do_not_share_their_inputs(old, new):
    assert check(lamb_returning(f"{FIRST.replace(old, new)}, {SECOND}"), state) == "none"


def test_lamb_needs_both_results():
    assert check(lamb_returning(SECOND), state) == "none"


def test_an_operand_may_depend_on_a_result():
    assert check(lamb_returning(f"{FIRST}, {SECOND}".replace("* p", "* (p + m)")), state) == LAMB
    check(lamb_returning(f"{FIRST}, {SECOND}".replace("* p", "* m")), state)


ADAM = "(m := 0.9 * m + 0.1 * g), (v := 0.99 * v + 0.01 * {}), p - {}"
STEPS = {
    "0.1 * m / (np.sqrt(v) + 0.01)": "AdamApplyOne",
    "m / (0.01 + v ** 0.5) * 0.1": "AdamApplyOne",
    "0.1 / (np.sqrt(v) + 0.01) * m": "AdamApplyOne",
    "0.1 * (m / (np.sqrt(v) + 0.01) + 0.2 * p)": "AdamApplyOneWithDecay",
    "0.1 * (m / 0.3) / (np.sqrt(v / 0.02) + 0.5)": "BiasCorrectedAdam",
    "0.1 * (p * 0.2 + m / 0.3 / (np.sqrt(v / 0.02) + 0.5))": "BiasCorrectedAdamWithDecay",
    "0.1 * m / np.sqrt(v + 0.01)": "none",
    "0.1 * m / (v ** 0.4 + 0.01)": "none",
    "0.1 * m / (np.sqrt(v) - 0.01)": "none",
    "0.1 * (m / (np.sqrt(v) + 0.01) + 0.2 * g)": "none",
    "0.1 * (np.sqrt(v) + 0.01) / m": "none",
    "np.float64(0.1) * m / (np.sqrt(v) + 0.01) * 2": "none",
}


@pytest.mark.parametrize("square", ["g * g", "(g * g)", "g ** 2", "np.square(g)", "np.power(g, 2.0)"])
@pytest.mark.parametrize(("step", "rule"), STEPS.items())
def test_adam(square, step, rule):
    assert check(formula("g, m, v, p", ADAM.format(square, step)), state) == rule


@pytest.mark.parametrize("square", ["g ** 4", "abs(g)", "p * p", "abs(g * p)"])
def test_adam_needs_the_square_of_its_gradient(square):
    assert check(formula("g, m, v, p", ADAM.format(square, next(iter(STEPS)))), state) == "none"


@pytest.mark.parametrize("shape", [(1,), (5, 7), (300, 301)])
def test_each_rule_on_each_instruction_set(isa, shape):
    assert check(adam, lambda: state(shape)) == check(adam_in_place, lambda: state(shape)) == "AdamApplyOne"
    assert check(lamb, lambda: state(shape)) == LAMB
    assert check(layer_norm, lambda: layer(shape)) == "LayerNorm"
    assert check(gelu, lambda: layer(shape)[:1]) == "Gelu"


def test_the_kernel_is_what_runs(monkeypatch):
    calls = []
    kernel = fa._native.checked_rules.adam
    monkeypatch.setattr(fa._native.checked_rules, "adam", lambda *args: calls.append(kernel(*args)) or calls[-1])
    assert fa.fuse(adam)(*state())[0] is calls[0][2]


@pytest.mark.parametrize("function", [adam, lamb])
def test_large_results_are_ordinary_arrays(function):
    arguments = state(1_100_003)
    assert_same_for_any_thread_count(lambda: fa.fuse(function)(*arguments))
    result = fa.fuse(function)(*arguments)
    assert_alike(result, expected := function(*arguments))
    result[1].resize(2_000_000, refcheck=False)  # only an array that owns its memory can grow
    assert_alike(result[1][:1_100_003], expected[1])


@pytest.mark.parametrize("position", [0, 1023, 1024, 70_000, -1])
@pytest.mark.parametrize("function", [adam, lamb])
def test_an_overflow_is_seen_wherever_it_lies(isa, function, position):
    g, m, v, p = state(140_001)
    g[position] = 1e30
    with pytest.raises(RuntimeWarning, match="overflow"):
        fa.fuse(function)(g, m, v, p)


@pytest.mark.parametrize(("function", "rule"), [(adam, "AdamApplyOne"), (adam_in_place, "AdamApplyOne"), (lamb, LAMB)])
@pytest.mark.parametrize("key", [np.s_[:, :64], np.s_[::-1, ::2]])
def test_strided_operands(function, rule, key):
    assert check(function, lambda: [array[key] for array in state((2, 128))]) == rule


@pytest.mark.parametrize("function", [adam, lamb])
@pytest.mark.parametrize(
    ("shape", "key"),
    [
        (5001, np.s_[::-2]),
        ((613, 778), np.s_[:, :389]),
        ((3, 5000), np.s_[::2, 7:]),
        ((3000, 4), np.s_[:, 1:3]),
        ((3000, 4), np.s_[:, :1]),
        ((9, 8, 7, 40), np.s_[::-1, 1::2, None, 2:, ::3]),
    ],
)
def test_strided_operands_across_pieces(isa, function, shape, key):
    assert check(function, lambda: [array[key] for array in state(shape)]) != "none"
    g, *rest = (array[key] for array in state(shape))
    assert check(function, lambda: [g, *map(np.copy, rest)]) != "none"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_statistics_of_a_layer_norm_own_their_memory(dtype):
    function = formula("x", f"{NORMALIZED}, {MEAN}, {VAR}")
    assert check(function, lambda: layer(dtype=dtype)[:1]) == "LayerNorm"
    assert all(result.flags.owndata for result in fa.fuse(function)(layer(dtype=dtype)[0]))


MEAN, VAR = "x.mean(-1, keepdims=True)", "x.var(-1, keepdims=True)"
NORMALIZED = f"(x - {MEAN}) / np.sqrt({VAR} + 1e-3)"


@pytest.mark.parametrize(
    "text",
    [
        NORMALIZED,
        f"{NORMALIZED} * gamma",
        f"gamma * {NORMALIZED} + beta",
        f"beta + gamma * ({NORMALIZED})",
        f"(x - {MEAN}) * ({VAR} + 1e-3) ** -0.5 * gamma + beta",
        f"(x - {MEAN}) * (gamma / np.sqrt({VAR} + 1e-3)) + beta",
        f"(d := x - {MEAN}) / np.sqrt((d * d).mean(axis=1, keepdims=True) + 1e-3) * gamma + beta",
        f"(d := x - {MEAN}) / np.sqrt(np.mean(d ** 2, -1, keepdims=True) + 1e-3) * gamma + beta, d",
        "(d := x - x.sum(1, keepdims=True) / 7) / np.sqrt(np.square(d).sum(1, keepdims=True) / 7 + 1e-3)",
        "(x - x.mean()) / np.sqrt(np.var(x, keepdims=True) + 1e-3) * gamma + beta",
        f"{NORMALIZED} * gamma + beta, {MEAN}, {VAR}, {NORMALIZED}",
        f"{NORMALIZED} * gamma + x",
        f"{NORMALIZED} * 2 + 1",
        f"{NORMALIZED} * {MEAN} + beta",
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_layer_norm(text, dtype):
    assert "LayerNorm" in check(formula("x, gamma, beta", text), lambda: layer(dtype=dtype))


@pytest.mark.parametrize(
    "text",
    [
        f"(x - {MEAN}) / (np.sqrt({VAR}) + 0.1)",
        f"(x - {MEAN}) / np.sqrt(x.var(-1, keepdims=True, ddof=1) + 0.1)",
        f"(x - {MEAN}) / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1)",
        f"(x - {MEAN}) / np.sqrt(x.var(0, keepdims=True) + 0.1)",
        f"(x - {MEAN}) / np.sqrt(x.var() + 0.1)",
        f"(x - {MEAN}) / np.sqrt((x + 1).var(-1, keepdims=True) + 0.1)",
        f"({MEAN} - x) / np.sqrt({VAR} + 0.1)",
        f"(x - x.sum(-1, keepdims=True) / 6) / np.sqrt({VAR} + 0.1)",
        "(x - x.mean(-1)) / np.sqrt(x.var(-1) + 0.1)",
        "(x - x.mean(0, keepdims=True)) / np.sqrt(x.var(0, keepdims=True) + 0.1)",
    ],
)
def test_near_misses_of_layer_norm(text):
    assert check(formula("x", text), lambda: [normal((7, 7))]) == "none"


@pytest.mark.parametrize(
    "shapes", list(itertools.product([(1,), (7,), (1, 7), (5, 1), (5, 7), (3, 1, 7)], repeat=2)), ids=str
)
def test_layer_norm_with_any_broadcast_scale_and_shift(shapes):
    assert check(layer_norm, lambda: (normal((5, 7)), *map(normal, shapes))) == "LayerNorm"


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("0.5 * x * (1.0 + np.tanh(C * (x + 0.044715 * x * x * x)))", "Gelu"),
        ("0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * np.power(x, 3))))", "Gelu"),
        ("x * 0.5 * (np.tanh(0.7978845608 * x * (1 + 0.044715 * x * x)) + 1)", "Gelu"),
        ("x * (0.5 * (1 + np.tanh(np.float32(C) * (x + 0.044715 * (x * x * x)))))", "Gelu"),
        ("x * (1 + np.tanh(C * (x + 0.044715 * x ** 3))) / 2", "Gelu"),
        ("0.5 * x * (1 + np.tanh(0.8 * (x + 0.044715 * x ** 3)))", "none"),
        ("0.5 * x * (1 + np.tanh(C * (x + 0.045 * x ** 3)))", "none"),
        ("0.5 * x * (1 + np.tanh(C * (x + 0.044715 * x ** 2)))", "none"),
        ("0.5 * x * (1 - np.tanh(C * (x + 0.044715 * x ** 3)))", "none"),
        ("0.5 * y * (1 + np.tanh(C * (x + 0.044715 * x ** 3)))", "none"),
        ("0.4 * x * (1 + np.tanh(C * (x + 0.044715 * x ** 3)))", "none"),
    ],
)
def test_gelu(text, rule):
    assert check(formula("x, y", text), lambda: state()[:2]) == rule


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_gelu_on_16_bits(dtype):
    if gelu(normal(1, dtype)).dtype != dtype:
        pytest.skip("NumPy 1 computes this in float32")
    assert check(gelu, lambda: [normal(50, dtype)]) == "Gelu"


def test_several_rules_in_one_function():
    def block(x, gamma, beta, w):
        return x + gelu(layer_norm(x, gamma, beta) @ w) @ w.T

    assert check(block, lambda: (*layer(), normal((7, 9)))) == "LayerNorm, Gelu"


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize(
    "text", ["x.sum(0)", "np.sum(x, axis=-2)", "np.add.reduce(x)", "x.mean(0) * 3072", "x.T.sum(1)", "(x * x).sum(0)"]
)
def test_16_bit_sums_accumulate_wide(text, dtype):
    function, x = formula("x", text), np.ones((3072, 4), dtype)
    assert_same_bits(fa.fuse(function)(x), np.full(4, 3072, function(x).dtype))
    assert f"Rules: {RAISED}" in fa.fuse(function).explain(x)


@pytest.mark.parametrize("cast", ["s.astype(np.float32)", "np.float32(s)", "np.asarray(s, dtype='float32')[()]"])
@pytest.mark.parametrize("axis", [0, None])
def test_a_cast_takes_the_wide_sum_and_other_users_get_it_cast_back(cast, axis):
    x = np.ones((3001, 1), np.float16)
    narrow, wide, after = fa.fuse(formula("x", f"((s := x.sum({axis})), {cast}, s - 1000)"))(x)
    assert (narrow, wide, after) == (3000, 3001, 2000)
    assert (narrow.dtype, wide.dtype, after.dtype) == (np.float16, np.float32, (x.sum(axis) - 1000).dtype)
    assert type(narrow) is type(x.sum(axis))


@pytest.mark.parametrize("text", ["x.astype('f4').sum(0)", "x.sum(0, dtype=float)", "x.max(0)", "x.sum(0, initial=1)"])
def test_other_reductions_are_left_alone(text):
    assert check(formula("x", text), lambda: [normal((9, 4), np.float16)]) == "none"


@pytest.mark.parametrize("function", [adam, lamb])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda arrays: [array.astype(float) for array in arrays], "float64"),
        (lambda arrays: [array.astype(np.float16) for array in arrays], "float16"),
        (lambda arrays: [*arrays[:3], arrays[3].astype(int)], "int64"),
        (lambda arrays: [arrays[0][0], *arrays[1:]], "broadcasts"),
        (lambda arrays: [array.T for array in arrays], "transposed"),
    ],
)
def test_inputs_that_the_kernels_refuse_run_on_numpy(function, change, reason):
    assert check(function, lambda: change(state())) == "none"
    explanation = fa.fuse(function).explain(*change(state()))
    assert reason in explanation.partition("Note")[2]
    assert "Adam" not in explanation and "Lamb" not in explanation


EXTREMES = [0, -0.5, 1e-42, 1e-22, 1e4, 1e20, -1e30, 3e38, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("value", EXTREMES)
@pytest.mark.parametrize(("function", "make"), [(adam, state), (lamb, state), (layer_norm, layer), (gelu, layer)])
def test_extreme_elements_give_what_numpy_gives(function, make, value):
    for position in range(len(arguments := make()[: 1 if function is gelu else None])):
        spoiled = [array.copy() for array in arguments]
        spoiled[position].flat[3] = value
        with np.errstate(all="ignore"):
            assert_alike(fa.fuse(function)(*spoiled), function(*spoiled))


@pytest.mark.parametrize(
    "keywords", [{"eps": 0}, {"eps": 1e-60}, {"eps": -1.0}, {"b1": np.nan}, {"b2": np.inf}, {"b1": 1.0}, {"b1": True}]
)
@pytest.mark.parametrize("function", [adam, lamb])
def test_extreme_scalars_give_what_numpy_gives(function, keywords):
    with np.errstate(all="ignore"):
        check(function, lambda: [np.zeros(5, np.float32) for _ in range(4)], **keywords)
        check(function, state, **keywords)


@pytest.mark.parametrize(("row", "eps"), [([0, 0], 1e-12), ([600, -600], 1e-5), ([0, 0], 0), ([6e4, 6e4], 1e-5)])
def test_a_float16_layer_norm_that_numpy_spoils_stays_as_numpy_has_it(row, eps):
    with np.errstate(all="ignore"):
        assert "LayerNorm" not in check(layer_norm, lambda: (np.float16([row]), *layer((2,), np.float16)[1:]), eps=eps)
