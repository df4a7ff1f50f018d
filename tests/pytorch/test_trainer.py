"""fastadafactor.transformers beside transformers' own Trainer."""

import copy
import math
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator, DistributedType
from transformers.optimization import Adafactor as TheirAdafactor
from transformers.optimization import AdafactorSchedule

from fastadafactor.torch import SGD, Adafactor, AdamW, Lion
from fastadafactor.transformers import Seq2SeqTrainer, _choice

from .support import assert_equal
from .trainers import DATA, Ours, Theirs, assert_same_run, build, llama, logged, run, weights

CLASSES = {"adafactor": Adafactor, "adamw_torch": AdamW, "adamw_torch_fused": AdamW, "sgd": SGD}
IN_BACKWARD = {"optim_args": "in_backward=True", "max_grad_norm": 0}


@pytest.fixture
def their_passes():
    """Counts the times that transformers reads the gradients, to clip or to measure them."""
    with mock.patch.object(
        Accelerator, "clip_grad_norm_", autospec=True, side_effect=Accelerator.clip_grad_norm_
    ) as spy:
        yield spy


def instance(kind, params=lambda model: model.parameters(), **options):
    return lambda model: {"optimizers": (kind(params(model), **{"lr": 1e-2, "eps": 1e-4} | options), None)}


@pytest.mark.parametrize("optim", CLASSES)
@pytest.mark.parametrize(("limit", "passes"), [(0.3, 1), (0.3, 3), (0, 1), (100.0, 1)])
def test_a_change_of_import_changes_no_result(tmp_path, their_passes, optim, limit, passes):
    settings = {"optim": optim, "max_grad_norm": limit, "gradient_accumulation_steps": passes, "warmup_steps": 2}
    settings["optim_args"] = "momentum=0.9,nesterov=True" if optim == "sgd" else None
    ours = run(Ours, tmp_path, **settings)
    assert type(ours.optimizer.optimizer) is CLASSES[optim]
    assert not their_passes.called
    assert_same_run(ours, run(Theirs, tmp_path, **settings))
    assert their_passes.call_count == 6
    assert (logged(ours, "grad_norm") > 0.3).any()


class PlainLion(torch.optim.Optimizer):
    """The paper's formula, since transformers' Lion needs bitsandbytes."""

    def __init__(self, params, lr, betas):
        super().__init__(params, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
                param -= group["lr"] * (
                    param.grad.lerp(momentum, group["betas"][0]).sign() + group["weight_decay"] * param
                )
                momentum.copy_(param.grad.lerp(momentum, group["betas"][1]))


def test_lion(tmp_path):
    ours, choice = run(Ours, tmp_path, optim="lion_32bit"), (PlainLion, {"lr": 1e-2, "betas": (0.8, 0.9)})
    assert type(ours.optimizer.optimizer) is Lion
    assert_same_run(ours, run(Theirs, tmp_path, given=lambda _: {"optimizer_cls_and_kwargs": choice}))


@pytest.mark.parametrize("wrapper", ["__bnb_optimizer_quant_state__", None])
def test_lion_resumes_from_the_state_that_bitsandbytes_saves(tmp_path, wrapper):
    def save_as_bitsandbytes(dtype):
        moments = {key: {"state1": state["exp_avg"].to(dtype)} for key, state in saved["state"].items()}
        states = {key: {"step": 3} | ({wrapper: moment} if wrapper else moment) for key, moment in moments.items()}
        torch.save(saved | {"state": states}, checkpoint / "optimizer.pt")

    unbroken = run(Ours, tmp_path, optim="lion_32bit", save_strategy="steps", save_steps=3)
    checkpoint = tmp_path / "checkpoint-3"
    saved = torch.load(checkpoint / "optimizer.pt")
    save_as_bitsandbytes(torch.float32)
    assert_equal(weights(run(Ours, tmp_path, resume=checkpoint, optim="lion_32bit")), weights(unbroken))
    save_as_bitsandbytes(torch.uint8)
    with pytest.raises(ValueError, match=r"lacks \['exp_avg'\], and has another optimizer's"):
        run(Ours, tmp_path, resume=checkpoint, optim="lion_32bit")


def test_another_optim_is_left_to_transformers(tmp_path, caplog):
    ours, theirs = (run(kind, tmp_path, optim="rmsprop", optim_args="alpha=0.5") for kind in (Ours, Theirs))
    assert type(ours.optimizer.optimizer) is torch.optim.RMSprop
    assert "optim='rmsprop' is none of" in caplog.text
    assert_same_run(ours, theirs)


def test_a_subclass_chooses_the_class_and_the_decay_groups(tmp_path):
    class Choices:
        def get_decay_parameter_names(self, model):
            return [name for name, _ in model.named_parameters() if "norm" in name]

        def get_optimizer_cls_and_kwargs(self, args, model=None):
            return torch.optim.AdamW if args.optim == "adafactor" else torch.optim.Adagrad, {"lr": 3e-3, "eps": 1e-4}

    for optim, expected in [("adafactor", AdamW), ("sgd", torch.optim.Adagrad), ("lion_32bit", torch.optim.Adagrad)]:
        ours, theirs = (run(type("Custom", (Choices, kind), {}), tmp_path, optim=optim) for kind in (Ours, Theirs))
        assert type(ours.optimizer.optimizer) is expected
        assert_same_run(ours, theirs)


def test_beside_another_librarys_trainer(tmp_path, their_passes):
    class Doubling(Theirs):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    ours = run(type("Fast", (Ours, Doubling), {}), tmp_path)
    assert not their_passes.called
    assert_same_run(ours, run(Doubling, tmp_path))


def test_seq2seq(tmp_path, their_passes):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    model = transformers.T5ForConditionalGeneration(config)
    settings = {"predict_with_generate": True, "generation_max_length": 4}
    ours = run(Seq2SeqTrainer, tmp_path, copy.deepcopy(model), **settings)
    assert type(ours.optimizer.optimizer) is Adafactor
    assert not their_passes.called
    theirs = run(transformers.Seq2SeqTrainer, tmp_path, model, **settings)
    assert_same_run(ours, theirs)
    assert ours.predict(DATA[:2]).predictions.tolist() == theirs.predict(DATA[:2]).predictions.tolist()


@pytest.mark.parametrize("options", [{}, IN_BACKWARD], ids=str)
def test_peft(tmp_path, their_passes, options):
    def lora():
        return peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False))

    ours = run(Ours, tmp_path, lora(), **options)
    assert not their_passes.called
    assert len(ours.optimizer.state) == 8
    assert_same_run(ours, run(Theirs, tmp_path, lora(), **options))


