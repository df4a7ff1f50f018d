"""Runs auditwheel, then gives the libgomp that it vendors its own name back.

torch ships a `libgomp.so.1` too. The loader keeps one library of a name, whichever comes first, and so the process has
one thread pool. Under auditwheel's hashed name it would have two, and they would fight.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

LIBGOMP = "libgomp.so.1"


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("destination", type=Path)
    options = parser.parse_args()
    options.destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        run("auditwheel", "repair", "--wheel-dir", folder, options.wheel)
        run(sys.executable, "-m", "wheel", "unpack", "--dest", f"{folder}/tree", *Path(folder).glob("*.whl"))
        (tree,) = Path(folder, "tree").iterdir()
        for vendored in list(tree.glob("*.libs/libgomp-*")):
            run("patchelf", "--set-soname", LIBGOMP, vendored)
            for module in tree.glob("fastadafactor/**/*.so"):
                run("patchelf", "--replace-needed", vendored.name, LIBGOMP, module)
            vendored.rename(vendored.with_name(LIBGOMP))
        run(sys.executable, "-m", "wheel", "pack", "--dest-dir", options.destination, tree)


if __name__ == "__main__":
    main()
