"""Offloading: a whole step of a 1B decoder on a GPU, and the overlap of copies and kernels, which is simulated."""

import argparse
import functools
import statistics
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .harness import checked, compare, duration, publish, sample
from .peers import LR, Step
from .training import check_on_a_tiny_model, decoder, training_step
from .workloads import MODELS, tensors

TOKENS = 1024
# Four of the 1B decoder's.
MODELS["Decoder layers"] = [*[(2048, 2048), (512, 2048), (8192, 2048), (2048,)] * 2, (2048, 8192)] * 4


def on_the_gpu(make: Any, tolerance: float = 1e-4) -> Step:
    import torch

    check_on_a_tiny_model(
        functools.partial(make, lr=1e-2), functools.partial(torch.optim.AdamW, lr=1e-2), "cuda", tolerance
    )
    return training_step(decoder("1B", "bfloat16", "cuda"), functools.partial(make, lr=LR), TOKENS)


def ours() -> Step:
    from fastadafactor.torch import AdamW

    return on_the_gpu(functools.partial(AdamW, offload=True))


def ours_in_backward() -> Step:
    from fastadafactor.torch import AdamW

    return on_the_gpu(functools.partial(AdamW, offload=True, in_backward=True, state_dtype="bfloat16"))


def torchao() -> Step:
    import torch
    from torchao.optim import CPUOffloadOptimizer

    return on_the_gpu(
        lambda params, lr: CPUOffloadOptimizer(params, torch.optim.AdamW, offload_gradients=True, lr=lr, fused=True)
    )


def no_offloading() -> Step:
    import torch

    return on_the_gpu(functools.partial(torch.optim.AdamW, fused=True))


ON_A_GPU = {
    "`offload`, `in_backward` and bfloat16 state": ours_in_backward,
    "`offload`": ours,
    "torchao's `CPUOffloadOptimizer`": torchao,
    "torch's fused AdamW, not offloaded": no_offloading,
}


class SleepingStream:
    """A thread that waits and sleeps in order. An event is the future of all that came before it."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)

    def record_event(self) -> Any:
        event: Any = self.thread.submit(int)
        event.synchronize = event.result
        return event

    def wait_event(self, event: Future[Any]) -> None:
        self.thread.submit(event.result)

    def wait_stream(self, other: "SleepingStream") -> None:
        self.wait_event(other.record_event())


def kernels_alone(workload: str, dtype: str) -> Step:
    from fastadafactor.torch import AdamW

    return AdamW(tensors(workload, dtype), lr=LR).step


def with_sleeping_copies(workload: str, dtype: str) -> Step:
    """Each direction's copies take half as long as the kernels. The gradients' norms, a GPU's work, take no time."""
    import numpy as np
    import torch

    from fastadafactor.torch import AdamW, _front, _offload, _streams

    params = tensors(workload, dtype)
    half = statistics.median(sample(kernels_alone(workload, dtype), 0.5)) / 2
    size, compute, copies_data = sum(param.nbytes for param in params), SleepingStream(), True

    class Copier(_streams.StreamCopier):
        pins = False

        def new_stream(self) -> Any:
            return SleepingStream()

        def compute_stream(self) -> Any:
            return compute

        def enqueue(self, stream: Any, copies: _streams.Copies) -> None:
            if copies_data:
                stream.thread.submit(lambda: [target.copy_(source) for target, source in copies])
            else:  # weights and gradients come down, and weights go up
                share = sum(target.nbytes for target, _ in copies) / (2 * size if stream is self.down else size)
                stream.thread.submit(time.sleep, half * share)

    _streams.copier_for, _front.is_remote = Copier, lambda _: True
    optimizer = AdamW(params, lr=0.1, offload=True)

    def step() -> None:
        optimizer.step()
        compute.record_event().synchronize()

    twins = [torch.nn.Parameter(param.detach().float().clone()) for param in params[-3:]]
    for twin, param in zip(twins, params[-3:], strict=True):
        twin.grad = param.grad.float()
    torch.optim.AdamW(twins, lr=0.1).step()
    checked(step, twins, lambda _: params[-3:])
    copies_data, optimizer.param_groups[0]["lr"] = False, LR
    _offload.gradient_squares = lambda grads: np.ones(len(grads))
    return step


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the tables in docs/benchmarks/offload.md")
    parser.add_argument("--simulated", action="store_true", help="time the overlap, with copies that only sleep")
    options = parser.parse_args()
    page = "benchmarks/offload.md" if options.write else None
    if options.simulated:
        rows = []
        for case in [("Decoder layers", "bfloat16"), ("GPT-2", "float32"), ("T5-small", "float32")]:
            (times,) = compare({"offloaded": with_sleeping_copies, "kernels": kernels_alone}, [case], seconds=1)
            cells = (
                duration(times["offloaded"]),
                duration(times["kernels"]),
                f"{times['offloaded'] / times['kernels']:.2f}x",
            )
            rows.append(
                dict(
                    zip(
                        ["Input", "Simulated offloading", "Kernels alone", "Ratio"],
                        [", ".join(case), *cells],
                        strict=True,
                    )
                )
            )
        publish(rows, "simulated", page)
    elif torch.cuda.is_available():
        (times,) = compare(ON_A_GPU, [[]], seconds=10)
        rows = [
            {"AdamW": name, "Whole step": duration(seconds), "GPU": torch.cuda.get_device_name()}
            for name, seconds in times.items()
        ]
        publish(rows, "gpu", page)
    else:
        print("There is no GPU, so nothing was timed.")


if __name__ == "__main__":
    main()
