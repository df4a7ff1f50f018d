"""Times LayerNorm and its gradient beside torch and ONNX Runtime."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import fastadafactor as fa

from .harness import checked
from .tables import Table, main, tensor

EPSILON = 1e-5
Call = Callable[[], object] | None


def arrays(dtype: str, shape: list[int], note: str) -> tuple[Any, Any, Any]:
    rng = np.random.default_rng(0)
    sizes = shape[::-1] if note == "transposed" else shape, shape[-1], shape[-1]
    x, gamma, beta = (rng.standard_normal(size, np.float32).astype(dtype) for size in sizes)
    return (x.T if note == "transposed" else x + 100 if note == "mean 100" else x), gamma, beta


def normalised(x: Any) -> tuple[Any, Any]:
    """In float64, with each row's 1 / deviation."""
    x = x.astype(np.float64)
    scale = (x.var(-1, keepdims=True) + EPSILON) ** -0.5
    return (x - x.mean(-1, keepdims=True)) * scale, scale


def exact(x: Any, gamma: Any, beta: Any) -> Any:
    return normalised(x)[0] * gamma.astype(np.float64) + beta.astype(np.float64)


def exact_gradient(dy: Any, x: Any, gamma: Any) -> list[Any]:
    (n, scale), dy = normalised(x), dy.astype(np.float64)
    h = dy * gamma.astype(np.float64)
    dx = scale * (h - h.mean(-1, keepdims=True) - n * (h * n).mean(-1, keepdims=True))
    return [dx, (dy * n).sum(0), dy.sum(0)]


def ours(*case: Any) -> Call:
    x, gamma, beta = arrays(*case)
    out = np.empty(x.shape, x.dtype)
    return checked(partial(fa.ops.layer_norm, x, gamma, beta, -1, -1, EPSILON, out), exact(x, gamma, beta))


def ours_allocating(*case: Any) -> Call:
    given = arrays(*case)
    return checked(partial(fa.ops.layer_norm, *given, -1, -1, EPSILON), exact(*given))


def with_torch(*case: Any) -> Call:
    import torch

    x, gamma, beta = map(tensor, arrays(*case))
    return partial(torch.layer_norm, x, gamma.shape, gamma, beta, EPSILON)


def with_onnx_runtime(*case: Any) -> Call:
    """Input and output are bound beforehand, so it neither copies nor allocates."""
    import onnxruntime
    from onnx import helper, numpy_helper

    x, gamma, beta = arrays(*case)
    if x.dtype == ml_dtypes.bfloat16 or not x.flags.c_contiguous:
        return None
    ends = [[helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)] for name in "xy"]
    node = helper.make_node("LayerNormalization", ["x", "gamma", "beta"], ["y"], epsilon=EPSILON)
    weights = [numpy_helper.from_array(gamma, "gamma"), numpy_helper.from_array(beta, "beta")]
    graph = helper.make_graph([node], "layer_norm", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = fa.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in (x, np.empty_like(x))]
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", values[0])
    binding.bind_ortvalue_output("y", values[1])
    return lambda alive=values: session.run_with_iobinding(binding)


def our_gradient(*case: Any) -> Call:
    x, gamma, beta = arrays(*case)
    dy, mean, var = fa.ops.layer_norm(x, gamma, beta, return_stats=True)
    dy /= 64  # or its column sums overflow float16
    call = partial(fa.ops.layer_norm_grad, dy, x, gamma, mean, var, -1, -1, EPSILON)
    return checked(call, exact_gradient(dy, x, gamma))


def torch_gradient(*case: Any) -> Call:
    """The kernel alone, without autograd's overhead."""
    import torch

    x, gamma, beta = map(tensor, arrays(*case))
    dy, mean, rstd = torch.native_layer_norm(x, gamma.shape, gamma, beta, EPSILON)
    kernel = torch.ops.aten.native_layer_norm_backward.default
    return partial(kernel, dy / 64, x, gamma.shape, mean, rstd, gamma, beta, [True] * 3)


def label(dtype: str, shape: list[int], note: str) -> str:
    return f"{dtype} {'x'.join(map(str, shape))} {note}".strip()


USUAL = [(1, 768), (64, 768), (512, 768), (1000, 1001), (4096, 1024), (8192, 4096)]
UNUSUAL = [(100_000, 4), (30_000, 33), (8192, 128), (300, 20_001), (2, 2_000_000)]
FORWARD = {"`out=`": ours, "Allocating": ours_allocating, "torch": with_torch, "ONNX Runtime": with_onnx_runtime}
BACKWARD = {"fastadafactor": our_gradient, "torch": torch_gradient}
CASES = {
    "usual": [(dtype, shape, "") for dtype in ("float32", "float16", "bfloat16") for shape in USUAL],
    "unusual": [
        (dtype, shape, note)
        for dtype in ("float32", "float16")
        for shape, note in [*((shape, "") for shape in UNUSUAL), ((512, 768), "mean 100"), ((2048, 1024), "transposed")]
    ],
}
TABLES = {
    f"{name} {kind}": Table(contenders, {"Speed-up": ["torch", "ONNX Runtime"]}, cases)
    for name, contenders in (("forward", FORWARD), ("gradient", BACKWARD))
    for kind, cases in CASES.items()
}

if __name__ == "__main__":
    main(TABLES, label, "benchmarks/layer-norm.md")
