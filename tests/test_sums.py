import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from fastadafactor.ops import reduce_mean, reduce_sum

from .support import DTYPES, assert_same_bits, assert_same_for_any_thread_count, bfloat16, normal, unaligned

LARGE = [(300_001,), (70_001, 3), (3, 70_001), (517, 1031), (33, 4099), (9, 2001, 7), (2001, 9, 7), (40, 30, 3, 3, 17)]


def every_axis(rank):
    return [axes for count in range(rank + 1) for axes in itertools.combinations(range(rank), count)]


def assert_sums(x, axis, keepdims=False):
    exact = x.astype(np.float64)
    for ours, theirs in ((reduce_sum, np.sum), (reduce_mean, np.mean)):
        got, expected = ours(x, axis, keepdims, np.float64), theirs(exact, axis, keepdims=keepdims)
        assert type(got) is type(expected)
        assert got.shape == expected.shape
        bound = (1e-13 if x.dtype == np.float32 else 2e-7) * theirs(abs(exact), axis, keepdims=keepdims)
        assert np.all(abs(got - expected) <= bound)
        assert_same_bits(ours(x, axis, keepdims), got.astype(np.float32).astype(x.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_lengths_around_each_vector_and_batch(isa, dtype):
    for length in [*range(1, 36), 63, 64, 65, 127, 128, 129, 255, 257, 4095, 4096, 4097]:
        for shape in [(length, 19), (131, length)]:
            for axis in (0, 1):
                assert_sums(normal(shape, dtype), axis)


@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_every_choice_of_axes(isa, shape):
    x = normal(shape, np.float16 if len(shape) == 2 else np.float32)
    for axis in every_axis(x.ndim):
        assert_sums(x, axis)


@given(st.data(), array_shapes(min_dims=0, max_dims=5, max_side=11), st.sampled_from(DTYPES), st.booleans())
def test_any_view(isa, data, shape, dtype, keepdims):
    x = np.asarray(normal(shape, dtype)[data.draw(basic_indices(shape, allow_newaxis=True))])
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))
    if x.size:
        assert_sums(x, data.draw(st.sampled_from([None, *every_axis(x.ndim)])), keepdims)


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_views(isa, dtype):
    x = normal((301, 403), dtype, scale=0.1)
    views = x.T, x[::-1], x[:, ::-1], x[::2, ::3], x[:, :5], np.broadcast_to(x[0], x.shape), unaligned(x)
    for view in (*views, np.broadcast_to(x[:, :1], x.shape), np.broadcast_to(x[0, 0], x.shape)):
        for axis in (0, 1, None):
            assert_sums(view, axis)


def test_the_result_is_laid_out_as_numpys():
    x = normal((4, 5, 6, 7)).transpose(2, 0, 3, 1)
    assert reduce_sum(x, 1).strides == x.sum(1).strides


def test_byte_swapped_mapped_and_listed_inputs(tmp_path):
    x = normal((5, 7))
    np.save(tmp_path / "x.npy", x)
    for other in (x.astype(">f4"), np.load(tmp_path / "x.npy", mmap_mode="r"), x.tolist()):
        assert_same_bits(reduce_sum(other, np.int64(-1)), reduce_sum(x, [1]))
    assert_same_bits(reduce_mean(np.float16(3)), np.float16(3))


def test_float16_ones_do_not_stall_at_2048(isa):
    assert_same_bits(reduce_sum(np.ones((3000, 4), np.float16), 0), np.full(4, 3000, np.float16))


def test_float32_ones_do_not_stall_at_2_to_the_24():
    ones = np.broadcast_to(np.ones(64, np.float32), (2**24 + 2**20, 64))
    assert_same_bits(reduce_sum(ones, 0), np.full(64, 2**24 + 2**20, np.float32))


@pytest.mark.parametrize(("dtype", "large"), [(np.float32, 3e38), (np.float16, 6e4), (bfloat16, 3e38)])
def test_only_the_result_can_overflow(isa, dtype, large):
    x = np.full((300, 300), large, dtype)
    for axis in (0, 1):
        assert_same_bits(reduce_mean(x, axis), x[0])
        assert np.all(reduce_sum(x, axis) == np.inf)


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values_stay_in_their_own_sums(isa, dtype):
    x = np.zeros((4, 37), dtype)
    x[0, 36], x[1, 3], x[2, :2] = np.nan, np.inf, [np.inf, -np.inf]
    x[3].view(f"u{x.itemsize}")[5] = 1  # the smallest subnormal
    for rows, axis in ((x, 1), (x.T.copy(), 0)):
        got = reduce_sum(rows, axis).astype(np.float64)
        np.testing.assert_array_equal(got, [np.nan, np.inf, np.nan, float(x[3, 5])])


def test_empty_arrays():
    x = np.ones((0, 3), np.float16)
    assert_same_bits(reduce_sum(x, 0), np.zeros(3, np.float16))
    assert_same_bits(reduce_sum(x, dtype=np.float32), np.float32(0))
    assert reduce_sum(x, 1, keepdims=True).shape == (0, 1)
    assert np.isnan(reduce_mean(x, 0)).all()


@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_thread_count_does_not_change_the_bits(isa, shape):
    x = normal(shape)
    assert_same_for_any_thread_count(lambda: [reduce_sum(x, axis, dtype=float) for axis in every_axis(x.ndim)])


@pytest.mark.parametrize("axis", [0, 1, None])
def test_the_input_is_not_copied(axis):
    x = np.ones((2048, 2048), np.float16).T
    reduce_sum(x, axis)
    tracemalloc.start()
    reduce_sum(x, axis, dtype=np.float32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 16


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": np.ones(3)}, TypeError, "'x' must be float32, float16 or bfloat16, but got float64"),
        ({"x": np.arange(3)}, TypeError, "'x' must be float32.*int64"),
        ({"x": np.ma.ones(3, np.float32)}, TypeError, "'x' must be a NumPy array without a mask"),
        ({"x": None}, TypeError, "'x' must be a NumPy array"),
        ({"axis": 2}, ValueError, r"'axis' must be in \[-2, 1\], but got 2"),
        ({"axis": (0, -2)}, ValueError, "'axis' must name each axis once"),
        ({"axis": 1.0}, TypeError, "'axis' must be an integer"),
        ({"x": np.float32(1), "axis": 0}, ValueError, "0-d"),
        ({"dtype": np.int32}, TypeError, "'dtype' must be float32, float16, bfloat16 or float64, but got int32"),
        ({"dtype": object}, TypeError, "'dtype' must be"),
        ({"keepdims": "yes"}, TypeError, "'keepdims' must be True or False"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        reduce_sum(**{"x": normal((2, 3))} | arguments)
