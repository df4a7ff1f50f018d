"""Compiles what real steps would launch, with no GPU: `python -m tests.pytorch.compile_kernels CAPABILITY [all]`.

It prints each kernel's name, its constants, and the kinds of load and store in its PTX.
"""

import functools
import itertools
import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastadafactor.torch import Adafactor, AdamW, _triton
from fastadafactor.torch._triton import trial

from .fused_support import use_fused
from .support import parameters, train

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
HALVED = {"state_dtype": BF16}
# Between them, these take every branch that is chosen at compile time. A shape in a list is transposed.
CASES = [
    (Adafactor, {}, BF16, [(40, 64), (5, 3, 3), (64,)]),
    (Adafactor, {"beta1": 0.9}, F32, [(40, 8)]),
    (Adafactor, {"beta1": 0.9, **HALVED}, F16, [[(40, 50)], [(5, 3, 3)], (63,)]),
    (AdamW, HALVED, BF16, [(64,)]),
    (AdamW, {"amsgrad": True, "rounding": "nearest"}, BF16, [[(3, 5)]]),
]
SHAPES = [(40, 64), (40, 63), (40, 8), (40, 7), (64,), (63,), [(40, 50)], [(40, 5)], [(5, 3, 3)]]
SHAPES += [(5, 1, 1), (5, 1, 3), (5, 3, 1), (5, 2, 2), (5, 3, 3), (5, 7, 7), (5, 16, 16)]
OPTIONS = [
    *((Adafactor, options) for options in ({}, {"beta1": 0.9, "rounding": "nearest", **HALVED})),
    *((AdamW, options) for options in ({}, {"amsgrad": True, "rounding": "nearest", **HALVED})),
]
ALL_CASES = [(*options, dtype, SHAPES) for options, dtype in itertools.product(OPTIONS, (F32, BF16, F16))]


def compile_only(kernel, grid, *arguments, **options):
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    assert compiled.asm["cubin"]
    constants = {name: str(value) for name, value in zip(kernel.arg_names, arguments, strict=True) if name.isupper()}
    accesses = re.findall(r"\b(?:ld|st|atom|red)\.global[.\w]*", compiled.asm["ptx"])
    print(json.dumps([kernel.__name__, constants, sorted(accesses)]))


def parameter(dtype, shape):
    if isinstance(shape, tuple):
        return parameters(dtype, [shape])[0]
    return torch.nn.Parameter(parameters(dtype, shape)[0].detach().mT)


def fail(error):
    raise error


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    use_fused(setattr, "cpu")
    triton.JITFunction.__getitem__ = lambda kernel, grid: functools.partial(compile_only, kernel, grid)
    trial.try_out, _triton.failure.note = lambda *_: None, fail
    for kind, options, dtype, shapes in ALL_CASES if sys.argv[2:] else CASES:
        train(kind([parameter(dtype, shape) for shape in shapes], lr=0.1, **options), [1])
