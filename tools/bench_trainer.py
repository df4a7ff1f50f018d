"""What a Trainer does between backward and the scheduler, on GPT-2: it clips, measures the norm, and steps."""

import tempfile
from typing import Any

from .harness import checked
from .peers import Step
from .tables import Table, main

LR = 0.01


def gpt2_with_gradients() -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    for param in model.parameters():
        param.grad = torch.randn_like(param).mul_(0.01)
    return model


def update(kind: Any, model: Any, optim: str, limit: float, **given: Any) -> tuple[Step, Any]:
    """The calls that the Trainer's loop makes, and the Trainer."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, optim=optim, learning_rate=LR, max_grad_norm=limit, use_cpu=True, report_to="none"
        )
        trainer = kind(model, arguments, **given)
    trainer._prepare_for_training(1000, None, None)
    trainer.accelerator.gradient_state._set_sync_gradients(True)

    def step() -> None:
        trainer._get_grad_norm(model, trainer._clip_grad_norm(model) if limit > 0 else None)
        trainer.optimizer.step()

    return step, trainer


def checked_update(kind: Any, optim: str, limit: float, tolerance: float, **given: Any) -> Step:
    """Compares one block's weights and second moments with those of transformers' choice, clipped in float64."""
    import torch

    model = gpt2_with_gradients()
    step, trainer = update(kind, model, optim, limit, **given)
    norm = sum(param.grad.double().square().sum().item() for param in model.parameters()) ** 0.5
    params = list(model.transformer.h[0].parameters())
    twins = [torch.nn.Parameter(param.detach().double()) for param in params]
    for twin, param in zip(twins, params, strict=True):
        twin.grad = param.grad.double() * (min(1, limit / norm) if limit > 0 else 1)
    their_class, options = trainer.get_optimizer_cls_and_kwargs(trainer.args)
    reference = their_class(twins, weight_decay=0.0, **options)
    reference.step()

    def results(optimizer: Any, weights: list[Any]) -> list[Any]:
        states = [optimizer.state[weight] for weight in weights]
        return weights + [state.get("exp_avg_sq", state.get("exp_avg_sq_row")) for state in states]

    return checked(step, results(reference, twins), lambda _: results(trainer.optimizer, params), tolerance)


def our_trainer(optim: str, limit: float) -> Step:
    from fastadafactor.transformers import Trainer

    return checked_update(Trainer, optim, limit, 2e-5)


def our_class(optim: str, limit: float) -> Step:
    from transformers import Trainer

    from fastadafactor.torch import Adafactor, AdamW

    choice = (Adafactor, {"lr": LR, "scale_parameter": False}) if optim == "adafactor" else (AdamW, {"lr": LR})
    # The Trainer's float32 norm of the embedding's 39M gradients is off in its third digit.
    return checked_update(Trainer, optim, limit, 1e-2, optimizer_cls_and_kwargs=choice)


def transformers_alone(optim: str, limit: float) -> Step:
    from transformers import Trainer

    return update(Trainer, gpt2_with_gradients(), optim, limit)[0]


TABLES = {
    "Trainer": Table(
        {"Our Trainer": our_trainer, "Our class only": our_class, "transformers": transformers_alone},
        {"Speed-up over our class": ["Our class only"], "Over transformers": ["transformers"]},
        [("adafactor", 1.0), ("adafactor", 0), ("adamw_torch_fused", 1.0)],
    )
}

if __name__ == "__main__":
    main(TABLES, lambda optim, limit: f"`{optim}`, {'clipped' if limit else 'not clipped'}", "benchmarks/trainer.md")
