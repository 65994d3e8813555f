"""Loading a trace of any format."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from cuda_monitor._errors import TraceFormatError, UnknownNameError, UsageError
from cuda_monitor.formats import files, registry
from cuda_monitor.formats.locating import find_traces, identify
from cuda_monitor.formats.saved import storage
from cuda_monitor.tables import Info, Rows, Tables, schema


def load(
    path: files.PathLike,
    *,
    kinds: Collection[str] | None = None,
    start: int | None = None,
    end: int | None = None,
) -> Tables:
    """The trace at `path`, or its tables `kinds`, or its rows from `start` to `end`."""
    _check_times(start, end)
    path = _one_trace(path)
    if identify(path) == "imported":
        wanted = _wanted(kinds, ())
        tables: Tables = registry.importer_for(path).read(path)
        if wanted is not None:
            tables = replace(tables, arrays=_only(tables.arrays, wanted))
    else:
        from cuda_monitor.formats.saved import reading

        with _open_storage(path) as stored:
            tables = reading.read(stored, _wanted(kinds, stored.folders()), start, end)
    if start is None and end is None:
        return tables
    from cuda_monitor.analysis.select import select

    return select(tables, start=start, end=end)


def read_info(path: files.PathLike) -> Info:
    """A trace's info, without its rows. Of a JSON file, only what its header says."""
    path = _one_trace(path)
    if identify(path) == "imported":
        importer = registry.importer_for(path)
        has_shortcut = hasattr(importer, "read_info")
        info: Info = importer.read_info(path) if has_shortcut else importer.read(path).info
        return info
    with _open_storage(path) as stored:
        return stored.manifest().info


def _one_trace(path: files.PathLike) -> Path:
    found = find_traces(path)
    if len(found) > 1:
        raise TraceFormatError(
            f"{path} holds {len(found)} traces. Load one of them, such as {found[0]}, or compare"
            " them with `cuda-monitor report`."
        )
    return found[0]


def _open_storage(path: Path) -> storage.TraceStorage:
    return storage.FolderStorage(path) if path.is_dir() else storage.ZipStorage(path)


def _check_times(start: int | None, end: int | None) -> None:
    for time in (start, end):
        if time is not None and not isinstance(time, numbers.Integral):
            raise UsageError(f"start and end are whole nanoseconds since the epoch, not {time!r}.")
    if start is not None and end is not None and end < start:
        raise UsageError(f"The time range ends ({end}) before it starts ({start}).")


def _wanted(kinds: Collection[str] | None, stored: Collection[str]) -> set[str] | None:
    """The tables that `kinds` names. A newer release may have stored some that this one lacks."""
    if kinds is None:
        return None
    wanted = set()
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        try:
            wanted.add(schema.canonical(kind).removeprefix(schema.INCOMPLETE))
        except UnknownNameError:
            if kind not in stored:
                raise
            wanted.add(kind)
    if not wanted:
        raise UsageError("kinds is empty. Name at least one, or leave it out to load them all.")
    return wanted


def _only(arrays: Mapping[str, Rows], wanted: set[str]) -> dict[str, Rows]:
    return {t: rows for t, rows in arrays.items() if t.removeprefix(schema.INCOMPLETE) in wanted}
