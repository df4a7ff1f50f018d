"""Fast CPU optimizer kernels for NumPy arrays and PyTorch tensors."""

from . import ops
from ._runtime import __version__, get_num_threads, info, set_num_threads

__all__ = ["__version__", "get_num_threads", "info", "ops", "set_num_threads"]
