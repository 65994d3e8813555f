"""`Tables`: the record arrays of one trace, with their strings, health and info."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cuda_monitor._errors import UsageError
from cuda_monitor.tables import schema
from cuda_monitor.tables.health import Health
from cuda_monitor.tables.info import Info
from cuda_monitor.tables.strings import Strings, StringsBuilder

Rows: TypeAlias = NDArray[Any]
"""A structured array: the rows of one table."""


@dataclass(frozen=True, eq=False, repr=False)
class Tables:
    """Plain structured arrays by table name.

    Every table is in time order and holds only rows with `0 < start <= end`. Rows without valid
    times are in `incomplete_<table>`. `build` establishes this; the constructor trusts its caller.
    """

    arrays: Mapping[str, Rows] = field(default_factory=dict)
    strings: Strings = field(default_factory=Strings)
    health: Health = field(default_factory=Health)
    info: Info = field(default_factory=Info)
    context: Mapping[str, Rows] = field(default_factory=dict)
    """`api_calls`, `ranges` and `task_runs` rows that belong to neighbouring batches.

    They tell which scope launched this batch's GPU work, and are never counted as its own.
    A scope that is still open is here with the batch's end as its end.
    """

    @classmethod
    def build(
        cls,
        arrays: Mapping[str, Rows],
        strings: Strings,
        health: Health | None = None,
        info: Info | None = None,
        *,
        tidy: Collection[str] = (),
    ) -> Tables:
        """Sort each table, and set aside and count its rows without valid times.

        The tables named in `tidy` are known to need neither.
        """
        result = dict(arrays)
        incomplete = 0
        for name, rows in arrays.items():
            if name in tidy or name.startswith(schema.INCOMPLETE):
                continue
            if {"start", "end"} <= set(rows.dtype.names or ()):
                start = np.ascontiguousarray(rows["start"])
                valid = (start > 0) & (rows["end"] >= start)
                if not valid.all():
                    result[schema.INCOMPLETE + name] = take(rows, np.flatnonzero(~valid))
                    incomplete += len(rows) - int(valid.sum())
                    rows = take(rows, np.flatnonzero(valid))
            result[name] = in_time_order(rows)
        health = (health or Health()) + Health(incomplete=incomplete)
        return cls(result, strings, health, info or Info())

    def __getitem__(self, table: str) -> Rows:
        """A table's rows: empty, with the usual dtype, when there are none."""
        if table not in self.arrays:
            table = schema.canonical(table)
        rows = self.arrays.get(table)
        return np.empty(0, schema.dtype(table)) if rows is None else rows

    def with_context(self, table: str) -> Rows:
        """A table's rows and its context rows together, in time order."""
        extra = self.context.get(table)
        if extra is None or not len(extra):
            return self[table]
        return in_time_order(join(table, [extra, self[table]]))

    def require(self, table: str, names: Collection[str], purpose: str) -> Rows:
        """A table's rows, or an error that names the columns that `purpose` lacks."""
        rows = self[table]
        missing = [name for name in names if name not in (rows.dtype.names or ())]
        if missing:
            raise UsageError(
                f"{purpose} needs the {table} columns {', '.join(missing)}, which this trace lacks."
                " Record with the 'default' preset, or add them to the selection."
            )
        return rows

    @property
    def nbytes(self) -> int:
        """About how much memory the rows and strings take."""
        tables = [*self.arrays.values(), *self.context.values()]
        return sum(rows.nbytes for rows in tables) + sum(64 + len(text) for text in self.strings)


def _opaque(rows: Rows) -> Rows:
    """Rows as blocks of bytes, which numpy copies many times faster than field by field."""
    return rows.view(np.dtype((np.void, rows.dtype.itemsize)))


def take(rows: Rows, index: NDArray[np.intp]) -> Rows:
    """A copy of the rows at these positions."""
    return _opaque(rows).take(index).view(rows.dtype)


def distinct(values: Rows) -> Rows:
    """The sorted distinct values. The first `numpy.unique` would import `numpy.ma`: 20 ms."""
    values = np.sort(values)
    return values.compress(np.append(True, values[1:] != values[:-1])[: len(values)])


