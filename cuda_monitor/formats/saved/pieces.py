"""A saved trace as pieces, which are read where they are asked a question."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.columns import Column
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.pieces import EVER, Answer, Needs, Piece, Pieces
from cuda_monitor.analysis.pieces.seams import shared_context
from cuda_monitor.formats.saved import parts, storage
from cuda_monitor.formats.saved.piece_reading import SPANS, PieceRequest, time_column
from cuda_monitor.formats.saved.piece_runs import answers_in_turn, answers_of_workers
from cuda_monitor.formats.saved.reading import GroupReader
from cuda_monitor.formats.saved.survey import Bounds, RowGroup, StoredTable, Survey
from cuda_monitor.tables import Tables, schema
from cuda_monitor.tables.container import in_time_order

PIECE_BYTES = 20 << 20
"""About how much memory the rows of a piece take. Answering for them takes several times that."""
_POINTS = 16
"""The rows of a group are taken to be spread evenly over this many of its times."""
_MOST_HELD_BYTES = 256 << 20


class Crew(NamedTuple):
    """Who reads the pieces."""

    executor: Executor | None = None
    """Without one, the caller's own thread does."""
    size: int = 1
    progress: Callable[[int, int], object] = lambda done, total: None
    """Is told how many pieces of a pass are done, and their total."""


class SavedPieces(Pieces):
    """The trace as it was when it was surveyed, also if it is still being written."""

    def __init__(self, survey: Survey, cuts: Sequence[int] | None = None) -> None:
        self.path, self.survey, self.crew = survey.path.absolute(), survey, Crew()
        explaining = ("api_calls", *SPANS)
        self._tables = [t for t in survey.tables if not t.is_context or t.name in explaining]
        self._spans = [_spans(table.groups) for table in self._tables]
        self.cuts = _cuts(self._tables) if cuts is None else cuts

        with storage.open_storage(self.path) as trace:
            self.held = {} if survey.manifest.info.finished else _unmerged_parts(trace, survey)
            reader = GroupReader(trace, survey.damage, self.held)
            context = {
                table.name: in_time_order(reader.rows(table.groups, table.dtype))
                for table in survey.tables
                if table.is_context and table.name not in explaining
            }
        self._outline = Tables(
            {
                table.name: np.empty(0, table.dtype)
                for table in self._tables
                if not table.is_context
            },
            reader.finish(context.items()),
            survey.manifest.health,
            survey.manifest.info,
            survey.whole_context(context, {}),
        )

    @property
    def outline(self) -> Tables:
        """Its health has the damage that reading has met so far."""
        return replace(self._outline, health=self._outline.health + self.survey.damage.health)

    def map(
        self,
        ask: Callable[[Piece], Answer],
        needs: Needs | None = None,
        during: Intervals | None = None,
    ) -> Iterator[Answer]:
        times = [0, *self.cuts, EVER]
        edges = np.array(times)
        numbers = list(range(len(edges) - 1))
        if during is not None:
            numbers = np.flatnonzero(during.within(edges[:-1], edges[1:])).tolist() or [0]
        if needs is not None and not any(table.name in needs for table in self._tables):
            numbers = [0]
        outline = self._outline
        if needs is None or needs.get("api_calls", ()) is None:
            outline = self._explaining_outline
        requests = (self._request(n, times[n], times[n + 1], needs, outline) for n in numbers)
        # Which tensors are live depends on all the earlier rows.
        if during is not None and needs is not None and "tensors" not in needs:
            requests = (_clipped(request, during) for request in requests)
        if (executor := self.crew.executor) is None:
            answers = answers_in_turn(requests, ask)
        else:
            answers = answers_of_workers(executor, self.crew.size, requests, len(numbers), ask)
        for done, (answer, damage) in enumerate(answers, 1):
            self.survey.damage.update(damage)
            self.crew.progress(done, len(numbers))
            yield answer
            del answer

    @cached_property
    def _explaining_outline(self) -> Tables:
        """The outline for questions that read whole calls, and so may tie work to its launches."""
        if not (self.cuts and "api_calls" in self._outline.arrays):
            return self._outline
        return replace(self._outline, context={**self._outline.context, **shared_context(self)})

    def _request(
        self, number: int, start: int, end: int, needs: Needs | None, outline: Tables
    ) -> PieceRequest:
        pairs = [
            (table if needs is None else _with_columns(table, needs), spans)
            for table, spans in zip(self._tables, self._spans, strict=True)
            if needs is None or table.name in needs
        ]
        # The calls that launched the piece's work can be in other pieces, as can their scopes.
        ids = [s[1][:, _meeting(s[0], start, end)] for t, s in pairs if t.name in schema.GPU_TABLES]
        first_id, last_id = _hull(ids)
        called = [
            s[0][:, _meeting(s[1], first_id, last_id)] for t, s in pairs if t.name == "api_calls"
        ]
        first_call, last_call = _hull(called)

        tables = []
        for table, (times, correlations) in pairs:
            is_needed = _meeting(times, start, end)
            if table.name in ("api_calls", *SPANS):
                is_needed[:1] = True
                is_needed |= _meeting(times, first_call, last_call)
                is_needed |= _meeting(correlations, first_id, last_id) & (table.name == "api_calls")
            if time_column(table) is None and not table.is_context:
                count = len(table.groups)
                is_needed = np.arange(count) * (len(self.cuts) + 1) // max(count, 1) == number
            tables.append(
                table._replace(groups=[table.groups[n] for n in np.flatnonzero(is_needed)])
            )
        names = {group.part for table in tables for group in table.groups}
        held = {name: self.held[name] for name in names & self.held.keys()}
        return PieceRequest(self.path, outline, start, end, tables, held)


