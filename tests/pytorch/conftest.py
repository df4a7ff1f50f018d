import os
from functools import cache
from importlib.util import find_spec

import pytest

# torch is an optional extra. CI always installs it.
collect_ignore_glob = [] if find_spec("torch") else ["*.py"]

if not collect_ignore_glob:
    from torch.cuda import is_available

    # Triton reads this when it is first imported, which torch's compiler may do.
    if not is_available():
        os.environ["TRITON_INTERPRET"] = "1"


@cache
def start_lazy():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


def usable(name):
    import torch

    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if name == "lazy":
        start_lazy()
    return name


@pytest.fixture(params=["cpu", "lazy", "cuda"])
def device(request):
    """The lazy device computes real values on the CPU, but refuses to mix with CPU tensors, as a GPU does."""
    return usable(request.param)


@pytest.fixture(params=["lazy", "cuda"])
def other_device(request):
    return usable(request.param)


@pytest.fixture
def portable(monkeypatch):
    """Gives CPU tensors to the portable backend, in strips so small that every tensor has several."""
    from .support import use_portable

    use_portable(monkeypatch.setattr, strip=4096)
