"""The compiled modules. `_native.NAME` is the build of kernel NAME for the instruction set in use."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

if find_spec(f"{__name__}.cpu") is None:
    # Python started in a checkout's root, where the source shadows the installed package and its binaries.
    __path__.extend(os.path.join(entry, *__name__.split(".")) for entry in sys.path)
    if find_spec(f"{__name__}.cpu") is None:
        raise ImportError("fastadafactor's kernels are not built: run `pip install .` in its source folder")

from . import cpu as cpu

if TYPE_CHECKING:
    from . import elementwise as elementwise
    from . import layer_norm as layer_norm
    from . import layout as layout
    from . import optimizers as optimizers
    from . import sums as sums
else:

    def __getattr__(name: str) -> ModuleType:
        if find_spec(f"{__name__}.{name}_{isa}") is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = globals()[name] = import_module(f"{__name__}.{name}_{isa}")
        _loaded.add(name)
        return module


available_isas = cpu.supported_isas()
isa = available_isas[-1]
_loaded: set[str] = set()


def use_isa(name: str) -> None:
    global isa
    if name not in available_isas:
        raise ImportError(f"FASTADAFACTOR_ISA must be one of {available_isas} on this CPU, but got {name!r}")
    isa = name
    while _loaded:
        del globals()[_loaded.pop()]


use_isa(os.environ.get("FASTADAFACTOR_ISA") or isa)
