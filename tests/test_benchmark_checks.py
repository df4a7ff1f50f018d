"""The benchmarks refuse to time a wrong result."""

import numpy as np
import pytest

from .primitive_table import BY_NAME
from .support import bfloat16

harness = pytest.importorskip("tools.harness")
bench_primitives = pytest.importorskip("tools.bench_primitives")


def doubling(factor):
    x = np.arange(4, dtype=np.float32)
    return harness.checked(lambda: x * factor, x + x)


def test_a_wrong_contender_ends_the_run():
    timings = harness.compare({"ours": doubling}, [[2], [2.001]], seconds=0.001)
    assert next(timings).keys() == {"ours"}
    with pytest.raises(RuntimeError, match=r"doubling failed to prepare \[2.001\]"):
        next(timings)


@pytest.mark.parametrize("wrong", [[1, np.nan], [1, np.inf], [1, 2.05], [[1, 2]]])
def test_only_rounding_is_forgiven(wrong):
    harness.checked(lambda: [np.array([1, 2.01], bfloat16)], [np.array([1, 2.01])])
    with pytest.raises(AssertionError, match="result 0"):
        harness.checked(lambda: [np.array(wrong, bfloat16)], [np.array([1, 2.01])])


@pytest.mark.parametrize("name", ["Adam", "SparseApplyAdagrad"])
def test_a_primitive_that_does_not_step_is_noticed(name, monkeypatch):
    bench_primitives.ours(name, [600, 8], "bfloat16")
    case = BY_NAME[name]
    monkeypatch.setattr(bench_primitives, "bound", lambda _, values: lambda: [values[each] for each in case.results])
    with pytest.raises(AssertionError, match="is wrong"):
        bench_primitives.ours(name, [600, 8], "bfloat16")
