"""The AdamW class beside torch's fused step, and the Lamb class beside pytorch_optimizer's."""

import functools

from .peers import LR, Step
from .tables import Table, main
from .workloads import arrays, tensors


def ours(kind: str, workload: str, dtype: str) -> Step:
    import fastadafactor.torch

    return getattr(fastadafactor.torch, kind)(tensors(workload, dtype), lr=LR).step


def ours_in_numpy(kind: str, workload: str, dtype: str) -> Step:
    import fastadafactor as fa

    params, grads = arrays(workload, dtype)
    return functools.partial(getattr(fa, kind)(params, lr=LR).step, grads)


def peer(kind: str, workload: str, dtype: str) -> Step:
    import pytorch_optimizer
    import torch

    if kind == "AdamW":
        return torch.optim.AdamW(tensors(workload, dtype), lr=LR, fused=True).step
    return pytorch_optimizer.Lamb(tensors(workload, dtype), lr=LR).step


CASES = [
    ("T5-small", "float32"),
    ("T5-small", "bfloat16"),
    *((name, "float32") for name in ("LoRA", "1000x1001", "64x64")),
]
TABLES = {
    kind: Table(
        {"fastadafactor.torch": ours, "NumPy class": ours_in_numpy, name: peer},
        {"Speed-up": [name]},
        [(kind, *case) for case in CASES],
    )
    for kind, name in {"AdamW": "torch, fused", "Lamb": "pytorch_optimizer"}.items()
}

if __name__ == "__main__":
    main(TABLES, lambda _, *case: ", ".join(case), "benchmarks/adamw-lamb.md")
