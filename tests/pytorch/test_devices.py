"""Every backend against outside references, and what the portable one promises."""

import warnings

import numpy as np
import pytest
import torch
import transformers.optimization
from torch.testing._internal.two_tensor import TwoTensor

import fastadafactor.torch as ft
from fastadafactor.torch import SGD, Adafactor, Adam, AdamW, optim

from ..reference import LR, UPDATES, Follower, adafactor_update, step_error
from ..support import run_python
from .support import (
    assert_close,
    assert_equal,
    assert_same_update,
    clones,
    every_class,
    on_cpu,
    parameters,
    set_gradients,
    settle,
    train,
    use_portable,
    wide,
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
Theirs = transformers.optimization.Adafactor
FIXED = {"lr": 0.1, "relative_step": False}
PEERS = [
    (Adafactor, Theirs, {}),
    (Adafactor, Theirs, {"warmup_init": True, "weight_decay": 0.1}),
    (Adafactor, Theirs, FIXED | {"beta1": 0.9, "scale_parameter": False, "clip_threshold": 0.5}),
    (optim.Adafactor, torch.optim.Adafactor, {}),
    (optim.Adafactor, torch.optim.Adafactor, {"lr": 0.8, "weight_decay": 0.1, "maximize": True, "eps": (0.7, 2.0)}),
    (AdamW, torch.optim.AdamW, {"lr": 0.1, "amsgrad": True, "maximize": True, "betas": (0.0, 0.5)}),
    (AdamW, torch.optim.AdamW, {"lr": 0.1}),
    (Adam, torch.optim.Adam, {"lr": 0.1, "weight_decay": 0.3}),
    (Adam, torch.optim.Adam, {"lr": 0.1, "weight_decay": 0.3, "decoupled_weight_decay": True}),
    (SGD, torch.optim.SGD, {"lr": 0.1, "weight_decay": 0.1, "maximize": True}),
    (SGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    (SGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
]
every_peer = pytest.mark.parametrize(
    ("kind", "peer", "options"), PEERS, ids=lambda each: getattr(each, "__name__", None)
)


@every_peer
def test_steps_follow_the_peer(device, kind, peer, options):
    expected = train(peer(parameters(), **options), [1, 2, 3])
    assert_same_update(train(kind(parameters(device=device), **options), [1, 2, 3]), expected, parameters())


@every_peer
def test_float64_follows_the_peer_to_ten_digits(kind, peer, options):
    got, expected = (train(each(parameters(torch.float64), **options), range(1, 11), 1 / 3) for each in (kind, peer))
    assert_same_update(got, expected, parameters(torch.float64), 1e-10)


@pytest.mark.parametrize("scale", [1e-9, 1e-7, 1e-4])
@pytest.mark.parametrize("shape", [(70, 90), (900, 3), (3, 900), (40, 3, 3), (9, 20, 20), (50, 1, 1), (70,)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torchs_floors_bind_as_they_do_there(isa, scale, shape, dtype):
    def run(kind):
        (param,) = parameters(dtype, [shape])
        optimizer = kind([param], lr=0.1)
        for seed in (1, 2):
            set_gradients([param], seed, scale)
            param.grad = param.grad * torch.randn(shape, generator=torch.Generator().manual_seed(5)).exp() ** 2
            param.grad[1] = 0
            optimizer.step()
        return [param]

    assert_same_update(run(optim.Adafactor), run(torch.optim.Adafactor), parameters(dtype, [shape]))


def follow(name, dtype, limit, device):
    params, follower = parameters(dtype, device=device), Follower(name, limit)
    optimizer = getattr(ft, name)(params, lr=LR, max_grad_norm=limit, **UPDATES[name][0])
    for seed in (1, 2):
        before = wide(params)
        train(optimizer, [seed], scale=seed**2)
        follower.check(before, wide(param.grad for param in params), wide(params), torch.finfo(dtype).eps)
        assert optimizer.grad_norm == pytest.approx(follower.norm, rel=1e-6)


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_clipped_steps_follow_the_formula(device, name, dtype):
    follow(name, dtype, 30.0, device)


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_strips_follow_the_formula(portable, name, dtype):
    follow(name, dtype, None, "cpu")


@pytest.mark.parametrize("shape", [(20, 30), (2, 9000), (9000, 2), (3, 2, 5000), (900, 3, 3)], ids=str)
@pytest.mark.parametrize(("quiet", "loud"), [(0, 1e8), (1e-14, 1e8), (1e-24, 1.0), (1e-5, 1e16)])
def test_the_portable_backend_caps_factors_as_the_kernels_do(portable, shape, quiet, loud):
    (param,) = parameters(shapes=[shape])
    set_gradients([param], 1, loud)
    param.grad[..., 1, :] = param.grad[..., 1] = 0
    param.grad[..., 1, 1] = quiet
    (before,) = wide([param])
    Adafactor([param], lr=0.1).step()
    update = adafactor_update(before, param.grad.numpy(), {}, lr=0.1, beta2=0, scale_parameter=True)
    assert step_error(before, *wide([param]), update) < 2e-5


def test_the_largest_axes_are_factored_alike_everywhere(other_device):
    shapes = [(64, 48, 3, 3), (3, 3, 48, 64), (40, 5, 40), (31, 90)]
    runs = (
        Adafactor(parameters(shapes=shapes, device=each), lr=0.1, factor="largest") for each in (other_device, "cpu")
    )
    assert_same_update(*(train(optimizer, [1, 2]) for optimizer in runs), parameters(shapes=shapes))


@pytest.mark.parametrize(
    ("kind", "peer"), [(AdamW, torch.optim.AdamW), (Adam, torch.optim.Adam), (SGD, torch.optim.SGD)]
)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_parameters(kind, peer, dtype):
    def run(each):
        torch.manual_seed(0)
        params = [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in [(30, 7), ()]]
        optimizer = each(params, lr=0.1, weight_decay=0.1, **{"momentum": 0.9} if kind is SGD else {})
        for _ in range(3):
            for param in params:
                param.grad = torch.randn_like(param).conj()
                param.grad = param.grad if each is kind else param.grad.resolve_conj()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        return params, optimizer.state_dict()["state"]

    assert_close(run(kind), run(peer))


@every_class
def test_one_optimizer_mixes_devices_and_dtypes(other_device, kind):
    def run(devices):
        kinds = zip([torch.float32, torch.float64, torch.float32, torch.float32], devices, strict=True)
        params = [parameters(dtype, [(30, 20)], device)[0] for dtype, device in kinds]
        optimizer = kind([{"params": params[:3]}, {"params": params[3:], "lr": 0.2}], lr=0.1, max_grad_norm=1.0)
        return train(optimizer, [1, 2]), optimizer.grad_norm

    assert_close(run([other_device, "cpu", "cpu", other_device]), run(["cpu"] * 4))


@every_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "state_dtype": torch.bfloat16}], ids=str)
def test_a_step_on_the_meta_device_neither_mixes_devices_nor_waits(kind, dtype, options):
    params = [torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta")) for shape in [(3000, 2000), (7,), ()]]
    optimizer = kind(params, lr=0.1, **options)
    for _ in range(2):
        for param in params:
            param.grad = torch.empty_like(param)
        optimizer.step()
    assert all(value.is_meta for param in params for value in optimizer.state[param].values())


@every_class
@pytest.mark.parametrize("limit", [None, 1.0])
def test_a_skip_is_decided_on_the_device_and_reported_later(other_device, kind, limit):
    def run(device):
        params = parameters(torch.bfloat16, [(30, 20), (7,)], device)
        optimizer = kind([("bad", params[0]), ("good", params[1])], lr=0.1, max_grad_norm=limit)
        before = on_cpu((train(optimizer, [1]), optimizer.state_dict()["state"]))
        params[0].grad = params[0].grad / 0
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.step()
            settle(params)
            skipped = optimizer.skipped
        state = optimizer.state_dict()["state"]
        assert_equal((params[0], state[0]), (before[0][0], before[1][0]))
        assert torch.equal(params[1].cpu(), before[0][1]) == bool(limit)
        return skipped, [str(warning.message) for warning in caught], int(state[1]["step"])

    assert run(other_device) == run("cpu")


def test_a_later_step_reports_a_skip(other_device):
    (param,) = parameters(shapes=[(3,)], device=other_device)
    optimizer, param.grad = AdamW([param]), param.detach() / 0
    optimizer.step()
    param.cpu()
    with pytest.warns(RuntimeWarning, match="Skipped"):
        train(optimizer, [1])


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (torch.bfloat16, 1.5, 2**-7),
        (torch.bfloat16, -1.5, 2**-7),
        (torch.float16, -1.5, 2**-10),
        (torch.float16, 2**-14, 2**-24),
        (torch.float16, -(2**-20), 2**-24),
        (torch.float16, 0, 2**-24),
    ],
)
@pytest.mark.parametrize("fraction", [0, 0.1, 0.5])
def test_the_chance_of_moving_is_the_fraction_of_the_spacing(other_device, dtype, start, spacing, fraction):
    param = torch.nn.Parameter(torch.full((300, 400), start, dtype=dtype).to(other_device))
    param.grad = torch.ones_like(param)
    SGD([param], lr=fraction * spacing).step()
    moves = (start - wide([param])[0]) / spacing
    assert set(np.unique(moves)) == ({0, 1} if fraction else {0})
    assert moves.mean() == pytest.approx(fraction, abs=4 * np.sqrt(fraction / moves.size))
    for lag in (1, 400, 1024) if fraction else ():
        assert abs(np.corrcoef(moves.ravel(), np.roll(moves, lag).ravel())[0, 1]) < 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_portable_rounding_keeps_small_updates_across_restarts(portable, dtype):
    param = torch.nn.Parameter(torch.ones(100, 100, dtype=dtype))
    param.data[-1, -3:] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    param.grad = torch.ones_like(param)
    param.grad[:30] = 0  # so that the first weights never move
    for _ in range(100):
        optimizer = AdamW([param], lr=2e-4, weight_decay=0)
        for _ in range(5):
            optimizer.step()
    assert (param[30:-1].float() - 0.9).abs().max() < 0.1
    assert param[30:-1].float().mean().item() == pytest.approx(0.9, abs=2e-3)
    np.testing.assert_array_equal(wide([param[-1, -3:]])[0], [np.nan, np.inf, -np.inf])


@pytest.mark.parametrize("width", [32, 33, 35])
def test_portable_rounding_is_not_keyed_on_one_column(monkeypatch, width):
    use_portable(monkeypatch.setattr, 1 << 20)
    param = torch.nn.Parameter(torch.ones(2048 - (width == 32), width, dtype=torch.bfloat16))
    param.grad = torch.ones_like(param)
    param.grad[:, 0] = 0
    for _ in range(200):
        SGD([param], lr=1e-4).step()
    assert (param[:, 1:] == 1).float().mean() < 0.02  # (1 - 1e-4 * 256) ** 200 is 0.006


@every_class
@pytest.mark.parametrize(("dtype", "cast"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_autocast_does_not_reach_the_portable_step(portable, kind, dtype, cast):
    inside, outside = (kind(parameters(dtype, [(4, 4), (4, 4), (70, 90)]), lr=0.1) for _ in range(2))
    with torch.autocast("cpu", cast):
        train(inside, [1, 2])
    assert_equal(inside.param_groups[0]["params"], train(outside, [1, 2]))


def test_a_bfloat16_second_moment_decays_on_the_portable_backend(portable):
    (param,) = parameters(shapes=[(4099,)])
    optimizer, param.grad = AdamW([param], state_dtype=torch.bfloat16), torch.full((4099,), 30.0)
    for _ in range(1001):
        optimizer.step()
        param.grad.zero_()
    assert optimizer.state[param]["exp_avg_sq"].dtype == torch.bfloat16
    assert optimizer.state[param]["exp_avg_sq"].float().mean().item() == pytest.approx(0.9 * 0.999**1000, rel=0.02)


@every_class
def test_checkpoints_and_state_follow_the_weights_to_another_device(other_device, kind):
    on_host = kind(parameters(), lr=0.1)
    moved = kind(clones(train(on_host, [1]), other_device), lr=0.1)
    moved.load_state_dict(on_host.state_dict())
    back = kind(clones(train(moved, [2]), "cpu"), lr=0.1)
    back.load_state_dict(moved.state_dict())
    assert all(value.device.type == other_device for state in moved.state.values() for value in state.values())
    assert_same_update(train(back, [3]), train(on_host, [2, 3]), parameters())


def test_float64_parameters_must_not_overlap():
    base = torch.ones(6, dtype=torch.float64)
    with pytest.raises(ValueError, match="share memory"):
        train(AdamW([torch.nn.Parameter(base[:4]), torch.nn.Parameter(base[3:])]), [1])


@pytest.mark.parametrize("kind", ["Adafactor", "AdamW"])
def test_temporaries_stay_under_256_mb_on_a_large_embedding(kind):
    """In a GPU's strips. AdamW's rows are fewer, to spare the machine its state."""
    result = run_python(
        f"""
        import resource, sys, torch, fastadafactor.torch as ft
        from fastadafactor.torch._portable import DEVICE_STRIP
        from tests.pytorch.support import use_portable
        use_portable(setattr, DEVICE_STRIP)
        param = torch.nn.Parameter(torch.ones({128256 if kind == "Adafactor" else 16032}, 2048, dtype=torch.bfloat16))
        param.grad, optimizer = torch.ones_like(param), ft.{kind}([param], lr=0.1)
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        before = peak()
        optimizer.step()
        print(peak() - before - sum(getattr(value, "nbytes", 0) for value in optimizer.state[param].values()))
    """,
        MALLOC_MMAP_THRESHOLD_="1000000",
    )
    assert int(result.stdout) < 256e6


@pytest.mark.parametrize("kind", [Adafactor, AdamW, ft.Lamb])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_parameter_steps_alike_whichever_share_its_stack(portable, kind, dtype):
    def run(together):
        params = parameters(dtype, [(8, 60), (60,), (4, 3, 3, 3), ()] * 20)
        optimizer = kind(params, lr=0.1)
        for seed in (1, 2):
            set_gradients(params, seed)
            grads = [param.grad for param in params]
            grads[4].mul_(torch.nan if seed == 1 else 1)
            for chosen in [range(80)] if together else [[index] for index in range(80)]:
                for index, param in enumerate(params):
                    param.grad = grads[index] if index in chosen else None
                with warnings.catch_warnings(action="ignore"):
                    optimizer.step()
        return params, optimizer.state_dict()["state"], optimizer.skipped

    assert_equal(run(True), run(False))


@pytest.mark.parametrize(("kind", "options"), [(Adafactor, {}), (Adafactor, {"beta1": 0.9}), (ft.Lamb, {})])
def test_an_update_that_is_kept_equals_one_that_is_computed_again(portable, monkeypatch, kind, options):
    def run():
        optimizer = kind(parameters(shapes=[(90, 70), (9001,), (70, 8, 3, 3), (7,)]), lr=0.1, **options)
        return train(optimizer, [1, 2]), optimizer.state_dict()["state"]

    kept = run()
    monkeypatch.setattr("fastadafactor._backends.portable.MOST_KEPT", 0)
    assert_equal(run(), kept)


@pytest.mark.parametrize("shape", [(70, 40, 3, 3), (300, 70, 2), (9000, 4), (70, 600, 1, 1), (1001, 41), (40001,)])
@pytest.mark.parametrize("transposed", [False, True])
def test_awkward_layouts_follow_transformers_in_float64(shape, transposed):
    def run(kind):
        (param,) = parameters(torch.float64, [shape])
        param.data = param.data.transpose(0, -1).contiguous().transpose(0, -1) if transposed else param.data
        return train(kind([param], beta1=0.9, weight_decay=0.1), [1, 2, 3])

    assert_same_update(run(Adafactor), run(Theirs), parameters(torch.float64, [shape]), 1e-10)


def test_float64_on_the_cpu_does_not_wait_for_a_device_listed_before_it():
    remote, (own,) = torch.nn.Parameter(torch.empty(3, device="meta")), parameters(torch.float64, [(3,)])
    remote.grad, own.grad, before = torch.empty_like(remote), torch.ones_like(own), own.detach().clone()
    SGD([remote, own], lr=0.5).step()
    assert_equal(own, before - 0.5)


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("loud_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("quiet_dtype", [torch.float32, torch.float64])
def test_a_norm_beyond_float32_is_judged_alike_by_every_backend(device, limit, loud_dtype, quiet_dtype):
    """Each gradient's squares fit float32, but their sum does not."""
    params = parameters(loud_dtype, [(1,)] * 5) + parameters(quiet_dtype, [(1,)], device)
    for param, grad in zip(params, [1e19] * 5 + [1e18], strict=True):
        param.grad = torch.full((1,), grad, dtype=param.dtype).to(param.device)
    before, optimizer = on_cpu(params), SGD(params, lr=1.0, max_grad_norm=limit)
    with warnings.catch_warnings(action="ignore"):
        optimizer.step()
        settle(params)
        skips = bool(limit) and torch.float32 in (loud_dtype, quiet_dtype)
        assert optimizer.skipped == 6 * skips
    assert [torch.equal(*pair) for pair in zip(on_cpu(params), before, strict=True)] == [skips] * 6


def test_a_tensor_subclass_reports_its_skips():
    param = torch.nn.Parameter(TwoTensor(torch.ones(3), torch.ones(3)))
    param.grad, optimizer = param.detach() / 0, AdamW([param])
    with pytest.warns(RuntimeWarning, match="Skipped"):
        optimizer.step()
    assert optimizer.skipped == 1
    assert_equal(param.a, torch.ones(3))


@pytest.mark.parametrize("scale", [1e-15, 1e-17])
def test_torchs_adafactor_in_float64_follows_gradients_below_the_float32_floor(scale):
    def run(kind):
        params = parameters(torch.float64, [(7,), (5, 4)])
        for param in params:
            param.grad = param.detach().clone()
            param.grad[..., 1:] *= scale
        kind(params).step()
        return params

    assert_close(run(optim.Adafactor), run(torch.optim.Adafactor), rtol=1e-10, atol=0)
