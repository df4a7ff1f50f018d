"""MindSpore's optimizer and activation primitives, LayerNorm and wide sums, as functions on NumPy arrays."""

from .adafactor import fused_ada_factor as fused_ada_factor
from .adafactor import fused_ada_factor_with_global_norm as fused_ada_factor_with_global_norm
from .lamb import lamb as lamb
