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
    floor: str | None = None  # a contender whose time ours is divided by
    interpreters: dict[str, str] | None = None  # for contenders that need another Python
    draw: Callable[[dict[str, dict[str, float]]], None] | None = None  # makes a chart of the times, by input
    columns: dict[str, Callable[[str, dict[str, float]], str]] | None = None  # more, from an input and its times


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
        results = compare(table.contenders, cases, 0.3, table.interpreters)
        rows, measured = [], {label(*case): times for case, times in zip(cases, results, strict=True)}
        for name_of_input, times in measured.items():
            own = next(iter(times.values()))
            row = {"Input": name_of_input} | {title: duration(times.get(title)) for title in table.contenders}
            for title, peers in table.ratios.items():
                best = min(times[peer] for peer in peers if peer in times)
                row[title] = f"{best / own:.2f}x"
            if table.floor:
                row[f"Over {table.floor}"] = f"{own / times[table.floor]:.2f}x"
            rows.append(row | {title: cell(name_of_input, times) for title, cell in (table.columns or {}).items()})
        writes = options.write and len(cases) == len(table.cases)
        publish(rows, name, page if writes else None)
        if writes and table.draw:
            table.draw(measured)
