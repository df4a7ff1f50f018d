"""Records the steps of the peers in docs/migrating.md that the tests do not install, in tests/golden/migrations.npz.

Run `python -m tools.record_migrations LIBRARY` with a Python that has mindspore, deepspeed or torchao.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

GOLDEN = Path(__file__).parent.parent / "tests/golden/migrations.npz"
SHAPES = [(5,), (6, 9), (3, 4, 5)]
STEPS = 8
Arrays = list[NDArray[np.float32]]
# Each peer's call, as the page has it.
CALLS = {
    "mindspore": [
        "nn.AdaFactor(params)",
        "nn.AdaFactor(params, learning_rate=lr, relative_step=False, weight_decay=decay)",
    ],
    "deepspeed": [
        "DeepSpeedCPUAdam(params, lr=lr)",
        "DeepSpeedCPUAdam(params, lr=lr, weight_decay=decay)",
        "DeepSpeedCPUAdam(params, lr=lr, weight_decay=decay, adamw_mode=False)",
    ],
    "torchao": ["_AdamW(params, lr=lr)"],
}
VALUES = {"lr": 0.02, "decay": 0.1}


def in_mindspore(call: str, start: Arrays, steps: list[Arrays]) -> Arrays:
    import mindspore as ms

    params = [ms.Parameter(ms.Tensor(array.copy()), name=f"p{number}") for number, array in enumerate(start)]
    optimizer = eval(call, {"nn": ms.nn, "params": params, **VALUES})
    for grads in steps:
        optimizer(tuple(map(ms.Tensor, grads)))
    return [param.asnumpy() for param in params]


def in_torch(call: str, start: Arrays, steps: list[Arrays], **names: Any) -> Arrays:
    import torch

    params = [torch.nn.Parameter(torch.tensor(array)) for array in start]
    optimizer = eval(call, {"params": params, **names, **VALUES})
    for grads in steps:
        for param, grad in zip(params, grads, strict=True):
            param.grad = torch.tensor(grad)
        optimizer.step()
    return [param.detach().numpy() for param in params]


def in_deepspeed(call: str, start: Arrays, steps: list[Arrays]) -> Arrays:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return in_torch(call, start, steps, DeepSpeedCPUAdam=DeepSpeedCPUAdam)


def in_torchao(call: str, start: Arrays, steps: list[Arrays]) -> Arrays:
    from torchao.optim import _AdamW

    return in_torch(call, start, steps, _AdamW=_AdamW)


RUNNERS: dict[str, Callable[..., Arrays]] = {
    "mindspore": in_mindspore,
    "deepspeed": in_deepspeed,
    "torchao": in_torchao,
}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("library", choices=CALLS)
    library = parser.parse_args().library
    rng = np.random.RandomState(0)  # whose stream is the same in every NumPy, as each peer's environment needs
    start, *steps = ([rng.standard_normal(shape).astype("float32") for shape in SHAPES] for _ in range(STEPS + 1))
    recorded = dict(np.load(GOLDEN)) if GOLDEN.exists() else {}
    recorded |= {name: np.array(value) for name, value in VALUES.items()}
    for number in range(len(SHAPES)):
        recorded |= {f"start/{number}": start[number], f"grads/{number}": np.stack([each[number] for each in steps])}
    for call in CALLS[library]:
        recorded |= {f"{call}/{number}": end for number, end in enumerate(RUNNERS[library](call, start, steps))}
    np.savez_compressed(GOLDEN, **recorded)


if __name__ == "__main__":
    main()
