"""Times the optimizer primitives against their memory floor, NumPy and torch.optim."""

import argparse
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from tests.primitive_table import ARRAYS, BY_NAME, DEFAULTS, PRIMITIVES, Case, library_function

from .harness import checked, compare, duration, publish
from .workloads import shapes_of, tensors

Call = Callable[[], object]
Row = dict[str, str]
LARGE = (1 << 16, 256)
TABLE, INDEX_COUNT = (1_000_000, 64), 4096
TORCH_OPTIMIZERS = {
    "ApplyAdadelta": ("Adadelta", {}),
    "ApplyAdaMax": ("Adamax", {}),
    "ApplyRMSProp": ("RMSprop", {"momentum": 0.7}),
    "ApplyCenteredRMSProp": ("RMSprop", {"momentum": 0.7, "centered": True}),
    "ApplyMomentum": ("SGD", {"momentum": 0.7, "fused": True}),
    "ApplyAdagradV2": ("Adagrad", {"fused": True}),
    "Adam": ("Adam", {"fused": True}),
    "ApplyAdamWithAmsgrad": ("Adam", {"amsgrad": True, "fused": True}),
}
TORCH_SPARSE = {"FusedSparseLazyAdam": "SparseAdam", "SparseApplyAdagrad": "Adagrad"}


