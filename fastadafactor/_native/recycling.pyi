from collections.abc import Callable
from typing import TypeVar

Argument = TypeVar("Argument")
Result = TypeVar("Result")

def call(function: Callable[[Argument], Result], argument: Argument) -> Result: ...
def release() -> int: ...
