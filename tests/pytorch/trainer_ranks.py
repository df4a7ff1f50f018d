"""What each of test_trainer.py's two ranks runs: `python -m tests.pytorch.trainer_ranks FOLDER`."""

import datetime
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

from fastadafactor.torch import Adafactor, AdamW

from .support import assert_equal
from .trainers import Ours, Theirs, assert_same_run, build, llama, run, weights

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])
IN_BACKWARD = {"optim_args": "in_backward=True", "max_grad_norm": 0}


def without_their_pass():
    return mock.patch.multiple(Theirs, _clip_grad_norm=None, _get_grad_norm=None)


def assert_replicas_are_equal(trainer):
    flat = torch.cat([weight.flatten() for weight in weights(trainer)])
    parts = [torch.empty_like(flat) for _ in range(2)]
    dist.all_gather(parts, flat)
    assert_equal(*parts)


def ddp():
    with without_their_pass():
        ours = run(Ours, FOLDER, gradient_accumulation_steps=2)
    assert isinstance(ours.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert type(ours.optimizer.optimizer) is Adafactor
    assert_same_run(ours, run(Theirs, FOLDER, gradient_accumulation_steps=2))
    assert_replicas_are_equal(ours)

    class Watches(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            pass

    assert_replicas_are_equal(run(Ours, FOLDER, given=lambda _: {"callbacks": [Watches] * (RANK == 0)}))
    with pytest.raises(ValueError, match="as under DDP"):
        run(Ours, FOLDER, **IN_BACKWARD)


def sharded_on_loading():
    def load():
        config = DistributedConfig(fsdp_size=2)
        return transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "model", distributed_config=config)

    llama().save_pretrained(FOLDER / "model")
    dist.barrier()
    for settings in ({}, IN_BACKWARD):
        with without_their_pass():
            ours = run(Ours, FOLDER, load(), **settings)
        assert isinstance(ours.model.lm_head.weight, DTensor)
        assert_same_run(ours, run(Theirs, FOLDER, **settings))


def under_accelerates_fsdp2(kind, folder, resume=None, **settings):
    """accelerate turns FSDP on for accelerators only, though it runs as well on CPUs."""
    trainer = build(kind, folder, **settings)
    state = trainer.accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="SHARDED_STATE_DICT"
    )
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    trainer.is_fsdp_enabled = True
    with mock.patch.object(Accelerator, "device", torch.device("cpu")):
        trainer.train(resume)
    assert isinstance(trainer.model.lm_head.weight, DTensor)
    return trainer


def sharded_by_accelerate():
    saving = {"save_strategy": "steps", "save_steps": 3, "gradient_accumulation_steps": 2}
    for settings in (saving, IN_BACKWARD):
        with without_their_pass():
            ours = under_accelerates_fsdp2(Ours, FOLDER / "ours", **settings)
        assert_same_run(ours, expected := run(Theirs, FOLDER / "ddp", **settings))
        if settings is saving:
            resumed = under_accelerates_fsdp2(Ours, FOLDER / "again", str(FOLDER / "ours/checkpoint-3"), **saving)
            assert_same_run(resumed, expected)

    class FindsNoGradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            assert all(param.grad is None for param in model.parameters())

    with pytest.warns(UserWarning, match="will find no gradients"):
        under_accelerates_fsdp2(Ours, FOLDER, given=lambda _: {"callbacks": [FindsNoGradients]}, **IN_BACKWARD)

    theirs = under_accelerates_fsdp2(Theirs, FOLDER / "theirs", optim="adamw_torch", **saving)
    checkpoint = str(FOLDER / "theirs/checkpoint-3")
    resumed = under_accelerates_fsdp2(Ours, FOLDER / "again", checkpoint, optim="adamw_torch", **saving)
    assert type(resumed.optimizer.optimizer) is AdamW
    assert_same_run(resumed, theirs)


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{FOLDER}/store", datetime.timedelta(seconds=120), 2, RANK)
    ddp()
    sharded_on_loading()
    sharded_by_accelerate()
    dist.barrier()
    dist.destroy_process_group()
