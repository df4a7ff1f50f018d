"""Records tests/golden/primitives.npz: `python -m tools.record_primitives`, in an environment with MindSpore 2.10.

Each case is one record with the arguments, and after them every array that MindSpore changed or returned.
"""

from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.ops import auto_generate
from mindspore.ops.operations import _embedding_cache_ops, nn_ops

from tests.primitive_table import CASES, Case

SHAPE = (4, 5)
CLASS_NAMES = {
    **{"Relu": "ReLU", "Relu6Grad": "ReLU6Grad", "PRelu": "PReLU", "CeluV2": "CeLU"},
    **{"Gelu": "GeLU", "GeluGrad": "GeLUGrad", "FastGelu": "FastGeLU", "FastGeluGrad": "FastGeLUGrad"},
}
NOT_ON_CPU = ("FusedAdam", "AdamApplyOne", "Lamb", "ReluGradV2", "ApplyKerasMomentum", "SparseApplyFtrlV2D")
NOT_ON_CPU += ("SparseApplyProximalAdagrad", "SparseApplyAdadelta")


def wheel_is_at_fault(name: str, values: dict[str, Any]) -> bool:
    """See "Differences from MindSpore" in docs/primitives.md."""
    if name in ("ApplyMomentum", "SparseApplyMomentum", "FusedSparseAdam"):
        return values.get("use_nesterov", False)
    if name == "ApplyAdagrad":
        return not values.get("update_slots", True)
    if name in ("ApplyAdagradDA", "ApplyFtrl"):
        return values["l1"] > 0
    return name in ("ApplyRMSProp", "SparseApplyAdagradV2") and values["epsilon"] > 1e-9


def as_input(case: Case, name: str, value: Any) -> Any:
    if name == "global_step":
        return ms.Tensor(value, ms.int64 if case.repeats else ms.int32)
    if name in ("rho", "momentum", "epsilon") and case.name == "ApplyRMSProp":
        return value
    tensor = ms.Tensor(np.array(value, np.int32 if name == "indices" else np.float32))
    return ms.Parameter(tensor, name) if name in case.updated else tensor


def record(case: Case) -> np.ndarray:
    values = case.values(SHAPE)
    if case.repeats:
        values["indices"] = np.array([2, 0, 2, 3])
    name = CLASS_NAMES.get(case.name, case.name)
    module = next(module for module in (ms.ops, nn_ops, auto_generate, _embedding_cache_ops) if hasattr(module, name))
    inputs = {name: as_input(case, name, values[name]) for name in case.inputs}
    result = getattr(module, name)(**{name: values[name] for name in case.attributes})(*inputs.values())
    (result[0] if isinstance(result, tuple) else result).asnumpy()  # waits for the kernel
    after = {name: inputs[name] for name in case.updated}
    if case.results[0] not in after:
        after[case.results[0]] = result
    fields = {name: np.asarray(value) for name, value in values.items()}
    fields |= {f"after {name}": tensor.asnumpy() for name, tensor in after.items()}
    return np.array(tuple(fields.values()), [(name, array.dtype, array.shape) for name, array in fields.items()])


if __name__ == "__main__":
    cases = [case for case in CASES if not case.name.startswith(NOT_ON_CPU)]
    records = {str(case): record(case) for case in cases if not wheel_is_at_fault(case.name, case.values(SHAPE))}
    np.savez_compressed(Path(__file__).parent.parent / "tests/golden/primitives.npz", **records)
