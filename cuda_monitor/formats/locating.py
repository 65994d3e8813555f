"""Telling what a path holds, from names and first bytes alone."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from cuda_monitor._errors import TraceFormatError
from cuda_monitor.formats import files, registry
from cuda_monitor.formats.saved import manifest, storage

_MAX_DEPTH = 4


class MissingError(TraceFormatError, FileNotFoundError):
    """There is nothing at the path."""


def identify(path: files.PathLike) -> Literal["saved", "zip", "imported", "folder"]:
    """How to read `path`. A `"folder"` is not a trace itself, but may hold some."""
    path = files.as_path(path)
    try:
        if path.is_dir():
            return "saved" if _is_saved(path) else "folder"
        if path.exists() and not path.is_file():
            return "imported"  # A pipe can be read only once, so its bytes are left alone.
        with path.open("rb") as file:
            return "zip" if file.read(2) == b"PK" else "imported"
    except FileNotFoundError:
        raise MissingError(f"{path} does not exist.") from None
    except OSError as error:
        raise TraceFormatError(f"Cannot read {path}: {error.strerror}.") from error


def find_traces(path: files.PathLike) -> list[Path]:
    """`path` itself if it is a trace, or else the traces under it, with rank 2 before rank 10.

    Beside saved traces, files of other formats are taken to be exports of them, and are left out.
    """
    path = files.as_path(path)
    if path.name == manifest.NAME and manifest.exists_in(path.parent):
        return [path.parent]
    if identify(path) != "folder":
        return [path]
    entries = sorted(_walk(path, _MAX_DEPTH), key=_natural_order)
    found = [entry for entry in entries if entry.is_dir() or _is_zipped_trace(entry)]
    found = found or [entry for entry in entries if registry.is_importable(entry)]
    if not found:
        raise TraceFormatError(
            f"{path} holds no trace: it has no {manifest.NAME}, and no saved trace or"
            " torch.profiler file inside it."
        )
    return found


def _is_saved(folder: Path) -> bool:
    """Whether `folder` is a saved trace, even one whose manifest is beyond recognition."""
    return manifest.exists_in(folder) or (
        (folder / manifest.NAME).is_file() and any(folder.glob("*/part-*-*.parquet"))
    )


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    """The files and saved traces under `folder`."""
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise TraceFormatError(f"Cannot read {folder}: {error.strerror}.") from error
    for entry in entries:
        if entry.is_file() or _is_saved(entry):
            yield entry
        elif entry.is_dir() and depth > 1:
            yield from _walk(entry, depth - 1)


def _natural_order(path: Path) -> list[str]:
    return [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), part) for part in path.parts]


def _is_zipped_trace(file: Path) -> bool:
    if file.suffix.lower() != ".zip":
        return False
    try:
        with storage.ZipStorage(file):
            return True
    except TraceFormatError as error:
        # A damaged file is listed, so that loading names it and no rank goes missing unnoticed.
        return error.__cause__ is not None
