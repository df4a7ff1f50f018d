"""SIMULATED: how much faster a step would be on 2 to 64 threads, from task times measured on one."""

import argparse
import re
import statistics
import time

import fastadafactor as fa
from fastadafactor import _native

from .harness import duration, publish
from .our_steps import Step, in_numpy
from .simulated_threads import Team

THREADS = [2, 4, 8, 12, 16, 24, 32, 64]
CASES = [
    ("Adafactor", "1.2B decoder", "bfloat16"),
    *((kind, "T5-small", "float32") for kind in ("Adafactor", "AdamW", "Lamb")),
    *(("Adafactor", name, "float32") for name in ("GPT-2", "ResNet-50", "LoRA", "4096x4096", "512x512")),
]


def replay(step: Step, threads: int) -> tuple[float, float]:
    """One step's seconds as measured on one thread, and as simulated. Python's share stays on one thread."""
    kernels = _native.optimizers
    fa.set_num_threads(threads)
    usual, kernels.KERNEL = kernels.KERNEL, kernels.RECORDING_KERNEL
    try:
        start = time.perf_counter()
        step()
        measured = time.perf_counter() - start
    finally:
        kernels.KERNEL = usual
        fa.set_num_threads(None)
    simulated = measured
    while kernels.RECORDINGS:
        *team, events = kernels.RECORDINGS.pop()
        simulated += Team(*team, events).seconds() - (events[-1, 1] - events[0, 1])
    return measured, simulated


def row(case: tuple[str, ...]) -> dict[str, str]:
    step = in_numpy(*case)
    for _ in range(2):
        step()
    repeats = 5 if replay(step, 2)[0] > 0.005 else 25
    times = {threads: [replay(step, threads) for _ in range(repeats)] for threads in THREADS}
    one_thread = statistics.median(measured for pairs in times.values() for measured, _ in pairs)
    return {"Input": ", ".join(case), "One thread, measured": duration(one_thread)} | {
        str(threads): f"{statistics.median(measured / simulated for measured, simulated in pairs):.1f}x"
        for threads, pairs in times.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="replay the rows that it matches")
    parser.add_argument("--write", action="store_true", help="put the whole table in docs/benchmarks/scaling.md")
    options = parser.parse_args()
    rows = [row(case) for case in CASES if re.search(options.only, ", ".join(case))]
    publish(rows, "simulated", "benchmarks/scaling.md" if options.write and len(rows) == len(CASES) else None)
