"""Real models and the real Trainer. The pretrained T5-small is downloaded from the Hugging Face hub."""

import itertools

import pytest
import torch
import transformers
from transformers.optimization import Adafactor as Theirs

from fastadafactor.torch import Adafactor, AdamW

from ..reference import adafactor_update, step_error
from .support import assert_equal, clones

T5 = "google-t5/t5-small"
STEPS = 20
RATES = [{}, {"warmup_init": True}, {"lr": 1e-3, "relative_step": False}]
COMBINATIONS = [
    {**rate, "scale_parameter": scale, "beta1": beta1, "weight_decay": decay}
    for rate, scale, beta1, decay in itertools.product(RATES, [True, False], [None, 0.9], [0, 0.1])
]


def date_batch(tokenizer, step):
    months = ["January", "March", "June", "October"]
    dates = [(1 + (7 * n) % 28, n % 4, 1950 + (13 * n) % 70) for n in range(4 * step, 4 * step + 4)]
    sources = [f"normalize: {day} {months[month]} {year}" for day, month, year in dates]
    targets = [f"{year}-{[1, 3, 6, 10][month]:02}-{day:02}" for day, month, year in dates]
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(T5)


def t5(dtype=torch.float32):
    return transformers.T5ForConditionalGeneration.from_pretrained(T5, dtype=dtype)


@pytest.fixture(scope="module")
def t5_gradients(tokenizer):
    """One weight of every shape and role, and its gradients on 20 batches. The embedding comes first."""
    model = t5()
    params = [model.shared.weight, *model.decoder.block[0].layer[0].parameters()]
    params += model.encoder.block[3].layer[1].parameters()
    return params, [torch.autograd.grad(model(**date_batch(tokenizer, step)).loss, params) for step in range(STEPS)]


@pytest.mark.parametrize("options", COMBINATIONS, ids=str)
def test_t5_steps_follow_transformers(t5_gradients, options):
    start, steps = t5_gradients
    ours, theirs = clones(start[1:]), clones(start[1:])
    for params, optimizer in [(ours, Adafactor(ours, **options)), (theirs, Theirs(theirs, **options))]:
        for grads in steps:
            for param, grad in zip(params, grads[1:], strict=True):
                param.grad = grad
            optimizer.step()
    for before, got, expected in zip(start[1:], ours, theirs, strict=True):
        # Both round the weights to float32 at every step, which shows beside warm-up's tiny updates.
        assert (got - expected).norm() <= 1e-4 * (expected - before).norm() + 3e-7 * before.norm()


def test_the_t5_embedding_follows_float64(t5_gradients):
    """Not transformers, whose float32 norms drift at this size."""
    (param,), state = clones(t5_gradients[0][:1]), {}
    optimizer = Adafactor([param], lr=0.1)
    for step, grads in enumerate(t5_gradients[1][:4], 1):
        param.grad, before = grads[0], param.detach().numpy().copy()
        update = adafactor_update(before, grads[0].numpy(), state, lr=0.1, beta2=1 - step**-0.8, scale_parameter=True)
        optimizer.step()
        assert step_error(before, param.detach().numpy(), update) < 2e-5


def test_bfloat16_fine_tuning_follows_float32(tokenizer):
    def losses(kind, dtype):
        """The weights are stored in `dtype`. The model computes in float32, which is quick on any CPU."""
        model = t5(torch.bfloat16).float()
        stored = [torch.nn.Parameter(param.detach().to(dtype)) for param in model.parameters()]
        optimizer = kind(stored, lr=1e-4, relative_step=False, scale_parameter=False)
        for step in range(STEPS):
            loss = model(**date_batch(tokenizer, step)).loss
            for weight, grad in zip(stored, torch.autograd.grad(loss, list(model.parameters())), strict=True):
                weight.grad = grad.to(dtype)
            optimizer.step()
            for param, weight in zip(model.parameters(), stored, strict=True):
                param.data.copy_(weight)
            yield loss.item()

    runs = [(Adafactor, torch.float32), (Adafactor, torch.bfloat16), (Theirs, torch.bfloat16)]
    exact, ours, theirs = (torch.tensor(list(losses(*run))) for run in runs)
    assert (ours - exact).abs().mean() < 0.1 * (theirs - exact).abs().mean()
    assert theirs[-5:].mean() > ours[-5:].mean() + 0.3


def test_fine_tuning_with_bfloat16_state_follows_torchs_float32(tokenizer):
    def losses(kind, **options):
        model = t5()
        optimizer = kind(model.parameters(), lr=1e-4, **options)
        for step in range(STEPS):
            loss = model(**date_batch(tokenizer, step)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    ours, expected = list(losses(AdamW, state_dtype=torch.bfloat16)), list(losses(torch.optim.AdamW, fused=True))
    assert expected[-1] < expected[0] / 2
    assert ours == pytest.approx(expected, rel=2e-3)


def run_trainer(folder, how, kind=Adafactor, dtype=torch.float32, resume=None, **options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    # The key bias's true gradient is 0. Its rounding noise differs by CPU, and Adafactor scales that up to whole steps.
    model.transformer.h[0].attn.c_attn.bias.register_hook(lambda grad: grad.index_fill(0, torch.arange(16, 32), 0))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (48, 8))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=0.1,
        save_steps=3,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    given = {"optimizer_cls_and_kwargs": (kind, options)}
    if how != "class":
        optimizer = kind(model.parameters(), **options)
        given = {
            "optimizers": (
                optimizer,
                transformers.optimization.AdafactorSchedule(optimizer) if how == "proxy" else None,
            )
        }
    transformers.Trainer(model, arguments, train_dataset=data, **given).train(resume)
    return model.state_dict()


@pytest.mark.parametrize("how", ["instance", "class", "proxy"])
def test_trainer_follows_transformers_and_resumes(tmp_path, how):
    options = {} if how == "proxy" else {"lr": 1e-2, "relative_step": False}
    unbroken = run_trainer(tmp_path / "ours", how, **options)
    expected = run_trainer(tmp_path / "theirs", how, Theirs, **options)
    torch.testing.assert_close(unbroken, expected, rtol=1e-5, atol=1e-6)
    assert_equal(run_trainer(tmp_path / "again", how, resume=tmp_path / "ours/checkpoint-3", **options), unbroken)


def test_trainer_resumes_bfloat16_exactly(tmp_path):
    unbroken = run_trainer(tmp_path, "class", dtype=torch.bfloat16, lr=1e-2)
    assert_equal(
        run_trainer(tmp_path, "class", dtype=torch.bfloat16, resume=tmp_path / "checkpoint-3", lr=1e-2), unbroken
    )


@pytest.mark.parametrize("how", ["instance", "class"])
def test_trainer_without_a_rate_says_what_to_pass(tmp_path, how):
    with pytest.raises(ValueError, match="lr=1e-3"):
        run_trainer(tmp_path, how)
