"""Reading one piece of a saved trace, with the context that explains its rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cuda_monitor.analysis import _groups
from cuda_monitor.analysis.columns import Column, column, constant, has
from cuda_monitor.analysis.launch_order import needs_lead
from cuda_monitor.analysis.pieces import EVER, Piece
from cuda_monitor.formats.saved import storage
from cuda_monitor.formats.saved.reading import ColumnCache, GroupReader, fill
from cuda_monitor.formats.saved.survey import Bounds, Damage, RowGroup, StoredTable
from cuda_monitor.tables import Rows, Tables, schema
from cuda_monitor.tables.container import in_time_order, join, not_in

SPANS = ("ranges", "task_runs", "operators")
"""The tables whose rows explain the calls inside them."""
_KEYS = ("start", "end", "timestamp", "correlation_id")

_Choice: TypeAlias = Callable[[Mapping[str, Column]], NDArray[np.bool_]]
"""Picks rows by those of `_KEYS` that their table has."""
_Chosen: TypeAlias = tuple[Mapping[str, Column], range | Column]
"""A row group's columns, and the indices of some of its rows."""


@dataclass(frozen=True)
class PieceRequest:
    """All that another process, or another machine, needs to read a piece."""

    path: Path
    outline: Tables
    start: int
    end: int
    tables: list[StoredTable]
    """With the columns that are wanted, and the row groups that may be needed."""
    held: Mapping[str, bytes]
    """The content of parts that the trace's writer may have deleted since."""
    wanted_from: int = 0
    """The piece may lack the rows that began before this."""

    @property
    def groups(self) -> list[RowGroup]:
        return [group for table in self.tables for group in table.groups]

    def read(self, cache: ColumnCache) -> tuple[Piece, Damage]:
        """The piece, and what could not be read of it."""
        damage = Damage()
        with storage.open_storage(self.path) as trace:

            def read_from(start: int) -> Piece:
                reader = GroupReader(trace, damage, self.held, cache)
                return _PieceReader(replace(self, start=start), reader).read()

            piece = read_from(max(self.start, self.wanted_from))
            # The outline has leads only for the pieces' real starts.
            if piece.start > self.start and needs_lead(piece.tables):
                del piece
                piece = read_from(self.start)
        return piece, damage


def time_column(table: StoredTable) -> str | None:
    """The column by which a table's rows are given to pieces, if there is one."""
    is_incomplete = table.name.startswith(schema.INCOMPLETE)
    return None if is_incomplete else schema.time_column(table.dtype.names)


