from typing import Any

import numpy as np

from .._checks import Array

def reduce(x: Array, mask: int, keepdims: bool, dtype: np.dtype[Any], mean: bool, threads: int) -> Array | None: ...
