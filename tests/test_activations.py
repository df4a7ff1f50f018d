"""The activations on every 16-bit value and across float32's range, and in each kind of shape."""

import tracemalloc
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import fastadafactor as fa

from .layouts import LAYOUTS
from .primitive_table import ACTIVATIONS, BY_NAME, library_function
from .support import DTYPES, assert_same_bits, normal
from .test_primitives import check

INF = np.inf
# Worst float32 error, as docs/activations.md states it: |error| / max(|exact|, 1), and the limits at -inf and +inf.
UNARY = {
    "Relu": (0, 0, INF),
    "Relu6Grad": (0, 0, 0),
    "PRelu": (6e-8, -INF, INF),
    "CeluV2": (1e-7, -0.3, INF),
    "SeLU": (3e-7, -1.7580993408473766, INF),
    "Gelu": (2e-7, 0, INF),
    "GeluGrad": (3e-7, 0, 1),
    "FastGelu": (2e-7, 0, INF),
    "FastGeluGrad": (3e-7, 0, 1),
    "GLU": (2e-7, 0, 1),
    "GluGrad": (2e-7, 0, 0),
}


def as_function_of(name, x):
    """The result and the exact one, with every other input 1. For GLU, x is the gate, and so is the gradient's half."""
    case, ones = BY_NAME[name], np.ones_like(x)
    values = {"x": np.concatenate([ones, x]) if name.upper().startswith("GLU") else x, "dy": ones, "y": ones}
    values |= {"w": np.float32([0.3]), "alpha": 0.3, "axis": 0}
    got = case.call(library_function(case), values)["out"]
    with np.errstate(all="ignore"):
        return got[-len(x) :].astype(np.float64), case.expected(values)["out"][-len(x) :]


def finite_values(dtype):
    """All of a 16-bit type; of float32, some in every binade, the extremes, and many where the curves bend."""
    if dtype != np.float32:
        x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        return x[(x.view(np.uint16) & 0x7FFF) < np.array(INF, dtype).view(np.uint16)]
    x = np.concatenate([np.arange(0, 0x7F800000, 20011), [1, 0x7FFFFF, 0x800000, 0x7F7FFFFF]]).astype(np.uint32)
    return np.concatenate([x.view(dtype), -x.view(dtype), np.linspace(-12, 12, 100_001, dtype=dtype)])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", UNARY)
def test_error_on_the_whole_range(name, dtype, isa):
    got, exact = as_function_of(name, finite_values(dtype))
    info = ml_dtypes.finfo(dtype)
    overflows = abs(exact) > float(info.max) * (1 + float(info.eps) / 4)
    assert np.isinf(got[overflows]).all()
    error, size = abs(got - exact)[~overflows], abs(exact)[~overflows]
    # Where a gradient crosses 0, float32's absolute error is all that can be asked.
    crossing = ("GeluGrad" in name) & (abs(finite_values(dtype)[~overflows].astype(np.float64) + 1) < 1)
    if dtype == np.float32:
        assert (error / np.maximum(size, 1)).max() <= UNARY[name][0]
        tail = (size > 1e-35) & ~crossing
        assert (error[tail] / size[tail]).max() <= 2e-5
    else:
        spacing = 2 ** np.floor(np.log2(np.maximum(size, float(info.smallest_normal)))) * float(info.eps)
        assert (error <= 0.51 * spacing + crossing * UNARY[name][0])[size > 1e-35].all()
    assert (error[size <= 1e-35] <= 1e-35).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", UNARY)
def test_infinities_give_the_limits_and_every_nan_is_passed_on(name, dtype, isa):
    got, _ = as_function_of(name, np.array([-INF, INF], dtype))
    np.testing.assert_allclose(got, UNARY[name][1:], rtol=float(ml_dtypes.finfo(dtype).eps), atol=0)
    bits = np.dtype(f"u{np.dtype(dtype).itemsize}")
    first, sign = int(np.array(INF, dtype).view(bits)) + 1, 1 << 8 * bits.itemsize - 1
    nans = np.arange(first, sign, 1 if bits.itemsize == 2 else 4099)
    with np.errstate(invalid="ignore"):
        assert np.isnan(as_function_of(name, np.concatenate([nans, nans + sign]).astype(bits).view(dtype))[0]).all()


