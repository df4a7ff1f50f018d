"""The command line of a benchmark whose tables show each contender's time, and how ours compares with the best peer."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .harness import Contender, compare, duration, publish


class Table(NamedTuple):
    contenders: dict[str, Contender]  # ours first
    ratios: dict[str, list[str]]  # a column's title, and the peers whose best time it divides by ours
    cases: Sequence[Sequence[Any]]


def tensor(array: Any) -> Any:
    """A copy with the same strides, in torch's own memory."""
    import torch

    return torch.from_numpy(array.astype("float32")).to(getattr(torch, array.dtype.name), copy=True)


def main(tables: dict[str, Table], label: Callable[..., str], page: str) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", default="", metavar="REGEX", help="time the rows whose 'TABLE: INPUT' it matches")
    parser.add_argument("--write", action="store_true", help=f"put each table that was timed whole in docs/{page}")
    options = parser.parse_args()
    for name, table in tables.items():
        cases = [case for case in table.cases if re.search(options.only, f"{name}: {label(*case)}")]
        if not cases:
            continue
        rows = []
        for case, times in zip(cases, compare(table.contenders, cases, seconds=0.15), strict=True):
            row = {"Input": label(*case)} | {title: duration(times.get(title)) for title in table.contenders}
            for title, peers in table.ratios.items():
                best = min(times[peer] for peer in peers if peer in times)
                row[title] = f"{best / next(iter(times.values())):.2f}x"
            rows.append(row)
        publish(rows, name, page if options.write and len(cases) == len(table.cases) else None)
