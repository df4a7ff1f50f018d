"""Records tests/golden/adafactor.npz. Run it with a Python that has MindSpore: `python -m tools.record_adafactor`."""

import itertools
from pathlib import Path

import mindspore as ms
import numpy as np

GOLDEN = Path(__file__).parent.parent / "tests/golden/adafactor.npz"
SHAPES = [(1,), (19,), (1, 1), (5, 1), (4, 6), (18, 35), (3, 5, 4), (4, 2, 3, 3)]
FLAGS = ["enable_scale_parameter", "enable_first_moment", "enable_weight_decay"]
NORMS = [None, 2.5, None, 0.0, None, 1e-3, None, -1.0, None]
STATE = ["param", "exp_avg", "exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_sq"]


def main() -> None:
    rng = np.random.default_rng(0)
    recorded = {}
    flag_sets = itertools.cycle(itertools.product([False, True], repeat=3))
    for number, (dtype, shape, _) in enumerate(itertools.product(["float32", "float16"], SHAPES, range(3))):
        flags, norm = next(flag_sets), NORMS[number % len(NORMS)]
        # epsilon[0], epsilon[1], clip_threshold, beta1, beta2t, weight_decay, lr, and the norm if there is one
        scalars = np.float32(
            [1e-30 if number % 2 else 1e-3, 1e-3, 0.7, 0.9, 0.8, 0.03, 0.1, *[norm] * (norm is not None)]
        )
        factored = [shape[:-1], shape[:-2] + shape[-1:], (1,)] if len(shape) >= 2 else [(1,), (1,), shape]
        gradient = (rng.standard_normal(shape) * (1e-3 if norm == 1e-3 else 1)).astype(dtype)
        before = [rng.standard_normal(shape).astype(dtype), (0.05 * rng.standard_normal(shape)).astype(dtype)]
        before += [rng.uniform(0.1, 2, part).astype(dtype) for part in factored]
        written = [ms.Parameter(ms.Tensor(array.copy()), name=name) for name, array in zip(STATE, before, strict=True)]
        kernel = ms.ops.FusedAdaFactor if norm is None else ms.ops.FusedAdaFactorWithGlobalNorm
        numbers = [ms.Tensor(scalars[:2]), *map(ms.Tensor, scalars[2:])]
        kernel(**dict(zip(FLAGS, flags, strict=True)))(*numbers[:6], ms.Tensor(gradient), *written, *numbers[6:])
        case = {"flags": np.array(flags), "scalars": scalars, "gradient": gradient}
        case |= {name: np.stack([old, new.asnumpy()]) for name, old, new in zip(STATE, before, written, strict=True)}
        recorded |= {f"{number}/{key}": value for key, value in case.items()}
    np.savez_compressed(GOLDEN, **recorded)


if __name__ == "__main__":
    main()
