"""MindSpore's CheckInputAddresses and CheckWorkspaceAddresses, then the checks that it lacks."""

import itertools
import math
import re

import numpy as np
import pytest

import fastadafactor as fa

from .kernel_inputs import FLAGS, kernel_inputs
from .support import DTYPES, assert_same_bits

SHAPES = [(), (5,), (4, 6), (3, 4, 6), (2, 3, 4, 6)]
KERNELS = [fa.FusedAdaFactor, fa.FusedAdaFactorWithGlobalNorm]
WORKSPACES = ["update", "r_factor", "c_factor"]


def filler(size):
    return np.zeros(size, np.uint8)


def input_rules(shape, dtype, first_moment):
    """Names and byte counts, in the order in which MindSpore checks them."""
    itemsize = np.dtype(dtype).itemsize
    full = math.prod(shape) * itemsize
    rules = [("epsilon", 8), ("clip_threshold", 4), ("beta1", 4), ("beta2t", 4), ("weight_decay", 4), ("lr", 4)]
    rules += [("param", full), ("gradient", full), *[("exp_avg", full)] * first_moment]
    if len(shape) < 2:
        return [*rules, ("exp_avg_sq", full)]
    slices = math.prod(shape[:-2]) * itemsize
    return [*rules, ("exp_avg_sq_row", slices * shape[-2]), ("exp_avg_sq_col", slices * shape[-1])]


def inputs_for(kernel, **changed):
    norm = {"global_norm": np.float32(2)} if isinstance(kernel, fa.FusedAdaFactorWithGlobalNorm) else {}
    return kernel_inputs(kernel.shape, kernel.dtype, **norm | changed)


def assert_refused(kernel, inputs, pattern, workspaces=None, error=ValueError):
    inputs = list(inputs.values()) if isinstance(inputs, dict) else inputs
    arrays = [value for value in (*inputs, *(workspaces or [])) if isinstance(value, np.ndarray)]
    before = [array.tobytes() for array in arrays]
    with pytest.raises(error, match=pattern):
        kernel.launch(inputs, workspaces)
    assert [array.tobytes() for array in arrays] == before


def exactly(kernel, reason):
    return f"^{re.escape(f'For {type(kernel).__name__!r}, {reason}')}$"


def wrong_size(kernel, name, size, got):
    return exactly(kernel, f"the address size of '{name}' must be {size}, but got {got}")


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_input_too_small_and_too_large(kind, dtype, shape):
    for flags in itertools.product([False, True], repeat=3):
        kernel = kind(shape, dtype, *flags)
        for (name, size), excess in itertools.product(input_rules(shape, dtype, flags[1]), (-2, -1, 1, 4)):
            inputs = inputs_for(kernel, **{name: filler(size + excess)})
            assert_refused(kernel, inputs, wrong_size(kernel, name, size, size + excess))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [*zip(SHAPES, [(4, 4, 4), (20, 20, 20), (96, 16, 24), (288, 48, 72), (576, 96, 144)], strict=True)],
    ids=str,
)
def test_every_workspace_too_small_and_too_large(dtype, shape, sizes):
    kernel = fa.FusedAdaFactor(shape, dtype)
    assert kernel.workspace_sizes == sizes
    for index, excess in itertools.product(range(3), (-4, 4)):
        workspaces = [filler(size + excess * (other == index)) for other, size in enumerate(sizes)]
        pattern = wrong_size(kernel, WORKSPACES[index], sizes[index], sizes[index] + excess)
        assert_refused(kernel, inputs_for(kernel), pattern, workspaces)
    with_them, without = inputs_for(kernel), inputs_for(kernel)
    kernel.launch(list(with_them.values()), [filler(size) for size in sizes])
    kernel.launch(list(without.values()))
    assert_same_bits(with_them["param"], without["param"])


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("shape", [(5,), (4, 6)], ids=str)
def test_order_of_the_checks(kind, shape):
    """Everything starts out wrong, and each fault is mended once it has been reported."""
    kernel = kind(shape, np.float32, enable_first_moment=True)
    rules = input_rules(shape, np.float32, True)
    bad_values = {"clip_threshold": 0, "beta1": 1.5, "beta2t": -0.25, "epsilon": [-1, 1e-3]}
    sized = inputs_for(kernel, **{name: np.array(value, np.float32) for name, value in bad_values.items()})
    inputs = sized | {name: filler(1) for name, _ in rules} | {"surplus": filler(1)}
    assert_refused(
        kernel, list(inputs.values())[:11], exactly(kernel, "the number of inputs must be at least 12, but got: 11"), []
    )
    for name, size in rules:
        assert_refused(kernel, inputs, wrong_size(kernel, name, size, 1), [])
        inputs[name] = sized[name]
    for count in (0, 2, 4):
        pattern = exactly(kernel, f"the number of workspaces must be 3, but got: {count}")
        assert_refused(kernel, inputs, pattern, [filler(1)] * count)
    workspaces = [filler(1)] * 3
    for index, size in enumerate(kernel.workspace_sizes):
        assert_refused(kernel, inputs, wrong_size(kernel, WORKSPACES[index], size, 1), workspaces)
        workspaces[index] = filler(size)
    for name, words in zip(
        bad_values, ["clip threshold 0", "beta1 1.5", "beta2t -0.25", "epsilon (-1,0.001)"], strict=True
    ):
        assert_refused(kernel, inputs, exactly(kernel, f"{words} is invalid."), workspaces)
        inputs[name] = inputs_for(kernel)[name]
    assert_refused(kernel, inputs, f"number of inputs must be {len(inputs) - 1}, but got: {len(inputs)}", workspaces)


