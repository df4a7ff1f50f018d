"""fa.Adafactor against the float64 formula."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastadafactor as fa

from .reference import adafactor_update, relative_error, step_error
from .support import DTYPES, assert_same_bits, assert_same_for_any_thread_count, bfloat16, normal, run_python

# Every layout, with one block and with several.
SHAPES = [
    *[(), (1,), (1, 1), (1, 5), (5, 1), (8, 4, 3, 3), (70001,), (64, 64), (515, 259), (20000, 17), (40, 9000)],
    *[(3, 50001), (50001, 3), (70000, 1), (1, 70000), (768, 8), (8, 768), (5, 130, 70), (37, 600, 3), (9, 2, 700)],
    *[(130, 77, 3, 3), (300, 129, 1, 1), (33, 3, 7, 7), (50, 16, 16), (41, 1, 200), (41, 200, 1), (3, 2, 2)],
    *[(101, 20, 20), (7, 40, 50), (33, 5, 9), (5, 200, 10), (1000, 31), (1000, 12)],
    *[(9, 5, size, size) for size in (2, 4, 5)],
]
EDGES = [n + d for n in (4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096, 16384, 32768, 65536) for d in (-1, 0, 1)]


def uneven_gradient(shape, seed):
    """Heavy-tailed, so that rows and columns differ and the update is clipped."""
    return normal(shape, seed=seed) * np.exp(normal(shape, seed=seed + 100))


def assert_follows_formula(param, grads, lr=0.1, clip=1.0, **options):
    optimizer = fa.Adafactor([param], lr=lr, clip_threshold=clip, **options)
    options.setdefault("scale_parameter", True)
    state = {}
    for step, grad in enumerate(grads, 1):
        before = param.copy()
        update = adafactor_update(before, grad, state, lr=lr, clip=clip, beta2=1 - step**-0.8, **options)
        optimizer.step([grad])
        assert step_error(before, param, update) < 2e-5
    saved = optimizer.state_dict()
    for key, expected in state.items():
        assert relative_error(saved[f"state/0/{key}"], expected) < 2e-5


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"beta1": 0.5, "weight_decay": 0.1, "clip": 0.5}, {"scale_parameter": False, "clip": 50}], ids=str
)
def test_follows_the_formula(isa, shape, options):
    assert_follows_formula(normal(shape), [uneven_gradient(shape, seed) for seed in (1, 2, 3)], **options)


@pytest.mark.parametrize("pattern", [(-1,), (-1, 3), (3, -1), (-1, 19), (19, -1), (-1, 2, 3)], ids=str)
def test_lengths_around_each_vector_and_block_size(isa, pattern):
    for length in EDGES:
        shape = tuple(length if n < 0 else n for n in pattern)
        assert_follows_formula(normal(shape), [uneven_gradient(shape, 1)], clip=0.5)


@given(st.lists(st.integers(1, 40), max_size=4).filter(lambda s: np.prod(s) < 1e5), st.integers(-12, 12), st.booleans())
def test_any_shape_and_gradient_scale(isa, shape, exponent, momentum):
    grads = [uneven_gradient(tuple(shape), seed) * np.float32(10.0**exponent) for seed in (1, 2)]
    assert_follows_formula(normal(tuple(shape)), grads, lr=1.0, beta1=0.25 if momentum else None)


@pytest.mark.parametrize("shape", [(4096, 4096), (1 << 24,), (2_000_003, 2), (2, 2_000_003), (1_100_000, 9)], ids=str)
def test_error_does_not_grow_with_size(shape):
    assert_follows_formula(normal(shape), [uneven_gradient(shape, 1)], clip=0.5)


@pytest.mark.parametrize("shape", [(2048, 2048), (1 << 22,), (200, 20000), (400_000, 10)], ids=str)
def test_equal_terms_do_not_drift(isa, shape):
    assert_follows_formula(np.full(shape, 0.7, np.float32), [np.full(shape, 0.3, np.float32)], clip=0.5)


@pytest.mark.parametrize("warmup_init", [False, True])
@pytest.mark.parametrize("steps_taken", [0, 500, 40_000])
@pytest.mark.parametrize("decay_rate", [-0.7, 0.7])
def test_relative_steps(warmup_init, steps_taken, decay_rate):
    param, grad = np.zeros((9, 20), np.float32), normal((9, 20))
    optimizer = fa.Adafactor([param], warmup_init=warmup_init, decay_rate=decay_rate)
    optimizer.load_state_dict(optimizer.state_dict() | {"state/0/step": np.array(steps_taken)})
    optimizer.step([grad])
    step = steps_taken + 1
    lr = min(1e-6 * step if warmup_init else 1e-2, step**-0.5)
    update = adafactor_update(0 * grad, grad, {}, lr=lr, beta2=1 - step**-0.7, scale_parameter=True)
    assert relative_error(-param, update) < 2e-5


@pytest.mark.parametrize("shape", [(6, 7), (300, 200), (3, 300), (300, 3), (40, 3, 3)], ids=str)
@pytest.mark.parametrize("eps", [(1e-30, 1e-3), (0, 1e-3)])
@pytest.mark.parametrize("scale", [1e8, 1e-3, 0])
def test_zero_rows_and_columns(isa, shape, eps, scale):
    param, grad = normal(shape), normal(shape, seed=1, scale=scale)
    grad[..., 1, :] = grad[..., 2] = 0
    before = param.copy()
    assert_follows_formula(param, [grad, grad], eps=eps, clip=0.5)
    assert_same_bits(param[grad == 0], before[grad == 0])


@pytest.mark.parametrize("shape", [(20, 30), (3, 300), (300, 3), (40, 3, 3)], ids=str)
@pytest.mark.parametrize(("quiet", "loud"), [(1e-14, 1e8), (1e-24, 1.0), (1e-5, 1e16)])
def test_an_element_alone_in_its_row_and_column(isa, shape, quiet, loud):
    """Its update is huge. The floor binds, its square underflows, or the update's square overflows."""
    grad = normal(shape, seed=1, scale=loud)
    grad[..., 1, :] = grad[..., 2] = 0
    grad[..., 1, 2] = quiet
    assert_follows_formula(normal(shape), [grad])


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("shape", [(70001,), (515, 259), (3, 5001), (5001, 3), (130, 7, 3, 3)], ids=str)
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_16_bit_weights_round_the_float32_result(isa, dtype, shape, rounding):
    param, grad = normal(shape, dtype), normal(shape, dtype, seed=1)
    wide = param.astype(np.float32)
    fa.Adafactor([wide], lr=0.01).step([grad.astype(np.float32)])
    fa.Adafactor([param], lr=0.01, rounding=rounding).step([grad])
    if rounding == "nearest":
        assert_same_bits(param, wide.astype(dtype))
    else:
        below, above = (np.nextafter(param, np.array(end, dtype)).astype(np.float32) for end in (-np.inf, np.inf))
        assert np.all((below < wide) & (wide < above))


