"""Fast optimizer kernels for NumPy arrays and PyTorch tensors."""

from . import graph, ops
from ._runtime import __version__, get_num_threads, info, set_num_threads
from .graph import fuse
from .kernel import FusedAdaFactor, FusedAdaFactorWithGlobalNorm
from .optimizers import SGD, Adafactor, Adam, AdamW, Lamb, Lion

__all__ = [
    "SGD",
    "Adafactor",
    "Adam",
    "AdamW",
    "FusedAdaFactor",
    "FusedAdaFactorWithGlobalNorm",
    "Lamb",
    "Lion",
    "__version__",
    "fuse",
    "get_num_threads",
    "graph",
    "info",
    "ops",
    "set_num_threads",
]
