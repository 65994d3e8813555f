"""What a saved trace holds, from its parts' own footers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cuda_monitor.formats.libraries import pa, pq
from cuda_monitor.formats.saved import manifest, parts, storage
from cuda_monitor.formats.saved.manifest import Manifest
from cuda_monitor.tables import Health, Rows, schema
from cuda_monitor.tables.container import in_time_order, join, not_in

_DAMAGE = (
    *storage.ZIP_ERRORS,
    pa.ArrowException,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
)
_TABLE_NAME = re.compile(r"\w+", re.ASCII)
_MAX_GROUP_ROWS = 1 << 24


class Bounds(NamedTuple):
    """The least and greatest of some values, each None if it is not known."""

    low: int | None = None
    high: int | None = None

    def meets(self, other: Bounds) -> bool:
        pairs = ((self.low, other.high), (other.low, self.high))
        return all(low is None or high is None or low <= high for low, high in pairs)


class RowGroup(NamedTuple):
    """What a part's footer says about one row group."""

    part: str
    number: int
    rows: int
    starts: Bounds
    times: Bounds
    """From the first start to the last end."""
    correlations: Bounds
    ids: Bounds
    offsets: tuple[tuple[str, int], ...] = ()
    """Columns of ids, each with what is added to all but 0 as it is read. The bounds include it."""


class StoredTable(NamedTuple):
    """One folder of a trace."""

    name: str
    is_context: bool
    dtype: np.dtype[Any]
    groups: list[RowGroup]


@dataclass
class Damage:
    """What could not be read. What is met twice counts once."""

    problems: dict[str, None] = field(default_factory=dict)
    lost_rows: dict[object, int] = field(default_factory=dict)

    @property
    def health(self) -> Health:
        return Health(unknown=sum(self.lost_rows.values()), notes=tuple(self.problems))

    def note(self, problem: str) -> None:
        self.problems[problem] = None

    def update(self, other: Damage) -> None:
        self.problems |= other.problems
        self.lost_rows |= other.lost_rows

    @contextmanager
    def reading(self, name: str, group: RowGroup | None = None) -> Iterator[None]:
        """Leave the block if the file of this name turns out to be damaged."""
        try:
            yield
        except MemoryError:  # pyarrow's is one of its own exceptions too.
            raise
        except _DAMAGE as error:
            reason = repr(str(error).strip().partition("\n")[0][:120] or type(error).__name__)
            self.note(f"{name} is damaged: {reason}.")
            if group is not None:
                self.lost_rows[group] = group.rows


@dataclass
class Survey:
    """The manifest's row counts only tell whether parts are missing. Sizes are the footers'."""

    path: Path
    """The parts are named from here."""
    manifest: Manifest
    tables: list[StoredTable]
    damage: Damage
    is_streamed: bool
    joint_context: Mapping[str, Rows] = field(default_factory=dict)
    """What the joining of several traces adds to their context. It is empty only for one trace."""

    @classmethod
    def of(
        cls, trace: storage.TraceStorage, is_wanted: Callable[[str], bool] = lambda table: True
    ) -> Survey:
        stated, present = trace.manifest(), trace.folders()
        survey = cls(trace.path, stated, [], Damage(), manifest.STRINGS not in present)
        for folder in dict.fromkeys([*stated.rows, *sorted(present)]):
            table = folder.removeprefix(manifest.CONTEXT)
            is_origins = table in schema.ORIGIN_TABLES
            is_table = not table.startswith("_") and _TABLE_NAME.fullmatch(table)
            if is_table and (is_origins or is_wanted(table.removeprefix(schema.INCOMPLETE))):
                layouts, groups = survey._footers(trace, folder)
                if layouts:
                    is_context = is_origins or folder != table
                    survey.tables.append(
                        StoredTable(table, is_context, _dtype(table, layouts), groups)
                    )
        return survey

    @property
    def nbytes(self) -> int:
        """How much memory all the rows would take."""
        return sum(
            group.rows * table.dtype.itemsize for table in self.tables for group in table.groups
        )

    def whole_context(self, stored: dict[str, Rows], own: Mapping[str, Rows]) -> dict[str, Rows]:
        """The context that goes with these rows of the trace's own, from that which is stored."""
        context = dict(stored)
        for name, rows in self.joint_context.items():
            context[name] = in_time_order(join(name, [context.get(name, rows[:0]), rows]))
        # A streamed trace stores its last batch's context. Rows of it that an earlier batch wrote
        # to their own table must not count twice.
        if self.is_streamed:
            return {name: not_in(rows, own.get(name)) for name, rows in context.items()}
        return context

    def _footers(
        self, trace: storage.TraceStorage, folder: str
    ) -> tuple[list[dict[str, parts.Field]], list[RowGroup]]:
        damage, layouts, groups = self.damage, [], []
        known_problems, batch = len(damage.problems), 0
        for file_name in parts.current(trace.files(folder)):
            first, last = parts.batches(file_name) or (0, 0)
            if first > batch:
                damage.note(f"{folder}/{parts.name(batch, first - 1)} is missing.")
            batch, name = last + 1, f"{folder}/{file_name}"
            with damage.reading(name):
                file = parts.open_part(trace.get(name))
                own = [_group(name, file.metadata, n) for n in range(file.num_row_groups)]
                layouts.append(parts.fields(file))
                groups += own
        if (missing := self.manifest.rows.get(folder, 0) - sum(g.rows for g in groups)) > 0:
            damage.lost_rows[folder] = missing
            if len(damage.problems) == known_problems:
                damage.note(f"The last {missing:,} rows of {folder} are missing.")
        return layouts, groups


def _group(part: str, footer: pq.FileMetaData, number: int) -> RowGroup:
    group = footer.row_group(number)
    spans = {}
    for column in map(group.column, range(group.num_columns)):
        if column.is_stats_set and column.statistics.has_min_max:
            spans[column.path_in_schema] = Bounds(column.statistics.min, column.statistics.max)
    starts = spans.get("start") or spans.get("timestamp", Bounds())
    times = Bounds(starts.low, spans.get("end", starts).high) if "start" in spans else starts
    if not 0 <= group.num_rows <= _MAX_GROUP_ROWS:
        raise ValueError(f"a row group claims {group.num_rows} rows")
    correlations, ids = (spans.get(name, Bounds()) for name in ("correlation_id", "id"))
    return RowGroup(part, number, group.num_rows, starts, times, correlations, ids)


def _dtype(table: str, layouts: list[dict[str, parts.Field]]) -> np.dtype[Any]:
    """The fields that all the parts have: as the schema lays them out, if it knows them all."""
    fields = {
        name: field.dtype
        for name, field in layouts[0].items()
        if all(name in layout for layout in layouts)
    }
    known = schema.columns(table)
    if all(name in known and known[name].format == dtype for name, dtype in fields.items()):
        return schema.dtype(table, fields)
    return np.dtype(list(fields.items()), align=True)