def in_time_order(rows: Rows) -> Rows:
    """The rows, stably sorted by time. The same array if they are in order already."""
    column = schema.time_column(rows.dtype.names)
    if column is None:
        return rows
    times = np.ascontiguousarray(rows[column])
    if (times[1:] >= times[:-1]).all():
        return rows
    return take(rows, np.argsort(times, kind="stable"))


def join(table: str, parts: Sequence[Rows]) -> Rows:
    """A new array of all the parts' rows, with the columns that the non-empty ones share."""
    parts = [part for part in parts if len(part)] or parts[:1]
    dtype = parts[0].dtype
    if all(part.dtype == dtype for part in parts):
        return np.concatenate([_opaque(part) for part in parts]).view(dtype)
    shared = set.intersection(*(set(part.dtype.names or ()) for part in parts))
    rows = np.zeros(sum(map(len, parts)), schema.dtype(table, shared))
    for name in shared:
        rows[name] = np.concatenate([part[name] for part in parts])
    return rows


def with_columns(table: str, rows: Rows, names: Collection[str]) -> Rows:
    """The rows with only those of their columns that are among `names`."""
    present = set(rows.dtype.names or ())
    if present.issubset(names):
        return rows
    kept = np.zeros(len(rows), schema.dtype(table, present.intersection(names)))
    for name in kept.dtype.names or ():
        kept[name] = rows[name]
    return kept


def renumber(table: str, rows: Rows, ids: NDArray[np.uint32]) -> None:
    """Replace, in place, each string id `i` in `rows` by `ids[i]`."""
    if (ids != np.arange(len(ids))).any():
        for name in schema.string_columns(table, rows.dtype.names or ()):
            rows[name] = ids[rows[name]]


def concat(parts: Sequence[Tables]) -> Tables:
    """One trace from several batches of the same process."""
    if not parts:
        raise UsageError("There is nothing to concatenate: pass at least one trace.")
    strings = StringsBuilder()
    ids = [strings.add_all(part.strings) for part in parts]

    def merged(groups: list[Mapping[str, Rows]]) -> dict[str, Rows]:
        result = {}
        for table in dict.fromkeys(name for group in groups for name in group):
            found = [(g[table], i) for g, i in zip(groups, ids, strict=True) if table in g]
            rows = join(table, [piece for piece, _ in found])
            offset = 0
            for piece, mapping in found:
                renumber(table, rows[offset : offset + len(piece)], mapping)
                offset += len(piece)
            result[table] = in_time_order(rows)
        return result

    arrays = merged([part.arrays for part in parts])
    context = merged([part.context for part in parts])
    context = {name: not_in(rows, arrays.get(name)) for name, rows in context.items()}
    health = sum((part.health for part in parts), Health())
    return Tables(arrays, strings.build(), health, _merged_info(parts), context)


def not_in(context: Rows, own: Rows | None) -> Rows:
    """The latest version of each context row that is not among the trace's own rows."""
    own_keys = _identities(context[:0] if own is None else own)
    keys = np.concatenate([_identities(context), own_keys])
    order = np.argsort(keys, kind="stable")
    latest = order[np.append(keys[order][1:] != keys[order][:-1], True)[: len(keys)]]
    return take(context, np.sort(latest[latest < len(context)]))


def _identities(rows: Rows) -> NDArray[np.uint64]:
    """What tells a call, a range or a task's run from the others of its table."""
    names = rows.dtype.names or ()
    if "range_id" in names:
        spread: Rows = rows["range_id"] * np.uint64(0x9E3779B97F4A7C15)
        return spread + rows["start"].astype(np.uint64)
    key = next((name for name in ("id", "correlation_id", "start") if name in names), None)
    return np.zeros(0, np.uint64) if key is None else rows[key].astype(np.uint64)


def _merged_info(parts: Sequence[Tables]) -> Info:
    infos = [part.info for part in parts]
    return replace(
        infos[-1],
        devices=tuple({device.id: device for info in infos for device in info.devices}.values()),
        start=min((info.start for info in infos if info.start is not None), default=None),
        end=max((info.end for info in infos if info.end is not None), default=None),
        finished=all(info.finished for info in infos),
        thread_names={tid: name for info in infos for tid, name in info.thread_names.items()},
        worker_threads=frozenset().union(*(info.worker_threads for info in infos)),
    )
