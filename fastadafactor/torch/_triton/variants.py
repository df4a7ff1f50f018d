"""What the kernels are compiled for. Parameters of one variant share their launches."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..._algorithms.base import Algorithm
from .kernels.elements import apply_adam, measure_gradients, update_vectors
from .kernels.matrices import gather_matrices, update_matrices
from .kernels.slices import update_slices

TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Family(NamedTuple):
    """The kernels for one kind of parameter. `gather` comes before clipping, and `measure` after it."""

    gather: Any
    measure: Any
    apply: Any
    warps: int  # more where an element takes many registers


FAMILIES = {
    "matrices": Family(gather_matrices, update_matrices, update_matrices, 4),
    "slices": Family(None, update_slices, update_slices, 4),
    "vectors": Family(None, update_vectors, update_vectors, 8),
    "adam": Family(measure_gradients, None, apply_adam, 8),
}


class Formula(NamedTuple):
    """The options that choose among kernels. All others reach them as coefficients."""

    elementwise: bool
    momentum: bool
    amsgrad: bool
    stochastic: bool
    state_dtype: torch.dtype


def formula_of(algorithm: Algorithm) -> Formula:
    roles, options = algorithm.roles.values(), algorithm.options
    stochastic, state_dtype = options["rounding"] == "stochastic", getattr(torch, options["state_dtype"] or "float32")
    return Formula(algorithm.elementwise, "exp_avg" in roles, "max_exp_avg_sq" in roles, stochastic, state_dtype)


class Tile(NamedTuple):
    """A program takes `strips` blocks of `rows` by `columns`."""

    rows: int
    columns: int
    strips: int


class Variant(NamedTuple):
    formula: Formula
    family: str
    dtype: torch.dtype
    grad_dtype: torch.dtype
    dense: bool  # every operand is contiguous
    aligned: bool  # and each row starts on a multiple of 16 bytes, which allows wide loads
    tile: Tile

    def constants(self) -> dict[str, Any]:
        """By the names of the kernels' arguments."""
        formula = self.formula
        return {
            **{"MOMENTUM": formula.momentum, "AMSGRAD": formula.amsgrad, "STOCHASTIC": formula.stochastic},
            **{"TYPE": TYPES[self.dtype], "GRAD_TYPE": TYPES[self.grad_dtype]},
            **{"STATE_TYPE": TYPES[formula.state_dtype], "DENSE": self.dense, "ALIGNED": self.aligned},
            **{"M": self.tile.rows, "N": self.tile.columns, "STRIPS": self.tile.strips},
        }
