from typing import Any

from .._checks import Array
from ..ops._driver import Operation

class Plan:
    def __init__(self, operation: Operation) -> None: ...
    def run(self, arguments: tuple[object, ...], threads: int, checked: bool = False) -> Any: ...

def run_over_rows(
    rule: str, size: int, width: int, operands: dict[str, tuple[Array, int, int]], threads: int, channels: int
) -> None: ...
