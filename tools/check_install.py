"""Installs a wheel, the sdist and the git repository in fresh environments, and runs the README's example in each."""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent.resolve()
# The first NumPy that we support and that has wheels for each Python.
OLDEST_NUMPY = {"3.11": "1.26.0", "3.12": "1.26.0", "3.13": "2.1.0"}
REPORT = "print(np.__version__, fa.info(), fa.__file__)"


def output(*command: str | Path, cwd: str | Path = ROOT) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", help="interpreters, for each of which `make wheel` has been run")
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    for interpreter in parser.parse_args().pythons:
        version = output(interpreter, "-c", "import sysconfig; print(sysconfig.get_python_version())")
        (wheel,) = ROOT.glob(f"wheelhouse/*-cp{version.replace('.', '')}-*.whl")
        (sdist,) = ROOT.glob("dist/*.tar.gz")
        for kind, source in {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}.items():
            with tempfile.TemporaryDirectory() as folder:
                output(interpreter, "-m", "venv", folder)
                python = Path(folder, "bin/python")
                for packages in ([source, f"numpy=={OLDEST_NUMPY[version]}"], ["--upgrade", "numpy"]):
                    output(python, "-m", "pip", "install", "--quiet", *packages)
                    result = output(python, "-I", "-c", example + REPORT, cwd=folder)
                    print(version, kind, result.splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
