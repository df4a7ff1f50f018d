"""Records MindSpore's LayerNorm, its gradient and its sums. Run it with a Python that has MindSpore."""

from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore.ops import auto_generate

# shape, begin_norm_axis, begin_params_axis, dtype
CASES = [
    ((3, 37), 1, 1, "float32"),
    ((2, 3, 5), 1, 2, "float32"),
    ((2, 3, 5), 2, 1, "float32"),
    ((2, 3, 5), 0, 0, "float32"),
    ((2, 3, 2, 5), 2, 2, "float32"),
    ((3, 37), 1, 1, "float16"),
]
EPSILON = 1e-3


def main() -> None:
    ms.set_device("CPU")
    rng = np.random.default_rng(0)
    arrays = {}
    for index, (shape, norm_axis, params_axis, dtype) in enumerate(CASES):
        x, dy = (ms.Tensor(rng.normal(0.5, 2, shape).astype(dtype)) for _ in range(2))
        gamma, beta = (ms.Tensor(rng.normal(size=shape[params_axis:]).astype(dtype)) for _ in range(2))
        y, mean, var = ms.ops.LayerNorm(norm_axis, params_axis, EPSILON)(x, gamma, beta)
        case = {"x": x, "gamma": gamma, "beta": beta, "y": y, "mean": mean, "var": var, "dy": dy}
        gradients = auto_generate.LayerNormGrad(norm_axis, params_axis)(x, dy, var, mean, gamma)
        case |= zip(("dx", "dgamma", "dbeta"), gradients, strict=True)
        case |= {"sum": ms.ops.ReduceSum()(x, norm_axis), "average": ms.ops.ReduceMean()(x, norm_axis)}
        arrays |= {f"{index}/{name}": tensor.asnumpy() for name, tensor in case.items()}
        arrays[f"{index}/axes"] = np.array([norm_axis, params_axis])
    path = Path(__file__).parent.parent / "tests/golden/layer_norm.npz"
    np.savez_compressed(path, cases=len(CASES), epsilon=EPSILON, **arrays)


if __name__ == "__main__":
    main()
