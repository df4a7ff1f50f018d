"""The classes as `torch.optim.Optimizer`s, and tensors as torch users have them."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed.fsdp
import transformers.optimization
from transformers.optimization import AdafactorSchedule

import fastadafactor as fa
from fastadafactor.torch import SGD, Adafactor, AdamW, Lamb, Lion

from ..support import bfloat16, run_python
from .support import assert_close, assert_equal, clones, every_class, parameters, train


@pytest.mark.parametrize("kind", [Adafactor, AdamW, Lamb, Lion, SGD])
@pytest.mark.parametrize(("dtype", "numpy_dtype"), [(torch.float32, np.float32), (torch.bfloat16, bfloat16)])
def test_same_bits_as_the_numpy_class(kind, dtype, numpy_dtype):
    def array(tensor):
        return tensor.detach().float().numpy().astype(numpy_dtype)

    params = parameters(dtype)
    arrays = [array(param) for param in params]
    optimizer, twin = kind(params, lr=0.01), getattr(fa, kind.__name__)(arrays, lr=0.01)
    for seed in range(4):
        train(optimizer, [seed])
        twin.step([array(param.grad) for param in params])
    assert [array(param).tobytes() for param in params] == [values.tobytes() for values in arrays]


def test_groups_have_their_own_options(device):
    def run(kind, device, **relative):
        params = parameters(device=device)
        groups = [{"params": params[:1], "lr": 0.1}, {"params": params[1:2], "lr": 0.02, "beta1": 0.5}]
        optimizer = kind(groups, relative_step=False, weight_decay=0.1)
        train(optimizer, [1])
        optimizer.add_param_group({"params": params[2:], "lr": None, "scale_parameter": False, **relative})
        return train(optimizer, [2, 3]), optimizer.state_dict()["state"]

    assert_close(
        run(Adafactor, device, relative_step=True), run(transformers.optimization.Adafactor, "cpu", relative_step=True)
    )


def test_groups_use_the_spelling_of_transformers():
    optimizer = Adafactor([{"params": parameters()}, {"params": parameters(), "lr": 0.1}], decay_rate=0.7)
    assert [(group["decay_rate"], group["relative_step"]) for group in optimizer.param_groups] == [
        (-0.7, True),
        (-0.7, False),
    ]
    with pytest.raises(ValueError, match="lr"):
        optimizer.add_param_group({"params": parameters(), "lr": float("nan")})
    assert len(optimizer.param_groups) == 2


@every_class
def test_closures_hooks_and_schedulers(device, kind):
    param, calls = torch.nn.Parameter(torch.ones(3, device=device)), []
    optimizer = kind([param], lr=torch.tensor(0.1), weight_decay=0)
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.0)

    def closure():
        loss = param.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == 3
    scheduler.step()
    optimizer.step(closure)
    assert_close(param, torch.full((3,), 0.9))
    assert calls == ["pre", "post"] * 2


def test_relative_steps_and_a_rate_exclude_each_other():
    optimizer = Adafactor(parameters())
    with pytest.raises(ValueError, match=r"pass Adafactor an lr.*AdafactorSchedule"):
        transformers.optimization.get_linear_schedule_with_warmup(optimizer, 1, 10)
    optimizer.param_groups[0]["lr"] = 1e-3
    with pytest.raises(ValueError, match="relative"):
        train(optimizer, [1])


@pytest.mark.parametrize("initial_lr", [0.0, 1e-3])
def test_adafactor_schedule(device, initial_lr):
    def rates(kind):
        optimizer = kind(parameters(device=device if kind is Adafactor else "cpu"), warmup_init=True)
        scheduler = AdafactorSchedule(optimizer, initial_lr)
        for seed in range(3):
            optimizer.load_state_dict(optimizer.state_dict())
            train(optimizer, [seed])
            scheduler.step()
            yield float(scheduler.get_last_lr()[0])

    assert list(rates(Adafactor)) == pytest.approx(list(rates(transformers.optimization.Adafactor)), rel=1e-5)


@every_class
def test_grad_scaler(kind):
    scaled, plain = parameters(), parameters()
    optimizer, twin, scaler = kind(scaled, lr=0.1), kind(plain, lr=0.1), torch.amp.GradScaler("cpu")
    for factor in (1.0, float("inf"), 2.0):
        optimizer.zero_grad()
        scaler.scale(sum(param.square().sum() for param in scaled) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor < 3:
            twin.zero_grad()
            (sum(param.square().sum() for param in plain) * factor).backward()
            twin.step()
    assert_equal(scaled, plain)


@every_class
def test_autograd_learns_of_the_step(device, kind):
    params = parameters(device=device)
    loss = params[0].square().sum()
    train(kind(params, lr=0.1), [1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_class
@pytest.mark.parametrize("change", ["data", "shared", "bfloat16", "resized"])
def test_the_live_tensor_is_updated(kind, change):
    params = parameters()
    optimizer = kind(params, lr=0.1)
    train(optimizer, [1, 2, 3])
    for param in params:
        if change == "shared":
            param.share_memory_()
        elif change == "resized":
            values, storage = param.detach().clone(), param.untyped_storage()
            storage.resize_(0)
            storage.resize_(values.nbytes)
            param.data.copy_(values)
        else:
            param.data = param.data * 2 if change == "data" else param.data.bfloat16()
    twin = kind(clones(params), lr=0.1)
    twin.load_state_dict(optimizer.state_dict())
    before = clones(params)
    assert_equal(train(optimizer, [4]), train(twin, [4]))
    assert not torch.equal(params[0], before[0])


@pytest.mark.parametrize("through_data", [False, True])
def test_weights_edited_between_steps(through_data):
    def run(kind):
        optimizer = kind(parameters(), lr=0.1, relative_step=False)
        params = train(optimizer, [1, 2, 3])
        with torch.no_grad():
            (params[0].data if through_data else params[0])[100:] *= 3
        return train(optimizer, [4]), optimizer.state[params[0]]

    torch.testing.assert_close(run(Adafactor), run(transformers.optimization.Adafactor))


@every_class
def test_other_layouts_and_gradient_dtypes(kind):
    (clean,), grad = parameters(torch.bfloat16, [(8, 6, 3, 3)]), torch.randn(8, 6, 3, 3).bfloat16()
    other = torch.nn.Parameter(clean.detach().to(memory_format=torch.channels_last))
    other.grad_dtype = None
    optimizers = kind([clean], lr=0.1), kind([other], lr=0.1)
    for form in (
        grad.float(),
        grad.double().mT.contiguous().mT,
        torch.complex(grad.float(), -grad.float()).conj().imag,
    ):
        clean.grad, other.grad = grad, form
        for optimizer in optimizers:
            optimizer.step()
        assert_equal(other.contiguous(), clean)
    assert other.is_contiguous(memory_format=torch.channels_last)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@every_class
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    ("spoil", "error", "pattern"),
    [
        (lambda p: setattr(p, "grad", p.grad.to_sparse()), TypeError, "gradient of 'second'.*sparse"),
        (lambda p: setattr(p, "data", p.data.to(torch.float8_e5m2)), TypeError, "'second'.*float8"),
        (freed, ValueError, "'second'.*freed"),
        (lambda p: setattr(p, "grad", freed(torch.ones(9)[2:])), ValueError, "gradient of 'second'.*freed"),
        (lambda p: setattr(p, "grad", p.data), ValueError, "share memory"),
        (lambda p: setattr(p, "data", torch.ones(1).expand(7)), ValueError, "overlap one another"),
    ],
)
def test_unfit_tensors_change_nothing(kind, steps_before, spoil, error, pattern):
    if "sparse" in pattern and issubclass(kind, SGD):
        pytest.skip("SGD takes sparse gradients, as torch's does")
    first, second = parameters(shapes=[(4, 6), (7,)])
    optimizer = kind([("first", first), ("second", second)], lr=0.1)
    train(optimizer, range(steps_before))
    first.grad, second.grad = torch.ones(4, 6), torch.ones(7)
    spoil(second)
    before = copy.deepcopy((first, optimizer.state_dict()["state"]))
    with pytest.raises(error, match=pattern):
        optimizer.step()
    assert_equal((first, optimizer.state_dict()["state"]), before)


@every_class
def test_a_nan_gradient_warns_at_the_callers_line(kind):
    params = parameters(shapes=[(3,), (0, 4)])
    optimizer = kind(params, lr=0.1)
    params[0].grad, params[1].grad = torch.full((3,), torch.nan), torch.ones(0, 4)
    with pytest.warns(RuntimeWarning, match=r"param_groups\[0\]\['params'\]\[0\]") as caught:
        optimizer.step()
    assert caught[0].filename == __file__
    assert_equal(params[0], parameters(shapes=[(3,)])[0])


def test_sgd_takes_sparse_gradients():
    def run(kind):
        torch.manual_seed(0)
        table = torch.nn.Embedding(9, 4, sparse=True)
        optimizer = kind(table.parameters(), lr=0.1, momentum=0.9)
        for rows in ([1, 1, 5], [2]):
            optimizer.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
        return table.weight

    assert_close(run(SGD), run(torch.optim.SGD))


def test_fsdp1_shards_are_not_stepped_alone():
    flat = torch.distributed.fsdp.FlatParameter(torch.ones(6))
    with pytest.raises(TypeError, match="FSDP1"):
        train(Adafactor([flat]), [1])


def test_adamw_takes_or_refuses_torchs_keywords():
    AdamW(parameters(), foreach=True, fused=True, capturable=False, differentiable=False)
    for name in ("capturable", "differentiable"):
        with pytest.raises(ValueError, match=name):
            AdamW(parameters(), **{name: True})


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_step_is_not_captured_in_a_cuda_graph(monkeypatch, in_backward):
    weights = torch.nn.Parameter(torch.ones(3))
    optimizer = AdamW([weights], in_backward=in_backward)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        weights.sum().backward()
        optimizer.step()
    assert weights.tolist() == [1, 1, 1] and not optimizer.state


@pytest.mark.skipif(not fa.info()["openmp"], reason="built without OpenMP")
@pytest.mark.parametrize("imports", ["torch, fastadafactor as fa", "fastadafactor as fa, torch"])
def test_one_thread_pool_and_data_loader_workers(imports):
    run_python(f"""
        import {imports}, threadpoolctl
        from fastadafactor.torch import Adafactor
        torch.set_num_threads(3)
        assert fa.get_num_threads() == 3
        fa.set_num_threads(2)
        torch.set_num_threads(1)
        assert fa.get_num_threads() == 2
        param = torch.nn.Parameter(torch.ones(600, 600))
        param.grad, optimizer = torch.ones(600, 600), Adafactor([param])
        optimizer.step()
        assert [pool["user_api"] for pool in threadpoolctl.threadpool_info()].count("openmp") == 1
        def step_in_the_worker(batch):
            optimizer.step()
            return batch
        options = dict(num_workers=2, collate_fn=step_in_the_worker, timeout=60, multiprocessing_context="fork")
        for batch in torch.utils.data.DataLoader(range(4), **options):
            optimizer.step()
        assert optimizer.state[param]["step"] == 5
    """)
