"""Short runs of a tiny model under either Trainer."""

import torch
import transformers

import fastadafactor.transformers

Ours, Theirs = fastadafactor.transformers.Trainer, transformers.Trainer
# 13 batches an epoch, so that each epoch ends on a short accumulation.
ROWS = torch.randint(1, 32, (52, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in ROWS]
SETTINGS = {
    "max_steps": 6,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-2,
    "weight_decay": 0.3,
    "adam_beta1": 0.8,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-4,
    "max_grad_norm": 0.3,
    "optim": "adafactor",
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
}


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))


def build(kind, folder, model=None, given=None, **settings):
    """`given` makes more of the Trainer's arguments from the model."""
    model = llama() if model is None else model
    is_seq2seq = issubclass(kind, transformers.Seq2SeqTrainer)
    arguments = transformers.Seq2SeqTrainingArguments if is_seq2seq else transformers.TrainingArguments
    return kind(model, arguments(folder, **SETTINGS | settings), train_dataset=DATA, **(given(model) if given else {}))


def run(*args, resume=None, **settings):
    trainer = build(*args, **settings)
    trainer.train(resume)
    return trainer


def logged(trainer, name):
    return torch.tensor([entry[name] for entry in trainer.state.log_history if "loss" in entry])


def weights(trainer):
    return [getattr(param, "full_tensor", param.detach)() for param in trainer.model.parameters()]


def assert_same_run(ours, theirs, logs=("loss", "grad_norm", "learning_rate")):
    for name in logs:
        assert len(logged(ours, name)) > 1
        torch.testing.assert_close(logged(ours, name), logged(theirs, name), rtol=2e-5, atol=0)
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=1e-4, atol=1e-5)
