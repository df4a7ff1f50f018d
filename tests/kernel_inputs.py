"""Valid inputs for the FusedAdaFactor kernel, by name and in its order."""

import numpy as np

from .support import normal

STATE = ["param", "exp_avg", "exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_sq"]
FLAGS = ["enable_scale_parameter", "enable_first_moment", "enable_weight_decay"]


def kernel_inputs(shape, dtype=np.float32, **changed):
    scalars = {
        "epsilon": [1e-30, 1e-3],
        "clip_threshold": 1,
        "beta1": 0.9,
        "beta2t": 0.8,
        "weight_decay": 0.01,
        "lr": 0.1,
    }
    inputs = {name: np.array(value, np.float32) for name, value in scalars.items()}
    inputs |= {
        "gradient": normal(shape, dtype, seed=1),
        "param": normal(shape, dtype),
        "exp_avg": np.zeros(shape, dtype),
    }
    inputs["exp_avg_sq_row"] = np.zeros(shape[:-1], dtype)
    inputs["exp_avg_sq_col"] = np.zeros(shape[:-2] + shape[-1:], dtype)
    inputs["exp_avg_sq"] = np.zeros(shape, dtype)
    return inputs | changed
