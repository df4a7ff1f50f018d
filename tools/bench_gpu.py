"""The fused GPU backend beside its peers, and beside a plain SGD step. It needs a CUDA GPU."""

import functools
from collections.abc import Callable
from typing import Any

from . import peers
from .harness import checked
from .peers import LR, Step
from .tables import Table, main
from .training import DECODER_1B
from .workloads import Shape, shapes_of

DEVICE = "cuda"
CHECKED_SHAPES = [(1000, 1001), (512, 2048), (2048, 8), (64, 32, 3, 3), (2048,)]
MakeOptimizer = Callable[[list[Any], float], Any]


def decoder_shapes() -> list[Shape]:
    width, inner = DECODER_1B["hidden_size"], DECODER_1B["intermediate_size"]
    keys = width // DECODER_1B["num_attention_heads"] * DECODER_1B["num_key_value_heads"]
    layer = [(width, width), (keys, width), (inner, width), (width,)] * 2 + [(width, inner)]
    return [(DECODER_1B["vocab_size"], width), *layer * DECODER_1B["num_hidden_layers"], (width,)]


MODELS = {"1.24B decoder": decoder_shapes(), "600 LoRA tensors": [(16, 2048), (2048, 16)] * 300}


def tensors(shapes: list[Shape], dtype: str) -> list[Any]:
    import torch

    torch.manual_seed(0)
    params = []
    for shape in shapes:
        weights, grad = (torch.randn(shape, dtype=getattr(torch, dtype), device=DEVICE) * s for s in (0.05, 0.01))
        params.append(torch.nn.Parameter(weights))
        params[-1].grad = grad
    return params


def model(workload: str, dtype: str) -> list[Any]:
    return tensors(MODELS.get(workload) or shapes_of(workload), dtype)


def waited_for(step: Step) -> Step:
    import torch

    def call() -> None:
        step()
        torch.cuda.synchronize()

    call()  # compiles, and makes the state
    return call


def fused_step(make: MakeOptimizer, reference: MakeOptimizer, workload: str, dtype: str) -> Step:
    import torch

    params, twins = tensors(CHECKED_SHAPES, dtype), []
    for param in params:
        twins.append(torch.nn.Parameter(param.detach().double()))
        twins[-1].grad = param.grad.double()
    reference(twins, 0.1).step()
    checked(make(params, 0.1).step, [twin.cpu() for twin in twins], lambda _: [param.cpu() for param in params])
    optimizer = make(model(workload, dtype), LR)
    step = waited_for(optimizer.step)
    if (used := set(optimizer.backends.values())) != {"triton"}:
        raise RuntimeError(f"the fused backend must take every parameter, but the backends were {used}")
    return step


def transformers_adafactor(params: list[Any], lr: float) -> Any:
    from transformers.optimization import Adafactor

    return Adafactor(params, lr=lr, relative_step=False)


def ours(workload: str, dtype: str) -> Step:
    from fastadafactor.torch import Adafactor

    return fused_step(Adafactor, transformers_adafactor, workload, dtype)


def sgd_floor(workload: str, dtype: str) -> Step:
    import torch

    return waited_for(torch.optim.SGD(model(workload, dtype), lr=LR, foreach=True).step)


def transformers(workload: str, dtype: str) -> Step:
    return waited_for(transformers_adafactor(model(workload, dtype), LR).step)


def torch_optim(workload: str, dtype: str) -> Step:
    import torch

    return waited_for(torch.optim.Adafactor(model(workload, dtype), lr=LR, foreach=True).step)


def torch_compile(workload: str, dtype: str) -> Step:
    return waited_for(peers.compiled_step(model(workload, dtype)))


def our_adamw(workload: str, dtype: str) -> Step:
    import torch

    from fastadafactor.torch import AdamW

    return fused_step(functools.partial(AdamW, state_dtype=getattr(torch, dtype)), torch.optim.AdamW, workload, dtype)


def torch_adamw(workload: str, dtype: str) -> Step:
    import torch

    return waited_for(torch.optim.AdamW(model(workload, dtype), lr=LR, fused=True).step)


PEERS = {"torch.compile": torch_compile, "torch.optim": torch_optim, "transformers": transformers}
CASES = [("1.24B decoder", "bfloat16"), ("T5-small", "float32"), ("600 LoRA tensors", "bfloat16")]
TABLES = {
    "Adafactor": Table({"fastadafactor": ours, "SGD": sgd_floor, **PEERS}, {"Speed-up": list(PEERS)}, CASES, "SGD"),
    "AdamW": Table({"fastadafactor": our_adamw, "torch's fused": torch_adamw}, {}, CASES, "torch's fused"),
}

if __name__ == "__main__":
    import torch

    if torch.cuda.is_available():
        gpu = {"GPU": lambda *_: torch.cuda.get_device_name()}
        tables = {name: table._replace(columns=gpu) for name, table in TABLES.items()}
        main(tables, lambda *case: ", ".join(case), "benchmarks/gpu.md")
    else:
        print("There is no GPU, so nothing was timed.")
