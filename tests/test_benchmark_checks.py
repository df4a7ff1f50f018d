"""The benchmarks refuse to time a wrong result."""

import numpy as np
import pytest

from .primitive_table import BY_NAME
from .support import bfloat16

harness = pytest.importorskip("tools.harness")
bench_primitives = pytest.importorskip("tools.bench_primitives")
our_steps = pytest.importorskip("tools.our_steps")
simulated = pytest.importorskip("tools.simulated_threads")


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


@pytest.mark.parametrize("kind", ["Adafactor", "AdamW", "Adam", "Lamb", "Lion", "SGD"])
def test_an_optimizer_that_steps_otherwise_is_noticed(kind):
    our_steps.in_numpy(kind, "40x50", "float32")
    with pytest.raises(AssertionError, match="is wrong"):
        our_steps.in_numpy(kind, "40x50", "float32", weight_decay=0.5)


def test_the_replay_divides_shared_work_and_no_other():
    def job(start, bites):
        passes = [simulated.PASS_STARTS, *[simulated.BITE_ENDS] * bites] if bites else []
        return [*start, *passes, simulated.JOB_ENDS]

    def milliseconds(threads, kinds):
        events = np.column_stack([kinds, np.arange(len(kinds)) * 1e-3])  # each takes a millisecond
        return round(simulated.Team(threads, 1, events).seconds() * 1e3)

    large = job([simulated.LARGE_JOB_STARTS], 12)
    assert [milliseconds(threads, large) for threads in (1, 4, 5, 16)] == [14, 5, 5, 3]
    assert milliseconds(4, [simulated.RUN_STARTS, *job([simulated.JOB_STARTS], 0) * 3]) == 5
