"""Check the import contract in pyproject.toml, for the Cython sources too.

import-linter reads only Python. So it runs on a copy of the package in which each Cython module is
a Python file that holds just its imports and cimports.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
IMPORT = re.compile(
    r"^ *((?:from cuda_monitor[\w.]* c?import (?:\([^)]*\)|.*))|c?import cuda_monitor.*)",
    re.MULTILINE,
)


def copy_as_python(package: Path, target: Path) -> None:
    shutil.copytree(package, target, ignore=shutil.ignore_patterns("*.so", "*.c", "*.cpp"))
    for source in [*target.rglob("*.pyx"), *target.rglob("*.pxd")]:
        with source.with_suffix(".py").open("a") as module:
            for statement in IMPORT.findall(source.read_text()):
                print(statement.replace("cimport ", "import "), file=module)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        copy_as_python(ROOT / "cuda_monitor", Path(scratch, "cuda_monitor"))
        command = ["lint-imports", "--no-cache", "--config", str(ROOT / "pyproject.toml")]
        sys.exit(subprocess.run(command, cwd=scratch).returncode)