def test_a_second_run_goes_on_with_the_same_optimizer(tmp_path):
    ours, theirs = (run(kind, tmp_path, **IN_BACKWARD) for kind in (Ours, Theirs))
    ours.train(), theirs.train()
    assert_same_run(ours, theirs)


@pytest.mark.parametrize("optim", ["adafactor", "adamw_torch_fused", "sgd"])
def test_checkpoints_resume_under_either_trainer(tmp_path, optim):
    settings = {"optim": optim, "save_strategy": "steps", "save_steps": 3, "gradient_accumulation_steps": 2}
    settings["optim_args"] = "momentum=0.9" if optim == "sgd" else None
    ours, theirs = run(Ours, tmp_path / "ours", **settings), run(Theirs, tmp_path / "theirs", **settings)
    assert_equal(weights(run(Ours, tmp_path, resume=tmp_path / "ours/checkpoint-3", **settings)), weights(ours))
    assert_same_run(run(Ours, tmp_path, resume=tmp_path / "theirs/checkpoint-3", **settings), theirs)
    assert_same_run(run(Theirs, tmp_path, resume=tmp_path / "ours/checkpoint-3", **settings), theirs)


@pytest.mark.parametrize("later", [{"max_grad_norm": 0.01}, IN_BACKWARD], ids=str)
def test_a_checkpoint_does_not_hold_the_limit(tmp_path, later):
    run(Ours, tmp_path, save_strategy="steps", save_steps=3)
    assert_same_run(*(run(kind, tmp_path, resume=tmp_path / "checkpoint-3", **later) for kind in (Ours, Theirs)))


class UnscalesWithoutAutocast(transformers.TrainerCallback):
    """Turns mixed precision on once the model is prepared, so that it stays in float32, where runs can be compared."""

    def __init__(self, accelerator):
        self.accelerator = accelerator

    def on_train_begin(self, *_, **__):
        self.accelerator.native_amp = True


@pytest.mark.parametrize("limit", [0.3, 0])
def test_a_grad_scaler(tmp_path, their_passes, limit):
    def scaled_run(kind):
        """accelerate makes no scaler for a CPU. The first gradient overflows."""
        trainer = build(kind, tmp_path, max_grad_norm=limit, optim="adamw_torch")
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        trainer.add_callback(UnscalesWithoutAutocast(trainer.accelerator))
        overflow = iter([math.inf, 1, 1, 1, 1, 1])
        trainer.model.lm_head.weight.register_hook(lambda grad: grad * next(overflow))
        with mock.patch.object(Accelerator, "mixed_precision", "fp16"):
            trainer.train()
        return trainer

    ours = scaled_run(Ours)
    assert not their_passes.called
    theirs = scaled_run(Theirs)
    assert_same_run(ours, theirs, logs=["loss", "learning_rate"])
    assert logged(ours, "grad_norm")[0] == math.inf
    assert not logged(theirs, "grad_norm")[0].isfinite()
    torch.testing.assert_close(logged(ours, "grad_norm")[1:], logged(theirs, "grad_norm")[1:], rtol=2e-5, atol=0)


