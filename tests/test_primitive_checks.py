"""Bad arguments are refused by name with nothing changed, and untidy ones give the tidy ones' result."""

import copy
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import fastadafactor as fa

from .primitive_table import ACTIVATIONS, ARRAYS, BY_NAME, SCALARS, SQUARES, library_function
from .support import assert_same_bits, bfloat16, normal, unaligned

ALL = pytest.mark.parametrize("case", BY_NAME.values(), ids=str)
SPARSE = pytest.mark.parametrize("case", [case for case in BY_NAME.values() if case.repeats], ids=str)
SHAPE = (4, 6)
ALIASES = {
    **{"ReLUV3": "Relu", "Selu": "SeLU", "Momentum": "ApplyMomentum", "ApplyAdam": "Adam", "ApplyAdamD": "Adam"},
    **{f"Apply{name}D": f"Apply{name}" for name in ("Momentum", "AdaMax", "Adadelta", "Adagrad", "AdagradV2")},
    **{f"Apply{name}D": f"Apply{name}" for name in ("Ftrl", "AddSign", "PowerSign")},
    **{f"SparseApply{name}D": f"SparseApply{name}" for name in ("Ftrl", "ProximalAdagrad")},
}


def assert_refused(case, values, error, name, **more):
    function, before = library_function(case), copy.deepcopy(values)
    spelling = dict(zip(case.inputs, inspect.signature(function).parameters, strict=False))
    with pytest.raises(error, match=f"'{spelling.get(name, name)}'"):
        case.call(function, values, **more)
    for key in ARRAYS & values.keys():
        np.testing.assert_array_equal(values[key], before[key])


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def strided(array):
    return np.stack([array, array], -1)[..., 0]


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


def test_registry_holds_every_name_and_each_can_be_called():
    on_other_kernels = {"Lamb", "FusedAdaFactor", "FusedAdaFactorWithGlobalNorm"}
    assert len(fa.ops.REGISTRY) == 75
    assert set(fa.ops.REGISTRY) == {*BY_NAME, *ALIASES, *on_other_kernels} - {"LambNextMVWithDecay"}
    for name in fa.ops.REGISTRY.keys() - on_other_kernels:
        case = BY_NAME[ALIASES.get(name, name)]
        assert fa.ops.REGISTRY[name] is library_function(case)
        assert all(
            np.isfinite(result).all() for result in case.call(fa.ops.REGISTRY[name], case.values(SHAPE)).values()
        )
    for name in on_other_kernels:
        var, grad, m, v = np.ones(3, np.float32), np.ones(3, np.float32), *np.zeros((2, 3), np.float32)
        arguments = [(1e-30, 1e-3), 1.0, 0.0, 0.0, 0.0, 0.01, grad, var, None, None, None, v, *[2.0] * ("Norm" in name)]
        fa.ops.REGISTRY[name](*([var, m, v, 0.01, 0.9, 0.999, 1e-6, 0.0, 1, grad] if name == "Lamb" else arguments))
        np.testing.assert_allclose(var, 0.99, rtol=1e-6)


def test_every_name_is_exported_and_documented():
    docs = Path(__file__).parent.parent / "docs"
    rows = (docs / "primitives.md").read_text() + (docs / "activations.md").read_text()
    for name, function in fa.ops.REGISTRY.items():
        assert getattr(fa.ops, function.__name__) is function and function.__name__ in fa.ops.__all__
        assert function.__doc__
        assert re.search(rf"^\|.*`{name}`.*\| `{function.__name__}\b", rows, re.MULTILINE), name


@ALL
def test_a_wrong_dtype_or_shape(case):
    values = case.values(SHAPE)
    arrays = [name for name in case.inputs if name in ARRAYS]
    for name in arrays:
        for bad in values[name].astype(np.float64), values[name].astype(np.int32), np.ma.array(values[name]), "text":
            assert_refused(case, values | {name: bad}, TypeError, name)
        if name in SQUARES:
            for dtype in np.float16, bfloat16:
                assert_refused(case, values | {name: values[name].astype(dtype)}, TypeError, name)
        if len(arrays) > 1:  # the message may name either of two that disagree
            for bad in np.atleast_2d(values[name]).T.copy(), values[name][..., 2:].copy():
                assert_refused(case, values | {name: bad}, ValueError, r"\w+")


@ALL
def test_an_array_that_cannot_be_written(case):
    values = case.values(SHAPE)
    for name in case.updated:
        for spoil in read_only, strided, unaligned:
            assert_refused(case, values | {name: spoil(values[name])}, ValueError, name)
        for bad in swapped(values[name]), values[name].tolist(), None:
            assert_refused(case, values | {name: bad}, TypeError, name)


@ALL
def test_overlap(case):
    values, size = case.values(SHAPE), np.prod(SHAPE)
    for name in case.updated:
        for other in (ARRAYS & values.keys()) - {name}:
            for shift in 0, 1, size - 1:
                memory = np.ones(2 * size, np.float32)
                views = {name: memory[:size].reshape(SHAPE), other: memory[shift : shift + size].reshape(SHAPE)}
                assert_refused(case, values | views, ValueError, name)
            assert_refused(case, values | {other: values[name][::-1]}, ValueError, other)
            neighbours = dict(zip((name, other), np.ones((2, *SHAPE), np.float32), strict=True))
            case.call(library_function(case), copy.deepcopy(values) | neighbours)


