"""Writing a saved trace as a stream of batches."""

from __future__ import annotations

import errno
import os
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cuda_monitor._disk_room import read_chosen_reserve
from cuda_monitor._errors import UsageError
from cuda_monitor.formats import disk, files
from cuda_monitor.formats.libraries import pa
from cuda_monitor.formats.saved import manifest, parts, targets
from cuda_monitor.formats.saved.manifest import Manifest
from cuda_monitor.tables import Health, Info, Rows, Tables, concat, schema
from cuda_monitor.tables.container import identity, take

PART_BYTES = 128 << 20
"""A part is closed once it is this large."""
PART_BATCHES = 512
"""A stream's small parts are merged into one once there are this many."""

Renames = Sequence[tuple[Path, Path]]
"""Drafts, each with the path that it is to have."""


def rename_all(renames: Renames) -> None:
    """Put the drafts in place, one after another."""
    for draft, target in renames:
        draft.replace(target)


class TraceWriter:
    """Streams batches to a saved trace, which loads whenever the process dies.

    The constructor refuses a path that is taken, being written or unwritable. With `overwrite`,
    an old trace stays until the first `write` or `close`, so that `abandon` can leave it as it was.

    Of the batches' context, only the latest is kept: the earlier ones' rows are those of their
    neighbours. The origin tables grow instead, by the rows that no earlier batch had.
    """

    def __init__(
        self, path: files.PathLike, *, overwrite: bool = False, info: Info | None = None
    ) -> None:
        """`info` is what the trace says of itself until its first batch."""
        self._first_info = info or Info()
        self.path = files.as_path(path).absolute()
        self._pid = os.getpid()
        self._closed = False
        self._failure: str | None = None
        self._streams: dict[str, _TableStream] = {}
        self._rows: Counter[str] = Counter()
        self._totals: Tables | None = None
        self._context: set[str] = set()
        self._stored_origins = {table: set[object]() for table in schema.ORIGIN_TABLES}
        read_chosen_reserve()  # A mistake in it is reported before anything is recorded.
        self._claim = targets.claim_folder(self.path, overwrite)
        self._holds_old_trace = manifest.exists_in(self.path)
        try:
            with files.creating(self.path):
                if not self._holds_old_trace:
                    self._write_manifest(finished=False)
        except BaseException:
            self.abandon()
            raise

    def write(self, tables: Tables, publish: Callable[[Renames], None] = rename_all) -> None:
        """Add a batch, unless the disk is nearly full. `publish` puts all its files in place.

        After an `OSError`, the earlier batches still load, and the trace's health gives the cause.
        """
        if self._closed or self._failure:
            raise UsageError(f"The trace {self.path} is closed, so it takes no more batches.")
        if os.getpid() != self._pid:
            return
        batch = Tables(health=tables.health, info=tables.info)
        before, rows_before = self._totals, self._rows
        self._totals = concat([before, batch]) if before else batch
        try:
            self._claim.check()
            self._remove_old_trace()
            self._write_rows(tables, publish)
        except BaseException as error:
            if self._rows is rows_before:  # The batch is not in the trace, nor is its time.
                end = before.info.end if before else batch.info.start
                self._totals = replace(self._totals, info=replace(self._totals.info, end=end))
            self._failure = f"Writing stopped early: {_reason(error)}."
            self._abandon_merges()
            with suppress(OSError):
                self._write_manifest(finished=False)
            raise

    def mark(self, *, finished: bool) -> None:
        """Leave the trace as `close` would, though more may be written."""
        if not (self._closed or self._failure):
            self._finish(finished=finished)

    def close(self, *, finished: bool = True) -> None:
        """Merge the last small parts and mark the trace `finished`, unless a write had failed."""
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        try:
            if self._failure:
                with suppress(OSError):  # There may be room for the cause by now.
                    self._write_manifest(finished=False)
            else:
                self._finish(finished=finished)
        finally:
            self._abandon_merges()
            self._claim.release()

    def abandon(self) -> None:
        """Undo the constructor, for a recording that could not start. It never raises `OSError`.

        Once a batch has been written, this only closes the trace.
        """
        if self._totals is not None:
            with suppress(OSError):
                self.close()
        elif not self._closed and os.getpid() == self._pid:
            self._closed = True
            if not self._holds_old_trace:
                with suppress(OSError):
                    self._claim.check()
                    (self.path / manifest.NAME).unlink()
            self._claim.release()
            self._claim.remove_created_folders()

    def _finish(self, *, finished: bool) -> None:
        self._claim.check()
        self._remove_old_trace()
        self._write_manifest(finished=finished)
        with suppress(OSError):  # The small parts hold the same rows.
            for stream in self._streams.values():
                stream.merge()
        self._abandon_merges()

    def _remove_old_trace(self) -> None:
        if self._holds_old_trace:
            targets.remove_parts(self.path)
            self._holds_old_trace = False
            self._write_manifest(finished=False)

    def _write_rows(self, tables: Tables, publish: Callable[[Renames], None]) -> None:
        """Encode everything first, so that a batch for which there is no room is left out whole."""
        # The origins go first, so that a process that is killed leaves no call without its own.
        growing = {**self._new_origins(tables), **tables.arrays}
        added = [
            _SmallPart.of(table, piece, tables.strings)
            for table, rows in growing.items()
            if len(rows)
            for piece in parts.slices(rows, parts.FULL_ROWS)
        ]
        context = {
            table: _SmallPart.of(table, rows, tables.strings).content
            for table, rows in tables.context.items()
            if len(rows) and table not in schema.ORIGIN_TABLES
        }
        if added:
            # The rows are on the disk twice until their parts are merged.
            needed = 2 * sum(len(part.content) for part in added) + sum(map(len, context.values()))
            disk.require_room(self.path, needed)
        contents: dict[Path, pa.Buffer | bytes] = {}
        rows = self._rows.copy()
        for part in added:
            stream = self._streams.setdefault(part.table, _TableStream(self.path / part.table))
            contents[stream.next_path()] = part.content
            rows[part.table] += part.row_count
        for table, content in context.items():
            contents[self.path / (manifest.CONTEXT + table) / parts.name(0, 0)] = content
        contents[self.path / manifest.NAME] = self._manifest(rows, finished=False)
        _write_together(contents, publish)
        self._rows = rows
        for table in self._context - context.keys():
            shutil.rmtree(self.path / (manifest.CONTEXT + table))
        self._context = set(context)
        for part in added:
            self._streams[part.table].append(part)

    def _new_origins(self, tables: Tables) -> dict[str, Rows]:
        """The rows of the origin tables that are not stored yet. They then count as stored."""
        new = {}
        for table, stored in self._stored_origins.items():
            if (rows := tables.context.get(table)) is not None:
                keys = rows[list(identity(rows))].tolist()
                places = {key: place for place, key in enumerate(keys) if key not in stored}
                stored.update(places)
                new[table] = take(rows, np.array(list(places.values()), np.intp))
        return new

    def _manifest(self, rows: Counter[str], *, finished: bool) -> bytes:
        totals = self._totals or Tables(info=self._first_info)
        info = replace(totals.info, finished=finished and totals.info.finished)
        health = totals.health + Health(notes=(self._failure,) if self._failure else ())
        return Manifest(info, health, rows).encode()

    def _write_manifest(self, *, finished: bool) -> None:
        self._claim.check()
        data = self._manifest(self._rows, finished=finished)
        try:
            files.write_whole(self.path / manifest.NAME, data)
        except OSError as error:
            if error.errno not in files.NO_ROOM or not (self.path / manifest.NAME).exists():
                raise
            _write_in_place(self.path / manifest.NAME, data)

    def _abandon_merges(self) -> None:
        for stream in self._streams.values():
            stream.abandon()


