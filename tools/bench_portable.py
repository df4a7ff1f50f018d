"""The portable backend, made to take CPU tensors, beside the classes that ours replace."""

from typing import Any

from tests.pytorch.support import use_portable

from .harness import checked
from .peers import LR, Step
from .tables import Table, main
from .workloads import tensors


def optimizer(kind: str, params: list[Any], lr: float, ours: bool) -> Any:
    import torch
    import transformers

    import fastadafactor.torch

    options = {"relative_step": False} if kind == "Adafactor" else {}
    theirs = transformers.optimization if kind == "Adafactor" else torch.optim
    return getattr(fastadafactor.torch if ours else theirs, kind)(params, lr=lr, **options)


def portable(kind: str, workload: str, dtype: str) -> Step:
    from fastadafactor.torch._portable import HOST_STRIP

    use_portable(setattr, HOST_STRIP)
    params, twins = tensors("1000x1001", dtype), tensors("1000x1001", dtype)
    twins[0].grad_dtype = None
    twins[0].data, twins[0].grad = twins[0].data.double(), twins[0].grad.double()
    optimizer(kind, twins, 0.1, ours=False).step()
    checked(optimizer(kind, params, 0.1, ours=True).step, twins, lambda _: params)
    return optimizer(kind, tensors(workload, dtype), LR, ours=True).step


def peer(kind: str, workload: str, dtype: str) -> Step:
    from fastadafactor.torch._portable import keep_freed_strips

    keep_freed_strips()  # as ours does, or the peer's time would mostly be page faults
    return optimizer(kind, tensors(workload, dtype), LR, ours=False).step


CASES = [(name, dtype) for name in ("T5-small", "LoRA") for dtype in ("float32", "bfloat16")]
WORKLOADS = [
    "ResNet-18",
    "ResNet-50",
    "4096x4096",
    "2048x2048",
    "1000x1001",
    "512x512",
    "256x256",
    "100000x8",
    "3000000",
]
MORE = [
    ("T5-small", "float16"),
    *((name, dtype) for name in ("GPT-2", *WORKLOADS) for dtype in ("float32", "bfloat16")),
]
TABLES = {
    "Adafactor": Table(
        {"portable": portable, "transformers": peer},
        {},
        [("Adafactor", *case) for case in CASES + MORE],
        "transformers",
    ),
    "AdamW": Table(
        {"portable": portable, "torch.optim": peer}, {}, [("AdamW", *case) for case in CASES], "torch.optim"
    ),
}

if __name__ == "__main__":
    main(TABLES, lambda _, *case: ", ".join(case), "benchmarks/portable.md")
