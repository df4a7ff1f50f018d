"""AdamW, Adam and SGD beside torch's fused steps, and LAMB and Lion beside pytorch_optimizer's."""

from typing import Any

from .our_steps import LR, Step, in_numpy, in_torch
from .tables import Table, main
from .workloads import tensors

OPTIONS: dict[str, dict[str, Any]] = {"momentum": {"momentum": 0.9}, "bfloat16 state": {"state_dtype": "bfloat16"}}


def ours(kind: str, workload: str, dtype: str, variant: str = "") -> Step:
    return in_torch(kind, workload, dtype, **OPTIONS.get(variant, {}))


def ours_in_numpy(kind: str, workload: str, dtype: str, variant: str = "") -> Step:
    return in_numpy(kind, workload, dtype, **OPTIONS.get(variant, {}))


def peer(kind: str, workload: str, dtype: str, variant: str = "") -> Step:
    import torch

    if hasattr(torch.optim, kind):
        options = OPTIONS[variant] if variant == "momentum" else {}
        return getattr(torch.optim, kind)(tensors(workload, dtype), lr=LR, fused=True, **options).step
    import pytorch_optimizer

    return getattr(pytorch_optimizer, kind)(tensors(workload, dtype), lr=LR).step


T5 = [("T5-small", "float32"), ("T5-small", "bfloat16")]
SMALL = [(name, "float32") for name in ("LoRA", "1000x1001", "64x64")]
CASES = {
    "AdamW": [*T5, *((*case, "bfloat16 state") for case in T5), *SMALL],
    "Adam": [*T5, SMALL[0]],
    "SGD": [T5[0], *((*case, "momentum") for case in (T5[0], SMALL[0]))],  # in 16 bits, torch's is wrong
    "Lamb": [*T5, *SMALL],
    "Lion": [*T5, SMALL[0]],
}


def table(kind: str) -> Table:
    name = "pytorch_optimizer" if kind in ("Lamb", "Lion") else "torch, fused"
    contenders = {"fastadafactor.torch": ours, "NumPy class": ours_in_numpy, name: peer}
    return Table(contenders, {"Speed-up": [name]}, [(kind, *case) for case in CASES[kind]])


if __name__ == "__main__":
    main({kind: table(kind) for kind in CASES}, lambda _, *case: ", ".join(case), "benchmarks/adamw-lamb.md")