def test_beside_a_create_optimizer_that_takes_no_model(tmp_path):
    class Older(Theirs):
        def create_optimizer(self):
            super().create_optimizer()

    ours = run(type("Fast", (Ours, Older), {}), tmp_path, **IN_BACKWARD)
    assert type(ours.optimizer.optimizer) is Adafactor
    assert_same_run(ours, run(Older, tmp_path, **IN_BACKWARD))


def test_beside_a_create_optimizer_that_builds_its_own(tmp_path, caplog):
    class Own(Theirs):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
            return self.optimizer

    fast = type("Fast", (Ours, Own), {})
    assert_same_run(run(fast, tmp_path), run(Own, tmp_path))
    assert "create_optimizer is overridden, and chose SGD" in caplog.text
    with pytest.raises(ValueError, match="in_backward, which would do nothing: create_optimizer is overridden"):
        run(fast, tmp_path, **IN_BACKWARD)


# Where the optimizer's clipping would differ from the Trainer's.


class ClipsValues(Theirs):
    def _clip_grad_norm(self, model):
        torch.nn.utils.clip_grad_value_(model.parameters(), 1e-3)
        return super()._clip_grad_norm(model)


class DoublesTheNorm(Theirs):
    def _get_grad_norm(self, model, grad_norm=None):
        return 2 * super()._get_grad_norm(model, grad_norm)


@pytest.mark.parametrize("other", [ClipsValues, DoublesTheNorm])
def test_a_subclass_clips_or_measures_in_its_own_way(tmp_path, other):
    theirs = run(other, tmp_path)
    for bases in [(Ours, other), (other, Ours)]:
        assert_same_run(run(type("Fast", bases, {}), tmp_path), theirs)


def test_in_backward_does_not_pass_over_a_subclasss_clipping(tmp_path):
    with pytest.raises(ValueError, match=r"ClipsValues\._clip_grad_norm clips in its own way"):
        run(type("Fast", (Ours, ClipsValues), {}), tmp_path, optim_args="in_backward=True,offload=True")


