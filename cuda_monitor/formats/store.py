"""Writing saved traces: at once with `save_folder` and `save_zip`, or as a stream."""

from __future__ import annotations

import os
import shutil
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cuda_monitor._errors import TraceFormatError, UsageError
from cuda_monitor.formats import arrow, files, manifest, parts, sources
from cuda_monitor.formats.libraries import pa
from cuda_monitor.formats.manifest import Manifest
from cuda_monitor.tables import Health, Info, Rows, Tables, concat

PART_BYTES = 128 << 20
"""A part is closed once it is this large."""
PART_BATCHES = 512
"""A stream's small parts are merged into one once there are this many."""


class TraceWriter:
    """Streams batches to a saved trace, which loads whenever the process dies.

    The constructor refuses a path that is taken or unwritable. With `lazy`, nothing is put on
    disk until a batch has rows. Of the batches' context, only the latest is kept: the earlier
    ones' rows are those of their neighbours.
    """

    def __init__(
        self, path: files.PathLike, *, overwrite: bool = False, lazy: bool = False
    ) -> None:
        self.path = files.as_path(path).absolute()
        self.created = False
        """Whether the trace is on disk."""
        self._pid = os.getpid()
        self._closed = False
        self._failure: str | None = None
        self._streams: dict[str, _TableStream] = {}
        self._rows: Counter[str] = Counter()
        self._totals: Tables | None = None
        self._context: set[str] = set()
        _check_target(self.path, overwrite)
        with files.creating(self.path):
            if overwrite and lazy:
                remove_trace(self.path)
            elif overwrite and manifest.is_ours(self.path):
                _remove_files(self.path)
            if not lazy:
                self._create()

    def write(self, tables: Tables) -> None:
        """Add a batch. After an `OSError`, the earlier batches still load."""
        if self._closed or self._failure:
            raise UsageError(f"The trace {self.path} is closed, so it takes no more batches.")
        if os.getpid() != self._pid:
            return
        batch = Tables(health=tables.health, info=tables.info)
        self._totals = concat([self._totals, batch]) if self._totals else batch
        filled = {table: rows for table, rows in tables.arrays.items() if len(rows)}
        if not (filled or self.created):
            return
        try:
            if not self.created:
                self._create()
            for table, rows in filled.items():
                if table not in self._streams:
                    self._streams[table] = _TableStream(self.path / table)
                self._streams[table].append(table, rows, tables.strings)
                self._rows[table] += len(rows)
            self._replace_context(tables)
            self._write_manifest(finished=False)
        except BaseException as error:
            self._failure = f"Writing stopped early: {_reason(error)}."
            self._abandon_merges()
            raise

    def close(self) -> None:
        """Merge the last small parts and mark the trace finished, unless a write had failed."""
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        if self._failure:
            with suppress(OSError):
                self._write_manifest(finished=False)
        elif self.created:
            try:
                self._write_manifest(finished=True)
                for stream in self._streams.values():
                    stream.merge()
            finally:
                self._abandon_merges()

    def discard(self) -> None:
        """Close the writer and delete what it wrote."""
        self._closed = True
        if self.created and os.getpid() == self._pid:
            self._abandon_merges()
            remove_trace(self.path)
            self.created = False

    def _create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            # Of several processes that were given the same path, only one gets past this.
            with (self.path / manifest.NAME).open("xb") as file:
                file.write(Manifest(Info(finished=False)).encode())
        except FileExistsError:
            raise files.already_exists(self.path) from None
        self.created = True

    def _replace_context(self, tables: Tables) -> None:
        filled = {table for table, rows in tables.context.items() if len(rows)}
        for table in filled:
            folder = self.path / (manifest.CONTEXT + table)
            _write_part(folder, 0, _encoded(table, tables.context[table], tables.strings))
        for table in self._context - filled:
            shutil.rmtree(self.path / (manifest.CONTEXT + table))
        self._context = filled

    def _write_manifest(self, *, finished: bool) -> None:
        if not self.created:
            return
        totals = self._totals or Tables()
        info = replace(totals.info, finished=finished and totals.info.finished)
        health = totals.health + Health(notes=(self._failure,) if self._failure else ())
        draft = files.temporary(self.path)
        try:
            draft.write_bytes(Manifest(info, health, self._rows).encode())
            draft.replace(self.path / manifest.NAME)
        finally:
            draft.unlink(missing_ok=True)

    def _abandon_merges(self) -> None:
        for stream in self._streams.values():
            stream.abandon()


