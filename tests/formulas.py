"""The formulas that `fa.fuse` knows, as a user would write them, and how its tests compare fused with plain."""

import math

import numpy as np

import fastadafactor as fa

from .support import normal

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5, "float64": 1e-6}


def state(shape=(5, 7), dtype=np.float32):
    """g, m, v and p."""
    g, m, v, p = (normal(shape, dtype, seed) for seed in range(4))
    return g, m, v * v + dtype(0.1), p


def layer(shape=(5, 7), dtype=np.float32):
    return normal(shape, dtype), normal(shape[-1], dtype, 1), normal(shape[-1], dtype, 2)


def adam(g, m, v, p, lr=0.1, b1=0.9, b2=0.99, eps=1e-8):
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g * g
    return p - lr * m / (np.sqrt(v) + eps), m, v


def adam_in_place(g, m, v, p, lr=0.1, b1=0.9, b2=0.99, eps=1e-8):
    m *= b1
    m += (1 - b1) * g
    v[...] = b2 * v + (1 - b2) * g**2
    p -= lr * m / (np.sqrt(v) + eps)


def lamb(g, m, v, p, t=3, b1=0.9, b2=0.99, decay=0.1, eps=0.01):
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * (g * g)
    m_hat, v_hat = m / (1 - b1**t), v / (1 - b2**t)
    return m_hat / np.sqrt(v_hat + eps) + decay * p, m, v, m_hat / (np.sqrt(v_hat) + eps) + decay * p


def layer_norm(x, gamma, beta, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * gamma + beta


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def with_a_rule(function):
    """Only a function to which a rule applies runs as a graph, so this adds a 16-bit sum that the caller never sees."""
    halves = np.ones(3, np.float16)

    def outer(*args, **kwargs):
        halves.sum()
        return function(*args, **kwargs)

    return outer


def assert_alike(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_alike(list(got.values()), list(expected.values()))
    elif isinstance(expected, (tuple, list)):
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert (got.flags.c_contiguous, got.flags.writeable) == (expected.flags.c_contiguous, expected.flags.writeable)
        if tolerance := TOLERANCES.get(got.dtype.name):
            np.testing.assert_allclose(np.asarray(got, float), np.asarray(expected, float), tolerance, tolerance)
        else:
            np.testing.assert_array_equal(got, expected)
    else:
        assert got == expected


def check(function, make_arguments, **keywords):
    """Compares results and arguments after a fused and a plain call. Returns the rules that fired."""
    fused = fa.fuse(function)
    for _ in range(2):
        ours, theirs = make_arguments(), make_arguments()
        assert_alike(fused(*ours, **keywords), function(*theirs, **keywords))
        assert_alike(ours, theirs)
    return rules_in(fused.explain(*make_arguments(), **keywords))


def rules_in(explanation):
    return explanation.partition("Rules: ")[2].splitlines()[0]
