"""`offload=True` gives the weights of a run on the CPU, with all of the state on the host."""

import os
import warnings

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict

import fastadafactor as fa
from fastadafactor.torch import SGD, Adafactor, AdamW, _backward, _offload, _ring

from ..support import run_python
from .conftest import usable
from .late_streams import WAITS, LateDevice
from .support import (
    assert_close,
    assert_equal,
    assert_same_update,
    clones,
    every_class,
    parameters,
    set_gradients,
    settle,
    through_a_file,
)
from .training import Model

PIECE = 5000
SHAPES = [(130, 100), (7,), (24, 30, 3, 3), (), (2, 6000), (0, 3), (40, 40), (50, 50), (60, 60), (9,)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(_offload, "LEAST_PIECE", PIECE)
    monkeypatch.setattr(_ring, "MOST_PINNED_BYTES", 100_000)  # so that the largest tensor takes the spare buffer
    monkeypatch.setattr(_backward, "LEAST_BUCKET", 30_000)


class Place:
    def __init__(self, name, patch=None, ignored=None):
        self.late = LateDevice(patch, ignored) if name == "late" else None
        self.device = "cpu" if self.late else usable(name)
        self.has_strides = name != "lazy"

    def plain(self):
        """The CPU, with the layouts that this place has, since they change Adafactor's rounding."""
        twin = Place("cpu")
        twin.has_strides = self.has_strides
        return twin

    def catch_up(self, params):
        self.late.catch_up() if self.late else settle(params)


@pytest.fixture(params=["lazy", "late", "cuda"])
def place(request, monkeypatch):
    return Place(request.param, monkeypatch.setattr)


CPU = Place("cpu")


def model_on(place, dtype):
    params = parameters(dtype, SHAPES, place.device)
    if place.has_strides:
        params[2].data = params[2].data.contiguous(memory_format=torch.channels_last)
        params[0].data = params[0].data.mT.contiguous().mT
    return params


def backward(params, seed, spoiled=False):
    """The gradients are exact on any device. The first weight is used twice, and the last by some batches only."""
    generator = torch.Generator().manual_seed(seed)
    used = [*params[: None if seed % 3 else -1], params[0]]
    slopes = [torch.randint(-64, 64, param.shape, generator=generator).to(param.dtype) / 32 for param in used]
    slopes[1] = slopes[1] / 0 if spoiled else slopes[1]
    torch.autograd.backward([param * 1 for param in used], [slope.to(params[0].device) for slope in slopes])


def run(place, kind, dtype=torch.float32, passes=1, **options):
    """With a scheduler, a short last accumulation, a gradient that is not finite, and an edit between steps."""
    params = model_on(place, dtype)
    optimizer = kind(params, lr=0.1, weight_decay=0.1, **options)
    scheduler, norms = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for update in range(4):
            optimizer.zero_grad()
            for number in range(1 if update == 3 else passes):
                backward(params, 10 * update + number, spoiled=(update, number) == (1, 0))
                place.catch_up(params)
            optimizer.step()
            scheduler.step()
            place.catch_up(params)
            norms.append(optimizer.grad_norm)
            params[2].data.mul_(2)
    assert len(caught) == 1
    state = optimizer.state_dict()["state"]
    assert all(value.is_cpu for own in state.values() for value in own.values() if isinstance(value, torch.Tensor))
    return params, state, optimizer.skipped, [norms[0], *norms[2:]]


def assert_same_runs(got, expected, exact):
    (assert_equal if exact else assert_close)(got[:3], expected[:3])
    assert got[3] == pytest.approx(expected[3], rel=1e-5)


@every_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_bits_are_those_of_a_cpu_run(place, kind, dtype):
    options = {"state_dtype": torch.bfloat16} if dtype == torch.bfloat16 else {}
    assert_same_runs(
        run(place, kind, dtype, offload=True, **options), run(place.plain(), kind, dtype, **options), exact=True
    )


@pytest.mark.parametrize("kind", [Adafactor, AdamW])
@pytest.mark.parametrize("limit", [None, 20.0])
@pytest.mark.parametrize(("in_backward", "passes"), [(False, 2), (True, 1), (True, 3)])
def test_clipping_and_accumulation(place, kind, limit, in_backward, passes):
    extra = {"in_backward": True, "accumulation_steps": passes} if in_backward else {}
    got = run(place, kind, passes=passes, max_grad_norm=limit, offload=True, **extra)
    assert_same_runs(got, run(place.plain(), kind, passes=passes, max_grad_norm=limit), exact=limit is None)


@pytest.mark.parametrize("kind", [Adafactor, AdamW])
def test_float64_is_stepped_on_the_host_too(place, kind):
    got, expected = (
        run(place, kind, torch.float64, max_grad_norm=20.0, offload=True),
        run(CPU, kind, torch.float64, max_grad_norm=20.0),
    )
    assert_same_runs(got, expected, exact=False)


def test_for_cpu_parameters_it_changes_nothing():
    got = run(CPU, AdamW, passes=2, max_grad_norm=20.0, offload=True, in_backward=True, accumulation_steps=2)
    assert_same_runs(got, run(CPU, AdamW, passes=2, max_grad_norm=20.0), exact=True)


def test_gradients_leave_the_device_at_once_and_zero_grad_drops_them(place):
    params, twins = model_on(place, torch.float32), model_on(CPU, torch.float32)
    optimizer = SGD(params, lr=0.1, offload=True, in_backward=True, accumulation_steps=2)
    backward(params, 1)
    assert all(param.grad is None for param in params)
    optimizer.zero_grad()
    backward(params, 2)
    optimizer.step()
    optimizer.step()  # the sums are empty
    place.catch_up(params)
    backward(twins, 2)
    torch.optim.SGD(twins, lr=0.1).step()
    assert_close(params, twins)


@pytest.mark.parametrize("event", ["hook", "kept graph", "zeros", "checkpoint", "cast"])
def test_sums_on_the_host_equal_those_in_grad(monkeypatch, event):
    late = LateDevice(monkeypatch.setattr)

    def clamp(param):
        param.grad.clamp_(-1, 1)

    def loop(**options):
        model = Model()
        optimizer = AdamW(model.parameters(), lr=0.1, **options)
        if event == "hook":
            model.twice.weight.register_post_accumulate_grad_hook(clamp)
        for seed in (0, 3, 1, 2):
            model(seed).backward(retain_graph=event == "kept graph")
            if seed in (3, 2):
                optimizer.step()
                optimizer.zero_grad(set_to_none=event != "zeros")
            elif event == "checkpoint":
                get_state_dict(model, optimizer)
            elif event == "cast":
                model.double()
            late.catch_up()
        return list(model.parameters()), optimizer.state_dict()["state"]

    assert_equal(loop(offload=True, in_backward=True, accumulation_steps=2), loop())


@pytest.mark.parametrize("ignored", [None, *WAITS], ids=str)
def test_every_wait_is_needed(monkeypatch, ignored):
    late = LateDevice(monkeypatch.setattr, ignored)
    params, twins = model_on(CPU, torch.float32), model_on(CPU, torch.float32)
    optimizers = AdamW(params, lr=0.1, offload=True), AdamW(twins, lr=0.1)
    for each in (params, twins):
        set_gradients(each, 1)
    late.compute.put(lambda: params[0].data.mul_(2))  # the device has yet to get to this
    twins[0].data.mul_(2)
    with warnings.catch_warnings(action="ignore"):  # without a wait, the host reads what happens to be there
        for optimizer in optimizers:
            optimizer.step()
    late.catch_up()
    assert all(map(torch.equal, params, twins)) == (ignored is None)


def test_parameters_that_share_memory_are_refused(monkeypatch):
    LateDevice(monkeypatch.setattr)
    base = torch.ones(6)
    params = [torch.nn.Parameter(base[:4]), torch.nn.Parameter(base[3:])]
    set_gradients(params, 1)
    with pytest.raises(ValueError, match="share memory"):
        AdamW(params, offload=True).step()


def test_checkpoints_cross_and_stay_off_the_device(other_device):
    plain = torch.optim.AdamW(parameters(), lr=0.1)
    optimizers = [plain]
    for seed, (kind, device, options) in enumerate(
        [
            (AdamW, other_device, {"offload": True}),
            (AdamW, other_device, {}),
            (AdamW, other_device, {"offload": True}),
            (torch.optim.AdamW, "cpu", {}),
        ]
    ):
        last = optimizers[-1]
        set_gradients(last.param_groups[0]["params"], seed)
        last.step()
        optimizers.append(kind(clones(last.param_groups[0]["params"], device), **options))
        optimizers[-1].load_state_dict(last.state_dict() if seed % 2 else through_a_file(last.state_dict()))
        if options:
            assert all(value.is_cpu for state in optimizers[-1].state.values() for value in state.values())
        assert optimizers[-1].state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    unbroken = torch.optim.AdamW(parameters(), lr=0.1)
    for seed in range(4):
        set_gradients(unbroken.param_groups[0]["params"], seed)
        unbroken.step()
    assert_same_update(optimizers[-1].param_groups[0]["params"], unbroken.param_groups[0]["params"], parameters())


def test_the_host_holds_the_state_and_a_ring_that_does_not_grow(monkeypatch):
    LateDevice(monkeypatch.setattr)
    monkeypatch.setattr(_offload, "MOST_PIECE", PIECE)

    def held(rows):
        params = parameters(shapes=[(rows, 100)] * 3)
        optimizer = AdamW(params, offload=True)
        set_gradients(params, 1)
        optimizer.step()
        host = optimizer._stepper.host
        (ring,) = host.rings.values()
        state = sum(value.nbytes for own in optimizer.state.values() for value in own.values() if value.ndim)
        assert (state, host.sums, optimizer._stepper.spare_states) == (8 * 300 * rows, {}, {})
        return sum(len(buffer.memory) for buffer in [*ring.buffers, ring.spare])

    assert held(200) == held(2000) <= 2 * _ring.RING * 8 * PIECE


@pytest.mark.parametrize("in_backward", [False, True])
def test_running_out_of_host_memory_changes_nothing(in_backward):
    result = run_python(
        f"""
        import resource, torch
        from fastadafactor.torch import AdamW
        from tests.pytorch.late_streams import LateDevice
        LateDevice(setattr)
        params = [torch.nn.Parameter(torch.ones(size)) for size in (30_000_000, 200_000)]
        optimizer = AdamW(params, offload=True, in_backward={in_backward})
        loss = params[0].sum() + params[1].sum()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 220_000_000, resource.RLIM_INFINITY))
        try:
            loss.backward()
            optimizer.step()
        except MemoryError as error:
            print(error)
        assert not optimizer.state and all(param.min() == 1 for param in params)
    """,
        OMP_NUM_THREADS="1",
    )
    assert "nothing was changed" in result.stdout


def test_state_beyond_the_machines_memory_is_refused_at_once():
    optimizer = AdamW([torch.nn.Parameter(torch.empty(1 << 42, device="meta"))], offload=True)
    with pytest.raises(MemoryError, match="the machine has"):
        optimizer.step()


@pytest.mark.skipif(not fa.info()["openmp"] or not hasattr(os, "sched_getaffinity"), reason="needs OpenMP and Linux")
def test_under_torchrun_a_rank_takes_its_share_of_the_cores():
    result = run_python(
        """
        import os, torch, fastadafactor as fa, fastadafactor.torch as ft
        from tests.pytorch.late_streams import LateDevice
        LateDevice(setattr)
        os.sched_getaffinity, ft._offload.cgroup_cpu_limit = lambda _: range(12), lambda: 100
        param = torch.nn.Parameter(torch.ones(3000, 3000))
        param.grad = torch.ones(3000, 3000)
        threads = lambda: len(os.listdir("/proc/self/task"))
        before = threads()
        for offload, chosen in [(False, None), (True, 1), (True, None)]:
            fa.set_num_threads(chosen)
            ft.AdamW([param], offload=offload).step()
            print(threads() - before + 1)
        """,
        OMP_NUM_THREADS="1",
        TORCHELASTIC_RUN_ID="none",
        LOCAL_WORLD_SIZE="4",
    )
    assert result.stdout.split() == ["1", "1", "3"]
