"""The sets of parameter shapes that the optimizer benchmarks step."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]


def t5_small() -> list[Shape]:
    attention: list[Shape] = [(512, 512)] * 4
    feed_forward: list[Shape] = [(2048, 512), (512, 2048), (512,)]
    shapes: list[Shape] = [(32128, 512)]
    for cross_attention in ([], [*attention, (512,)]):
        for layer in range(6):
            position_bias = [(32, 8)] if layer == 0 else []
            shapes += [*attention, *position_bias, (512,), *cross_attention, *feed_forward]
        shapes.append((512,))
    return shapes


def gpt2() -> list[Shape]:
    linear = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
    layer: list[Shape] = [*(part for shape in linear for part in (shape, shape[1:])), *[(768,)] * 4]
    return [(50257, 768), (1024, 768), *layer * 12, (768,), (768,)]


def resnet18() -> list[Shape]:
    convolutions: list[Shape] = [(64, 3, 7, 7), *[(64, 64, 3, 3)] * 4]
    for width in (128, 256, 512):
        convolutions += [(width, width // 2, 3, 3), (width, width // 2, 1, 1), *[(width, width, 3, 3)] * 3]
    return [*(part for shape in convolutions for part in (shape, shape[:1], shape[:1])), (1000, 512), (1000,)]


def resnet50() -> list[Shape]:
    convolutions: list[Shape] = [(64, 3, 7, 7)]
    channels = 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            convolutions += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            channels = 4 * width
    return [*(part for shape in convolutions for part in (shape, shape[:1], shape[:1])), (1000, 2048), (1000,)]


def decoder() -> list[Shape]:
    """1.24B parameters, with grouped queries and a gated feed-forward."""
    attention: list[Shape] = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048)]
    layer: list[Shape] = [*attention, (8192, 2048), (8192, 2048), (2048, 8192), (2048,), (2048,)]
    return [(128256, 2048), *layer * 16, (2048,)]


MODELS = {
    "T5-small": t5_small(),
    "GPT-2": gpt2(),
    "ResNet-18": resnet18(),
    "ResNet-50": resnet50(),
    "1.2B decoder": decoder(),
    "LoRA": [(8, 768), (768, 8)] * 48,
    "800 tiny tensors": [(8, 8), (8,)] * 400,
}


def shapes_of(workload: str) -> list[Shape]:
    """A model's name, or one shape such as 512x512."""
    return MODELS.get(workload) or [tuple(map(int, workload.split("x")))]


def factored_axes(shape: Shape, factor: str) -> tuple[int, ...]:
    if len(shape) < 2 or factor == "last":
        return tuple(range(len(shape)))[-2:] if len(shape) >= 2 else ()
    second, largest = sorted(range(len(shape)), key=shape.__getitem__)[-2:]
    return (min(second, largest), max(second, largest)) if shape[second] >= 32 else ()


def laid_out(array: NDArray[Any], layout: str) -> NDArray[Any]:
    """A copy. Matrices may be "transposed" in memory, and convolutions "channels_last", or of the shape "HWIO"."""
    if layout == "transposed" and array.ndim == 2:
        return array.copy("F")
    if layout == "channels_last" and array.ndim == 4:
        return array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    return (array.transpose(2, 3, 1, 0) if layout == "HWIO" and array.ndim == 4 else array).copy()


def arrays(workload: str, dtype: str, layout: str = "contiguous") -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
    """Parameters and gradients, in ordinary NumPy allocations."""
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401  (registers the name)
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
    params, grads = (
        [laid_out(np.resize(values[: math.prod(shape)], shape), layout) for shape in shapes_of(workload)]
        for values in ((noise * 0.05).astype(dtype), (noise[::-1] * 0.01).astype(dtype))
    )
    return params, grads


def tensors(workload: str, dtype: str, layout: str = "contiguous") -> list[Any]:
    """The same values as torch parameters with gradients, in torch's own allocations."""
    import torch

    params = []
    for values, grad in zip(*arrays(workload, "float32", layout), strict=True):
        params.append(torch.nn.Parameter(torch.tensor(values, dtype=getattr(torch, dtype))))
        params[-1].grad = torch.tensor(grad, dtype=params[-1].dtype)
    return params
