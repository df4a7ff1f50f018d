"""Adafactor's kernels for transposed and interleaved matrices, and for slices of one line, against float64."""

import itertools
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import finfo

import fastadafactor as fa

from .reference import adafactor_update, relative_error, step_error
from .support import assert_same_bits, assert_same_for_any_thread_count, bfloat16, normal

# On both sides of: the least area and side, a vector, a strip, a chunk, a panel, a block, and the most interleaved.
INTERLEAVED = [
    *[(64, 64, 3, 3), (31, 33, 3), (32, 32, 2), (15, 70, 3), (16, 70, 3), (70, 15, 2), (130, 77, 2, 2), (33, 47, 5, 5)],
    *[(37, 41, inner) for inner in (4, 7, 8, 15, 16, 17)],
    *[(40, 1025, 3), (700, 40, 3), (3, 40, 2, 50, 3), (33, 32, 32, 16), (33, 32, 27, 19), (40, 16, 16, 41, 2)],
]
TRANSPOSED = [(31, 33), (32, 32), (515, 259), (3, 5001), (5001, 3), (20, 9000), (9000, 20), (5, 33, 40), (1031, 50)]
# Small slices, on both sides of: the least row of them, a vector, a panel, a block, and the greatest area.
ABREAST = [
    *[(3, inner, 3, 3) for inner in (15, 16, 17, 160, 161, 500)],
    *[(70, 45, 3, 3), (2, 33, 1, 7), (2, 33, 7, 1), (3, 40, 2, 6), (2, 20, 16, 16), (2, 20, 1, 257), (4, 18, 2, 3, 3)],
    (2000, 5, 5),
]
LINES = [shape for n in (11, 12, 16, 17, 64, 257, 2048, 2049) for shape in [(35, 1, n), (35, n, 1)]] + [(3000, 1, 31)]


def in_order(array, order):
    return array.transpose(order).copy().transpose(np.argsort(order))


def orders(rank):
    if rank <= 3:
        return list(itertools.permutations(range(rank)))
    rest = tuple(range(2, rank))
    return [(0, 1, *rest), (0, *rest, 1), (*rest, 1, 0), (1, 0, *rest), (1, *rest, 0)]


def factored_last(array, factor):
    axes = sorted(np.argsort(array.shape, kind="stable")[-2:]) if factor == "largest" else (-2, -1)
    return np.moveaxis(array, axes, (-2, -1))


def uneven(shape, seed, dtype=np.float32):
    """Each line along each axis has a scale of its own, and the tails are heavy enough to be clipped."""
    grad = normal(shape, seed=seed) * np.exp(normal(shape, seed=seed + 100))
    for scales in np.ix_(*(np.exp(normal(length, seed=seed + length, scale=0.5)) for length in shape)):
        grad *= scales
    return grad.astype(dtype)


def assert_follows_formula(param, grads, order, factor, **options):
    param = in_order(param, order)
    optimizer = fa.Adafactor([param], 0.1, clip_threshold=0.5, factor=factor, min_dim_size_to_factor=2, **options)
    state, view = {}, factored_last(param, factor)
    for step, grad in enumerate(grads, 1):
        before, given = view.astype(np.float64), factored_last(grad, factor)
        update = adafactor_update(
            before, given, state, lr=0.1, clip=0.5, beta2=1 - step**-0.8, scale_parameter=True, **options
        )
        optimizer.step([in_order(grad, order)])
        if param.dtype == np.float32:
            assert step_error(before, view, update) < 2e-5, order
        else:
            allowed = float(finfo(param.dtype).eps) * np.maximum(abs(before - update), 2.0**-14) + 2e-5 * abs(update)
            assert (abs(before - update - view.astype(np.float64)) <= allowed).all(), order
    for key in state.keys() - {"exp_avg"}:
        saved = optimizer.state_dict()[f"state/0/{key}"]
        assert relative_error(np.sort(saved, None), np.sort(state[key], None)) < 2e-5


CASES = [(shape, "largest") for shape in INTERLEAVED] + [(shape, "last") for shape in TRANSPOSED + LINES]
CASES += [(shape, "last") for shape in ABREAST]


@pytest.mark.parametrize(("shape", "factor"), CASES, ids=str)
def test_every_order_of_axes_follows_the_formula(isa, shape, factor):
    param, grads = normal(shape), [uneven(shape, seed) for seed in (1, 2)]
    for order in orders(len(shape))[: 2 if param.size > 300_000 else None]:
        assert_follows_formula(param, grads, order, factor)