def arguments(case: Case, shape: tuple[int, ...], dtype: str = "float32") -> dict[str, Any]:
    """A sparse operation gets every row once, in random order."""
    sample = case.values((64, 64), ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    values = {name: np.resize(x, shape) if name in ARRAYS else x for name, x in sample.items()}
    return values | ({"indices": np.random.default_rng(0).permutation(shape[0])} if case.repeats else {})


def bound(case: Case, values: dict[str, Any], **more: Any) -> Call:
    attributes = {name: values[name] for name in case.attributes}
    return functools.partial(library_function(case), *map(values.get, case.inputs), **attributes, **more)


def bound_and_checked(case: Case, values: dict[str, Any]) -> Call:
    """Rows are stepped alone, so 256 of them, from the first to the last, stand for arrays too large for float64."""
    stepped = np.unique(values["indices"]) if case.repeats else np.arange(len(values.get("var", values.get("grad"))))
    rows = np.unique(stepped[np.linspace(0, len(stepped) - 1, 256).astype(int)])
    chosen = np.isin(values["indices"], rows) if case.repeats else rows
    sample = values | {name: values[name][chosen if name == "grad" else rows] for name in ARRAYS & values.keys()}
    if case.repeats:
        sample["indices"] = np.searchsorted(rows, values["indices"][chosen])
    names, expected = [*case.results, *case.updated], case.expected(sample)

    def outcome(results: Any) -> list[Any]:
        arrays = [*(results if len(case.results) > 1 else [results]), *map(values.get, case.updated)]
        return [array[rows] for array in arrays]

    return checked(bound(case, values), [expected[name] for name in names], outcome)


def ours(name: str, shape: list[int], dtype: str) -> Call:
    return bound_and_checked(BY_NAME[name], arguments(BY_NAME[name], tuple(shape), dtype))


def numpy_formula(name: str, shape: list[int], dtype: str) -> Call:
    case = BY_NAME[name]
    values = DEFAULTS | arguments(case, tuple(shape), dtype)
    return lambda: case.formula(SimpleNamespace(**values))


def memory_floor(name: str, shape: list[int], dtype: str) -> Call:
    """Moves the same bytes with torch's simplest kernels, pairing arrays that are written with ones that are read."""
    import torch

    case = BY_NAME[name]
    arrays = {name: x for name, x in arguments(case, tuple(shape), dtype).items() if name in ARRAYS}
    words = {name: torch.from_numpy(x.view(np.float32).ravel()) for name, x in arrays.items()}
    new = [words.get(name, words.get("grad")).numel() for name in case.results if name not in case.updated]

    def move() -> list[Any]:
        unread = [x for name, x in words.items() if name not in case.updated]
        results = [torch.from_numpy(np.empty(size, np.float32)) for size in new]
        for target, fresh in [*((words[name], False) for name in case.updated), *((x, True) for x in results)]:
            index = next((i for i, x in enumerate(unread) if x.shape == target.shape), None)
            if index is None:
                target.fill_(1) if fresh else target.neg_()
            else:
                target.copy_(unread.pop(index)) if fresh else target.add_(unread.pop(index), alpha=1e-3)
        return results + [x.sum() for x in unread]

    return move


def ours_on_model(name: str) -> Call:
    calls = [ours(name, list(shape), "float32") for shape in shapes_of("T5-small")]
    return lambda: [call() for call in calls]


def torch_on_model(name: str, foreach: bool = False) -> Call | None:
    import torch

    optimizer, options = TORCH_OPTIMIZERS[name]
    if foreach and options.get("fused"):
        return None
    return getattr(torch.optim, optimizer)(tensors("T5-small", "float32"), 1e-3, foreach=foreach, **options).step


def torch_foreach_on_model(name: str) -> Call | None:
    return torch_on_model(name, foreach=True)


def index_batches() -> np.ndarray:
    """So many that a batch's rows have left the cache when it comes round again."""
    return np.random.default_rng(0).integers(TABLE[0], size=(256, INDEX_COUNT))


def ours_on_table(name: str) -> Call:
    case = BY_NAME[name]
    values = arguments(case, TABLE) | {"grad": np.ones((INDEX_COUNT, TABLE[1]), np.float32)}
    bound_and_checked(case, values | {"indices": index_batches()[0]})
    calls = itertools.cycle([bound(case, values | {"indices": indices}) for indices in index_batches()])
    return lambda: next(calls)()


def torch_on_table(name: str) -> Call:
    import torch

    torch.sparse.check_sparse_tensor_invariants.disable()
    table, rows = torch.nn.Parameter(torch.ones(TABLE)), torch.ones(INDEX_COUNT, TABLE[1])
    grads = itertools.cycle([torch.sparse_coo_tensor(indices[None], rows, TABLE) for indices in index_batches()])
    optimizer = getattr(torch.optim, TORCH_SPARSE[name])([table], 1e-3)

    def step() -> None:
        table.grad = next(grads)
        optimizer.step()

    return step


def floor_table(names: list[str], sparse: bool) -> Iterator[Row]:
    names, dtypes = [name for name in names if bool(BY_NAME[name].repeats) == sparse], ["float32", "bfloat16"]
    small = list(compare({"ours": ours, "NumPy": numpy_formula}, [(name, (8, 8), "float32") for name in names], 0.01))
    cases = [(name, LARGE, dtype) for name in names for dtype in dtypes]
    large = compare({"ours": ours, "floor": memory_floor}, cases, seconds=0.08)
    for name, calls in zip(names, small, strict=True):
        row = {"Primitive": name}
        for dtype, times in zip(dtypes, large, strict=False):
            row[dtype] = f"{duration(times['ours'])}, {times['ours'] / times['floor']:.2f}"
        yield row | {"64 elements": duration(calls["ours"]), "NumPy, 64 elements": duration(calls["NumPy"])}


def torch_table(contenders: dict[str, Any], labels: dict[str, str], names: list[str]) -> Iterator[Row]:
    names = [name for name in labels if name in names]
    for name, times in zip(names, compare(contenders, [[name] for name in names]), strict=True):
        own, peer = times.pop("ours"), min(times.values())
        row = {"Primitive": name, "torch.optim": labels[name], "fastadafactor": duration(own)}
        yield row | {"torch": duration(peer), "Speed-up": f"{peer / own:.1f}x"}


TABLES = {
    "model": functools.partial(
        torch_table,
        {"ours": ours_on_model, "torch": torch_on_model, "foreach": torch_foreach_on_model},
        {name: ", ".join([optimizer, *options]) for name, (optimizer, options) in TORCH_OPTIMIZERS.items()},
    ),
    "embedding": functools.partial(torch_table, {"ours": ours_on_table, "torch": torch_on_table}, TORCH_SPARSE),
    "dense": functools.partial(floor_table, sparse=False),
    "sparse": functools.partial(floor_table, sparse=True),
}


def main(description: str, tables: dict[str, Any], subjects: list[str], page: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", default="", help=f"a pattern for 'TABLE NAME', where TABLE is one of {list(tables)}")
    parser.add_argument("--write", action="store_true", help=f"put the tables in docs/{page}")
    options = parser.parse_args()
    for table, rows in tables.items():
        names = [name for name in subjects if re.search(options.only, f"{table} {name}")]
        if names and (measured := list(rows(names))):
            publish(measured, table, page if options.write else None)


if __name__ == "__main__":
    main(__doc__, TABLES, [case.name for case in PRIMITIVES], "benchmarks/primitives.md")