@pytest.mark.parametrize("dtype", DTYPES)
def test_same_bits_for_any_thread_count(isa, dtype):
    params = [normal(shape, dtype) for shape in [*SHAPES, (1100, 1000)]]
    grads = [normal(param.shape, dtype, seed=1) for param in params]

    def train():
        together, alone = [param.copy() for param in params], [param.copy() for param in params]
        optimizer = fa.Adafactor(together, clip_threshold=0.5, max_grad_norm=1.0)
        optimizer.step(grads)
        optimizer.step(grads)
        for param, grad in zip(alone, grads, strict=True):
            fa.Adafactor([param], clip_threshold=0.5).step([grad])
        return [*together, *alone, *optimizer.state_dict().values()]

    assert_same_for_any_thread_count(train)


@pytest.mark.parametrize("shape", [(7746, 7746), (15_000_000, 4), (4, 15_000_000), (600, 100_000)], ids=str)
def test_a_step_on_240_mb_takes_at_most_16_mb_more(shape):
    result = run_python(f"""
        import resource, sys, numpy as np, fastadafactor as fa
        param, grad = np.full({shape}, 1, np.float32), np.full({shape}, 1, np.float32)
        optimizer = fa.Adafactor([param])
        state = np.ones(sum({shape}), np.float32)  # stands for the state, whose pages the first step touches
        del state
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        optimizer.step([grad])
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * (1 if sys.platform == "darwin" else 1024))
    """)
    assert int(result.stdout) <= 16e6
