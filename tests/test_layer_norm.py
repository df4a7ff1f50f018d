from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from ml_dtypes import finfo

from fastadafactor.ops import layer_norm, layer_norm_grad, reduce_mean, reduce_sum

from .support import DTYPES, assert_same_bits, assert_same_for_any_thread_count, bfloat16, normal, unaligned

ROUNDING = {"float32": 0, "float16": 2**-11, "bfloat16": 2**-8}
GOLDEN = np.load(Path(__file__).parent / "golden/layer_norm.npz")
# shape, begin_norm_axis, begin_params_axis: each way in which work is cut among threads
LARGE = [
    ((9001, 5), 1, 1),
    ((301, 769), 1, 1),
    ((70, 5001), 1, 1),
    ((9, 70_001), 1, 1),
    ((1, 200_003), 1, 1),
    ((70, 33, 35), 1, 2),
    ((3, 1031, 35), 1, 2),
    ((2, 301, 300), 1, 2),
    ((70, 133, 35), 2, 1),
    ((2, 3, 20_001), 2, 0),
]


def arguments(shape, params_axis=-1, dtype=np.float32, gamma_dtype=None):
    gamma, beta = (normal(shape[params_axis:], gamma_dtype or dtype, seed) for seed in (1, 2))
    return normal(shape, dtype), gamma, beta


def both_passes(x, gamma, beta, *options):
    y, mean, var = layer_norm(x, gamma, beta, *options, return_stats=True)
    return y, mean, var, *layer_norm_grad(normal(np.shape(x), y.dtype, 3), x, gamma, mean, var, *options)


def in_float64(x, gamma, beta, norm_axis=-1, params_axis=-1, epsilon=1e-7):
    dy = normal(x.shape, x.dtype, 3)
    x, gamma, beta, dy = (array.astype(np.float64) for array in (x, gamma, beta, dy))
    over = {"axis": tuple(range(norm_axis % x.ndim, x.ndim)), "keepdims": True}
    outer = tuple(range(params_axis % x.ndim))
    deviation = np.sqrt(x.var(**over) + epsilon)
    n, h = (x - x.mean(**over)) / deviation, dy * gamma
    dx = (h - h.mean(**over) - n * (h * n).mean(**over)) / deviation
    return n * gamma + beta, x.mean(over["axis"]), x.var(over["axis"]), dx, (dy * n).sum(outer), dy.sum(outer)


def assert_close(got, expected, tolerance=3e-6):
    assert got.shape == expected.shape
    bound = tolerance * max(1, abs(expected).max())
    np.testing.assert_allclose(got.astype(np.float64), expected, rtol=ROUNDING[got.dtype.name], atol=bound)


def assert_matches_float64(x, gamma, beta, norm_axis=-1, params_axis=-1):
    options = norm_axis, params_axis, 0.1
    results = both_passes(x, gamma, beta, *options)
    assert [array.dtype for array in results] == [x.dtype, np.float32, np.float32, x.dtype, gamma.dtype, gamma.dtype]
    for got, expected in zip(results, in_float64(x, gamma, beta, *options), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("index", range(GOLDEN["cases"]))
def test_matches_mindspore(isa, index):
    case = {name.partition("/")[2]: GOLDEN[name] for name in GOLDEN if name.startswith(f"{index}/")}
    x, gamma, axes = case["x"], case["gamma"], case["axes"]
    y, mean, var = layer_norm(x, gamma, case["beta"], *axes, GOLDEN["epsilon"], return_stats=True)
    # MindSpore's gradient takes no epsilon, and uses 1e-12.
    dx, dgamma, dbeta = layer_norm_grad(case["dy"], x, gamma, case["mean"], case["var"], *axes, 1e-12)
    results = {"y": y, "mean": mean, "var": var, "dx": dx, "dgamma": dgamma, "dbeta": dbeta}
    results |= {"sum": reduce_sum(x, axes[0]), "average": reduce_mean(x, axes[0])}
    for name, got in results.items():
        assert_close(got, case[name].reshape(got.shape), 3e-6 if x.dtype == np.float32 else 3e-3)


@pytest.mark.parametrize(("norm_axis", "params_axis"), [(2, 2), (1, 1), (0, 0), (1, 2), (2, 1), (0, 2), (2, 0)])
def test_matches_torch_autograd(isa, norm_axis, params_axis):
    torch = pytest.importorskip("torch")
    arrays = arguments((6, 5, 41), params_axis)
    x, gamma, beta = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays)
    y = torch.nn.functional.layer_norm(x, x.shape[norm_axis:], eps=1e-2) * gamma + beta
    y.backward(torch.tensor(normal(x.shape, seed=3)))
    ours, _, _, *gradients = both_passes(*arrays, norm_axis, params_axis, 1e-2)
    for got, expected in zip([ours, *gradients], [y.detach(), x.grad, gamma.grad, beta.grad], strict=True):
        assert_close(got, expected.numpy())


