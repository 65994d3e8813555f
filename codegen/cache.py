"""Keep slow results under names made from their inputs' content.

File times are no guide, since pip's isolated environment has fresh copies of Cython and the
headers in every build.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from codegen.options import ROOT

FOLDER = ROOT / "build/cache"


def digest(files: Iterable[Path], *settings: object) -> str:
    """A name that changes with the content of the files, and with the settings."""
    inputs = (settings, [hashlib.sha256(path.read_bytes()).digest() for path in files])
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def store(path: Path, content: bytes) -> None:
    """Write a file that no other build can see half written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)
