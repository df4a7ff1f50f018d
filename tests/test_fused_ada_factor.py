"""The values that the FusedAdaFactor kernel and its functions compute."""

from pathlib import Path

import numpy as np
import pytest

import fastadafactor as fa

from .kernel_inputs import FLAGS, STATE, kernel_inputs
from .reference import adafactor_update, relative_error, step_error
from .support import DTYPES, assert_same_bits, bfloat16, normal

GOLDEN = dict(np.load(Path(__file__).parent / "golden/adafactor.npz"))
SHAPES = [(70,), (40, 50), (300, 3), (3, 300), (20, 3, 3), (20, 1, 1), (5, 20, 20)]


@pytest.mark.parametrize("number", sorted({int(key.split("/")[0]) for key in GOLDEN}))
@pytest.mark.parametrize("through", ["launch", "function"])
def test_matches_mindspore(isa, number, through):
    scalars, gradient, flags = (GOLDEN[f"{number}/{key}"] for key in ("scalars", "gradient", "flags"))
    written = [GOLDEN[f"{number}/{name}"][0].copy() for name in STATE]
    inputs = [scalars[:2], *scalars[2:7], gradient, *written, *scalars[7:]]
    name = "FusedAdaFactorWithGlobalNorm" if len(inputs) == 13 else "FusedAdaFactor"
    if through == "launch":
        getattr(fa, name)(gradient.shape, gradient.dtype, *flags).launch(inputs)
    else:
        assert fa.ops.REGISTRY[name](*inputs, **dict(zip(FLAGS, flags, strict=True))) is written[0]
    # In float16, MindSpore steps with the rounded statistics, which may move a result to the next value.
    tolerance = 2e-6 if gradient.dtype == np.float32 else 1e-3
    for key, array in zip(STATE, written, strict=True):
        np.testing.assert_allclose(array, GOLDEN[f"{number}/{key}"][1], rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("norm", [1e-25, 3.0, 1e25])
def test_the_gradient_is_divided_before_it_is_squared(isa, shape, norm):
    inputs = kernel_inputs(shape, gradient=normal(shape, seed=1, scale=norm))
    before = inputs["param"].copy()
    fa.ops.fused_ada_factor_with_global_norm(*inputs.values(), norm)
    state = {}
    update = adafactor_update(before, inputs["gradient"].astype(np.float64) / norm, state, lr=0.1, beta2=0.8)
    assert step_error(before, inputs["param"], update) < 2e-5
    assert all(relative_error(inputs[key], value) < 2e-5 for key, value in state.items())


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("scale", [1e-5, 1e-4, 300, "one quiet row"])
def test_16_bit_state_neither_freezes_nor_overflows(isa, shape, dtype, scale):
    signs = np.sign(normal(shape, seed=1))
    gradient = signs * (1 if isinstance(scale, str) else scale)
    if isinstance(scale, str):
        gradient[1] *= 1e-4
    inputs = kernel_inputs(shape, dtype, gradient=gradient.astype(dtype), param=np.zeros(shape, dtype))
    inputs["lr"], inputs["beta2t"] = np.float32(0.01), np.float32(0.2)
    for _ in range(10):
        fa.FusedAdaFactor(shape, dtype).launch(list(inputs.values()))
    assert all(np.isfinite(inputs[name].astype(np.float32)).all() for name in STATE)
    np.testing.assert_allclose(inputs["param"].astype(np.float32), -0.1 * signs, rtol=0.15)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "value"), [(dtype, value) for dtype in DTYPES for value in (np.nan, -np.inf)] + [(np.float32, 1e20)]
)
def test_a_bad_gradient_raises_with_nothing_changed(isa, shape, dtype, value):
    inputs = kernel_inputs(shape, dtype)
    inputs["gradient"].flat[-1] = value
    with pytest.raises(FloatingPointError, match="gradient is not finite"):
        fa.FusedAdaFactor(shape, dtype, True, True, True).launch(list(inputs.values()))
    for name in STATE:
        assert_same_bits(inputs[name], kernel_inputs(shape, dtype)[name])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_statistics_that_do_not_move(isa, shape):
    """With beta2t = 1, a zero statistic meets a gradient that is not zero."""
    inputs = kernel_inputs(shape, beta2t=1.0)
    before = inputs["param"].copy()
    fa.ops.fused_ada_factor(*inputs.values())
    assert step_error(before, inputs["param"], adafactor_update(before, inputs["gradient"], {}, lr=0.1, beta2=1)) < 2e-5


def test_the_function_takes_python_numbers_other_strides_and_float32_state():
    gradient = np.asfortranarray(normal((4, 6), np.float16, seed=1))
    param, row, column = normal((4, 6), np.float16), np.zeros(4, np.float32), np.zeros(6, np.float32)
    state = {}
    expected = param - adafactor_update(param, gradient, state, lr=0.1, beta2=0.5)
    fa.ops.fused_ada_factor((1e-30, 1e-3), 1, 0, 0.5, 0, 0.1, gradient, param, None, row, column, None)
    assert_same_bits(param, expected.astype(np.float16))
    np.testing.assert_allclose(row, state["exp_avg_sq_row"], rtol=1e-6)