@pytest.mark.parametrize("gamma_dtype", [None, np.float32])
@pytest.mark.parametrize("dtype", DTYPES)
def test_widths_around_each_vector_and_segment(isa, dtype, gamma_dtype):
    for width in [*range(1, 19), 31, 32, 33, 63, 64, 65, 255, 256, 257, 4095, 4096, 4097]:
        assert_matches_float64(*arguments((67 if width < 300 else 3, width), -1, dtype, gamma_dtype))


@given(st.data(), array_shapes(max_dims=4, max_side=12), st.sampled_from(DTYPES))
def test_any_axes(isa, data, shape, dtype):
    norm_axis, params_axis = (data.draw(st.integers(-len(shape), len(shape) - 1)) for _ in range(2))
    assert_matches_float64(*arguments(shape, params_axis, dtype), norm_axis, params_axis)


@pytest.mark.parametrize(("shape", "norm_axis", "params_axis"), LARGE, ids=str)
def test_large_shapes_on_any_thread_count(isa, shape, norm_axis, params_axis):
    arrays = arguments(shape, params_axis)
    assert_matches_float64(*arrays, norm_axis, params_axis)
    assert_same_for_any_thread_count(lambda: both_passes(*arrays, norm_axis, params_axis))


def test_float16_zeros_and_large_values(isa):
    x = np.array([[0] * 40, [600, -600] * 20], np.float16)
    y = layer_norm(x, np.ones(40, np.float16), np.zeros(40, np.float16), epsilon=1e-12)
    np.testing.assert_array_equal(y, [[0] * 40, [1, -1] * 20])


@pytest.mark.parametrize("width", [3, 16, 40, 768, 100_000])
@pytest.mark.parametrize("mean", [1, 2, 1e4, 1e7])
def test_a_large_mean_does_not_cancel_the_variance(isa, width, mean):
    x, gamma, beta = arguments((5, width))
    x += mean
    for got, expected in zip(layer_norm(x, gamma, beta, return_stats=True), in_float64(x, gamma, beta), strict=False):
        assert_close(got, expected)


@pytest.mark.parametrize("width", [1, 7, 100, 9001])
@pytest.mark.parametrize("value", [0.1, -12345.678, 1e30, 3e38])
@pytest.mark.parametrize("epsilon", [1e-12, 1e-90])
def test_a_constant_row_gives_beta(isa, width, value, epsilon):
    _, gamma, beta = arguments((width,))
    y, mean, var = layer_norm(np.full(width, value, np.float32), gamma, beta, epsilon=epsilon, return_stats=True)
    assert_same_bits(y, beta)
    assert (mean, var) == (np.float32(value), 0)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e19, 1e30, 3e38])
def test_squares_outside_float32(isa, dtype, scale):
    x, gamma, beta = arguments((3, 100), -1, dtype)
    x = (np.tanh(x.astype(np.float64) + 1) * scale).astype(dtype)
    assert_close(layer_norm(x, gamma, beta, epsilon=0), in_float64(x, gamma, beta, epsilon=0)[0])


