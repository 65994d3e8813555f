"""Reading saved traces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from cuda_monitor._errors import TraceFormatError, UnavailableError
from cuda_monitor._support import warn
from cuda_monitor.analysis.columns import Column
from cuda_monitor.analysis.units import size
from cuda_monitor.formats import headroom
from cuda_monitor.formats.libraries import pa, pq
from cuda_monitor.formats.saved import manifest, parts, storage
from cuda_monitor.formats.saved.survey import Bounds, Damage, RowGroup, StoredTable, Survey
from cuda_monitor.formats.tabular import arrow
from cuda_monitor.tables import Rows, Strings, StringsBuilder, Tables, schema
from cuda_monitor.tables.container import in_time_order

_READ_LAST = {"api_calls": 1, "ranges": 2, "task_runs": 2}
_ATTEMPTS = 3
_ALWAYS_FITS = 16 << 20
_BLOCK_ROWS = 4096
"""So many rows stay in a core's cache."""
CACHE_BYTES = 32 << 20

_StoredColumn: TypeAlias = tuple[parts.Field, pa.ChunkedArray]


def read(take_survey: Callable[[], Survey], start: int | None, end: int | None) -> Tables:
    """The surveyed tables. Row groups that the time range does not need are skipped."""
    for _ in range(_ATTEMPTS):
        survey = take_survey()
        _require_room(survey, Bounds(start, end))
        with storage.open_storage(survey.path) as trace:
            tables, damage = _read(trace, survey, Bounds(start, end)), survey.damage
        # What looks like damage in an unfinished trace can be its writer replacing parts.
        if tables.info.finished or not damage.problems:
            break
    if damage.problems:
        problems = " ".join(list(damage.problems)[:3])
        if damage.health.unknown and not any(len(rows) for rows in tables.arrays.values()):
            raise TraceFormatError(f"No rows of {survey.path} could be read. {problems}")
        warn(f"{survey.path} is not whole; see trace.health. {problems}")
    return tables


class ColumnCache:
    """Decoded columns of row groups that will be read again, up to `CACHE_BYTES` of them."""

    def __init__(self) -> None:
        self._columns: dict[tuple[RowGroup, str], _StoredColumn] = {}
        self._expected: frozenset[RowGroup] = frozenset()
        self._room = CACHE_BYTES

    def expect(self, groups: Iterable[RowGroup]) -> None:
        """From now on, only these groups are worth keeping."""
        self._expected = frozenset(groups)

    def drop_unexpected(self) -> None:
        for group, name in list(self._columns):
            if group not in self._expected:
                self._remove(group, name)

    def get(self, group: RowGroup, name: str) -> _StoredColumn | None:
        """A column that is not expected again is given up here."""
        if group not in self._expected and (group, name) in self._columns:
            return self._remove(group, name)
        return self._columns.get((group, name))

    def offer(self, group: RowGroup, name: str, column: _StoredColumn) -> None:
        if group in self._expected and (nbytes := column[1].get_total_buffer_size()) <= self._room:
            self._columns[group, name] = column
            self._room -= nbytes

    def _remove(self, group: RowGroup, name: str) -> _StoredColumn:
        column = self._columns.pop((group, name))
        self._room += column[1].get_total_buffer_size()
        return column


class GroupReader:
    """Decodes row groups. It skips what is damaged, and describes it in `damage`."""

    def __init__(
        self,
        trace: storage.TraceStorage,
        damage: Damage,
        held: Mapping[str, bytes] | None = None,
        cache: ColumnCache | None = None,
    ) -> None:
        self._cache = cache or ColumnCache()
        self._trace, self._damage, self._held = trace, damage, held or {}
        self._open: tuple[str, pq.ParquetFile, dict[str, parts.Field]] | None = None
        self._read_as_numbers: set[str] = set()
        self.strings = StringsBuilder()

    def rows(self, groups: Sequence[RowGroup], dtype: np.dtype[Any]) -> Rows:
        """The groups' rows as they are stored. Only the columns of `dtype` are read."""
        rows, filled = np.zeros(sum(group.rows for group in groups), dtype), 0
        for group in groups:
            if (columns := self.columns(group, dtype, dtype.names or ())) is not None:
                fill(rows[filled : filled + group.rows], columns, slice(None))
                filled += group.rows
        return rows[:filled]

    def columns(
        self, group: RowGroup, dtype: np.dtype[Any], names: Sequence[str]
    ) -> dict[str, Column] | None:
        """These columns of a group, with the types that they have in `dtype`. None if damaged."""
        if not names:
            return {}
        with self._damage.reading(group.part, group):
            stored = {name: own for name in names if (own := self._cache.get(group, name))}
            if missing := [name for name in names if name not in stored]:
                stored |= self._read(group, missing)
            self._read_as_numbers.update(
                name
                for name, (field, values) in stored.items()
                if field.labels is not None or not pa.types.is_dictionary(values.type)
            )
            found = {name: self._decode(*stored[name], dtype[name], group.rows) for name in names}
            for name, offset in group.offsets:
                if name in found:
                    found[name] = np.where(found[name], found[name] + offset, found[name])
            return found
        return None

    def finish(self, read: Iterable[tuple[str, Rows]]) -> Strings:
        """The strings of these tables. Ids that are out of range are set to 0.

        They come from a column that its writer did not know to be text, and stored as numbers.
        Native code does not check them.
        """
        strings = self.strings.build()
        for table, rows in read:
            doubtful = [name for name in rows.dtype.names or () if name in self._read_as_numbers]
            for name in schema.string_columns(table, doubtful):
                ids = np.ascontiguousarray(rows[name])
                if (stray := (ids < 0) | (ids >= len(strings))).any():
                    rows[name][stray] = 0
                    self._damage.note(f"The texts of {table}.{name} are missing.")
        return strings

    def _read(self, group: RowGroup, names: Sequence[str]) -> dict[str, _StoredColumn]:
        if self._open is None or self._open[0] != group.part:
            file = parts.open_part(self._held.get(group.part) or self._trace.get(group.part))
            self._open = group.part, file, parts.fields(file)
        _, file, fields = self._open
        wanted = [fields[name].column for name in names]
        table = file.read_row_group(group.number, wanted, use_threads=False)
        stored = {name: (fields[name], table[fields[name].column]) for name in names}
        for name, column in stored.items():
            self._cache.offer(group, name, column)
        return stored

    def _decode(
        self, field: parts.Field, stored: pa.ChunkedArray, dtype: np.dtype[Any], count: int
    ) -> Column:
        if len(stored) != count:
            raise ValueError(f"column {field.column} has {len(stored)} of {count} rows")
        chunks = [field.decode(chunk, self.strings) for chunk in stored.chunks if len(chunk)]
        values = chunks[0] if len(chunks) == 1 else np.concatenate(chunks or [np.empty(0, dtype)])
        return values.astype(dtype.base, copy=False).reshape(count, *dtype.shape)


