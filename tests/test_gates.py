"""A native gate accepts nothing that the Python check refuses, and accepts whatever that check passes on to it."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import fastadafactor as fa
from fastadafactor import _checks, _native
from fastadafactor.ops import _driver, sums

from .layouts import LAYOUTS
from .operations import OPERATIONS
from .support import DTYPES, bfloat16, normal

REFUSALS = TypeError, ValueError, IndexError
SHAPES = st.sampled_from([(2, 3), (3, 64), (2, 2, 64), (1, 1), (0, 4), (2, 0)])
OTHER_DTYPES = [*DTYPES, np.float64, ">f4", ">f2", np.int16, np.int32, np.int64, np.uint32, np.complex64, bool]
NUMBERS = [0, 1, -1, 2, 2**70, 0.0, 0.5, 1.0, -0.5, 1 - 1e-9, 1e-50, 3.4028234e38, 3.4028236e38, np.nan, np.inf]
NUMBERS += [True, False, None, "1", 1j, [0.5], np.True_, np.float16(0.5), bfloat16(0.5), np.int64(1), np.uint8(1)]
NUMBERS += [np.array(0.5), np.ones((1, 1), int), np.ones(2), np.array([0.5], object), np.array(True), np.ma.masked]


class Subclass(np.ndarray):
    pass


def shifted(array):
    """As much of the array as there is, from its second element."""
    return array.reshape(-1)[1:]


ARRAY_CHANGES = st.one_of(
    st.sampled_from([layout.copy for layout in LAYOUTS.values()]),
    st.sampled_from(OTHER_DTYPES).map(lambda dtype: lambda array: abs(array).astype(dtype)),
    st.sampled_from([np.transpose, np.ravel, np.ma.array, np.ndarray.tolist, shifted, np.negative]),
    st.sampled_from([lambda a: a[None], lambda a: a[1:], lambda a: a + 2, lambda a: a.view(Subclass), lambda a: None]),
)


def spoiled(data, arguments):
    """Changes up to two arguments, and may then make two arrays share memory."""
    arguments = dict(arguments)
    arrays = sorted(name for name, value in arguments.items() if isinstance(value, np.ndarray))
    for name in data.draw(st.lists(st.sampled_from(sorted(arguments)), max_size=2, unique=True)):
        if name in arrays:
            arguments[name] = data.draw(ARRAY_CHANGES)(arguments[name])
        else:
            arguments[name] = data.draw(st.sampled_from(NUMBERS))
    arrays = [name for name in arrays if type(arguments[name]) is np.ndarray]
    if len(arrays) > 1 and data.draw(st.booleans()):
        names = data.draw(st.lists(st.sampled_from(arrays), min_size=2, max_size=2, unique=True))
        first, second = map(arguments.get, names)
        offset = data.draw(st.sampled_from([0, 4, max(first.nbytes - 4, 0), first.nbytes]))
        memory = np.zeros(first.nbytes + second.nbytes + 4, np.uint8)
        for name, array, start in zip(names, (first, second), (0, offset), strict=True):
            arguments[name] = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    return arguments


def drawn_arguments(data, name):
    return OPERATIONS[name].arguments(data.draw(SHAPES), data.draw(st.sampled_from(DTYPES)))


@settings(max_examples=1500)
@given(st.data(), st.sampled_from([name for name, each in OPERATIONS.items() if each.function in _driver._declared]))
def test_the_elementwise_gate(data, name):
    operation = _driver.describe(OPERATIONS[name].function)
    arguments = drawn_arguments(data, name)
    parameters = operation.parameters[: operation.argument_count]
    defaults = {"flag": False, "number": 0.0}
    arguments = {each.name: arguments.get(each.name, defaults.get(each.role.kind)) for each in parameters}
    arguments, plan = tuple(spoiled(data, arguments).values()), _native.elementwise.Plan(operation)
    try:
        checked = _driver._checked(operation, arguments)
    except REFUSALS:
        assert plan.run(arguments, 1) is None
    else:
        assert plan.run(checked, 1, True) is not None


@settings(max_examples=800)
@given(st.data(), st.sampled_from(["layer_norm", "layer_norm, out", "layer_norm_grad"]))
def test_layer_norms_gates(data, name):
    function, kernel = OPERATIONS[name].function, _native.layer_norm
    gate = kernel.backward if function is fa.ops.layer_norm_grad else kernel.forward
    arguments = spoiled(data, drawn_arguments(data, name) | {"epsilon": 0.1, "begin_norm_axis": -1})
    accepted = []

    def declining_at_first(*values):
        result = gate(*values)
        accepted.append(result is not None)
        return result if len(accepted) > 1 else None

    stand_in = SimpleNamespace(forward=declining_at_first, backward=declining_at_first)
    with mock.patch.object(_native, "layer_norm", stand_in):
        try:
            function(**arguments)
        except REFUSALS:
            assert accepted == [False]
        else:
            assert accepted[1:] == ([True] if np.size(arguments["x"]) else [])


@settings(max_examples=300)
@given(SHAPES, st.sampled_from(list(LAYOUTS)), *[st.sampled_from(OTHER_DTYPES).map(np.dtype)] * 2)
def test_the_gate_of_the_sums(shape, layout, dtype, result_dtype):
    x = LAYOUTS[layout].copy(np.ones(shape, dtype))
    accepted = _native.sums.reduce(x, 1, False, result_dtype, False, 1) is not None
    try:
        sums._reduce_declined(x, 1, False, result_dtype, False)
    except REFUSALS:
        assert not accepted
    else:
        assert accepted == (x.size > 0)


@settings(max_examples=200)
@given(SHAPES, st.sampled_from(DTYPES), ARRAY_CHANGES)
def test_the_gate_of_the_activations_that_take_rows(shape, dtype, change):
    x = change(normal(shape, dtype))
    try:
        checked = _checks.readable("x", x)
    except REFUSALS:
        assert not _native.elementwise.is_clean(x)
    else:
        assert _native.elementwise.is_clean(checked)
        assert (checked is x) == (_native.elementwise.is_clean(x) and x.flags.c_contiguous)
