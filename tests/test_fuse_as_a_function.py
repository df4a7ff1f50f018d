"""A fused function is copied, pickled and bound as the plain one is, and never costs much more."""

import asyncio
import copy
import inspect
import pickle
import tracemalloc
from functools import partial

import numpy as np
import pytest

import fastadafactor as fa

from .formulas import adam, adam_in_place, assert_alike, gelu, lamb, rules_in, state
from .layouts import LAYOUTS
from .support import assert_same_bits, normal

COPIES = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


class Model:
    def __init__(self):
        self.p = np.zeros(2)
        self.step = fa.fuse(self.plain_step)

    def plain_step(self):
        self.p[...] = self.p + 1

    @fa.fuse
    def shifted(self, x):
        """Adds p."""
        return x + self.p

    @fa.fuse
    @staticmethod
    def static(x):
        return gelu(x)

    from_partial = fa.fuse(partial(gelu))
    from_ufunc = fa.fuse(np.negative)
    from_method = fa.fuse((2.0).__mul__)


@pytest.mark.parametrize("duplicate", COPIES)
def test_the_copy_of_an_object_steps_itself(duplicate):
    model = Model()
    twin = duplicate(model)
    twin.step()
    assert (model.p.tolist(), twin.p.tolist()) == ([0, 0], [1, 1])
    assert duplicate(twin.shifted)(1).tolist() == [2, 2]


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("function", [gelu, partial(gelu)])
def test_a_function_that_is_fused_under_another_name_is_copied(duplicate, function):
    twin = duplicate(fa.fuse(function))
    assert_alike(twin(normal(99)), gelu(normal(99)))
    assert rules_in(twin.explain(normal(99))) == "Gelu"


def test_only_what_python_binds_gets_self():
    model, x = Model(), normal(99)
    assert_alike([model.static(x), model.from_partial(x), model.from_ufunc(x)], [gelu(x), gelu(x), -x])
    assert model.from_method(3) == 6
    assert rules_in(model.static.explain(x)) == "Gelu"


def test_a_bound_method_is_like_python_s():
    model = Model()
    method = model.shifted
    assert (method.__name__, method.__doc__, method.__self__) == ("shifted", "Adds p.", model)
    assert str(inspect.signature(method)) == "(x)"
    assert method in {model.shifted} and method != Model().shifted
    method.cache_clear()
    method(1)
    assert method.cache_info() == (0, 1, 1)


def test_a_coroutine_is_made_once():
    async def double(x):
        return x * 2

    assert asyncio.run(fa.fuse(double)(3)) == 6
    assert "RETURN_GENERATOR" in fa.fuse(double).explain(3)


@pytest.mark.parametrize(("function", "kernel"), [(adam, "adam"), (lamb, "lamb")])
@pytest.mark.parametrize(("size", "is_fused"), [(35, False), (10_000, True)])
def test_small_arrays_are_left_to_numpy(monkeypatch, function, kernel, size, is_fused):
    calls, real, fused = [], getattr(fa._native.checked_rules, kernel), fa.fuse(function)
    monkeypatch.setattr(fa._native.checked_rules, kernel, lambda *args: calls.append(1) or real(*args))
    assert_alike(fused(*state(size)), function(*state(size)))
    assert bool(calls) == is_fused == ("its arrays are small" not in fused.explain(*state(size)))


def test_a_small_sum_is_still_wide():
    x = np.array([[2048, 2048], [1, 1], [1, 1]], np.float16)
    assert fa.fuse(lambda x: (gelu(x), x.sum(0)))(x)[1].tolist() == [2050, 2050]


def test_a_loop_over_parameters_holds_no_copy_of_the_model():
    def step(states):
        for each in states:
            adam_in_place(*each)

    fused, (ours, theirs) = fa.fuse(step), ([state(50_000) for _ in range(30)] for _ in range(2))
    fused(ours)
    tracemalloc.start()
    fused(ours)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    step(theirs), step(theirs)
    assert_alike(ours, theirs)
    assert peak < 10 * ours[0][0].nbytes
    assert "fuse the step of one parameter" in fused.explain(ours)


def test_more_shapes_than_plans_are_not_traced_on_every_call():
    fused, inputs = fa.fuse(gelu), [normal(size) for size in range(100, 300)]
    for x in inputs * 5:
        assert_alike(fused(x), gelu(x))
    assert fused.cache_info().misses < 140
    misses = fused.cache_info().misses
    fused(normal(1 << 18))
    assert fused.cache_info().misses == misses + 1
    for _ in range(300):
        fused(normal(7))
    assert fused.cache_info().misses == misses + 2


@pytest.mark.parametrize("first", [np.float32, np.float16])
def test_a_full_cache_does_not_narrow_a_sum(first):
    fused, casting = fa.fuse(lambda x: x.sum(0)), fa.fuse(lambda x: x.astype(np.float16).sum(0))
    for size in range(1, 140):
        fused(np.ones(size, first)), casting(np.ones(size, first))
    assert fused(np.ones((3000, 2), np.float16))[0] == casting(np.ones((3000, 2), np.float32))[0] == 3000


@pytest.mark.parametrize("function", [adam, lamb])
@pytest.mark.parametrize("shape", [(20_001, 7), (401, 389), (40, 50, 70)], ids=str)
def test_sliced_operands_give_the_bits_of_their_copies(isa, function, shape):
    fa.set_num_threads(3)
    fused, arrays = fa.fuse(function), state(shape)
    slices = ["row_slice", "column_slice", "every_other_row", "reversed_rows"]
    for names in [*([name] * 4 for name in slices), slices, ["contiguous", *slices[:3]]]:
        sliced = [LAYOUTS[name].copy(array) for name, array in zip(names, arrays, strict=True)]
        assert rules_in(fused.explain(*sliced)) != "none"
        for got, expected in zip(fused(*sliced), fused(*arrays), strict=True):
            assert_same_bits(got, expected)
