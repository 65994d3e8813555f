"""The traces that `run` saved of one process, surveyed as if they were a single one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from cuda_monitor.analysis import _groups, cycles
from cuda_monitor.analysis.columns import Column
from cuda_monitor.formats.saved.manifest import Manifest
from cuda_monitor.formats.saved.reading import GroupReader
from cuda_monitor.formats.saved.storage import FolderStorage
from cuda_monitor.formats.saved.survey import Bounds, Damage, RowGroup, StoredTable, Survey
from cuda_monitor.tables import Rows, Tables, allocations, concat, schema
from cuda_monitor.tables.container import in_time_order, join

_MOST_IDS = 1 << 22
"""So many of one trace's ids are in memory while they are looked for in another."""
_RANGE_OFFSET = 1 << 48
"""NVTX's ranges count from 2 ** 62, so raising ids above the highest would soon overflow."""


def joined_survey(traces: Sequence[Path], is_wanted: Callable[[str], bool]) -> Survey:
    """The traces lie side by side, so a part is named from the folder that holds them all.

    Ids that a later trace counts anew are raised as they are read, as `join_cycles` would. All the
    tables decide that, so the ids do not depend on which are wanted.
    """
    surveys = [_from_parent(Survey.of(FolderStorage(trace))) for trace in traces]
    surveys.sort(key=lambda survey: survey.manifest.info.start or 0)
    whole = concat([Tables(health=s.manifest.health, info=s.manifest.info) for s in surveys])
    storage, damage = FolderStorage(traces[0].parent), Damage()
    for survey in surveys:
        damage.update(survey.damage)
    reader = GroupReader(storage, damage)
    for space in cycles.DEFINITIONS:
        surveys = list(_with_ids_apart(surveys, space, reader))
    gaps = cycles.gaps([survey.manifest.info for survey in surveys])
    context = {schema.UNRECORDED: gaps}
    if is_wanted("tensors") and (releases := list(_releases(surveys, gaps, reader))):
        context["tensors"] = join("tensors", releases)
    manifest = Manifest(whole.info, whole.health, {})
    tables = [
        table
        for table in _joined_tables(surveys)
        if table.name in schema.ORIGIN_TABLES
        or is_wanted(table.name.removeprefix(schema.INCOMPLETE))
    ]
    return Survey(storage.path, manifest, tables, damage, True, context)


def _from_parent(survey: Survey) -> Survey:
    """The survey with its files named from the folder above the trace."""
    prefix = f"{survey.path.name}/"
    tables = [
        table._replace(groups=[group._replace(part=prefix + group.part) for group in table.groups])
        for table in survey.tables
    ]
    damage = Damage(
        {f"{survey.path.name}: {problem}": None for problem in survey.damage.problems},
        {(prefix, place): count for place, count in survey.damage.lost_rows.items()},
    )
    return replace(survey, tables=tables, damage=damage)


def _joined_tables(surveys: list[Survey]) -> list[StoredTable]:
    """Each has the columns that are in all the traces that have rows of it."""
    found: defaultdict[tuple[str, bool], list[StoredTable]] = defaultdict(list)
    for table in (table for survey in surveys for table in survey.tables):
        found[table.name, table.is_context].append(table)
    joined = []
    for (name, is_context), tables in found.items():
        groups = [[group for group in table.groups if group.rows] for table in tables]
        samples = [np.zeros(len(own[:1]), t.dtype) for t, own in zip(tables, groups, strict=True)]
        dtype = join(name, samples).dtype
        joined.append(StoredTable(name, is_context, dtype, [g for own in groups for g in own]))
    return joined


def _with_ids_apart(surveys: list[Survey], space: str, reader: GroupReader) -> Iterator[Survey]:
    """Traces go on from one another, and share their ids, until one defines an id again."""
    name, column = cycles.DEFINITIONS[space]
    names: Sequence[str] = [name]
    if name == "api_calls" and not any(_defining(each, names, column) for each in surveys):
        names = schema.GPU_TABLES
    run: list[RowGroup] = []
    offset = highest = 0
    for survey in surveys:
        own = _defining(survey, names, column)
        if _share_an_id(run, own, column, reader):
            run, offset = [], offset + _RANGE_OFFSET if space == "range" else highest
        run += own
        if offset:
            survey = replace(survey, tables=[_raised(t, space, offset) for t in survey.tables])
        highs = (
            _bounds(group, column).high or 0
            for table in survey.tables
            if column in cycles.id_columns(space, table.name, table.dtype)
            for group in table.groups
        )
        highest = max(highest, *highs, 0)
        yield survey


