"""Fine-tunes T5-small to rewrite dates, with this Adafactor and with transformers', and plots the runs."""

import argparse
import calendar
import random
import statistics
import time
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import transformers
from tqdm import tqdm

import fastadafactor.torch

MODEL = "google-t5/t5-small"
OPTIMIZERS = {"fastadafactor": fastadafactor.torch.Adafactor, "transformers": transformers.optimization.Adafactor}
STYLES = {"fastadafactor": {"color": "tab:orange"}, "transformers": {"color": "0.6", "linewidth": 3.5, "zorder": 1}}


class Run(NamedTuple):
    losses: list[float]
    optimizer_ms: float
    whole_step_ms: float


def date_batches(count: int, size: int) -> list[Any]:
    """From '3 March 1987' to '1987-03-03'."""
    tokenizer, rng, batches = transformers.AutoTokenizer.from_pretrained(MODEL), random.Random(0), []
    for _ in range(count):
        dates = [(rng.randint(1900, 2050), rng.randint(1, 12), rng.randint(1, 28)) for _ in range(size)]
        sources = [f"normalize: {day} {calendar.month_name[month]} {year}" for year, month, day in dates]
        targets = [f"{year}-{month:02}-{day:02}" for year, month, day in dates]
        batches.append(tokenizer(sources, text_target=targets, padding=True, return_tensors="pt"))
        batches[-1]["labels"][batches[-1]["labels"] == tokenizer.pad_token_id] = -100
    return batches


def fine_tune(library: str, dtype: str, batches: list[Any]) -> Run:
    # The model stays in evaluation mode: without dropout, the runs differ by their optimizers alone.
    model = transformers.T5ForConditionalGeneration.from_pretrained(MODEL, dtype=dtype)
    optimizer = OPTIMIZERS[library](model.parameters(), lr=1e-4, relative_step=False, scale_parameter=False)
    losses, optimizer_times, whole_times = [], [], []
    for batch in tqdm(batches, f"{library}, {dtype}"):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        before_step = time.perf_counter()
        optimizer.step()
        end = time.perf_counter()
        losses.append(loss.item())
        optimizer_times.append(end - before_step)
        whole_times.append(end - start)
    return Run(losses, 1e3 * statistics.median(optimizer_times), 1e3 * statistics.median(whole_times))


def plot(runs: dict[tuple[str, str], Run], path: str) -> None:
    figure, (curves, times) = plt.subplots(1, 2, figsize=(11, 3.6), layout="constrained")
    for (library, dtype), run in runs.items():
        curves.plot(run.losses, "-" if dtype == "float32" else ":", label=f"{library}, {dtype}", **STYLES[library])
    curves.set(xlabel="step", ylabel="loss")
    curves.legend()
    names = [", ".join(key) for key in runs]
    whole = times.barh(names, [run.whole_step_ms for run in runs.values()], color="0.8", label="whole step")
    optimizer = times.barh(names, [run.optimizer_ms for run in runs.values()], color="tab:blue", label="optimizer")
    for bars in (whole, optimizer):
        times.bar_label(bars, fmt="%.0f", padding=2)
    times.set(xlabel="milliseconds, median")
    times.margins(x=0.35)
    times.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--plot", default="finetune_t5.png", help="where to save the chart")
    options = parser.parse_args()
    batches = date_batches(options.steps, options.batch_size)
    runs = {
        (library, dtype): fine_tune(library, dtype, batches)
        for dtype in ("float32", "bfloat16")
        for library in OPTIMIZERS
    }
    for (library, dtype), run in runs.items():
        print(
            f"{library:14}{dtype:9} loss {run.losses[0]:.2f} -> {statistics.mean(run.losses[-10:]):.2f}, "
            f"optimizer {run.optimizer_ms:.1f} ms of {run.whole_step_ms:.0f} ms a step"
        )
    plot(runs, options.plot)


if __name__ == "__main__":
    main()
