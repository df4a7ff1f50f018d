"""Rows short enough to be packed end to end."""

import numpy as np
import pytest

import fastadafactor as fa

from .support import DTYPES, assert_same_bits, normal


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 47, 48])
def test_glu_gives_the_bits_of_one_long_row(isa, dtype, width):
    fa.set_num_threads(3)
    for rows in 1, 2, 513, 50_001 // width:
        x, dy = normal((rows, 2 * width), dtype), normal((rows, width), dtype, seed=1)
        halves = np.stack(np.split(x, 2, 1))
        assert_same_bits(fa.ops.glu(x), fa.ops.glu(halves, axis=0)[0])
        assert_same_bits(fa.ops.glu_grad(dy, x, axis=1), np.hstack(fa.ops.glu_grad(dy[None], halves, axis=0)))
        a, b = halves.astype(np.float64)
        np.testing.assert_allclose(fa.ops.glu(x).astype(np.float64), a / (1 + np.exp(-b)), rtol=1e-2, atol=1e-6)
