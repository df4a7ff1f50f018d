"""A step of any of our optimizer classes on a workload, checked against the formula before it is timed."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np

from tests.reference import adafactor_update

from .harness import checked, in_float64
from .workloads import arrays, factored_axes, tensors

Step = Callable[[], object]
LR = 1e-6  # the gradient never changes, so a usual rate would blow the weights up
CHECKED_LR = 0.25  # the timed rate is too small to show in the weights
LARGEST_CHECKED = 5_000_000  # elements, unless no parameter is smaller


def first_step(kind: str, param: Any, grad: Any, lr: float, **options: Any) -> Any:
    """The weights after a class's first step, with its default settings but for `options`."""
    param, grad = in_float64(param), in_float64(grad)
    if kind.endswith("Adafactor"):
        axes = factored_axes(param.shape, options.get("factor", "last"))
        moved = [np.moveaxis(each, axes, (-2, -1)) if axes else each.ravel() for each in (param, grad)]
        settings = {"beta1": options.get("beta1"), "scale_parameter": options.get("scale_parameter", True)}
        update = adafactor_update(*moved, {}, lr=lr, beta2=0, **settings)
        return param - (np.moveaxis(update, (-2, -1), axes) if axes else update.reshape(param.shape))
    if kind == "Lamb":
        update = grad / (abs(grad) + 1e-6)
        return param - lr * np.linalg.norm(param) / np.linalg.norm(update) * update
    if kind in ("Adam", "AdamW"):
        return param - lr * (grad / (abs(grad) + 1e-8) + 0.01 * param * (kind == "AdamW"))
    return param - lr * {"Lion": np.sign(grad), "SGD": grad}[kind]


def check_first_step(step: Step, kind: str, params: list[Any], grads: list[Any], options: dict[str, Any]) -> None:
    """Compares the last parameter of each shape."""
    by_shape = {tuple(param.shape): (param, grad) for param, grad in zip(params, grads, strict=True)}
    pairs = [pair for shape, pair in by_shape.items() if np.prod(shape) <= LARGEST_CHECKED] or [*by_shape.values()]
    expected = [first_step(kind, *pair, CHECKED_LR, **options) for pair in pairs]
    checked(step, expected, lambda _: [param for param, _ in pairs])


def on_arrays(kind: str, params: list[Any], grads: list[Any], **options: Any) -> Step:
    import fastadafactor as fa

    optimizer = getattr(fa, kind)(params, lr=CHECKED_LR, **options)
    step = functools.partial(optimizer.step, grads)
    check_first_step(step, kind, params, grads, options)
    optimizer.lr = LR
    return step


def on_tensors(kind: str, params: list[Any], **options: Any) -> Step:
    """`kind` may be "optim.Adafactor". A DTensor is checked whole."""
    import fastadafactor.torch.optim

    optimizer = attrgetter(kind)(fastadafactor.torch)(params, lr=CHECKED_LR, **options)
    check_first_step(optimizer.step, kind, params, [param.grad for param in params], options)
    optimizer.param_groups[0]["lr"] = LR
    return optimizer.step


def in_numpy(kind: str, workload: str, dtype: str, layout: str = "contiguous", **options: Any) -> Step:
    return on_arrays(kind, *arrays(workload, dtype, layout), **options)


def in_torch(kind: str, workload: str, dtype: str, layout: str = "contiguous", **options: Any) -> Step:
    return on_tensors(kind, tensors(workload, dtype, layout), **options)