def test_relu6_grad_includes_six_but_not_zero():
    x = np.float32([0, 1e-45, 6, np.nextafter(np.float32(6), np.float32(7))])
    assert fa.ops.relu6_grad(np.full(4, 3, np.float32), x).tolist() == [0, 3, 3, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_mask_has_one_bit_an_element(dtype, isa):
    fa.set_num_threads(3)
    for size in [*range(70), 200_003]:
        x = normal(size, dtype)
        x[::7] = 0
        bits = np.pad(x.astype(np.float32) > 0, (0, -size % 32))
        assert_same_bits(fa.ops.relu_mask(x), np.packbits(bits, bitorder="little").view(np.uint32))


@pytest.mark.parametrize(
    "shape",
    [
        (30_001, 3),
        (17, 4099),
        (9, 5000),
        (5, 300, 2),
        (3, 701, 7, 7),
        (1, 9, 383),
        (40, 7, 384),
        (2, 3, 20_011),
        (70_001,),
    ],
)
def test_prelu_on_long_and_short_channels(shape, isa):
    for threads in (1, 3):
        fa.set_num_threads(threads)
        values = BY_NAME["PRelu"].values(shape)
        check(BY_NAME["PRelu"], values)
        check(BY_NAME["PRelu"], values | {"w": np.float32([0.25])})


@pytest.mark.parametrize("case", ACTIVATIONS, ids=str)
def test_out_may_be_an_input(case, isa):
    values, function = case.values((7, 75)), library_function(case)
    expected = case.call(function, values)["out"]
    for name in {"x", "dy", "y"} & values.keys():
        if values[name].shape == expected.shape:
            out = values[name].copy()
            assert case.call(function, values | {name: out[...]}, out=out)["out"] is out
            assert_same_bits(out, expected)
    out = np.empty_like(expected)
    assert_same_bits(case.call(function, values, out=out)["out"], expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_outputs_larger_than_the_cache(dtype, isa):
    """These are stored by another route."""
    row = normal((1, 2 * 1009), dtype)
    x = np.tile(row, (13_000 * 2 // row.itemsize, 1))
    slopes = normal(row.size)
    for function in fa.ops.gelu, fa.ops.glu, lambda x, out=None: fa.ops.prelu(x, slopes, out=out):
        expected = function(row)
        out = np.empty(len(x) * expected.size + 1, dtype)[1:].reshape(len(x), -1)
        assert (function(x, out=out).view(np.uint16) == expected.view(np.uint16)).all()


def test_transposed_inputs_keep_their_layout():
    x, dy = (normal((3, 4, 5, 6), seed=seed).transpose(0, 3, 1, 2) for seed in (0, 1))
    got = fa.ops.gelu_grad(dy, x)
    assert got.strides == x.strides
    assert_same_bits(got, fa.ops.gelu_grad(dy.copy(), x.copy()))
    assert_same_bits(fa.ops.gelu_grad(dy.copy(), x), got)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 70), (700, 401), (4, 5, 100)], ids=str)
def test_slices_of_rows_give_the_same_bits(isa, dtype, shape):
    wide = normal((*shape[:-1], 2 * shape[-1] + 3), dtype)
    dy, x = wide[..., 1 : shape[-1] + 1], wide[..., -shape[-1] :]
    assert_same_bits(fa.ops.gelu_grad(dy, x), fa.ops.gelu_grad(dy.copy(), x.copy()))
    var, twin = normal(shape, dtype, seed=1), normal(shape, dtype, seed=1)
    assert_same_bits(fa.ops.assign_sub(var, x), fa.ops.assign_sub(twin, x.copy()))
    with pytest.raises(ValueError, match="overlap"):
        fa.ops.relu(wide[..., : shape[-1]], out=wide.ravel()[: x.size].reshape(shape))
    with pytest.raises(ValueError, match="overlap"):
        fa.ops.assign_sub(wide.ravel()[-x.size :].reshape(shape), x)


def takers_of_rows(x, dy):
    """Calls of every kind of traversal, on x and a dy of its shape."""
    slopes, mask = normal(x.shape[1], seed=2), fa.ops.relu_mask(normal(x.shape, seed=3))
    calls = [lambda: fa.ops.relu6_grad(dy, x), lambda: fa.ops.prelu(x, slopes), lambda: fa.ops.prelu(x, 0.25)]
    calls += [lambda: fa.ops.relu_mask(x), lambda: fa.ops.relu_grad_v2(dy, mask)]
    for axis in range(x.ndim):
        half = dy[(slice(None),) * axis + (slice(x.shape[axis] // 2),)]
        calls += [partial(fa.ops.glu, x, axis=axis), partial(fa.ops.glu_grad, half, x, axis=axis)]
    return calls


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(2, 2), (6, 34), (9002, 10), (1202, 66), (150, 778), (18, 4102), (402, 6, 38), (10, 14, 1002)], ids=str
)
def test_rows_of_any_width_and_spacing_give_the_bits_of_their_copy(isa, dtype, shape):
    for name in "row_slice", "column_slice", "every_other_row", "reversed", "reversed_rows", "broadcast":
        for dy_layout in name, "row_slice", "contiguous":
            x, dy = LAYOUTS[name].copy(normal(shape, dtype)), LAYOUTS[dy_layout].copy(normal(shape, dtype, seed=1))
            fa.set_num_threads(1)
            expected = [call() for call in takers_of_rows(x.copy(), dy.copy())]
            fa.set_num_threads(3)
            for call, result in zip(takers_of_rows(x, dy), expected, strict=True):
                assert_same_bits(call(), result)


@pytest.mark.parametrize("layout", ["row_slice", "every_other_row", "reversed_rows"])
@pytest.mark.parametrize("shape", [(4000, 10), (100, 400)], ids=str)
def test_rows_are_read_in_place(layout, shape):
    x = LAYOUTS[layout].copy(normal(shape))
    for call in takers_of_rows(x, x):
        call()
        tracemalloc.start()
        result = call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < result.nbytes + x.nbytes / 4