def test_subnormals(isa):
    x, gamma, beta = np.float32([1e-40, 3e-40]), np.ones(2, np.float32), np.zeros(2, np.float32)
    np.testing.assert_allclose(layer_norm(x, gamma, beta, epsilon=0), [-1, 1], rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("width", [3, 100, 5000, 70_001])
@pytest.mark.parametrize("epsilon", [0, 1e-80, 1e-7])
def test_both_passes_at_any_scale(isa, dtype, width, epsilon):
    scales = np.array([1, 1e-39, 1e-42 if dtype == np.float32 else 1, 1e-30, 1e-21, 1e20, 1e31, 3e38, 1])[:, None]
    x, gamma, beta = arguments((len(scales), width), -1, dtype, np.float32)
    x, gamma = (np.tanh(x.astype(np.float64)) * scales).astype(dtype), gamma / 2**20  # so that dx is finite
    y, _, _, dx, dgamma, dbeta = both_passes(x, gamma, beta * 0, -1, -1, epsilon)
    exact_y, _, _, exact_dx, exact_dgamma, exact_dbeta = in_float64(x, gamma, beta * 0, -1, -1, epsilon)
    assert_close(dgamma, exact_dgamma)
    assert_close(dbeta, exact_dbeta)
    # Each row beside the size of its own terms, unless the dtype has too few digits down there.
    deviations = np.sqrt(x.astype(np.float64).var(-1, keepdims=True) + epsilon)
    for got, exact, size in (y, exact_y, 2**-20), (dx, exact_dx, 2**-20 / deviations):
        bound = 1e-5 * size + ROUNDING[got.dtype.name] * abs(exact) + float(finfo(dtype).smallest_subnormal)
        assert (abs(got.astype(np.float64) - exact) <= bound).all()


def test_a_huge_row_with_a_larger_mean(isa):
    x, gamma, beta = arguments((3, 100))
    x = x * np.float32(2e34) + np.float32(3e38)
    assert_close(layer_norm(x, gamma, beta), in_float64(x, gamma, beta)[0])


@pytest.mark.parametrize("width", [5, 100, 5000])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_special_value_spoils_only_its_row(isa, width, value):
    x, gamma, beta = arguments((3, width))
    clean = both_passes(x, gamma, beta)
    x[1, -1] = value
    spoiled = both_passes(x, gamma, beta)
    for index in (0, 3):
        assert np.isnan(spoiled[index][1]).all()
        assert_same_bits(spoiled[index][::2], clean[index][::2])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7, 5), (7, 301), (2, 70_001)], ids=str)
def test_out_at_any_offset_or_in_place(isa, dtype, shape):
    x, gamma, beta = arguments(shape, -1, dtype)
    expected = layer_norm(x, gamma, beta)
    for offset in (1, 8, 19):
        buffer = np.zeros(x.size + 64, dtype)
        out = buffer[offset : offset + x.size].reshape(shape)
        assert layer_norm(x, gamma, beta, out=out) is out
        assert_same_bits(out, expected)
        assert not buffer[:offset].any() and not buffer[offset + x.size :].any()
    assert layer_norm(x, gamma, beta, np.int64(1), out=x, return_stats=True)[0] is x
    assert_same_bits(x, expected)


@pytest.mark.parametrize(("rows", "width", "dtype"), [(8200, 1027, np.float16), (3, 1_400_001, np.float32)])
def test_a_streamed_result_is_the_same(isa, rows, width, dtype):
    row, gamma, beta = arguments((width,), -1, dtype)
    x = np.tile(row, (rows, 1))
    out = layer_norm(x, gamma, beta, out=np.empty_like(x))
    assert np.all(out.view(np.uint8) == layer_norm(row, gamma, beta).view(np.uint8))


def test_inputs_as_users_have_them(tmp_path):
    arrays = arguments((70, 3, 90), 1)
    expected = both_passes(*arrays, 1, 1)

    def mapped(array):
        path = tmp_path / f"{id(array)}.npy"
        np.save(path, array)
        return np.load(path, mmap_mode="r")

    def spaced(array):
        return np.repeat(array, 2, -1)[..., ::2]

    for convert in (np.asfortranarray, spaced, unaligned, mapped, np.ndarray.tolist, lambda array: array.astype(">f4")):
        converted = list(map(convert, arrays))
        for got, want in zip(both_passes(*converted, 1, 1), expected, strict=True):
            assert_same_bits(got, want)
        np.testing.assert_array_equal(converted[0], arrays[0])
    out = np.memmap(tmp_path / "out", np.float32, "w+", shape=arrays[0].shape)
    assert layer_norm(*arrays, 1, 1, out=out) is out
    assert_same_bits(out, expected[0])


