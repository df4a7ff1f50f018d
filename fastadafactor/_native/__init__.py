"""The compiled modules. `_native.NAME` is the build of kernel NAME for the instruction set in use."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from threading import RLock
from types import ModuleType
from typing import TYPE_CHECKING

if find_spec(f"{__name__}.cpu") is None:
    # Python started in a checkout's root, where the source shadows the installed package and its binaries.
    __path__.extend(os.path.join(entry, *__name__.split(".")) for entry in sys.path)
    if find_spec(f"{__name__}.cpu") is None:
        raise ImportError("fastadafactor's kernels are not built: run `pip install .` in its source folder")

from . import cpu as cpu

if TYPE_CHECKING:
    from . import checked_rules as checked_rules
    from . import elementwise as elementwise
    from . import layer_norm as layer_norm
    from . import layout as layout
    from . import optimizers as optimizers
    from . import pool as pool
    from . import sums as sums
else:

    def __getattr__(name: str) -> ModuleType:
        file_name = name if name == "pool" else f"{name}_{isa}"
        if find_spec(f"{__name__}.{file_name}") is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with short_spins():
            module = globals()[name] = import_module(f"{__name__}.{file_name}")
        _loaded.add(name)
        return module


@contextmanager
def short_spins() -> Iterator[None]:
    """Sets how long libgomp's idle threads spin, which it reads once, as it loads.

    Its default is milliseconds, in which they fight NumPy's BLAS threads for the cores: a small training loop ran 7
    times slower. Modules that link it load on first use, so that torch, once imported, has had its own way.
    """
    with _loading:
        unset = not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
        if unset:
            os.environ["GOMP_SPINCOUNT"] = "1000"
        try:
            yield
        finally:
            if unset:
                del os.environ["GOMP_SPINCOUNT"]


# A build for several architectures at once, such as macOS's universal2, has only the baseline.
available_isas = [name for name in cpu.supported_isas() if find_spec(f"{__name__}.elementwise_{name}")]
isa = available_isas[-1]
_loaded: set[str] = set()
_loading = RLock()


def use_isa(name: str) -> None:
    global isa
    if name not in available_isas:
        raise ImportError(f"FASTADAFACTOR_ISA must be one of {available_isas} on this CPU, but got {name!r}")
    isa = name
    while _loaded:
        del globals()[_loaded.pop()]


use_isa(os.environ.get("FASTADAFACTOR_ISA") or isa)
