"""Every function of fa.ops, in every layout, gives the bits that it gives for contiguous copies."""

import numpy as np
import pytest

import fastadafactor as fa

from .layouts import LAYOUTS
from .operations import OPERATIONS
from .support import DTYPES, run_python

# The sums transpose up to 8 and fold below 128. Rows are read in place from 64, which is also a copy's tile. Stores are
# aligned from 256 in LayerNorm and 384 elsewhere. An indexed row is long from 2048. Pieces and segments have 4096.
WIDTHS = [8, 9, 63, 64, 127, 128, 255, 256, 383, 384, 2047, 2048, 4096, 4097]
SHAPES = [*((3, width) for width in WIDTHS), (2, 3, 4, 63), (2, 3, 4, 64)]
THREADED = (67, 1031)


def arrays_in(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}


def contents(arrays):
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


def check(operation, arguments, layout, names):
    laid_out = {
        name: LAYOUTS[layout].copy(array) if name in names else array.copy()
        for name, array in arrays_in(arguments).items()
    }
    copies = {name: array.copy() for name, array in laid_out.items()}
    flags = [laid_out[name].flags for name in operation.written]
    if all(each.writeable and each.c_contiguous and each.aligned for each in flags):
        got = contents(operation.outcome(arguments | laid_out))
        same = got == contents(operation.outcome(arguments | copies))
        assert same, (layout, {name: (laid_out[name].shape, laid_out[name].dtype) for name in names})
    else:
        with pytest.raises(ValueError, match="|".join(f"'{name}'" for name in names)):
            operation.outcome(arguments | laid_out)
    assert contents(laid_out.values()) == contents(copies.values())


def test_the_table_has_every_function():
    assert {each.function.__name__ for each in OPERATIONS.values()} == set(fa.ops.__all__) - {"REGISTRY"}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_array_alone_and_all_inputs_together(name):
    operation = OPERATIONS[name]
    for index, shape in enumerate(SHAPES):
        # Both sides of a threshold get float32, and one of the 16-bit types.
        for dtype in np.float32, DTYPES[1 + index // 2 % 2]:
            arguments = operation.arguments(shape, dtype)
            arrays = arrays_in(arguments).keys()
            alone = [{each} for each in arrays] if dtype == np.float32 else []
            for layout in LAYOUTS:
                for names in [arrays - set(operation.written), *alone]:
                    check(operation, arguments, layout, names)


@pytest.mark.parametrize("name", OPERATIONS)
def test_threads_that_start_within_a_row(name, isa):
    fa.set_num_threads(3)
    operation = OPERATIONS[name]
    arguments = operation.arguments(THREADED, np.float32)
    for layout in LAYOUTS if isa == fa.info()["available_isas"][-1] else ["row_slice", "fortran"]:
        check(operation, arguments, layout, arrays_in(arguments).keys() - set(operation.written))


def test_a_stack_of_128_kib_is_enough():
    """That is musl's default, for Python's threads and for OpenMP's. The rows of 1e-30 take LayerNorm's slow paths."""
    code = """
        import threading, numpy as np, fastadafactor as fa
        from concurrent.futures import ThreadPoolExecutor
        from tests.operations import OPERATIONS
        def run_all():
            for operation in OPERATIONS.values():
                for shape in (5, 9), (2, 3, 4, 64), (9, 8200):
                    given = operation.arguments(shape, np.float32)
                    read = {name: x for name, x in given.items() if np.ndim(x) > 1 and name not in operation.written}
                    operation.outcome(given)
                    operation.outcome(given | {name: np.asfortranarray(x) for name, x in read.items()})
            x = np.float32([[1e-30, 3e-30] * 40_000] * 2)
            y, mean, var = fa.ops.layer_norm(x, np.ones_like(x[0]), x[0], epsilon=0, return_stats=True)
            return fa.ops.layer_norm_grad(y, x, x[0], mean, var, epsilon=0)[1]
        threading.stack_size(128 << 10)
        fa.set_num_threads(2)
        for isa in fa.info()["available_isas"]:
            fa._native.use_isa(isa)
            np.testing.assert_allclose(ThreadPoolExecutor(1).submit(run_all).result(), 2, rtol=1e-5)
    """
    run_python(code, OMP_STACKSIZE="128K")