class _TableStream:
    """One table of a streamed trace.

    A Parquet file is unreadable until it is closed, so each batch is written twice: at once to a
    small part of its own, and to a growing part that replaces the small ones when it is full.
    Nothing is ever read back, so no write takes much longer than another.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._merged: parts.PartWriter | None = None
        self._first = self._next = 0

    def append(self, table: str, rows: Rows, strings: Sequence[str]) -> None:
        for group in _slices(rows, 8 * parts.GROUP_ROWS):
            encoded = list(_encoded(table, group, strings))
            stored = encoded[0].schema
            if self._merged is not None and not self._merged.schema.equals(stored, True):
                self.merge(sync=True)
            _write_part(self._folder, self._next, iter(encoded))
            self._next += 1
            if self._merged is None:
                self._merged = parts.PartWriter(self._folder, stored)
            for piece in encoded:
                self._merged.add(piece)
            if self._next - self._first >= PART_BATCHES or self._merged.size >= PART_BYTES:
                self.merge(sync=True)

    def merge(self, *, sync: bool = False) -> None:
        if self._merged is not None and self._next - self._first > 1:
            self._merged.finish(parts.name(self._first, self._next - 1), sync=sync)
            for number in range(self._first, self._next):
                (self._folder / parts.name(number, number)).unlink(missing_ok=True)
        self.abandon()

    def abandon(self) -> None:
        if self._merged is not None:
            self._merged.abandon()
        self._merged, self._first = None, self._next


def save_folder(tables: Tables, path: Path, overwrite: bool) -> None:
    """Save a whole trace. An old one is deleted only once the new one is written."""
    _check_target(path, overwrite)
    existed = path.exists()
    draft = files.temporary(path if existed else path.parent)
    with files.creating(path):
        draft.mkdir(parents=True)
    try:
        _write_trace(tables, draft)
        if not existed:
            draft.rename(path)
            return
        _remove_files(path)
        for file in sorted(draft.glob("*/*")):
            (path / file.parent.name).mkdir(exist_ok=True)
            file.replace(path / file.relative_to(draft))
        (draft / manifest.NAME).replace(path / manifest.NAME)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def save_zip(tables: Tables, path: Path, overwrite: bool) -> None:
    """Save a whole trace as one zip file."""
    if overwrite and path.is_file() and path.stat().st_size:
        try:
            with sources.ZipSource(path) as old:
                old.manifest()
        except TraceFormatError:
            raise _not_a_trace(path) from None
    with (
        files.new_file(path, overwrite) as draft,
        tempfile.TemporaryDirectory(prefix=files.TEMPORARY, dir=draft.parent) as scratch,
        zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive,
    ):
        folder = Path(scratch)
        _write_trace(tables, folder)
        for file in [folder / manifest.NAME, *sorted(folder.glob("*/*"))]:
            archive.write(file, file.relative_to(folder))
            file.unlink()


def remove_trace(folder: Path) -> None:
    """Delete the trace in `folder`, if there is one. Files that are not its own stay."""
    if manifest.is_ours(folder):
        _remove_files(folder)
        with suppress(OSError):
            folder.rmdir()


def _remove_files(folder: Path) -> None:
    for table in folder.iterdir():
        if table.name.startswith(files.TEMPORARY) and table.is_file():
            table.unlink()
        elif table.is_dir() and not table.is_symlink():
            names = os.listdir(table)
            own = [
                name for name in names if parts.batches(name) or name.startswith(files.TEMPORARY)
            ]
            for name in own:
                (table / name).unlink()
            if own and len(own) == len(names):
                table.rmdir()
    (folder / manifest.NAME).unlink(missing_ok=True)


def _check_target(path: Path, overwrite: bool) -> None:
    """Refuse a path that holds a trace or anything else, or that cannot be written."""
    with files.creating(path):
        if manifest.is_ours(path):
            if not overwrite:
                raise files.already_exists(path)
        elif os.path.lexists(path) and not (path.is_dir() and _is_vacant(path)):
            raise _not_a_trace(path)
        probe = files.temporary(next(p for p in (path, *path.parents) if p.exists()))
        probe.mkdir()
        probe.rmdir()


def _is_vacant(folder: Path) -> bool:
    return all(name.startswith(files.TEMPORARY) for name in os.listdir(folder))


def _not_a_trace(path: Path) -> files.ExistsError:
    return files.ExistsError(
        f"{path} already exists and is not a saved trace, so it is never overwritten."
        " Choose a new path."
    )


def _write_trace(tables: Tables, folder: Path) -> None:
    counts = {}
    for prefix, group in (("", tables.arrays), (manifest.CONTEXT, tables.context)):
        for table, rows in group.items():
            counts[prefix + table] = len(rows)
            for number, piece in enumerate(_slices(rows, 64 * parts.GROUP_ROWS)):
                _write_part(
                    folder / (prefix + table), number, _encoded(table, piece, tables.strings)
                )
    column = pa.field("text", pa.string(), nullable=False)
    texts = pa.Table.from_arrays([arrow.text_array(tables.strings)], schema=pa.schema([column]))
    _write_part(folder / manifest.STRINGS, 0, iter([texts]))
    (folder / manifest.NAME).write_bytes(Manifest(tables.info, tables.health, counts).encode())


def _write_part(folder: Path, number: int, pieces: Iterator[pa.Table]) -> None:
    first = next(pieces)
    part = parts.PartWriter(folder, first.schema)
    try:
        part.add(first)
        for piece in pieces:
            part.add(piece)
        part.finish(parts.name(number, number))
    finally:
        part.abandon()


def _encoded(table: str, rows: Rows, strings: Sequence[str]) -> Iterator[pa.Table]:
    return (parts.encode(table, group, strings) for group in _slices(rows, parts.GROUP_ROWS))


def _slices(rows: Rows, size: int) -> list[Rows]:
    """The rows in runs of `size`. No rows make one empty run."""
    return [rows[first : first + size] for first in range(0, max(len(rows), 1), size)]


def _reason(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return str(error) or type(error).__name__