@ALL
def test_a_bad_scalar(case):
    values = case.values(SHAPE)
    for name in SCALARS.keys() & values.keys():
        for bad in np.nan, np.inf, -1e39, np.float32("nan"), np.ones(2, np.float32):
            assert_refused(case, values | {name: bad}, ValueError, name)
        for bad in None, "0.5", 0.5j:
            assert_refused(case, values | {name: bad}, TypeError, name)
    for name, bad in {
        "beta1_power": 1.0,
        "beta2_power": 1.5,
        "one_minus_beta1_power": 0,
        "l1": -1,
        "lr_power": 1,
    }.items():
        if name in values:
            assert_refused(case, values | {name: bad}, ValueError, name)


@pytest.mark.parametrize(
    ("name", "settings", "error", "culprit"),
    [
        ("SGD", {"nesterov": True, "dampening": 0.1}, ValueError, "dampening"),
        ("Adam", {"use_nesterov": "yes"}, TypeError, "use_nesterov"),
        ("ApplyFtrl", {"lr": 0.0}, ValueError, "lr"),
        ("LambApplyOptimizerAssign", {"global_step": 0}, ValueError, "global_step"),
        ("CeluV2", {"alpha": 0.0}, ValueError, "alpha"),
    ],
)
def test_settings_that_make_no_sense(name, settings, error, culprit):
    case = BY_NAME[name].but(**settings)
    assert_refused(case, case.values(SHAPE), error, culprit)


@SPARSE
def test_bad_indices(case):
    values = case.values(SHAPE)
    for dtype, index in (
        (np.int32, -1),
        (np.int32, 4),
        (np.int64, 4),
        (np.int64, 2**32),
        (np.uint64, 2**63),
        (int, -(2**63)),
    ):
        assert_refused(case, values | {"indices": np.array([0, 1, 2, index], dtype)}, IndexError, "indices")
    for bad in np.zeros(4), np.zeros(4, bool), None:
        assert_refused(case, values | {"indices": bad}, TypeError, "indices")
    assert_refused(case, values | {"indices": np.zeros((4, 1), int)}, ValueError, "indices")
    assert_refused(case, values | {"indices": np.zeros(3, int)}, ValueError, "grad")
    assert_refused(case, values | {name: np.ones((), np.float32) for name in case.updated}, ValueError, "var")


@pytest.mark.parametrize("case", ACTIVATIONS, ids=str)
def test_a_bad_out(case):
    values = case.values(SHAPE)
    good = case.call(library_function(case), values)["out"]
    for bad in good.T.copy(), good[1:], read_only(good), strided(good), unaligned(good):
        assert_refused(case, values, ValueError, "out", out=bad)
    for bad in good.astype(np.float16), good.astype(np.float64), good.tolist():
        assert_refused(case, values, TypeError, "out", out=bad)
    name, memory = case.inputs[0], normal(100)
    shifted = memory[1 : 1 + values[name].size].reshape(values[name].shape)
    assert_refused(case, values | {name: shifted}, ValueError, "out", out=memory[: good.size].reshape(good.shape))


def test_bad_axes_and_masks():
    x = normal((3, 4))
    for axis, error in (0, ValueError), (2, ValueError), (-3, ValueError), (1.0, TypeError):
        with pytest.raises(error, match="axis"):
            fa.ops.glu(x, axis=axis)
    for mask, error in (np.zeros(2, np.uint32), ValueError), (x > 0, TypeError), (np.zeros(4, np.uint8), TypeError):
        with pytest.raises(error, match="'mask'"):
            fa.ops.relu_grad_v2(x, mask)


@ALL
def test_untidy_arguments_give_the_same_bits(case, tmp_path):
    def mapped(array):
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", array)
        return np.load(path, mmap_mode="r+")

    def outcome(names, change):
        values = case.values(SHAPE)
        values |= {name: change(values[name]) for name in names & values.keys()}
        results = case.call(library_function(case), values)
        assert all(results[name] is values[name] for name in results.keys() & case.updated)
        return [*results.values(), *map(values.get, case.updated)]

    read, expected = (ARRAYS | {"indices", "mask"}) - set(case.updated), outcome(set(), None)
    changes = [(read, change) for change in (read_only, strided, unaligned, swapped, np.asfortranarray)]
    changes += [(read - {"mask"}, np.ndarray.tolist), (ARRAYS | {"indices", "mask"}, mapped)]
    changes += [({"indices"}, dtype) for dtype in (np.int32, np.uint8, np.uint64)]
    changes += [(SCALARS.keys(), change) for change in (np.float64, np.array, np.atleast_2d, lambda x: [x])]
    for names, change in changes:
        for got, want in zip(outcome(names, change), expected, strict=True):
            assert_same_bits(got, want)


def test_mindspores_names_point_to_the_functions():
    spellings = {"LayerNorm": "layer_norm", "ReduceSum": "reduce_sum", "GeLU": "gelu", "Adam": "adam"}
    for name, function in ({name: each.__name__ for name, each in fa.ops.REGISTRY.items()} | spellings).items():
        with pytest.raises(AttributeError, match=rf"'{name}'.* fa\.ops\.{function}$"):
            getattr(fa.ops, name)
    with pytest.raises(AttributeError, match=r"no attribute 'Conv2D'$"):
        _ = fa.ops.Conv2D
