from typing import Any

from numpy.typing import NDArray

def empty(shape: tuple[int, ...]) -> NDArray[Any]: ...
