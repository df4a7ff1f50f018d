"""Traces NumPy code into a graph, rewrites it onto the fused kernels, and runs it."""

from .executor import execute
from .fused import Fused, fuse, trace
from .ir import Graph, Node, Op, Type
from .passes import fuse_patterns, raise_reduction_precision

__all__ = ["Fused", "Graph", "Node", "Op", "Type"]
__all__ += ["execute", "fuse", "fuse_patterns", "raise_reduction_precision", "trace"]
