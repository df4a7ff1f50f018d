"""What several test modules need."""

import subprocess
import sys
import textwrap
from os import environ

import ml_dtypes
import numpy as np

import fastadafactor as fa

bfloat16 = ml_dtypes.bfloat16
DTYPES = [np.float32, np.float16, bfloat16]


def normal(shape, dtype=np.float32, seed=0, scale=1.0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32) * scale).astype(dtype)


def assert_same_bits(got, expected):
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), expected.view(f"u{got.itemsize}"))


def assert_same_for_any_thread_count(compute):
    """`compute()` returns a sequence of arrays."""
    fa.set_num_threads(1)
    expected = compute()
    for threads in (2, 7):
        fa.set_num_threads(threads)
        for got, want in zip(compute(), expected, strict=True):
            assert_same_bits(got, want)


def unaligned(array):
    """A writable copy that starts at an odd address."""
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_python(code, check=True, **variables):
    """Runs `code` in a new interpreter, with more environment variables."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, env=environ | variables, capture_output=True, text=True, timeout=300)
    assert not check or result.returncode == 0, result.stderr
    return result