@pytest.mark.parametrize(
    ("shape", "unused"), [((5,), ["exp_avg", "exp_avg_sq_row", "exp_avg_sq_col"]), ((4, 6), ["exp_avg", "exp_avg_sq"])]
)
@pytest.mark.parametrize("junk", [None, filler(3), np.ones(7)], ids=type)
def test_unused_state_goes_unchecked(shape, unused, junk):
    kernel, clean = fa.FusedAdaFactor(shape, np.float32), kernel_inputs(shape)
    inputs = kernel_inputs(shape, **dict.fromkeys(unused, junk))
    kernel.launch(list(inputs.values()))
    kernel.launch(list(clean.values()))
    assert_same_bits(inputs["param"], clean["param"])


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("changed", "error", "pattern"),
    [
        ({"lr": np.float64(0.1)}, ValueError, "address size of 'lr' must be 4, but got 8"),
        ({"lr": 0.1}, TypeError, "'lr' must be a NumPy array or scalar, but got float"),
        ({"clip_threshold": np.int32(-1)}, TypeError, "'clip_threshold' must be float32, but got int32"),
        ({"epsilon": np.float64(1e-30)}, TypeError, "'epsilon' must be float32, but got float64"),
        ({"gradient": np.zeros((4, 6), np.int32)}, TypeError, "'gradient' must be float32"),
        ({"param": np.zeros((4, 3))}, TypeError, "'param' must be float32, but got float64"),
        ({"exp_avg_sq_row": np.zeros(8, np.float16)}, TypeError, "'exp_avg_sq_row' must be float32"),
        (
            {"gradient": np.ones((6, 4), np.float32)},
            ValueError,
            r"'gradient' must have shape \(4, 6\), but got \(6, 4\)",
        ),
        ({"param": np.ones(24, np.float32)}, ValueError, r"'param' must have shape \(4, 6\)"),
        ({"exp_avg_sq_col": np.ones((2, 3), np.float32)}, ValueError, r"'exp_avg_sq_col' must have shape \(6,\)"),
        ({"param": read_only(np.ones((4, 6), np.float32))}, ValueError, "'param'.*read-only"),
        ({"exp_avg": read_only(np.ones((4, 6), np.float32))}, ValueError, "'exp_avg'.*read-only"),
        ({"param": np.ones((6, 4), np.float32).T}, ValueError, "'param'.*C-contiguous"),
        ({"global_norm": np.ones(2, np.float32)}, ValueError, "address size of 'global_norm' must be 4, but got 8"),
        ({"global_norm": np.int32(1)}, TypeError, "'global_norm' must be float32"),
    ],
)
def test_checks_beyond_mindspores(changed, error, pattern):
    kernel = fa.FusedAdaFactorWithGlobalNorm((4, 6), np.float32, enable_first_moment=True)
    assert_refused(kernel, inputs_for(kernel, **changed), pattern, error=error)


@pytest.mark.parametrize("name", ["epsilon", "clip_threshold", "beta1", "beta2t", "weight_decay", "lr", "global_norm"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_hyper_parameters_must_be_finite(name, value):
    kernel = fa.FusedAdaFactorWithGlobalNorm((4, 6), np.float32)
    inputs = inputs_for(kernel)
    assert_refused(kernel, inputs | {name: np.full_like(inputs[name], value)}, name)


def test_the_norm_belongs_to_its_own_kernel():
    plain, with_norm = (kind((4, 6), np.float32) for kind in KERNELS)
    assert_refused(plain, inputs_for(with_norm), "number of inputs must be 12, but got: 13")
    assert_refused(with_norm, inputs_for(plain), "number of inputs must be 13, but got: 12")


def test_overlap():
    kernel = fa.FusedAdaFactor((4, 6), np.float32, enable_first_moment=True)
    inputs = inputs_for(kernel)
    param = inputs["param"]
    for changed in ({"gradient": param}, {"exp_avg": param}, {"exp_avg_sq_col": param[1]}, {"lr": param[0, :1]}):
        assert_refused(kernel, inputs | changed, "overlap")
    assert_refused(kernel, inputs, "'update'.*overlap", [param, filler(16), filler(24)])


@pytest.mark.parametrize("shape", [(0,), (4, 0), (0, 4, 4)], ids=str)
def test_an_empty_shape_is_refused_at_construction(shape):
    with pytest.raises(ValueError, match="For 'FusedAdaFactor', the elem num of 'param' can not be zero"):
        fa.FusedAdaFactor(shape, np.float32)


def test_construction_checks_its_arguments():
    with pytest.raises(TypeError, match="float64"):
        fa.FusedAdaFactor((4,), np.float64)
    with pytest.raises(ValueError, match="shape"):
        fa.FusedAdaFactor((-1, 4), np.float32)
    with pytest.raises(TypeError, match=FLAGS[1]):
        fa.FusedAdaFactor((4,), np.float32, False, "no")
