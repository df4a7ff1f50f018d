"""A whole training step of GPT-2 on the CPU, under the settings that change how often it asks the system for memory."""

import argparse
import os
import re
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from .harness import ROOT, ROUNDS, ask, checked, duration, publish
from .peers import Step

KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
# The environment, `in_backward`, and `set_to_none`.
SETTINGS: dict[str, tuple[dict[str, str], bool, bool]] = {
    "Defaults": ({}, False, True),
    "The malloc settings": (KEEP_MEMORY, False, True),
    "Huge pages": (HUGE_PAGES, False, True),
    "`zero_grad(set_to_none=False)`": ({}, False, False),
    "`in_backward=True`": ({}, True, True),
}
TOKENS = 128
OPTIONS = {"lr": 1e-3, "scale_parameter": False, "relative_step": False}


def training_step(in_backward: bool, set_to_none: bool) -> Step:
    import torch
    import transformers

    from fastadafactor.torch import Adafactor

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    optimizer = Adafactor(model.parameters(), in_backward=in_backward, **OPTIONS)
    tokens = torch.randint(model.config.vocab_size, (1, TOKENS))

    def step() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)

    # transformers' class steps a copy of one small matrix, which adds nothing to the peak.
    param = model.transformer.h[0].attn.c_proj.weight
    twin = torch.nn.Parameter(param.detach().clone())

    def step_the_twin(grad: torch.Tensor) -> None:
        twin.grad = grad.clone()
        transformers.optimization.Adafactor([twin], **OPTIONS).step()

    with param.register_hook(step_the_twin):
        return checked(step, twin, lambda _: param)


def page_faults(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[7])


def peak_gigabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e9


def measure() -> list[dict[str, str]]:
    """Each setting has its own process, since glibc reads the environment once, and they take turns."""
    plain = {name: value for name, value in os.environ.items() if name not in KEEP_MEMORY | HUGE_PAGES}
    command = [sys.executable, "-m", "tools.harness", "tools.bench_cpu_training", "training_step"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=plain | variables, text=True, **pipes))
            for name, (variables, *_) in SETTINGS.items()
        }
        for name, worker in workers.items():
            ask(worker, "prepare", SETTINGS[name][1:])
        faults = {name: page_faults(worker.pid) for name, worker in workers.items()}
        samples: dict[str, list[float]] = {name: [] for name in workers}
        for _ in range(ROUNDS):
            for name, worker in workers.items():
                samples[name] += ask(worker, "time", 0) or []
        times = {name: statistics.median(each) for name, each in samples.items()}
        # Each round also makes one step that is not timed.
        steps = {name: len(each) + ROUNDS for name, each in samples.items()}
        return [
            {
                "Setting": name,
                "Step": duration(times[name]),
                "Against the defaults": f"{times[name] / times['Defaults']:.2f}x",
                "Page faults a step": f"{(page_faults(worker.pid) - faults[name]) // steps[name]:,}",
                "Peak memory": f"{peak_gigabytes(worker.pid):.2f} GB",
            }
            for name, worker in workers.items()
        ]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--write", action="store_true", help="put the table in docs/cpu-training.md")
    publish(measure(), "settings", "cpu-training.md" if parser.parse_args().write else None)


if __name__ == "__main__":
    main()
