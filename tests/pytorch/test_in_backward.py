"""`in_backward=True` trains as the ordinary loop does, or raises an error that names the cause."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastadafactor.torch import Adafactor, AdamW, _backward, _streams

from ..support import run_python
from .support import assert_equal, clones, every_class, through_a_file
from .training import Model, fit


@pytest.fixture(autouse=True, params=[1, 1 << 19], ids=["small buckets", "one bucket"])
def buckets(request, monkeypatch):
    monkeypatch.setattr(_backward, "LEAST_BUCKET", request.param)


def pair(kind=AdamW, passes=1, make=Model, **options):
    """A model and its optimizer with the option on, and the same with it off."""
    models = make(), make()
    extras = {"in_backward": True, "accumulation_steps": passes}, {}
    return [
        (model, kind(model.parameters(), lr=0.01, **options, **extra))
        for model, extra in zip(models, extras, strict=True)
    ]


def assert_same_run(loop, *arguments, **options):
    (model, optimizer), (twin, ordinary) = pair(*arguments, **options)
    assert_equal(loop(model, optimizer), loop(twin, ordinary))
    assert_equal(
        (model.state_dict(), optimizer.state_dict()["state"]), (twin.state_dict(), ordinary.state_dict()["state"])
    )
    assert optimizer.grad_norm == pytest.approx(ordinary.grad_norm, rel=1e-6)


@every_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("passes", [1, 3])
def test_the_bits_are_those_of_an_ordinary_run(kind, dtype, passes):
    def loop(model, optimizer):
        return fit(model, optimizer, range(8), passes, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8))

    assert_same_run(loop, kind, passes, lambda: Model(width=260).to(dtype), weight_decay=0.1)


@pytest.mark.parametrize("kind", [Adafactor, AdamW])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_same_on_another_device(other_device, kind, dtype):
    (model, optimizer), (twin, ordinary) = pair(kind, 2, lambda: Model().to(dtype).to(other_device))
    assert_equal(fit(model, optimizer, range(3), 2), fit(twin, ordinary, range(3), 2))


@pytest.mark.parametrize("kind", [Adafactor, AdamW])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_run_resumes_in_either_mode(kind, dtype, direction):
    (model, optimizer), (other_model, other) = pair(kind, 2, lambda: Model(width=260).to(dtype))[::direction]
    fit(model, optimizer, range(6), 2)
    other_model.load_state_dict(model.state_dict())
    other.load_state_dict(through_a_file(optimizer.state_dict()))
    copied = copy.deepcopy((model, optimizer))
    expected = fit(model, optimizer, range(6, 10), 2)
    assert_equal(fit(other_model, other, range(6, 10), 2), expected)
    assert_equal(fit(*copied, range(6, 10), 2), expected)


def test_gradients_are_used_and_freed_during_backward():
    (model, optimizer), _ = pair()
    before = clones(model.parameters())
    model(1).backward()
    assert all(param.grad is None for param in model.parameters())
    assert not torch.equal(model.table.weight, before[0])
    moved = clones(model.parameters())
    optimizer.step()
    assert_equal(list(model.parameters()), moved)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("passes", [1, 2])
def test_gradient_checkpointing(use_reentrant, passes):
    assert_same_run(lambda *run: fit(*run, range(4), passes), Adafactor, passes, lambda: Model(use_reentrant))


def test_a_weight_shared_by_reentrant_checkpoints_is_refused():
    (model, _optimizer), _ = pair()
    hidden = torch.ones(2, 48, requires_grad=True)
    for _ in range(2):
        hidden = checkpoint(model.twice, hidden, use_reentrant=True)
    with pytest.raises(RuntimeError, match=r"use_reentrant=False.*already moved"):
        hidden.sum().backward()


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("checkpointing", [None, True])
def test_one_pass_too_many_moves_nothing_twice(passes, checkpointing):
    (model, _optimizer), _ = pair(passes=passes, make=lambda: Model(checkpointing))
    for seed in range(passes):
        model(seed).backward()
    moved = clones(model.parameters())
    with pytest.raises(RuntimeError, match=f"accumulation_steps={passes}.*already moved"):
        model(9).backward()
    assert_equal(list(model.parameters()), moved)


def test_a_pass_too_many_through_other_parameters():
    (model, _optimizer), _ = pair()
    model(1).backward()
    with pytest.raises(RuntimeError, match="accumulation_steps=1"):
        model.never(model.table.weight.detach()).sum().backward()


def test_closures_and_hooks():
    def loop(model, optimizer):
        seen = []
        optimizer.register_step_post_hook(lambda *_: seen.append(model.table.weight.detach().clone()))

        def closure():
            optimizer.zero_grad()
            loss = model(len(seen))
            loss.backward()
            return loss

        return [optimizer.step(closure) for _ in range(3)], seen

    assert_same_run(loop)


def test_zero_grad_restarts_an_accumulation_but_cannot_undo_a_step():
    def loop(model, optimizer):
        model(7).backward()
        fit(model, optimizer, range(4), 2)

    assert_same_run(loop, passes=2)
    (model, optimizer), _ = pair()
    model(1).backward()
    with pytest.raises(RuntimeError, match=r"zero_grad.*cannot discard.*already moved"):
        optimizer.zero_grad()
    optimizer.step()
    optimizer.zero_grad()


def test_a_rate_set_after_backward_is_refused():
    (model, optimizer), _ = pair()
    model(1).backward()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(RuntimeError, match=r"'lr'.*0\.5 after backward had used 0\.01.*already moved"):
        optimizer.step()


def test_a_rate_set_within_an_accumulation_is_used():
    def loop(model, optimizer):
        model(1).backward()
        optimizer.param_groups[0]["lr"] = 0.5
        model(2).backward()
        optimizer.step()

    assert_same_run(loop, passes=2)


def test_a_grad_scaler_is_refused_unless_it_is_off():
    def loop(model, optimizer, enabled=False):
        scaler = torch.amp.GradScaler("cpu", enabled=enabled)
        scaler.scale(model(1)).backward()
        scaler.step(optimizer)

    assert_same_run(loop)
    with pytest.raises(RuntimeError, match=r"GradScaler.*already moved"):
        loop(*pair()[0], enabled=True)


def test_options_that_cannot_go_with_it():
    params = list(Model().parameters())
    for options, pattern in [
        ({"in_backward": True, "max_grad_norm": 1.0}, "max_grad_norm"),
        ({"accumulation_steps": 2}, "needs in_backward"),
        ({"in_backward": True, "accumulation_steps": 0}, "accumulation_steps"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            AdamW(params, **options)
    with pytest.raises(ValueError, match="belongs to the optimizer"):
        AdamW([{"params": params, "in_backward": True}])
    (model, optimizer), _ = pair()
    clipped = AdamW(params, max_grad_norm=1.0).state_dict()
    with pytest.raises(ValueError, match=r"max_grad_norm.*comes from the checkpoint"):
        optimizer.load_state_dict(clipped)
    del clipped["param_groups"][0]["max_grad_norm"]
    optimizer.load_state_dict(clipped)
    optimizer.param_groups[0]["max_grad_norm"] = 1.0
    with pytest.raises(ValueError, match="max_grad_norm"):
        model(1).backward()
    assert_equal(list(model.parameters()), params)


def test_autograd_grad_moves_nothing_and_gradients_set_by_hand_are_applied():
    def loop(model, optimizer):
        params = list(model.layers.parameters())
        for seed in range(2):
            optimizer.zero_grad()
            for param, grad in zip(params, torch.autograd.grad(model(seed), params), strict=True):
                param.grad = grad
            optimizer.step()
        loss = model(5)
        (slope,) = torch.autograd.grad(loss, params[0], create_graph=True)
        optimizer.zero_grad()
        (loss + slope.square().sum()).backward()
        optimizer.step()

    assert_same_run(loop, Adafactor)


@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_torch_compile(compiled_autograd):
    def loop(model, optimizer):
        torch.compiler.reset()
        layers = torch.compile(nn.Sequential(*model.layers), backend="aot_eager")
        backward = torch.compile(lambda loss: loss.backward(), backend="aot_eager")
        step = torch.compile(optimizer.step, backend="aot_eager")
        for _ in range(3):
            optimizer.zero_grad()
            with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
                backward(layers(torch.ones(2, 48)).square().sum())
            step()

    assert_same_run(loop, Adafactor)


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(*_):
        raise MemoryError("half way")


@pytest.mark.parametrize("then", ["step", "zero_grad"])
def test_a_backward_that_raises_half_way(request, then):
    def loop(model, optimizer):
        hook = model.layers[0].register_forward_hook(lambda *call: Fails.apply(call[-1]))
        with pytest.raises(MemoryError):
            model(1).backward()
        hook.remove()
        getattr(optimizer, then)()
        fit(model, optimizer, range(2))

    if then == "zero_grad" and _backward.LEAST_BUCKET == 1:
        with pytest.raises(RuntimeError, match="already moved"):
            loop(*pair()[0])
    else:
        assert_same_run(loop)


def test_parameters_frozen_unfrozen_and_added_later():
    def run(**options):
        model = Model()
        model.twice.requires_grad_(False)
        optimizer = AdamW([*model.twice.parameters(), *model.layers.parameters()], **options)
        fit(model, optimizer, range(2), 2)
        model.twice.requires_grad_(True)
        model.layers[1].requires_grad_(False)
        model.zero_grad()
        optimizer.add_param_group({"params": model.out.parameters(), "lr": 0.1})
        fit(model, optimizer, range(2, 6), 2)
        optimizer.zero_grad()
        model(1).backward()
        model(2).backward()
        is_hooked = model.twice.weight.grad is None
        optimizer.step()
        return list(model.parameters()), is_hooked

    got, is_hooked = run(in_backward=True, accumulation_steps=2)
    assert_equal(got, run()[0])
    assert is_hooked


def test_gradients_zeroed_in_place_still_decay_the_weights_that_a_batch_misses():
    def loop(model, optimizer):
        for seed in range(8):
            optimizer.zero_grad(set_to_none=seed == 5)
            model(seed).backward()
            optimizer.step()

    assert_same_run(loop, weight_decay=0.5)


def test_a_kept_graph_can_be_used_again():
    def loop(model, optimizer):
        loss = model(1)
        loss.backward(retain_graph=True)
        slopes = torch.autograd.grad(loss, model.table.weight)
        optimizer.step()
        return slopes

    assert_same_run(loop)
    (model, _optimizer), _ = pair()
    loss = model(1)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=r"accumulation_steps=1.*No weight has moved"):
        loss.backward()


@pytest.mark.parametrize("passes", [1, 2])
def test_a_hook_that_is_added_later_still_gets_the_gradient(passes):
    def clamp(param):
        param.grad.clamp_(-0.01, 0.01)

    def loop(model, optimizer):
        model.twice.weight.register_post_accumulate_grad_hook(clamp)
        fit(model, optimizer, range(4), passes)
        optimizer.zero_grad()
        for seed in range(passes):
            model(seed).backward()
        assert (model.twice.weight.grad is None) == (model.twice.bias.grad is None)
        optimizer.step()

    assert_same_run(loop, passes=passes)


def test_swapped_tensors_are_stepped_during_backward_again():
    (model, optimizer), (twin, ordinary) = pair()
    torch.utils.swap_tensors(model.twice.weight, *clones([model.twice.weight]))
    assert_equal(fit(model, optimizer, [1]), fit(twin, ordinary, [1]))
    model(2).backward()
    assert model.twice.weight.grad is None


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda model, optimizer: optimizer.load_state_dict(optimizer.state_dict()), "checkpoint was loaded"),
        (lambda model, optimizer: optimizer.param_groups[0]["params"].pop(0), "left its group"),
        (lambda model, optimizer: optimizer.param_groups[0].update(lr=0.5), "'lr'"),
        (lambda model, optimizer: setattr(model.out.bias, "grad", torch.ones(48)), "was given a gradient"),
    ],
)
def test_a_change_after_backward_is_refused_and_the_next_update_works(change, pattern):
    (model, optimizer), (twin, ordinary) = pair()
    fit(twin, ordinary, [1])
    change(twin, ordinary)
    model(1).backward()
    change(model, optimizer)
    with pytest.raises(RuntimeError, match=f"{pattern}.*already moved"):
        optimizer.step()
    assert_equal(fit(model, optimizer, [2]), fit(twin, ordinary, [2]))


def test_gradients_are_used_on_the_stream_that_made_them(monkeypatch):
    """As under FSDP2, whose hooks run on one stream, while backward ends on another."""
    current, log = [], []

    class Stream:
        device = None

        def __enter__(self):
            current.append(self)

        def __exit__(self, *_):
            current.pop()

        def wait_stream(self, other):
            log.append((self, "waits for", other))

    main, side = Stream(), Stream()
    (model, optimizer), _ = pair()
    monkeypatch.setattr(_backward, "LEAST_BUCKET", 1 << 19)
    monkeypatch.setattr(_streams, "stream_of", lambda *_: side)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: current[-1])
    monkeypatch.setattr(optimizer._stepper, "step_some", lambda *_: log.append((current[-1], "steps")))
    with main:
        model(1).backward()
    assert log == [(side, "steps"), (main, "waits for", side)]


def test_a_traceback_does_not_keep_a_dropped_optimizer_stepping():
    model = Model()
    ordinary, optimizer = AdamW(model.parameters()), AdamW(model.parameters(), in_backward=True)
    model(1).backward()
    with pytest.raises(RuntimeError, match="delete this optimizer") as _kept:
        model(2).backward()
    del optimizer
    fit(model, ordinary, [3])
    assert model.table.weight.grad is not None


def test_a_model_that_refers_to_its_optimizer_is_freed():
    model = Model()
    model.table.weight.optimizer = AdamW(model.parameters(), in_backward=True)
    reference = weakref.ref(model.table.weight.optimizer)
    del model
    gc.collect()
    assert reference() is None


def test_a_dropped_optimizer_stops_stepping():
    model = Model()
    optimizer = AdamW(model.parameters(), in_backward=True)
    fit(model, optimizer, [1])
    reference, before = weakref.ref(optimizer), clones(model.parameters())
    del optimizer
    gc.collect()
    model(2).backward()
    assert reference() is None
    assert_equal(list(model.parameters()), before)
    assert not model.table.weight._post_accumulate_grad_hooks


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_newer_optimizer_takes_over(in_backward):
    (model, older), (twin, _) = pair()
    newer = Adafactor(model.parameters(), in_backward=in_backward)
    assert_equal(fit(model, newer, range(3)), fit(twin, Adafactor(twin.parameters()), range(3)))
    if in_backward:
        with pytest.raises(RuntimeError, match="another optimizer"):
            older.step()


def test_an_optimizer_whose_gradients_are_taken_says_so():
    model = Model()
    ordinary, _taker = AdamW(model.parameters()), AdamW(model.parameters(), in_backward=True)
    with pytest.raises(RuntimeError, match="another optimizer"):
        fit(model, ordinary, [1])


def test_a_bad_gradient_is_skipped_and_counted():
    def loop(model, optimizer):
        model.twice.bias.register_hook(lambda grad: grad / 0)
        with pytest.warns(RuntimeWarning, match="Skipped"):
            fit(model, optimizer, range(3))
        return optimizer.skipped

    assert_same_run(loop, Adafactor)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("passes", [1, 3])
def test_under_lightning(passes):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, **options):
            super().__init__()
            self.model, self.options = Model(), options

        def training_step(self, seed):
            return self.model(int(seed))

        def configure_optimizers(self):
            optimizer = Adafactor(self.parameters(), lr=0.01, **self.options)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def run(**options):
        module = Module(**options)
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, accumulate_grad_batches=passes, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(range(7)))
        return list(module.parameters())

    got = run(in_backward=True, accumulation_steps=passes)
    assert_equal(got, run())
    assert not torch.equal(got[0], Model().table.weight)


@pytest.mark.parametrize("passes", [1, 3])
def test_under_accelerate(passes):
    import accelerate

    def loop(model, optimizer):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=passes)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        model, optimizer, scheduler, seeds = accelerator.prepare(
            model, optimizer, scheduler, torch.utils.data.DataLoader(range(7))
        )
        for seed in seeds:
            with accelerator.accumulate(model):
                accelerator.backward(model(int(seed)))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

    assert_same_run(loop, Adafactor, passes)


def test_training_adds_under_a_quarter_of_the_weights(buckets):
    if _backward.LEAST_BUCKET == 1:
        pytest.skip("it runs in a process of its own, with the usual buckets")
    result = run_python(
        """
        import resource, sys, torch
        from fastadafactor.torch import Adafactor
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        for layers in (1, 32):  # the first loads the libraries
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(layers)))
            before, optimizer = peak(), Adafactor(model.parameters(), in_backward=True)
            for _ in range(3):
                model(torch.ones(4, 1024)).sum().backward()
                optimizer.step()
        print((peak() - before) / sum(param.nbytes for param in model.parameters()))
        """
    )
    assert float(result.stdout) < 0.25
