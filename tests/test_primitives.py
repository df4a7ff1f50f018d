"""Every elementwise primitive and activation against float64 formulas and MindSpore, from one table."""

import copy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastadafactor as fa

from .primitive_table import ARRAYS, BY_NAME, CASES, SQUARES, STATE, library_function
from .support import DTYPES, assert_same_bits, assert_same_for_any_thread_count, bfloat16

GOLDEN = dict(np.load(Path(__file__).parent / "golden/primitives.npz"))
LAYOUTS = [(np.float32,) * 2, (np.float16, np.float32), (bfloat16, np.float32), (np.float16,) * 2, (bfloat16,) * 2]
WIDTHS = [1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 511, 512, 513, 1041]


def assert_close(got, expected, name):
    assert got.shape == np.shape(expected), name
    rounding = 0 if got.dtype == np.float32 else float(ml_dtypes.finfo(got.dtype).eps) / 2
    np.testing.assert_allclose(
        got.astype(np.float64), expected, rtol=3e-6 + rounding, atol=3e-6, equal_nan=False, err_msg=name
    )


def check(case, values):
    before, expected = copy.deepcopy(values), case.expected(values)
    results = case.call(library_function(case), values)
    for name, result in results.items():
        assert (result is values.get(name)) == (name in case.updated)
    for name, array in ({name: values[name] for name in case.updated} | results).items():
        assert_close(array, expected[name], name)
    for name in (ARRAYS & values.keys()) - set(case.updated):
        assert_same_bits(values[name], before[name])


def without_repeats(case, values):
    """A repeat that is stepped in turn is rounded twice, which one float64 pass does not model."""
    if case.repeats == "in turn" and any(values[name].itemsize == 2 for name in case.updated):
        values["indices"] = np.arange(len(values["grad"]))[::-1].copy()
    return values


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_float64_in_every_layout_and_length(case, isa):
    for dtype, state_dtype in LAYOUTS:
        for width in WIDTHS:
            check(case, without_repeats(case, case.values((3, width), dtype, state_dtype)))


@pytest.mark.parametrize("case", [case for case in CASES if str(case) in GOLDEN], ids=str)
def test_matches_mindspore(case, isa):
    record = GOLDEN[str(case)]
    values = {name: record[name].copy() if record[name].ndim else record[name].item() for name in record.dtype.names}
    got = values | case.call(library_function(case), values)
    for name in {*case.updated, *case.results}:
        np.testing.assert_allclose(got[name], record[f"after {name}"], 1e-5, 1e-5, err_msg=name)


def test_golden_cases_cover_what_the_wheel_runs():
    assert set(GOLDEN) <= set(map(str, CASES))
    # With the two FusedAdaFactor kernels, which have their own, these are the 47 operations that it runs.
    assert len({name.split("-")[0] for name in GOLDEN}) == 45


@pytest.mark.parametrize("case", BY_NAME.values(), ids=str)
def test_large_arrays_give_the_same_bits_on_any_thread_count(case, isa):
    values = case.values((259, 331), bfloat16, index_count=600)

    def compute():
        fresh = copy.deepcopy(values)
        return [*case.call(library_function(case), fresh).values(), *map(fresh.get, case.updated)]

    assert_same_for_any_thread_count(compute)


@pytest.mark.parametrize("case", BY_NAME.values(), ids=str)
def test_threads_cover_every_element_once(case):
    fa.set_num_threads(3)
    check(case, case.values((259, 331), index_count=400))


@pytest.mark.parametrize("case", BY_NAME.values(), ids=str)
def test_empty_and_zero_dimensional_arrays(case):
    needs_an_axis = case.repeats or "axis" in case.attributes
    for shape in [(0,), (0, 3), (3, 0), (1,), (5,), (2, 3, 4, 5), *([] if needs_an_axis else [()])]:
        check(case, case.values(shape))


@pytest.mark.parametrize("case", BY_NAME.values(), ids=str)
def test_nothing_outside_the_arrays_is_written(case, isa):
    for dtype in DTYPES:
        for offset, width in [(1, 1), (2, 7), (3, 171), (5, 519)]:
            values, margins = case.values((3, width), dtype), []
            written = {name: values[name] for name in case.updated}
            if case.results == ["out"]:
                written["out"] = case.call(library_function(case), values)["out"]
            for name, array in written.items():
                padded = np.full(array.size + 64, 7, array.dtype)
                values[name] = padded[offset : offset + array.size].reshape(array.shape)
                values[name][...] = array
                margins += [padded[:offset], padded[offset + array.size :]]
            case.call(library_function(case), values, **{name: values[name] for name in {"out"} & values.keys()})
            assert all((margin == 7).all() for margin in margins)