def _clipped(request: PieceRequest, during: Intervals) -> PieceRequest:
    """The request for only the time from the first to the last of `during` in the piece."""
    own = np.flatnonzero((during.end > request.start) & (during.start < request.end))
    if not len(own):
        return request
    start, end = int(during.start[own[0]]), int(during.end[own[-1]])
    return replace(request, wanted_from=start, end=min(end, request.end))


def _with_columns(table: StoredTable, needs: Needs) -> StoredTable:
    """A table keeps its times. One with columns that the schema lacks keeps them all."""
    wanted, stored = needs[table.name], set(table.dtype.names or ())
    if wanted is None or not stored <= schema.columns(table.name).keys():
        return table
    kept = stored & {*wanted, "start", "end", "timestamp"}
    return table._replace(dtype=schema.dtype(table.name, kept)) if kept else table


def _spans(groups: list[RowGroup]) -> tuple[Column, Column]:
    """The groups' times and their correlation ids, each as a row of lows and a row of highs."""

    def ends(bounds: Iterator[Bounds]) -> Column:
        pairs = [(low or 0, EVER if high is None else high) for low, high in bounds]
        return (
            np.array([[min(end, EVER) for end in pair] for pair in pairs], np.int64)
            .reshape(-1, 2)
            .T
        )

    return ends(group.times for group in groups), ends(group.correlations for group in groups)


def _meeting(spans: Column, low: int, high: int) -> Column:
    found: Column = (spans[0] <= high) & (spans[1] >= low)
    return found


def _hull(several: list[Column]) -> tuple[int, int]:
    """From the least low to the greatest high. Nothing meets the hull of nothing."""
    lows, highs = np.hstack([[[EVER], [-1]], *several])
    return int(lows.min()), int(highs.max())


def _cuts(tables: list[StoredTable]) -> list[int]:
    known = [
        (*group.starts, group.rows * table.dtype.itemsize // _POINTS)
        for table in tables
        if time_column(table) and not table.is_context
        for group in table.groups
        if None not in group.starts
    ]
    low, high, weight = np.array(known, np.int64).reshape(-1, 3, 1).transpose(1, 0, 2)
    bytes_a_ns = _POINTS * weight.sum() / max(high.max(initial=0) - low.min(initial=EVER), 1)
    # A cut inside a group has it read twice. So a group that takes little time counts at its end.
    low = np.where((high - low) * bytes_a_ns < 0.75 * PIECE_BYTES, high, low)
    times = (low + ((high - low) * np.linspace(0, 1, _POINTS + 1)[1:]).astype(np.int64)).ravel()
    order = np.argsort(times)
    before = np.cumsum(np.repeat(weight, _POINTS)[order])
    at = np.searchsorted(before, np.arange(PIECE_BYTES, before.max(initial=0), PIECE_BYTES))
    return sorted({time + 1 for time in times[order[at]].tolist() if 0 < time < EVER - 1})


def _unmerged_parts(trace: storage.TraceStorage, survey: Survey) -> dict[str, bytes]:
    """A writer replaces its context, and deletes the latest small parts when it merges them."""
    held: dict[str, bytes] = {}
    rows = Counter[str]()
    for group in (group for table in survey.tables for group in table.groups):
        rows[group.part] += group.rows
    for _, in_folder in groupby(reversed(rows), posixpath.dirname):
        room = _MOST_HELD_BYTES
        for name in in_folder:
            first, last = parts.batches(posixpath.basename(name)) or (0, 0)
            if first != last or rows[name] == parts.FULL_ROWS:
                break
            with survey.damage.reading(name):
                if not isinstance(where := trace.get(name), Path):
                    break
                if (room := room - where.stat().st_size) < 0:
                    break
                held[name] = where.read_bytes()
    return held