@given(st.permutations(range(4)), st.sampled_from(DTYPES), st.sampled_from([1, -1, 2]))
def test_transposed_inputs(isa, order, dtype, step):
    x = normal((3, 70, 5, 131), dtype)[..., ::step].transpose(order)
    _, gamma, beta = arguments(x.shape[-1:], -1, dtype)
    assert_same_bits(layer_norm(x, gamma, beta), layer_norm(x.copy(), gamma, beta))


def test_gamma_and_beta_may_differ_in_dtype():
    x, gamma, beta = arguments((3, 9), -1, np.float16)
    assert_same_bits(layer_norm(x, gamma.astype(np.float32), beta), layer_norm(x, gamma, beta))


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty_arrays(shape):
    y, mean, var, dx, dgamma, dbeta = both_passes(*arguments(shape))
    assert y.shape == dx.shape == shape
    assert mean.shape == var.shape == shape[:1]
    assert dgamma.tolist() == dbeta.tolist() == [0] * shape[1]


def overlapping(name):
    buffer = np.zeros(13, np.float32)
    return {"out": buffer[:12].reshape(3, 4), name: buffer[1:].reshape(3, 4) if name == "x" else buffer[9:]}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((3, 4))}, TypeError, "'x' must be float32, float16 or bfloat16, but got float64"),
        ({"x": np.float32(1)}, ValueError, "'x' must have at least one axis"),
        ({"gamma": normal(3)}, ValueError, r"'gamma' must have shape \(4,\), but got \(3,\)"),
        ({"beta": normal((1, 4))}, ValueError, r"'beta' must have shape \(4,\)"),
        ({"beta": None}, TypeError, "'beta' must be a NumPy array"),
        ({"gamma": normal(4, np.float16)}, TypeError, "'gamma' must be float32 or have the dtype of 'x'"),
        ({"begin_norm_axis": 2}, ValueError, r"'begin_norm_axis' must be in \[-2, 1\], but got 2"),
        ({"begin_params_axis": -(2**70)}, ValueError, "'begin_params_axis' must be in"),
        ({"begin_norm_axis": 1.0}, TypeError, "'begin_norm_axis' must be an integer"),
        ({"epsilon": -1.0}, ValueError, "'epsilon' must be in"),
        ({"epsilon": np.nan}, ValueError, "'epsilon' must be finite"),
        ({"return_stats": "no"}, TypeError, "'return_stats' must be True or False"),
        ({"out": np.zeros((4, 3), np.float32)}, ValueError, r"'out' must have shape \(3, 4\)"),
        ({"out": np.zeros((4, 3), np.float32).T}, ValueError, "'out'.*C-contiguous"),
        ({"out": np.zeros((3, 4), np.float16)}, TypeError, "'out' must be float32, but got float16"),
        ({"out": np.frombuffer(bytes(48), np.float32).reshape(3, 4)}, ValueError, "'out'.*read-only"),
        (overlapping("x"), ValueError, "must not overlap 'x'"),
        (overlapping("gamma"), ValueError, "must not overlap 'gamma'"),
        (overlapping("beta"), ValueError, "must not overlap 'beta'"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(changes, error, message):
    call = dict(zip(("x", "gamma", "beta"), arguments((3, 4)), strict=True), out=np.zeros((3, 4), np.float32)) | changes
    with pytest.raises(error, match=message):
        layer_norm(**call)
    assert not call["out"].any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dy": normal((4, 3))}, ValueError, r"'dy' must have shape \(3, 4\)"),
        ({"dy": normal((3, 4), np.float16)}, TypeError, "'dy' must have the dtype of 'x'"),
        ({"mean": normal(4)}, ValueError, r"'mean' must have shape \(3,\)"),
        ({"var": np.ones(3)}, TypeError, "'var' must be float32"),
    ],
)
def test_bad_arguments_of_the_gradient_are_named(changes, error, message):
    call = {"dy": normal((3, 4)), "x": normal((3, 4)), "gamma": normal(4), "mean": normal(3), "var": abs(normal(3))}
    with pytest.raises(error, match=message):
        layer_norm_grad(**call | changes)