def _defining(survey: Survey, names: Sequence[str], column: str) -> list[RowGroup]:
    """The groups of these tables that are not context, or of an origin table, which all are."""
    return [
        group
        for table in survey.tables
        if table.name in names
        and table.is_context == (table.name in schema.ORIGIN_TABLES)
        and column in (table.dtype.names or ())
        for group in table.groups
        if group.rows
    ]


def _bounds(group: RowGroup, column: str) -> Bounds:
    return group.ids if column == "id" else group.correlations


def _share_an_id(
    some: list[RowGroup], others: list[RowGroup], column: str, reader: GroupReader
) -> bool:
    """Only groups whose bounds meet are read, and few of them at a time."""
    fewer, more = sorted([some, others], key=lambda groups: sum(group.rows for group in groups))
    dtype = np.dtype([(column, np.uint64)])

    def meeting(groups: list[RowGroup], beside: list[RowGroup]) -> list[RowGroup]:
        lows, highs = zip(*(_bounds(group, column) for group in beside), strict=True)
        hull = Bounds() if None in lows else Bounds(min(lows), max(highs))
        return [group for group in groups if _bounds(group, column).meets(hull)]

    def ids_of(groups: list[RowGroup]) -> Column:
        ids = reader.rows([group._replace(offsets=()) for group in groups], dtype)[column]
        found: Column = np.sort(ids[ids != 0])
        return found

    for chunk in _chunks(meeting(fewer, more) if fewer else []):
        ids = ids_of(chunk)
        if any((_groups.find(ids, ids_of([group])) >= 0).any() for group in meeting(more, chunk)):
            return True
    return False


def _chunks(groups: list[RowGroup]) -> Iterator[list[RowGroup]]:
    chunk, rows = [], 0
    for group in groups:
        chunk.append(group)
        rows += group.rows
        if rows >= _MOST_IDS or group is groups[-1]:
            yield chunk
            chunk, rows = [], 0


def _raised(table: StoredTable, space: str, offset: int) -> StoredTable:
    columns = cycles.id_columns(space, table.name, table.dtype)

    def moved(bounds: Bounds, column: str) -> Bounds:
        return Bounds(*(end and end + offset for end in bounds)) if column in columns else bounds

    groups = [
        group._replace(
            offsets=(*group.offsets, *((column, offset) for column in columns)),
            correlations=moved(group.correlations, "correlation_id"),
            ids=moved(group.ids, "id"),
        )
        for group in table.groups
    ]
    return table._replace(groups=groups)


def _releases(surveys: list[Survey], gaps: Rows, reader: GroupReader) -> Iterator[Rows]:
    """Those of the tensors that went in the time between two traces, as at an `exec`."""

    def context(survey: Survey) -> Rows:
        tables = (t for t in survey.tables if t.name == "tensors" and t.is_context)
        found = [reader.rows(table.groups, table.dtype) for table in tables]
        return join("tensors", [np.empty(0, schema.dtype("tensors")), *found])

    recorded = [
        (survey, table)
        for survey in surveys
        for table in survey.tables
        if table.name == "tensors" and not table.is_context and any(g.rows for g in table.groups)
    ]
    for (earlier, table), (later, _) in pairwise(recorded):
        ended, resumed = earlier.manifest.info.end or 0, later.manifest.info.start or 0
        if ((gaps["start"] >= ended) & (gaps["end"] <= resumed)).any():
            live = context(earlier)
            for group in table.groups:
                events = join("tensors", [live, reader.rows([group], table.dtype)])
                live = allocations.live_after(in_time_order(events))
            yield allocations.releases_between(
                Tables({"tensors": live}, info=earlier.manifest.info),
                Tables(info=later.manifest.info, context={"tensors": context(later)}),
            )
