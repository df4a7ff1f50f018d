"""A whole training step's time and peak memory, with `in_backward` off and on, beside transformers and torch."""

import argparse
import functools
import multiprocessing
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from .harness import compare, duration, publish
from .peers import Step
from .training import check_on_a_tiny_model, decoder, training_step

TOKENS = 128
LR, CHECKED_LR = 1e-5, 1e-2


def optimizers(lr: float) -> dict[str, Callable[[list[Any]], Any]]:
    import torch
    import transformers

    from fastadafactor.torch import Adafactor

    options = {"lr": lr, "relative_step": False, "scale_parameter": False}
    return {
        "ours": functools.partial(Adafactor, **options),
        "ours_in_backward": functools.partial(Adafactor, **options, in_backward=True),
        "theirs": functools.partial(transformers.optimization.Adafactor, **options),
        "fused_adamw": functools.partial(torch.optim.AdamW, lr=lr, fused=True),
    }


def step_of(name: str, model: str) -> Step:
    if name.startswith("ours"):
        check_on_a_tiny_model(optimizers(CHECKED_LR)[name], optimizers(CHECKED_LR)["theirs"], "cpu")
    return training_step(decoder(model, "float32", "cpu"), optimizers(LR)[name], TOKENS)


def ours(model: str) -> Step:
    return step_of("ours", model)


def ours_in_backward(model: str) -> Step:
    return step_of("ours_in_backward", model)


def theirs(model: str) -> Step:
    return step_of("theirs", model)


def fused_adamw(model: str) -> Step:
    return step_of("fused_adamw", model)


CONTENDERS = {
    "fastadafactor's Adafactor, `in_backward=True`": ours_in_backward,
    "fastadafactor's Adafactor": ours,
    "transformers' Adafactor": theirs,
    "torch's fused AdamW": fused_adamw,
}
MODELS = {"full": "GPT-2", "lora": "GPT-2 with LoRA"}


def peak_megabytes(prepare: Callable[[str], Step], model: str) -> float:
    step = prepare(model)
    for _ in range(4):
        step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODELS)
    parser.add_argument("--write", action="store_true", help="put the tables in docs/benchmarks/in-backward.md")
    options = parser.parse_args()
    for table in [options.only] if options.only else MODELS:
        (times,), rows = compare(CONTENDERS, [[MODELS[table]]], seconds=30), []
        for name, prepare in CONTENDERS.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                peak = fresh.submit(peak_megabytes, prepare, MODELS[table]).result()
            rows.append({"Optimizer": name, "Whole step": duration(times[name]), "Peak memory": f"{peak:,.0f} MB"})
        publish(rows, table, "benchmarks/in-backward.md" if options.write else None)
        if options.write and table == "full":
            publish(rows, table, "../README.md")


if __name__ == "__main__":
    main()
