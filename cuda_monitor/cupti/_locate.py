"""Find the copies of libcupti on this machine, best first, without loading any."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

_NAME = re.compile(r"libcupti(-[0-9a-f]+)?\.so(\.\d+)*")
_WHEELS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_cupti/lib"}


def mapped_files() -> list[str]:
    """The shared libraries that this process has loaded."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = (line[line.find("/") :].rstrip("\n") for line in maps if ".so" in line)
        return list(dict.fromkeys(path for path in paths if path.startswith("/")))


def loaded() -> list[str]:
    """The copies that this process has loaded."""
    return [path for path in mapped_files() if _NAME.fullmatch(os.path.basename(path))]


def of_framework() -> tuple[str, str] | None:
    """The copy that the installed framework will load, and that framework's name."""
    torch = PathFinder.find_spec("torch")
    if torch is not None and torch.origin:
        home = Path(torch.origin).parent
        version = home / "version.py"
        text = version.read_text(errors="replace") if version.is_file() else ""
        if match := re.search(r"^cuda\b.*?['\"](\d+)\.", text, re.MULTILINE):
            major = int(match[1])
            beside = [home / "lib", home.parent / _WHEELS.get(major, "")]
            for path in _copies([*beside, *_folders(major)], major):
                return path, "torch"
    for major in _WHEELS:
        if PathFinder.find_spec(f"jax_cuda{major}_plugin"):
            for path in _copies(list(_folders(major)), major):
                return path, "JAX"
    return None


def installed(newest_major: int) -> list[str]:
    """Every copy found, of that CUDA major version or an older one, newest major first."""
    majors = [major for major in _WHEELS if major <= newest_major]
    return [path for major in majors for path in _copies(list(_folders(major)), major)]


def _folders(major: int) -> Iterator[Path]:
    if major in _WHEELS:
        yield from (Path(entry, _WHEELS[major]) for entry in sys.path if entry)
    yield Path(sys.prefix, "lib")
    roots = [os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    for root in filter(None, roots):
        yield from (Path(root, "extras/CUPTI/lib64"), Path(root, "lib64"))


def _copies(folders: list[Path], major: int) -> Iterator[str]:
    for folder in dict.fromkeys(folders):
        yield from map(str, sorted(folder.glob(f"libcupti*.so.{major}")))
