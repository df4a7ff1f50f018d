"""Activations and their gradients. Each returns a new array of x's dtype, or fills `out`, which may be an input."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _checks, _native
from .._checks import Array
from .._native import cpu
from ._driver import Input, NonZero, OptionalInput, Out, checked_out, elementwise, run

MASK_BITS = 32


@elementwise("relu", returns="out")
def relu(x: Input, *, out: Out = None) -> Array:
    """max(x, 0)"""
    return run(relu, x, out)


def relu_mask(x: Array) -> Array:
    """The mask for `relu_grad_v2`: bit i % 32 of uint32 word i // 32 is set where flat element i of x is > 0."""
    x = _input("x", x)
    mask = np.zeros(-(-x.size // MASK_BITS), np.uint32)
    _run_rows("relu_mask", {"x": x, "mask": mask})
    return mask


def relu_grad_v2(dy: Array, mask: Array, *, out: Array | None = None) -> Array:
    """dy where its bit in the mask from `relu_mask` is set, else 0."""
    read = {"dy": dy, "mask": mask}
    dy, words = _input("dy", dy), np.ascontiguousarray(_checks.ndarray("mask", mask))
    if words.dtype.kind != "u" or words.itemsize != 4:
        raise TypeError(f"'mask' must be uint32, as relu_mask makes it, but got {mask.dtype}")
    _checks.shape("mask", words.shape, [-(-dy.size // MASK_BITS)])
    out = checked_out(out, dy.shape, dy.dtype, read)
    _run_rows("relu_grad", {"dy": dy, "mask": words.astype(np.uint32, copy=not words.flags.aligned), "out": out})
    return out


@elementwise("relu6_grad", returns="out")
def relu6_grad(dy: Input, x: Input, *, out: Out = None) -> Array:
    """dy where 0 < x ≤ 6, else 0."""
    return run(relu6_grad, dy, x, out)


def prelu(x: Array, w: Array | float, *, out: Array | None = None) -> Array:
    """x where x > 0, else w·x. `w` has one value, or one for each index of axis 1."""
    read = {"x": x, "w": w}
    x, slopes = _input("x", x), _input("w", w).astype(np.float32, "C", copy=False)
    channels = x.shape[1] if x.ndim > 1 else 1
    if slopes.size != 1:
        _checks.shape("w", slopes.shape, [channels])
    out = checked_out(out, x.shape, x.dtype, read)
    _run_rows("prelu", {"x": x, "w": slopes, "out": out})
    return out


@elementwise("celu", returns="out")
def celu(x: Input, *, alpha: NonZero = 1.0, out: Out = None) -> Array:
    """x where x > 0, else alpha·(exp(x/alpha) − 1)."""
    return run(celu, x, alpha, out)


@elementwise("selu", returns="out")
def selu(x: Input, *, out: Out = None) -> Array:
    """1.05070098·(x where x > 0, else 1.67326324·(exp(x) − 1))"""
    return run(selu, x, out)


@elementwise("gelu", returns="out")
def gelu(x: Input, *, out: Out = None) -> Array:
    """GELU's tanh form: x·(1 + t)/2, with t = tanh(√(2/π)·(x + 0.044715·x³))."""
    return run(gelu, x, out)


@elementwise("gelu_grad", returns="out")
def gelu_grad(dy: Input, x: Input, y: OptionalInput = None, *, out: Out = None) -> Array:
    """dy·((1 + t)/2 + x·(1 − t²)·√(2/π)·(1 + 0.134145·x²)/2), with `gelu`'s t. Its result `y` is not needed."""
    return run(gelu_grad, dy, x, x if y is None else y, out)


@elementwise("fast_gelu", returns="out")
def fast_gelu(x: Input, *, out: Out = None) -> Array:
    """x·σ(1.702·x)"""
    return run(fast_gelu, x, out)


@elementwise("fast_gelu_grad", returns="out")
def fast_gelu_grad(dy: Input, x: Input, *, out: Out = None) -> Array:
    """dy·(s + 1.702·x·s·(1 − s)), with s = σ(1.702·x)."""
    return run(fast_gelu_grad, dy, x, out)


def glu(x: Array, *, axis: int = -1, out: Array | None = None) -> Array:
    """a·σ(b), where a and b are the halves of x along `axis`."""
    read = {"x": x}
    x = _input("x", x)
    shape, axis = _half(x.shape, axis)
    out = checked_out(out, shape, x.dtype, read)
    _run_rows("glu", {"x": x, "gate": x, "out": out}, axis)
    return out


def glu_grad(dy: Array, x: Array, *, axis: int, out: Array | None = None) -> Array:
    """dy·s and dy·a·s·(1 − s) joined along `axis`, where a and b are the halves of x and s = σ(b)."""
    read = {"dy": dy, "x": x}
    dy, x = _input("dy", dy), _input("x", x)
    shape, axis = _half(x.shape, axis)
    _checks.shape("dy", dy.shape, shape)
    out = checked_out(out, x.shape, x.dtype, read)
    _run_rows("glu_grad", {"x": x, "gate": x, "dy": dy, "out": out, "gate_out": out}, axis)
    return out


def _input(name: str, value: Any) -> Array:
    return value if _native.elementwise.is_clean(value) else _checks.readable(name, value)


def _half(shape: tuple[int, ...], axis: int) -> tuple[tuple[int, ...], int]:
    """The shape of a half, and the axis counted from the first."""
    if not shape:
        raise ValueError("'x' must have an axis to halve, but got shape ()")
    axis = _checks.integer("axis", axis, -len(shape), len(shape) - 1) % len(shape)
    if shape[axis] % 2:
        raise ValueError(f"'x' must have an even length along axis {axis}, but got shape {shape}")
    return (*shape[:axis], shape[axis] // 2, *shape[axis + 1 :]), axis


def _run_rows(rule: str, operands: dict[str, Array], halved: int = -1) -> None:
    if not _native.elementwise.run_over_rows(rule, operands, cpu.thread_count(), halved):
        copies = {id(each): each for each in operands.values()}  # x has two slots
        copies |= {key: _checks.readable("x", each) for key, each in copies.items() if not each.flags.c_contiguous}
        _run_rows(rule, {slot: copies[id(each)] for slot, each in operands.items()}, halved)