FEW = [((70, 37, 3, 3), "largest"), ((259, 130), "last"), ((50, 1, 33), "last"), ((50, 33, 1), "last")]
FEW += [((50, 170, 3, 3), "last")]


@pytest.mark.parametrize(("shape", "factor"), FEW, ids=str)
@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "options"),
    [
        (np.float16, np.float16, {}),
        (bfloat16, bfloat16, {"weight_decay": 0.1}),
        (np.float32, np.float64, {"beta1": 0.5, "weight_decay": 0.1}),
    ],
)
def test_other_dtypes_and_options(isa, shape, factor, dtype, grad_dtype, options):
    for order in orders(len(shape)):
        grads = [uneven(shape, seed, grad_dtype) for seed in (1, 2)]
        assert_follows_formula(normal(shape, dtype), grads, order, factor, **options)


@pytest.mark.parametrize(("shape", "factor"), FEW[:2], ids=str)
@pytest.mark.parametrize(("quiet", "loud"), [(1e-14, 1e8), (1e-24, 1.0), (1e-20, 1e-3), (1e-5, 1e14)])
def test_an_element_alone_in_its_row_and_column(isa, shape, factor, quiet, loud):
    grad = normal(shape, seed=1, scale=loud)
    grad[1] = grad[:, 2] = 0
    grad[1, 2] = quiet
    for order in orders(len(shape)):
        assert_follows_formula(normal(shape), [grad], order, factor)


@pytest.mark.parametrize("shape", [(32, 40_000, 2), (40_000, 32, 2)], ids=str)
def test_equal_terms_do_not_drift(shape):
    for order in (0, 1, 2), (1, 0, 2):
        assert_follows_formula(np.full(shape, 0.7, "f"), [np.full(shape, 0.3, "f")], order, "largest")


@pytest.mark.parametrize(("order", "factor"), [*((order, "largest") for order in orders(4)), ((0, 2, 3, 1), "last")])
def test_a_convolution_is_stepped_where_it_lies(order, factor):
    param, grad = (in_order(normal((256, 256, 3, 3), seed=seed), order) for seed in (0, 1))
    optimizer = fa.Adafactor([param], factor=factor)
    tracemalloc.start()
    optimizer.step([grad])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < param.nbytes / 8


@pytest.mark.parametrize("order", orders(4), ids=str)
def test_threads_and_bad_gradients(isa, order):
    param, grad = (in_order(normal((200, 70, 3, 3), bfloat16, seed), order) for seed in (0, 1))
    bad = grad.copy("K")
    bad[-1, -1, -1, -1] = np.inf

    def train():
        weights = param.copy("K")
        optimizer = fa.Adafactor([weights], factor="largest")
        optimizer.step([grad])
        before = [weights.copy(), *optimizer.state_dict().values()]
        with pytest.warns(RuntimeWarning, match="gradient"):
            optimizer.step([bad])
        for got, expected in zip([weights.copy(), *optimizer.state_dict().values()], before, strict=True):
            assert_same_bits(got, expected)
        return before

    assert_same_for_any_thread_count(train)


# One for each kernel, and one that is large enough to remember its RMS.
SPOILED = [(), (100,), (40, 1, 1), (40, 3, 3), (40, 1, 20), (40, 20, 1), (10, 16, 16), (1000, 3), (3, 1000), (300, 301)]


@pytest.mark.parametrize(("shape", "factor"), [*((shape, "last") for shape in SPOILED), *FEW[:1]], ids=str)
@pytest.mark.parametrize("place", [0, -1])
def test_nan_among_the_statistics_skips_the_parameter(isa, shape, factor, place):
    keys = ["exp_avg_sq_row", "exp_avg_sq_col"] if len(shape) > 1 else ["exp_avg_sq"]
    for order, key in itertools.product(orders(len(shape)), keys):
        param, grad = (in_order(normal(shape, seed=seed), np.array(order, int)) for seed in (0, 1))
        optimizer = fa.Adafactor([param], factor=factor)
        for _ in range(2):
            optimizer.step([grad])
        optimizer._states[0][key].flat[place] = np.nan
        before = [param.copy(), *optimizer.state_dict().values()]
        with pytest.warns(RuntimeWarning, match="the state is not finite"):
            optimizer.step([grad])
        for got, expected in zip([param.copy(), *optimizer.state_dict().values()], before, strict=True):
            assert_same_bits(got, expected)
