"""MindSpore's FusedAdaFactor kernel object, with its address checks in its order and its words."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import _checks as check
from .ops.adafactor import ARRAY_INPUTS, checked_flags, step

SCALAR_SIZES = {"epsilon": 8, "clip_threshold": 4, "beta1": 4, "beta2t": 4, "weight_decay": 4, "lr": 4}
INPUT_NAMES = (*SCALAR_SIZES, *ARRAY_INPUTS.values(), "global_norm")
WORKSPACE_NAMES = ("update", "r_factor", "c_factor")
STANDARD_INPUTS = 12


class FusedAdaFactor:
    """The step of `fa.ops.fused_ada_factor` for parameters of one shape and dtype, with state of that dtype too."""

    name = "FusedAdaFactor"
    input_count = STANDARD_INPUTS

    def __init__(
        self,
        shape: Iterable[int] | int,
        dtype: DTypeLike,
        enable_scale_parameter: bool = False,
        enable_first_moment: bool = False,
        enable_weight_decay: bool = False,
    ) -> None:
        lengths = shape if isinstance(shape, Iterable) else [shape]
        self.shape = tuple(check.integer("shape", length, 0, sys.maxsize) for length in lengths)
        self.dtype = np.dtype(dtype)
        check.storage_dtype("dtype", self.dtype)
        self.flags = checked_flags(enable_scale_parameter, enable_first_moment, enable_weight_decay)
        count = math.prod(self.shape)
        if count == 0:
            raise self._refusal("the elem num of 'param' can not be zero.")
        rows, columns = self.shape[-2:] if len(self.shape) >= 2 else (1, 1)
        self.workspace_sizes = (4 * count, 4 * count // columns, 4 * count // rows)
        """Bytes of the workspaces `update`, `r_factor` and `c_factor`."""

        size = count * self.dtype.itemsize
        self._array_sizes = {"param": size, "gradient": size} | ({"exp_avg": size} if enable_first_moment else {})
        if len(self.shape) >= 2:
            self._array_sizes |= {"exp_avg_sq_row": size // columns, "exp_avg_sq_col": size // rows}
        else:
            self._array_sizes["exp_avg_sq"] = size

    def launch(self, inputs: Sequence[Any], workspaces: Sequence[Any] | None = None) -> None:
        """Takes one step in place, or raises and changes nothing.

        `inputs` are epsilon, clip_threshold, beta1, beta2t, weight_decay, lr, gradient, param, exp_avg, exp_avg_sq_row,
        exp_avg_sq_col and exp_avg_sq, as arrays or NumPy scalars. The workspaces are checked, but never needed.
        """
        self.check_input_addresses(inputs)
        if workspaces is not None:
            self.check_workspace_addresses(workspaces)
        named = dict(zip(INPUT_NAMES, inputs, strict=False))
        self._check_values(named)

        if len(inputs) != self.input_count:
            raise self._refusal(f"the number of inputs must be {self.input_count}, but got: {len(inputs)}")
        if "global_norm" in named:
            self._check_size("global_norm", named["global_norm"], 4)
        used = {
            name: value for name, value in named.items() if name in self._array_sizes or name not in INPUT_NAMES[6:12]
        }
        for name, value in used.items():
            expected = self.dtype if name in self._array_sizes else np.dtype(np.float32)
            if value.dtype != expected:
                raise TypeError(f"For '{self.name}', '{name}' must be {expected}, but got {value.dtype}")
        check.shape("param", named["param"].shape, self.shape)
        written = {name: used.pop(name) for name in self._array_sizes if name != "gradient"}
        for name, workspace in zip(WORKSPACE_NAMES, () if workspaces is None else workspaces, strict=False):
            if not check.ndarray(name, workspace).flags.writeable:
                raise self._refusal(f"the workspace '{name}' must be writable, but it is read-only")
            written[name] = workspace
        check.disjoint(written, {name: value for name, value in used.items() if isinstance(value, np.ndarray)})
        step(self.name, inputs, self.flags)

    def check_input_addresses(self, inputs: Sequence[Any]) -> None:
        """MindSpore's CheckInputAddresses. State that this configuration does not use goes unchecked."""
        if len(inputs) < STANDARD_INPUTS:
            raise self._refusal(f"the number of inputs must be at least {STANDARD_INPUTS}, but got: {len(inputs)}")
        for name, size in (SCALAR_SIZES | self._array_sizes).items():
            self._check_size(name, inputs[INPUT_NAMES.index(name)], size)

    def check_workspace_addresses(self, workspaces: Sequence[Any]) -> None:
        """MindSpore's CheckWorkspaceAddresses."""
        if len(workspaces) != len(WORKSPACE_NAMES):
            raise self._refusal(f"the number of workspaces must be {len(WORKSPACE_NAMES)}, but got: {len(workspaces)}")
        for name, workspace, size in zip(WORKSPACE_NAMES, workspaces, self.workspace_sizes, strict=True):
            self._check_size(name, workspace, size)

    def _check_size(self, name: str, value: object, size: int) -> None:
        if not isinstance(value, (np.ndarray, np.generic)):
            raise TypeError(
                f"For '{self.name}', '{name}' must be a NumPy array or scalar, but got {type(value).__name__}"
            )
        if value.nbytes != size:
            raise self._refusal(f"the address size of '{name}' must be {size}, but got {value.nbytes}")

    def _check_values(self, named: dict[str, Any]) -> None:
        """As in MindSpore, NaN passes these. So do bytes that are not float32; later checks name both."""

        def values(name: str) -> list[float]:
            return named[name].ravel().tolist() if named[name].dtype == np.float32 else [math.nan]

        if (clip := values("clip_threshold")[0]) <= 0:
            raise self._refusal(f"clip threshold {clip:g} is invalid.")
        for name in ("beta1", "beta2t"):
            if (beta := values(name)[0]) < 0 or beta > 1:
                raise self._refusal(f"{name} {beta:g} is invalid.")
        if any(epsilon < 0 for epsilon in values("epsilon")):
            raise self._refusal("epsilon ({:g},{:g}) is invalid.".format(*values("epsilon")))

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"For '{self.name}', {reason}")


class FusedAdaFactorWithGlobalNorm(FusedAdaFactor):
    """`FusedAdaFactor` with a 13th input, the norm that the gradient is divided by."""

    name = "FusedAdaFactorWithGlobalNorm"
    input_count = STANDARD_INPUTS + 1
