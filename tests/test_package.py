"""The package as a whole: its layout, and importing it from a clone that was never compiled."""

import os
import re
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


def sources():
    return [path for path in BUILT.rglob("*") if path.suffix in (".py", ".pyx", ".pxd")]


def test_no_folder_but_analysis_has_more_than_14_modules():
    modules = {path.with_suffix("") for path in sources() if path.stem != "__init__"}
    sizes = Counter(module.parent.relative_to(BUILT).as_posix() for module in modules)
    assert {folder for folder, size in sizes.items() if size > 14} == {"analysis"}


def test_no_class_name_has_two_meanings():
    definition = re.compile(r"^(?:cdef )?(?:class|struct|enum) _?(\w+)", re.MULTILINE)
    classes = {
        (name, path.with_suffix(""))
        for path in sources()
        for name in definition.findall(path.read_text())
    }
    assert len(classes) > 100
    assert [name for name, count in Counter(name for name, _ in classes).items() if count > 1] == []


def test_without_one_the_error_says_how_to_build(clone):
    assert "pip install -e ." in python(clone, "-S", "-c", "import cuda_monitor").stderr