class _SmallPart(NamedTuple):
    """Rows of one batch, ready to be written."""

    table: str
    row_count: int
    groups: list[pa.Table]
    """There are none if it is full, as those of a very large batch would not fit in memory."""
    content: pa.Buffer

    @classmethod
    def of(cls, table: str, rows: Rows, strings: Sequence[str]) -> _SmallPart:
        groups = list(parts.encode_groups(table, rows, strings))
        kept = groups if len(rows) < parts.FULL_ROWS else []
        return cls(table, len(rows), kept, parts.content(groups))


class _TableStream:
    """One table of a streamed trace.

    A Parquet file is unreadable until it is closed, so each batch is written twice: at once to a
    small part of its own, and to a growing part that replaces the small ones when it is full.
    Nothing is ever read back, so no write takes much longer than another.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._merged: parts.PartWriter | None = None
        self._first = self._next = self._named = 0

    def next_path(self) -> Path:
        """Where the next small part goes."""
        self._named += 1
        return self._folder / parts.name(self._named - 1, self._named - 1)

    def append(self, part: _SmallPart) -> None:
        """Add the rows of a small part, which is on the disk already, to the growing one."""
        if not part.groups:
            self.merge(sync=True)
            self._first = self._next = self._next + 1
            return
        stored = part.groups[0].schema
        if self._merged is not None and not self._merged.schema.equals(stored, check_metadata=True):
            self.merge(sync=True)
        self._next += 1
        if self._merged is None:
            self._merged = parts.PartWriter(self._folder, stored)
        for group in part.groups:
            self._merged.add(group)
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


def _write_together(
    contents: dict[Path, pa.Buffer | bytes], publish: Callable[[Renames], None]
) -> None:
    renames = [(files.temporary(path.parent), path) for path in contents]
    try:
        for draft, path in renames:
            path.parent.mkdir(exist_ok=True)
            draft.write_bytes(contents[path])
        publish(renames)
    except BaseException:
        for draft, _ in renames:
            draft.unlink(missing_ok=True)
        raise


def _write_in_place(path: Path, text: bytes) -> None:
    """Rewrite a file in the blocks that it has, which a disk with no room left still allows."""
    with path.open("r+b", buffering=0) as file:
        old_size = os.fstat(file.fileno()).st_size
        if len(text) > old_size:
            # Spaces leave the old text valid if there is room for only some of them.
            os.pwrite(file.fileno(), b" " * (len(text) - old_size), old_size)
            if os.fstat(file.fileno()).st_size < len(text):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        file.write(text.ljust(old_size))


def _reason(error: BaseException) -> str:
    text = error.strerror if isinstance(error, OSError) else None
    return (text or str(error) or type(error).__name__).removesuffix(".")
