"""Importing the package from a clone in which nothing was compiled."""

import os
import shutil
import subprocess
import sys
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


def test_without_one_the_error_says_how_to_build(clone):
    assert "pip install -e ." in python(clone, "-S", "-c", "import cuda_monitor").stderr
