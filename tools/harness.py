"""Times contenders side by side, and writes the tables that the docs show.

A contender is a module-level function `prepare(*case)` that returns the call to time, or None where it does not apply.
Each runs in a process of its own, since idle thread pools spin, and they take turns, so that all meet the same noise.
`prepare` passes the call through `checked`, so that a wrong result is never timed.
"""

import importlib
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parent.parent
ROUNDS = 5
Contender = Callable[..., Callable[[], object] | None]


def checked(
    call: Callable[[], Any], expected: Any, outcome: Callable[[Any], Any] | None = None, tolerance: float = 2e-5
) -> Callable[[], Any]:
    """Makes the call once, and returns it if it gave the expected array, tensor or list of them.

    `outcome` turns the call's result into what to compare, such as the arrays that it updated. An element may be off by
    one step of its dtype, and by `tolerance` times the largest expected one. Too small an update would pass unmade.
    """
    got = outcome(call()) if outcome else call()
    pairs = zip(got, expected, strict=True) if isinstance(expected, (list, tuple)) else [(got, expected)]
    for place, (result, right) in enumerate(pairs):
        step = {"float16": 2**-10, "bfloat16": 2**-7}.get(str(result.dtype).removeprefix("torch."), 2**-23)
        result, right = in_float64(result), in_float64(right)
        if result.shape != right.shape:
            raise AssertionError(f"result {place} has shape {result.shape}, not {right.shape}")
        wrong = ~(abs(result - right) <= step * abs(right) + tolerance * abs(right).max(initial=0))
        if wrong.any():
            first = f"{result[wrong][0]} for {right[wrong][0]}"
            raise AssertionError(f"result {place} is wrong in {wrong.sum()} of {wrong.size} elements, first {first}")
    return call


def in_float64(array: Any) -> Any:
    array = array.full_tensor() if hasattr(array, "full_tensor") else array
    return np.asarray(array.detach().double() if hasattr(array, "detach") else array, np.float64)


def sample(call: Callable[[], object], seconds: float) -> list[float]:
    """Seconds per call. Short calls are timed in runs, so that reading the clock does not count."""
    start = time.perf_counter()
    call()
    repeats = max(1, int(2e-4 / (time.perf_counter() - start)))
    samples: list[float] = []
    while not samples or time.perf_counter() - start < seconds:
        before = time.perf_counter()
        for _ in range(repeats):
            call()
        samples.append((time.perf_counter() - before) / repeats)
    return samples


def wait_until_idle() -> None:
    """Lets this process's pools fall asleep, or they would slow the next contender. ONNX Runtime's spins for long."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def serve(module: str, function: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # peers print
    prepare = getattr(importlib.import_module(module), function)
    call = None
    for line in sys.stdin:
        verb, argument = json.loads(line)
        if verb == "prepare":
            call = None  # frees the last case first
            call = prepare(*argument)
        samples = call and sample(call, argument if verb == "time" else 0.02)
        wait_until_idle()
        print(json.dumps(samples), file=replies)


def ask(worker: "subprocess.Popen[str]", verb: str, argument: object) -> list[float] | None:
    print(json.dumps([verb, argument]), file=worker.stdin, flush=True)
    if not (reply := worker.stdout.readline()):
        raise RuntimeError(f"{'.'.join(worker.args[-2:])} failed to {verb} {argument}; its error is above")
    return json.loads(reply)


def compare(
    contenders: dict[str, Contender],
    cases: Iterable[Sequence[Any]],
    seconds: float = 0.3,
    interpreters: dict[str, str] | None = None,
) -> Iterator[dict[str, float]]:
    """For each case (a list of JSON values), the median seconds per call of every contender that applies."""
    with ExitStack() as stack:
        workers = {}
        for name, prepare in contenders.items():
            module = sys.modules[prepare.__module__].__spec__.name
            command = [(interpreters or {}).get(name, sys.executable), "-m", "tools.harness", module, prepare.__name__]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            workers[name] = stack.enter_context(subprocess.Popen(command, cwd=ROOT, text=True, **pipes))
        for case in cases:
            samples = {name: [] for name, worker in workers.items() if ask(worker, "prepare", case)}
            for _ in range(ROUNDS):
                for name, times in samples.items():
                    times += ask(workers[name], "time", seconds / ROUNDS)
            yield {name: statistics.median(times) for name, times in samples.items()}


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    value, unit = (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    return f"{value:.0f} {unit}" if value >= 99.95 else f"{value:#.3g} {unit}"


def machine() -> str:
    import cpuinfo

    import fastadafactor as fa

    info = fa.info()
    return f"{cpuinfo.get_cpu_info()['brand_raw']}, {platform.system()}, {info['threads']} threads, `{info['isa']}`"


def publish(rows: list[dict[str, str]], name: str, page: str | None) -> None:
    """Prints a table. Given a page, also puts it between the lines `<!-- NAME -->` and `<!-- end -->` of docs/PAGE."""
    from tabulate import tabulate

    table = f"{tabulate(rows, 'keys', 'github', disable_numparse=True)}\n\nMeasured on {machine()}."
    print(table)
    if page:
        path = ROOT / "docs" / page
        marked = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
        text, count = marked.subn(lambda match: f"{match[1]}{table}\n{match[2]}", path.read_text())
        if count != 1:
            raise LookupError(f"{path} must have one place for the table {name!r}")
        path.write_text(text)


if __name__ == "__main__":
    serve(*sys.argv[1:])