@given(st.sampled_from(CASES), st.lists(st.integers(1, 9), min_size=1, max_size=4), st.data())
def test_each_operand_may_have_its_own_dtype(case, shape, data):
    values = case.values(tuple(shape))
    for name in sorted((ARRAYS & values.keys()) - SQUARES):
        values[name] = values[name].astype(data.draw(st.sampled_from(DTYPES)))
    check(case, without_repeats(case, values))


@pytest.mark.parametrize("case", [case for case in CASES if "grad" in case.inputs and "var" in case.updated], ids=str)
def test_no_step_where_nothing_has_accumulated(case, isa):
    zeros = dict.fromkeys({"epsilon", "l2", "l2_shrinkage", "weight_decay"}, 0.0)
    values = case.values((3, 19))
    values |= {name: zeros[name] for name in zeros.keys() & values.keys()}
    if "GradientDescent" in case.name and "l1" in values:
        values["l1"] = 0.0
    for name in (STATE | {"grad"}) & values.keys():
        values[name][...] = 0
    expected = values["var"].copy()
    if "Ftrl" in case.name:  # its weight is a function of the state, and 0 while |linear| <= l1
        expected[values.get("indices", ...)] = 0
    case.call(library_function(case), values)
    np.testing.assert_array_equal(values["var"], expected)
    assert all(np.isfinite(values[name]).all() for name in case.updated)


@pytest.mark.parametrize("lr_power", [-0.5, -0.3, -0.01, -2.0, 0.0])
def test_ftrl_keeps_its_digits_for_any_accumulator(lr_power, isa):
    case = BY_NAME["ApplyFtrl"].but(lr_power=lr_power, lr=1e-3)
    values = case.values((8, 50))
    values["accum"] *= np.float32([0, 1e-15, 1e-6, 1e-2, 1, 1e2, 1e4, 1e7])[:, None]
    values["var"], values["grad"], values["linear"] = -abs(values["var"]), abs(values["grad"]), abs(values["linear"])
    expected = case.expected(values)
    case.call(fa.ops.apply_ftrl, values)
    np.testing.assert_allclose(values["linear"], expected["linear"], rtol=1e-5)


def test_centered_rms_prop_waits_for_a_positive_variance(isa):
    for case in BY_NAME["ApplyCenteredRMSProp"], BY_NAME["SparseApplyCenteredRMSProp"]:
        values = case.values((3, 19))
        values["mean_gradient"][...] = 50
        before = copy.deepcopy(values)
        case.call(library_function(case), values)
        assert_same_bits(values["var"], before["var"])
        assert_same_bits(values["moment"], before["moment"])
        assert (values["mean_square"] != before["mean_square"]).any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_much_repeated_index_is_summed_without_drift(dtype, isa):
    var, accum, grad = np.zeros((2, 3), np.float32), np.zeros((2, 3), np.float32), np.full((300_000, 3), 0.1, dtype)
    fa.ops.sparse_apply_adagrad(var, accum, grad, np.ones(len(grad), np.int32), lr=1.0)
    np.testing.assert_allclose(accum, [[0] * 3, [(float(grad[0, 0]) * len(grad)) ** 2] * 3], rtol=1e-6)


def test_a_lazy_step_touches_only_its_rows():
    resource = pytest.importorskip("resource")
    table = [np.zeros((1 << 22, 64), np.float32) for _ in range(3)]  # 3 GB of pages that do not exist yet
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    fa.ops.fused_sparse_lazy_adam(
        *table, 0.9, 0.999, 0.5, 0.9, 0.999, 0.0, np.ones((2, 64), np.float32), [7, 4_000_000]
    )
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 400
    np.testing.assert_allclose(table[0][[6, 7, 4_000_000], 0], [0, -0.5, -0.5], rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_assignment_within_a_dtype_keeps_every_bit(isa, dtype):
    fa.set_num_threads(3)
    value = np.frombuffer(np.random.default_rng(0).bytes(400 * 1204), dtype).reshape(400, -1)
    for part in value, value[:, 1:-2], value[::-1, :5]:
        assert fa.ops.dynamic_assign(np.zeros(part.shape, dtype), part).tobytes() == part.tobytes()


@pytest.mark.parametrize("name", ["ApplyAddSign", "ApplyPowerSign"])
def test_signs_of_zeros_subnormals_infinities_and_nan(isa, name):
    special = np.float32([0, -0.0, 1e-40, -1e-40, 1, -1, 3, -3, np.inf, -np.inf, np.nan])
    m, grad = (each.copy() for each in np.meshgrid(special, special))
    case = BY_NAME[name]
    values = case.values(m.shape) | {"m": m, "grad": grad}
    with np.errstate(invalid="ignore"):
        expected = case.expected(values)["var"]
    np.testing.assert_allclose(case.call(library_function(case), values)["var"], expected, rtol=1e-5, atol=1e-6)
