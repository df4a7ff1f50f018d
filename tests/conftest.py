import pytest
from hypothesis import HealthCheck, settings

import fastadafactor as fa
from fastadafactor import _native

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=_native.available_isas)
def isa(request):
    """Runs a test once on each instruction set that this CPU has."""
    before = _native.isa
    _native.use_isa(request.param)
    yield request.param
    _native.use_isa(before)


@pytest.fixture(autouse=True)
def default_threads():
    yield
    fa.set_num_threads(None)


@pytest.fixture
def always_fused(monkeypatch):
    """`fa.fuse` takes its kernels even where NumPy is faster, so that small arrays test them."""
    monkeypatch.setattr(fa.graph.plan, "_loss", lambda *_: "")
