"""The package as a whole: its layout, and importing it from a clone that was never compiled."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import cuda_monitor

BUILT = Path(cuda_monitor.__path__[0])


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(BUILT, tmp_path / BUILT.name, ignore=shutil.ignore_patterns("*.so", "*.c*"))
    return tmp_path


def python(folder, *arguments, path=""):
    environment = {**os.environ, "PYTHONPATH": str(path)}
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_the_installed_copy_is_used(clone):
    code = "import cuda_monitor.analysis.summary as module; print(module.__file__)"
    done = python(clone, "-c", code, path=BUILT.parent)
    assert done.stdout.strip() == str(BUILT / "analysis" / "summary.py"), done.stderr


@pytest.mark.parametrize("part", ["cli", "formats"])
def test_no_folder_has_more_than_14_modules(part):
    sources = [path for path in (BUILT / part).rglob("*") if path.suffix in (".py", ".pyx")]
    assert max(Counter(path.parent for path in sources).values()) <= 14


def test_without_one_the_error_says_how_to_build(clone):
    assert "pip install -e ." in python(clone, "-S", "-c", "import cuda_monitor").stderr