class AddsToAGradient(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if model.lm_head.weight.grad is not None:
            model.lm_head.weight.grad += 0.1


class Unfreezes(transformers.TrainerCallback):
    """Too late for the optimizer to have it, though the Trainer counts it in the norm."""

    def on_init_end(self, args, state, control, model, **_):
        model.lm_head.requires_grad_(False)

    def on_step_end(self, args, state, control, model, **_):
        model.lm_head.requires_grad_(state.global_step >= 2)


class ChangesTheLimit(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        args.max_grad_norm = [0.05, 0, 0.2][state.global_step % 3]


@pytest.mark.parametrize(("callback", "passes"), [(AddsToAGradient, 6), (Unfreezes, 4), (ChangesTheLimit, 0)])
def test_callbacks(tmp_path, their_passes, callback, passes):
    settings = {"given": lambda _: {"callbacks": [callback()]}, "optim": "adamw_torch"}
    ours = run(Ours, tmp_path, **settings)
    assert their_passes.call_count == passes
    assert_same_run(ours, run(Theirs, tmp_path, **settings))


def with_an_outside_parameter(model):
    scale = torch.nn.Parameter(torch.ones(()))
    model.lm_head.register_forward_hook(lambda _, inputs, logits: logits * scale * 9)
    return [*model.parameters(), scale]


def with_a_hook(kind):
    def make(params, **options):
        def hook(optimizer, *_):
            optimizer.param_groups[0]["params"][0].grad.add_(0.1)

        optimizer = kind(params, **options)
        optimizer.register_step_pre_hook(hook)
        return optimizer

    return make


def with_another_step(kind):
    class Noisy(kind):
        def step(self, closure=None):
            self.param_groups[0]["params"][0].grad.add_(0.1)
            return super().step(closure)

    return Noisy


@pytest.mark.parametrize(
    ("given", "passes"),
    [
        (instance, 0),
        (lambda kind: lambda _: {"optimizer_cls_and_kwargs": (kind, {"lr": 3e-3, "eps": 1e-4})}, 0),
        (lambda kind: instance(kind, lambda model: model.model.parameters()), 6),
        (lambda kind: instance(kind, with_an_outside_parameter), 6),
        (lambda kind: instance(with_a_hook(kind)), 6),
        (lambda kind: instance(with_another_step(kind)), 6),
        (lambda _: instance(torch.optim.AdamW), 6),
    ],
    ids=["instance", "class", "a part", "an outside parameter", "a hook", "a subclass", "torch's"],
)
def test_an_optimizer_of_the_users(tmp_path, their_passes, given, passes):
    ours = run(Ours, tmp_path, given=given(AdamW))
    assert their_passes.call_count == passes
    assert_same_run(ours, run(Theirs, tmp_path, given=given(torch.optim.AdamW)))


def test_relative_steps(tmp_path):
    def relative(kind):
        return lambda model: {"optimizers": (optimizer := kind(model.parameters()), AdafactorSchedule(optimizer))}

    ours, theirs = run(Ours, tmp_path, given=relative(Adafactor)), run(Theirs, tmp_path, given=relative(TheirAdafactor))
    assert_same_run(ours, theirs, logs=["loss", "grad_norm"])


def test_the_optimizers_own_limit_stays(tmp_path):
    ours = run(Ours, tmp_path, given=instance(AdamW, max_grad_norm=0.01))
    assert_same_run(ours, run(Theirs, tmp_path, given=instance(torch.optim.AdamW), max_grad_norm=0.01))


def test_the_limit_ends_with_the_run(tmp_path):
    optimizer = run(Ours, tmp_path, optim="sgd", lr_scheduler_type="constant", weight_decay=0).optimizer.optimizer
    param = optimizer.param_groups[0]["params"][0]
    before, param.grad = param.detach().clone(), torch.full_like(param, 100)
    optimizer.step()
    torch.testing.assert_close(param.detach(), before - 1)


def with_layout(**sizes):
    return lambda _, patch: patch(Accelerator, "parallelism_config", SimpleNamespace(**sizes))


# Engines that cannot start on a CPU, by the marks that they leave.
ENGINES = {
    "DeepSpeed": lambda trainer, patch: patch(trainer, "is_deepspeed_enabled", True),
    "FSDP1": lambda trainer, patch: patch(trainer, "is_fsdp_enabled", True),
    "XLA": lambda trainer, patch: patch(trainer, "is_fsdp_xla_enabled", True),
    "MEGATRON_LM": lambda _, patch: patch(Accelerator, "distributed_type", DistributedType.MEGATRON_LM),
    "SageMaker": lambda _, patch: patch(_choice, "is_sagemaker_mp_enabled", lambda: True),
    "tensor parallelism": with_layout(tp_size=2),
    "expert parallelism": with_layout(ep_size=2),
    "context parallelism": with_layout(cp_size=2),
    "sequence parallelism": with_layout(sp_size=2),
    "pipeline parallelism": lambda trainer, patch: patch(
        trainer.model.config, "distributed_config", SimpleNamespace(pp_size=2), raising=False
    ),
}


@pytest.mark.parametrize("engine", ENGINES)
def test_other_engines_are_left_to_transformers(tmp_path, monkeypatch, engine):
    plain, offloading = build(Ours, tmp_path), build(Ours, tmp_path, optim_args="offload=True")
    for trainer in (plain, offloading):
        ENGINES[engine](trainer, monkeypatch.setattr)
    assert type(plain.create_optimizer()) is TheirAdafactor
    with pytest.raises(ValueError, match=f"sets offload, which would do nothing: the run uses {engine}"):
        offloading.create_optimizer()


# optim_args and in_backward.


def test_optim_args_reach_the_optimizer(tmp_path):
    text = "state_dtype=bfloat16, factor=largest,min_dim_size_to_factor=20,rounding=nearest,seed=7,offload=false"
    trainer = run(Ours, tmp_path, optim_args=text)
    assert trainer.optimizer.state[trainer.model.lm_head.weight]["exp_avg_sq"].dtype == torch.bfloat16
    assert {"seed": 7, "rounding": "nearest"}.items() <= trainer.optimizer.param_groups[0].items()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optim_args": "in_backwards=True"}, "but got 'in_backwards'"),
        ({"optim_args": "in_backward"}, "must look like"),
        ({"optim_args": "offload=maybe"}, "'offload'"),
        ({"optim_args": "factor=largest", "optim": "sgd"}, "'factor'"),
        ({"optim_args": "accumulation_steps=2"}, "gradient_accumulation_steps"),
        ({"optim_args": "offload=True", "optim": "adagrad"}, "would do nothing: optim='adagrad'"),
        ({"optim_args": "offload=True", "given": instance(AdamW)}, "would do nothing: the optimizer was not built"),
        ({"optim_args": "in_backward=True"}, "max_grad_norm=0 in TrainingArguments"),
        ({"given": instance(AdamW, in_backward=True)}, "max_grad_norm=0 in TrainingArguments"),
        ({"given": instance(AdamW, in_backward=True, offload=True, max_grad_norm=1.0)}, "max_grad_norm of its own"),
        ({"given": instance(AdamW, in_backward=True), "gradient_accumulation_steps": 2}, "must equal .*=2, but is 1"),
        ({**IN_BACKWARD, "auto_find_batch_size": True}, "auto_find_batch_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_come_before_any_step(tmp_path, settings, message):
    trainer = build(Ours, tmp_path, **settings)
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.train()
    assert_equal(weights(trainer), list(llama().parameters()))


def test_in_backward_refuses_a_grad_scaler(tmp_path):
    trainer = build(Ours, tmp_path, **IN_BACKWARD)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(ValueError, match="bf16=True"):
        trainer.train()


def test_in_backward_inside_another_optimizer_is_not_left_unclipped(tmp_path):
    def wrapped(model):
        outer = torch.optim.SGD(model.parameters())
        outer.inner = AdamW(model.parameters(), in_backward=True)
        return {"optimizers": (outer, None)}

    with pytest.raises(ValueError, match="no gradients to clip"):
        run(Ours, tmp_path, given=wrapped)


class CountsGradients(transformers.TrainerCallback):
    def __init__(self):
        self.counts = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.counts.append(sum(param.grad is not None for param in model.parameters()))


@pytest.mark.parametrize("optim", ["adafactor", "adamw_torch"])
@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("options", [IN_BACKWARD, {"optim_args": "in_backward=True,offload=True"}], ids=str)
def test_in_backward(tmp_path, optim, passes, options):
    settings = {"optim": optim, "gradient_accumulation_steps": passes, "activation_checkpointing": True} | options
    counter = CountsGradients()
    with pytest.warns(UserWarning, match="CountsGradients.on_pre_optimizer_step will find no gradients"):
        ours = run(Ours, tmp_path, given=lambda _: {"callbacks": [counter]}, **settings)
    assert counter.counts[:4] == [0] * 4
    assert_same_run(ours, run(Theirs, tmp_path, **settings))


def test_a_given_class_gets_the_accumulation(tmp_path):
    def given(kind, **options):
        return lambda _: {"optimizer_cls_and_kwargs": (kind, {"eps": 1e-4} | options)}

    settings = {"gradient_accumulation_steps": 3, "max_grad_norm": 0}
    ours = run(Ours, tmp_path, given=given(AdamW, in_backward=True), **settings)
    assert_same_run(ours, run(Theirs, tmp_path, given=given(torch.optim.AdamW), **settings))


def test_in_backward_starts_afresh_after_an_interruption(tmp_path):
    class Interrupts(transformers.TrainerCallback):
        def on_substep_end(self, *_, **__):
            raise InterruptedError

    settings = {"gradient_accumulation_steps": 2} | IN_BACKWARD
    ours = build(Ours, tmp_path, given=lambda _: {"callbacks": [Interrupts]}, **settings)
    with pytest.raises(InterruptedError):
        ours.train()
    ours.remove_callback(Interrupts)
    ours.train()
    assert_same_run(ours, run(Theirs, tmp_path, **settings))


def test_in_backward_ends_with_the_run(tmp_path):
    ours, theirs = (run(kind, tmp_path, **IN_BACKWARD) for kind in (Ours, Theirs))
    assert_same_run(run(Theirs, tmp_path, ours.model), run(Theirs, tmp_path, theirs.model))


def test_in_backward_ends_with_a_refusal(tmp_path):
    refused = build(Ours, tmp_path, optim_args="in_backward=True")
    with pytest.raises(ValueError, match="max_grad_norm"):
        refused.train()
    assert_same_run(run(Theirs, tmp_path, refused.model), run(Theirs, tmp_path))


def test_two_ranks(tmp_path):
    interface = "lo0" if sys.platform == "darwin" else "lo"
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface, "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "tests.pytorch.trainer_ranks", tmp_path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    places = [{"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"} for rank in "01"]
    ranks = [subprocess.Popen(command, env=variables | place, **pipes) for place in places]
    outputs = [rank.communicate(timeout=600)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(output[-5000:] for output in outputs)
