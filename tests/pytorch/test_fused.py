"""The fused backend beside the CPU's: shapes, layouts, subsets, skips and rounding."""

import warnings

import numpy as np
import pytest
import torch

from fastadafactor.torch import SGD, Adafactor, AdamW, Lamb, _front, _triton

from .fused_support import DEVICE, backends, fused
from .support import (
    assert_close,
    assert_equal,
    assert_same_update,
    on_cpu,
    parameters,
    set_gradients,
    train,
    use_portable,
    wide,
)

pytest.importorskip("triton")

both_rules = pytest.mark.parametrize("kind", [Adafactor, AdamW])
ONE_OF_EACH = [(20, 136), (6, 4, 3, 3), (7,)]


def assert_agrees_with_the_cpu(run, shapes):
    """`run(device)` returns an optimizer, whose backends are returned."""
    expected = run("cpu")
    with fused() as device:
        got = run(device)
    params, twins = (each.param_groups[0]["params"] for each in (got, expected))
    assert_same_update(params, twins, parameters(shapes=shapes))
    assert_close(got.state_dict()["state"], expected.state_dict()["state"], rtol=2e-5, atol=1e-7)
    assert got.grad_norm == pytest.approx(expected.grad_norm, rel=1e-6)
    assert set(backends(expected)) == {"cpu"}
    return backends(got)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(130, 264), (2, 3, 17, 40), (1, 1100), (2100, 3)], {}),  # several tiles, slices and chunks of lines
        ([(300, 3, 3), (5, 16, 9), (40, 1, 1), (17_001,)], {}),
        ([(33, 40, 2), (2, 9, 33, 34), (5, 40)], {"factor": "largest", "beta1": 0.5}),
    ],
)
def test_shapes(shapes, options):
    def run(device):
        optimizer = Adafactor(parameters(shapes=shapes, device=device), lr=0.1, clip_threshold=0.5, **options)
        train(optimizer, [1, 2][: 1 if options else 2])
        return optimizer

    assert set(assert_agrees_with_the_cpu(run, shapes)) == {"triton"}


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def reversed_axes(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def padded(tensor):
    """Each axis is a slice of a longer one, whose other elements are NaN."""
    view = tensor.new_full([2 * length + 1 for length in tensor.shape], torch.nan)[(slice(1, None, 2),) * tensor.ndim]
    return view.copy_(tensor)


def broadcast(tensor):
    return tensor[:1].expand(tensor.shape)


def same(tensor):
    return tensor


@pytest.mark.parametrize(
    ("kind", "options"), [(Adafactor, {"beta1": 0.5, "max_grad_norm": 1.0}), (AdamW, {"amsgrad": True})]
)
@pytest.mark.parametrize(
    ("weights", "grad", "state"),
    [(same, misaligned, same), (reversed_axes, broadcast, same), (padded, reversed_axes, padded)],
)
def test_layouts(kind, options, weights, grad, state):
    shapes = [(2, 2, 10, 40), (6, 4, 3, 3), (8,)]

    def run(device):
        params = [torch.nn.Parameter(weights(param.data)) for param in parameters(shapes=shapes, device=device)]
        optimizer = kind(params, lr=0.1, **options)
        for seed in (1, 2):
            set_gradients(params, seed)
            for param in params:
                param.grad = grad(param.grad)
                optimizer.state[param] |= {
                    key: state(value) for key, value in optimizer.state[param].items() if key != "step"
                }
            optimizer.step()
        for param in params if weights is padded else ():
            around = torch.empty(0, device=device).set_(param.untyped_storage())
            assert around.isnan().sum() == len(around) - param.numel()
        return optimizer

    assert set(assert_agrees_with_the_cpu(run, shapes)) == {"triton"}


@both_rules
def test_any_subset_steps_and_keeps_its_own_count(kind):
    def run(device):
        params = parameters(shapes=ONE_OF_EACH, device=device)
        optimizer = kind(params, lr=0.1)
        for seed, subset in enumerate([(0, 2), (1,), (2,), (0, 1, 2)]):
            optimizer.zero_grad()
            set_gradients([params[index] for index in subset], seed)
            optimizer.step()
        return optimizer

    assert_agrees_with_the_cpu(run, ONE_OF_EACH)


@both_rules
def test_what_the_kernels_lack_goes_to_the_portable_backend_tensor_by_tensor(kind):
    shapes = [(7,), (0, 5), (2, 2, 2, 3, 3), (7,), (7,)]

    def run(device):
        params = parameters(shapes=shapes, device=device)
        params[2].data = padded(params[2].data)
        optimizer = kind(params, lr=0.1, max_grad_norm=1.0)
        for seed in (1, 2):
            set_gradients(params, seed)
            for param, dtype in zip(params[3:], (torch.float64, torch.bfloat16), strict=True):
                param.grad.data = param.grad.to(dtype)
            optimizer.step()
        for state in optimizer.state.values():
            state.pop("RMS", None)  # an empty parameter has none to speak of
        return optimizer

    assert assert_agrees_with_the_cpu(run, shapes) == ["triton", "portable", "portable", "portable", "triton"]


@pytest.mark.parametrize(
    ("kind", "options", "backend"),
    [(SGD, {}, "portable"), (Lamb, {}, "portable"), (Lamb, {"trust_ratio": False}, "triton")],
)
def test_other_algorithms(kind, options, backend):
    def run(device):
        optimizer = kind(parameters(shapes=[(7,)], device=device), lr=0.1, **options)
        train(optimizer, [1, 2])
        return optimizer

    assert assert_agrees_with_the_cpu(run, [(7,)]) == [backend]


def test_each_gpu_steps_its_own_parameters_under_one_norm(monkeypatch):
    if DEVICE == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    shapes = [(7,), (8,), (9,)]
    if DEVICE == "cpu":  # the second parameter gets a device of its own
        gpus = [_triton.Gpu(torch.device("cpu"), _front.READING) for _ in range(2)]
        turns = iter([*gpus, gpus[0]])
        monkeypatch.setattr(_triton, "gpu_for", lambda *_: next(turns))

    def run(device):
        params = parameters(shapes=shapes, device=device)
        params[1].data = params[1].data.to("cuda:1" if device == "cuda" else device)
        optimizer = AdamW(params, lr=0.1, eps=0.1, max_grad_norm=1.0)
        train(optimizer, [1, 2])
        return optimizer

    assert set(assert_agrees_with_the_cpu(run, shapes)) == {"triton"}
    assert DEVICE == "cuda" or all(gpu.tried for gpu in gpus)


def test_checked_parameters_are_not_checked_again_in_python(monkeypatch):
    with fused() as device:
        optimizer = AdamW(parameters(shapes=[(7,), (8,)], device=device))
        first, second = train(optimizer, [1])
        monkeypatch.setattr(_front.Tensors, "admit", None)
        train(optimizer, [2])
        first.data = second.data[1:]
        with pytest.raises(ValueError, match="share memory"):
            optimizer.step()


def spoil_gradients(params, _):
    for param, value in zip(params, (torch.inf, torch.nan, 1e20), strict=False):
        param.grad.view(-1)[-1] = value


def spoil_weights(params, _):
    params[0].data[-1, -1] = torch.inf


def spoil_state(params, states):
    for param, key in zip(params, ("exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_sq"), strict=False):
        states[param][key].view(-1)[-1] = torch.nan


@pytest.mark.parametrize(
    ("kind", "limit", "spoil", "skips"),
    [
        *((kind, limit, spoil_gradients, 4 if limit else 3) for kind in (Adafactor, AdamW) for limit in (None, 1.0)),
        (Adafactor, None, spoil_weights, 1),
        (Adafactor, None, spoil_state, 3),
    ],
)
def test_skips_change_nothing_and_are_reported_as_by_the_portable_backend(kind, limit, spoil, skips):
    def run(device):
        params = parameters(torch.bfloat16, [*ONE_OF_EACH, (7,)], device)
        optimizer = kind(params, lr=0.1, max_grad_norm=limit)
        train(optimizer, [1])
        spoil(params, optimizer.state)
        before = on_cpu([(param, optimizer.state[param]) for param in params])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.step()
            assert optimizer.skipped == skips
        after = [(param, optimizer.state[param]) for param in params]
        assert_close(after[:skips], before[:skips], rtol=0, atol=0, equal_nan=True)
        assert [int(state["step"]) for _, state in after[skips:]] == [2] * (4 - skips)
        return [str(warning.message) for warning in caught]

    with pytest.MonkeyPatch.context() as patches:
        use_portable(patches.setattr, strip=4096)
        expected = run("cpu")
    with fused() as device:
        assert run(device) == expected


def test_subnormal_statistics_are_not_taken_for_0():
    with fused() as device:
        (param,) = parameters(shapes=[(7,)], device=device)
        before, param.grad = on_cpu(param), torch.full_like(param, 2.0**-66)
        AdamW([param], lr=0.5, betas=(0.0, 0.0), eps=1e-30, weight_decay=0).step()
    assert_close(param, before - 0.5)


def moved_by(amount, params, **options):
    """Adam's first step is its rate."""
    for param in params:
        param.grad = torch.ones_like(param)
    AdamW(params, lr=amount, eps=0.0, weight_decay=0, **options).step()
    return wide(params)


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (torch.bfloat16, -1.5, 2**-7),
        (torch.float16, 1.5, 2**-10),
        (torch.float16, 2**-14, 2**-24),
        (torch.float16, -(2**-20), 2**-24),
        (torch.float16, 0, 2**-24),
    ],
)
@pytest.mark.parametrize("fraction", [0, 0.3])
def test_the_chance_of_moving_is_the_fraction_of_the_spacing(dtype, start, spacing, fraction):
    with fused() as device:
        params = [torch.nn.Parameter(torch.full((8192,), start, dtype=dtype, device=device)) for _ in range(2)]
        moves, others = ((start - after) / spacing for after in moved_by(fraction * spacing, params))
    assert set(np.unique(moves)) == ({0, 1} if fraction else {0})
    assert moves.mean() == pytest.approx(fraction, abs=4 * np.sqrt(fraction / moves.size))
    for other in [others, *(np.roll(moves, lag) for lag in (1, 128, 2048))] if fraction else ():
        assert abs(np.corrcoef(moves, other)[0, 1]) < 0.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_nearest_rounds_as_torch_does_and_what_is_not_finite_stays(dtype, rounding):
    with fused() as device:
        (param,) = parameters(dtype, [(2048,)], device)
        param.data[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
        expected = (on_cpu(param).float() - 3 * 2**-8).to(dtype)
        moved_by(3 * 2**-8, [param], rounding=rounding, betas=(0.0, 0.0))
    compared = slice(None if rounding == "nearest" else 3)
    assert_close(param[compared], expected[compared], rtol=0, atol=0, equal_nan=True)


def test_new_optimizers_do_not_replay_one_noise():
    with fused() as device:
        param = torch.nn.Parameter(torch.full((2048,), 1.5, dtype=torch.bfloat16, device=device))
        for _ in range(10):
            (after,) = moved_by(0.2 * 2**-7, [param])
    assert (after == 1.5).mean() == pytest.approx(0.8**10, abs=0.03)


def test_bfloat16_state_decays_by_less_than_its_spacing():
    with fused() as device:
        (param,) = parameters(torch.bfloat16, [(8192,)], device)
        optimizer = AdamW([param], state_dtype=torch.bfloat16)
        train(optimizer, [1])
        second = optimizer.state[param]["exp_avg_sq"].fill_(1.5)
        train(optimizer, [2], scale=0)
    assert second.double().mean().item() == pytest.approx(1.5 * 0.999, abs=2e-4)


@both_rules
def test_results_repeat_bit_for_bit_whatever_the_company_and_differ_with_the_seed(kind):
    def run(together, seed=0):
        with fused() as device:
            params = parameters(torch.bfloat16, ONE_OF_EACH, device)
            optimizer = kind(params if together else [{"params": [param]} for param in params], lr=0.01, seed=seed)
            return on_cpu((train(optimizer, [1]), optimizer.state_dict()["state"]))

    assert_equal(run(False), first := run(True))
    assert not torch.equal(run(True, seed=1)[0][0], first[0][0])


@pytest.mark.parametrize("contender", ["ours", "our_adamw"])
def test_the_benchmark_times_only_a_right_step(monkeypatch, contender):
    bench = pytest.importorskip("tools.bench_gpu")
    monkeypatch.setattr(bench, "DEVICE", DEVICE)
    monkeypatch.setattr(bench, "CHECKED_SHAPES", [(8,)])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    with fused():
        getattr(bench, contender)("8", "bfloat16")()
        monkeypatch.setattr("fastadafactor.torch._triton.fused.Fused.apply_to", lambda *_: None)
        with pytest.raises(AssertionError, match="is wrong"):
            getattr(bench, contender)("8", "bfloat16")