def fill(rows: Rows, columns: Mapping[str, Column], chosen: slice | Column) -> None:
    """Write the chosen values of each column into the rows."""
    sources = {name: values[chosen] for name, values in columns.items()}
    # Each column is a pass over the rows, so they go a block at a time.
    for first in range(0, len(rows), _BLOCK_ROWS):
        block = rows[first : first + _BLOCK_ROWS]
        for name, values in sources.items():
            block[name] = values[first : first + _BLOCK_ROWS]


def _read(trace: storage.TraceStorage, survey: Survey, window: Bounds) -> Tables:
    reader = GroupReader(trace, survey.damage)
    if not survey.is_streamed:
        name = f"{manifest.STRINGS}/{parts.name(0, 0)}"
        with survey.damage.reading(name):
            texts = parts.open_part(trace.get(name)).read(use_threads=False)["text"]
            reader.strings.add_all(arrow.to_texts(texts))
    arrays: dict[str, Rows] = {}
    context: dict[str, Rows] = {}
    # Calls and scopes are read last. The GPU work in the window can have been launched before it,
    # so that work decides how early they are needed.
    for table in sorted(
        survey.tables, key=lambda t: not t.is_context and _READ_LAST.get(t.name, 0)
    ):
        if table.name == "api_calls" and not table.is_context:
            window = _back_to_launches(window, table.groups, arrays)
        rows = reader.rows(_needed(table, window), table.dtype)
        rows = rows if table.name.startswith(schema.INCOMPLETE) else in_time_order(rows)
        (context if table.is_context else arrays)[table.name] = rows
    strings = reader.finish([*arrays.items(), *context.items()])
    health = survey.manifest.health + survey.damage.health
    return Tables(
        arrays, strings, health, survey.manifest.info, survey.whole_context(context, arrays)
    )


def _needed(table: StoredTable, window: Bounds) -> list[RowGroup]:
    if table.is_context or table.name.startswith(schema.INCOMPLETE):
        return table.groups
    if table.name == "tensors":  # What is live in the window can have been allocated at any time.
        window = Bounds(None, window.high)
    # Read one group even if none is in the window. `select` needs some rows to notice that the
    # caller's times are on another clock, and to say so.
    return [group for group in table.groups if group.times.meets(window)] or table.groups[:1]


def _require_room(survey: Survey, window: Bounds) -> None:
    """Sorting a table, and selecting a time, each hold a copy beside the rows that were read."""
    groups = [(table, _needed(table, window)) for table in survey.tables]
    sizes = [sum(group.rows for group in own) * table.dtype.itemsize for table, own in groups]
    unsorted = [
        nbytes
        for nbytes, (_, own) in zip(sizes, groups, strict=True)
        if any((a.starts.high or 0) > (b.starts.low or 0) for a, b in pairwise(own))
    ]
    needed = sum(sizes) + (max(unsorted, default=0) if window == Bounds() else sum(sizes))
    if needed <= _ALWAYS_FITS or (free := headroom.own_bytes()) is None or needed <= free:
        return
    times = [group.starts for table, own in groups if not table.is_context for group in own]
    first = min((each.low for each in times if each.low), default=0)
    last = max((each.high for each in times if each.high), default=0)
    length = (last - first) * free // (8 * sum(sizes))
    length -= length % 10 ** max(len(str(length)) - 2, 0)
    raise UnavailableError(
        f"Loading {survey.path} takes {size(needed)} of memory, and {size(free)} is free. Read part"
        f" of it, as in load(path, start={first}, end={first} + {length:_}), or with"
        " kinds=['kernels']. The commands report, diff and export take a trace of any size."
    )


def _back_to_launches(window: Bounds, calls: list[RowGroup], arrays: dict[str, Rows]) -> Bounds:
    """The window, begun early enough to hold the calls that launched the GPU work read so far."""
    if (low := window.low) is None:
        return window
    for rows in (arrays[table] for table in schema.GPU_TABLES if table in arrays):
        if len(rows) and "correlation_id" in (rows.dtype.names or ()):
            ids = Bounds(int(rows["correlation_id"].min()), int(rows["correlation_id"].max()))
            low = min([low, *(g.times.low or 0 for g in calls if g.correlations.meets(ids))])
    return Bounds(low, window.high)
