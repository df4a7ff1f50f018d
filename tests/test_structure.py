"""The shape of the source."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import fastadafactor

ROOT = Path(fastadafactor.__file__).parent


def test_no_modules_import_each_other():
    paths = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}

    def imported(name):
        for node in ast.walk(ast.parse(paths[name].read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                yield from {base, *(f"{base}.{alias.name}" for alias in node.names)} & paths.keys()

    graph = {name: set(imported(name)) for name in paths}
    order = list(TopologicalSorter(graph).static_order())  # raises on a cycle
    assert order.index("fastadafactor._core.step") < order.index("fastadafactor.optimizers")