class _PieceReader:
    def __init__(self, request: PieceRequest, reader: GroupReader) -> None:
        self._request, self._reader = request, reader
        self._window = Bounds(request.start, request.end - 1)
        self._arrays: dict[str, Rows] = {}
        self._context = dict(request.outline.context)
        reader.strings.add_all(request.outline.strings)

    def read(self) -> Piece:
        """The work decides which calls of other pieces are needed, and those decide the scopes."""
        request, busy_until = self._request, 0
        for table in request.tables:
            if table.name in schema.GPU_TABLES and {"start", "end"} <= set(table.dtype.names or ()):
                earlier = self._read(table, lambda rows: rows["end"] > request.start, self._window)
                busy_until = max(busy_until, int(earlier["end"].max(initial=0)))
            elif table.name not in ("api_calls", *SPANS):
                self._read(table)
        self._read_explaining("api_calls", *self._launch_calls())
        for name in SPANS:
            self._read_explaining(name, *self._spans_around_calls())
        strings = self._reader.finish([*self._arrays.items(), *self._context.items()])
        tables = replace(
            request.outline, arrays=self._arrays, strings=strings, context=self._context
        )
        return Piece(tables, request.start, request.end, busy_until)

    def _launch_calls(self) -> tuple[_Choice, Callable[[RowGroup], bool]]:
        work = (self._arrays[table] for table in schema.GPU_TABLES if table in self._arrays)
        found = [rows["correlation_id"] for rows in work if has(rows, "correlation_id")]
        ids = np.concatenate([np.empty(0, np.uint64), *found]).astype(np.uint64, copy=False)
        ids.sort()
        lowest, highest = ids[[0, -1]] if len(ids) else (1, 0)

        def launches(calls: Mapping[str, Column]) -> Column:
            own = _key(calls, "correlation_id").astype(np.uint64, copy=False)
            is_near: Column = (own >= lowest) & (own <= highest)
            near = own[is_near]
            is_near[is_near] = (_groups.find(ids, near) >= 0) | (near == 0)
            return is_near

        return launches, lambda group: _holds_any(group.correlations, ids)

    def _spans_around_calls(self) -> tuple[_Choice, Callable[[RowGroup], bool]]:
        calls = self._context.get("api_calls", np.empty(0, schema.dtype("api_calls")))
        times = np.sort(np.append(column(calls, "start", np.int64), self._request.start))

        def surrounds(spans: Mapping[str, Column]) -> Column:
            start, end = _key(spans, "start"), _key(spans, "end")
            is_near: Column = (start <= times[-1]) & (end >= times[0])
            is_near[is_near] = _any_between(times, start[is_near], end[is_near])
            return is_near | self._is_own(start)

        return surrounds, lambda group: _holds_any(group.times, times)

    def _read_explaining(
        self, name: str, explains: _Choice, may_explain: Callable[[RowGroup], bool]
    ) -> None:
        """Read a table's own rows, and make context of the others that `explains` picks."""
        stored = sorted(
            (table for table in self._request.tables if table.name == name),
            key=lambda table: not table.is_context,
        )
        found = []
        for table in stored:
            groups = [g for g in table.groups if g.starts.meets(self._window) or may_explain(g)]
            found.append(self._read(table._replace(groups=groups), explains, Bounds()))
        if not stored:
            return
        context, own = join(name, found), self._arrays.get(name, found[0][:0])
        if stored[0].is_context and len(found[0]):
            context = not_in(context, own)
        elif not (len(context) or len(own)) and stored[-1].groups:
            # Without any row, the piece would seem to be of a recording that lacks this kind.
            first = min(stored[-1].groups, key=lambda group: group.starts.low or 0)
            context = self._reader.rows([first], stored[-1].dtype)[:1].copy()
        self._context[name] = in_time_order(context)

    def _read(
        self, table: StoredTable, also: _Choice | None = None, times: Bounds | None = None
    ) -> Rows:
        """Keep the piece's own rows. Return the others that `also` picks in groups of `times`.

        Of GPU work, only earlier rows are returned.
        """
        own: list[_Chosen] = []
        others: list[_Chosen] = []
        if (time := time_column(table)) is None:
            rows = self._reader.rows(table.groups, table.dtype)
            if not table.is_context:
                self._arrays[table.name] = rows
            return rows if table.is_context else rows[:0]
        names = table.dtype.names or ()
        keys, rest = [n for n in names if n in _KEYS], [n for n in names if n not in _KEYS]
        for group in table.groups:
            if not group.times.meets(times or self._window):
                continue
            if (found := self._reader.columns(group, table.dtype, keys)) is None:
                continue
            is_own = np.zeros(group.rows, bool) if table.is_context else self._is_own(found[time])
            mine = _positions(is_own)
            other = _others(found, is_own, mine, also) if also else np.empty(0, np.intp)
            if table.name in schema.GPU_TABLES:
                other = other[found[time][other] < self._request.start]
            if not (len(mine) or len(other)):
                continue
            if (more := self._reader.columns(group, table.dtype, rest)) is not None:
                own.append((found | more, mine))
                others.append((found | more, other))
        if not table.is_context:
            self._arrays[table.name] = in_time_order(_as_rows(table.dtype, own))
        return _as_rows(table.dtype, others)

    def _is_own(self, times: Column) -> Column:
        start = self._request.start or -EVER
        return (times >= start) & (times < self._request.end)


def _key(columns: Mapping[str, Column], name: str) -> Column:
    """One of the columns, or zeros if it was not recorded."""
    return columns[name] if name in columns else constant(0, len(next(iter(columns.values()))))


def _positions(mask: Column) -> range | Column:
    """Where the mask is set: as a range, which takes no memory, if that is one run."""
    count, first = np.count_nonzero(mask), int(mask.argmax()) if len(mask) else 0
    is_run = mask[first : first + count].all()
    return range(first, first + count) if is_run else np.flatnonzero(mask)


def _others(
    columns: Mapping[str, Column], is_own: Column, own: range | Column, choose: _Choice
) -> Column:
    """The indices of the rows that `choose` picks among those that are not the piece's own."""
    if not isinstance(own, range):
        return np.flatnonzero(choose(columns) & ~is_own)
    found = [
        np.flatnonzero(choose({name: values[side] for name, values in columns.items()}))
        + side.start
        for side in (slice(0, own.start), slice(own.stop, None))
    ]
    return np.concatenate(found)


def _as_rows(dtype: np.dtype[Any], chosen: list[_Chosen]) -> Rows:
    rows, filled = np.zeros(sum(len(indices) for _, indices in chosen), dtype), 0
    for columns, indices in chosen:
        picked = slice(indices.start, indices.stop) if isinstance(indices, range) else indices
        fill(rows[filled : filled + len(indices)], columns, picked)
        filled += len(indices)
    return rows


def _any_between(ordered: Column, low: Column, high: Column) -> Column:
    """For each low and high, whether any of the sorted values lies from the one to the other."""
    found: Column = np.searchsorted(ordered, low) < np.searchsorted(ordered, high, "right")
    return found


def _holds_any(bounds: Bounds, ordered: Column) -> bool:
    if bounds.low is None or bounds.high is None:
        return bool(len(ordered))
    low, high = np.array([[max(bounds.low, 0)], [max(bounds.high, 0)]]).astype(ordered.dtype)
    return bool(_any_between(ordered, low, high)[0])
