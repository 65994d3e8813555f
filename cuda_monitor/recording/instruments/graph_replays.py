"""The instrument that accounts for the work in graph replays that CUPTI does not record.

`_native/workarounds/replay_markers.pyx` puts a marker, which is a memset, after each replay that
may hold such work. Here the markers are taken out of the trace, and the stretches of a replay that
no record covers become `graph_trace` rows.

A graph also has gaps when it waits, or when the GPU turns to another process. So its gaps count
only if they recur, or if something else speaks for hidden work: a node that has no record, or a
process that launches graphs from the device.
"""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuda_monitor._native.workarounds.entry import (
    MAY_LAUNCH_GRAPHS,
    UNKNOWN_GRAPH,
    note_plain_graph,
)
from cuda_monitor.cupti import library
from cuda_monitor.cupti.quirks import Quirk
from cuda_monitor.recording.batches import spill
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.recording.instruments import Instrument
from cuda_monitor.tables import Rows, schema
from cuda_monitor.tables.container import in_time_order, join, take

_SHORTEST_GAP_NS = 25_000
_LATE_MARKER_NS = 200_000
"""A marker that was queued this long after the last node ended may have waited for its turn."""
_LAUNCH_SLACK_NS = 1_000_000_000
"""How long before its launch call returned a replay's first node may have begun."""
_REPLAYS_TO_JUDGE = 32
_MOST_KEPT = 1 << 16
_HIDDEN = (
    "CUPTI did not record some kernels in graph replays (conditional nodes, or graphs launched from"
    " the device): their time is in graph_trace"
)
_log = logging.getLogger(__name__)


class _Gaps(NamedTuple):
    """Stretches of replays that no record covers."""

    start: NDArray[np.int64]
    end: NDArray[np.int64]
    replay: NDArray[np.intp]
    is_telling: NDArray[np.bool_]
    """Whether more than its length speaks for hidden work."""
    is_late: NDArray[np.bool_]
    """Whether it ends at a marker that was queued late, so that its length says nothing."""


@dataclass
class _GapCounts:
    """How many of a graph's replays were looked at, and how many had each kind of gap."""

    judged: int = 0
    with_gaps: int = 0
    with_telling_gaps: int = 0

    @property
    def shows_hidden_work(self) -> bool:
        recurs = self.with_gaps >= 3 and 4 * self.with_gaps >= 3 * self.judged
        return recurs or (self.with_telling_gaps > 0 and 4 * self.with_telling_gaps >= self.judged)


@dataclass(eq=False)
class GraphReplayInstrument(Instrument):
    """Matches markers with the call log's rows for them, which may come in an earlier batch."""

    is_of_other_process: bool = False
    """If so, its CUPTI may have any quirk."""
    _awaited: Rows | None = None
    _recent: tuple[Rows, Rows] | None = None
    """The replays and markers of the batch before."""
    _latest_end: int = 0
    """When the last GPU work in earlier batches ended."""
    _evidence: dict[int, _GapCounts] = field(default_factory=dict)

    def take(self, draft: Draft) -> None:
        if not self.member.decoder.selection.has_usual_gpu_work:
            return
        replays = draft.logged["marked_replays"]
        if self._awaited is not None:
            replays = np.concatenate([self._awaited, replays])
        if len(replays) or self._recent:
            replays, markers = self._take_markers(draft, replays)
            if (
                self.is_of_other_process
                or Quirk.BODIES_WITHOUT_CORRELATION in library.load().quirks
            ):
                self._correlate_bodies(draft, replays, markers)
            self._recent = (replays, markers) if len(replays) else None
            for graph_id in np.unique(replays["graph_id"][replays["suspicion"] != 0]).tolist():
                own = np.flatnonzero(
                    (replays["graph_id"] == graph_id) & (replays["suspicion"] != 0)
                )
                self._cover(draft, take(replays, own), take(markers, own))
        if draft.is_last:
            _remove_late_markers(draft)
        for rows in _gpu_tables(draft):
            self._latest_end = int(rows["end"][-64:].max(initial=self._latest_end))

    def _take_markers(self, draft: Draft, replays: Rows) -> tuple[Rows, Rows]:
        """Remove the markers from the batch. Returns the replays that ended, and their markers."""
        # Each replay is logged twice, and the later row counts.
        _, from_end = np.unique(replays["correlation_id"][::-1], return_index=True)
        replays = take(replays, np.sort(len(replays) - 1 - from_end))
        if schema.INCOMPLETE + "memsets" in draft.arrays:
            _remove_markers(draft, schema.INCOMPLETE + "memsets", replays)
        ended, markers = _remove_markers(draft, "memsets", replays)
        awaited = np.delete(replays, ended)[-_MOST_KEPT:]
        # A graph's replays end in order, so the marker of one that was overtaken is lost.
        newest = dict(replays[["graph_id", "launched"]][ended].tolist())
        pairs = awaited[["graph_id", "launched"]].tolist()
        awaited = awaited[np.array([at > newest.get(graph, 0) for graph, at in pairs], np.bool_)]
        self._awaited = awaited if len(awaited) else None
        return take(replays, ended), markers

    def _correlate_bodies(self, draft: Draft, replays: Rows, markers: Rows) -> None:
        """Give a row without a correlation id that of the replay of its graph which ended next."""
        if self._recent is not None:
            replays = np.concatenate([self._recent[0], replays])
            markers = join("memsets", [self._recent[1], markers])
        for rows in (chunk for table in _gpu_tables(draft) for chunk in spill.chunks(table)):
            orphans = np.flatnonzero(rows["correlation_id"] == 0)
            for graph_id in np.unique(rows["graph_id"][orphans]).tolist():
                own = orphans[rows["graph_id"][orphans] == graph_id]
                ends = markers[replays["graph_id"] == graph_id]
                ids = np.append(ends["correlation_id"], np.uint64(0))
                rows["correlation_id"][own] = ids[
                    np.searchsorted(ends["start"], rows["start"][own])
                ]

    def _cover(self, draft: Draft, replays: Rows, markers: Rows) -> None:
        """Judge one graph by a few of its replays. If it hides work, add rows for all of them."""
        graph_id = int(replays["graph_id"][0])
        if len(self._evidence) > _MOST_KEPT:
            self._evidence.clear()
        evidence = self._evidence.setdefault(graph_id, _GapCounts())
        if not evidence.shows_hidden_work:
            gaps = self._gaps(draft, replays[:_REPLAYS_TO_JUDGE], markers[:_REPLAYS_TO_JUDGE])
            evidence.judged += min(len(replays), _REPLAYS_TO_JUDGE)
            evidence.with_gaps += len(set(gaps.replay[~gaps.is_late].tolist()))
            evidence.with_telling_gaps += len(set(gaps.replay[gaps.is_telling].tolist()))
        if not evidence.shows_hidden_work:
            if evidence.judged >= _REPLAYS_TO_JUDGE:
                self._evidence[graph_id] = _GapCounts()  # It may yet begin to launch others.
                if replays["suspicion"][-1] == UNKNOWN_GRAPH:
                    note_plain_graph(int(replays["graph"][-1]))
            return
        gaps = self._gaps(draft, replays, markers)
        if not len(gaps.start):
            return
        _log.debug("HIDDEN_GRAPH_WORK: covering %d gaps in graph %d.", len(gaps.start), graph_id)
        columns = "start end correlation_id device_id stream_id graph_id".split()  # noqa: SIM905
        dtype = self.member.decoder.selection.dtypes.get("graph_trace")
        rows = np.zeros(len(gaps.start), dtype or schema.dtype("graph_trace", columns))
        values = {"start": gaps.start, "end": gaps.end, "graph_id": graph_id}
        for name in set(columns) & set(rows.dtype.names or ()):
            rows[name] = values[name] if name in values else markers[name][gaps.replay]
        draft.add("graph_trace", rows)
        if "graph_trace" not in self.member.requested.tables:
            draft.note(_HIDDEN)

    def _gaps(self, draft: Draft, replays: Rows, markers: Rows) -> _Gaps:
        """The gaps in these replays of one graph, which are in the order in which they ended."""
        since, until = int(replays["launched"].min()) - _LAUNCH_SLACK_NS, int(markers["start"][-1])
        work = _work_between(draft, since, until, int(markers["device_id"][0]))
        replay = np.minimum(np.searchsorted(markers["start"], work["start"]), len(markers) - 1)
        is_node = work["correlation_id"] == markers["correlation_id"][replay]
        nodes, node_replay = work[is_node], replay[is_node]

        # CUPTI numbers a graph's nodes from 0, so a number that is skipped has no record.
        number = (nodes["graph_node_id"] & np.uint64(0xFFFFFFFF)).astype(np.int64)
        seen = np.unique(node_replay.astype(np.int64) << 32 | number)
        lowest, highest = np.full(len(markers), 1 << 32), np.full(len(markers), -1)
        np.minimum.at(lowest, node_replay, number)
        np.maximum.at(highest, node_replay, number)
        distinct_nodes = np.bincount(seen >> 32, minlength=len(markers))
        skips_nodes = distinct_nodes <= highest
        # A node that comes twice is in the body of a loop, so CUPTI does record this one's bodies.
        has_bodies = np.bincount(node_replay, minlength=len(markers)) > distinct_nodes

        # A gap ends where a node or a marker starts. It begins where all before that had ended.
        start = np.append(nodes["start"], markers["start"])
        order = np.argsort(start, kind="stable")
        start, end = start[order], np.append(nodes["end"], markers["end"])[order]
        replay = np.append(node_replay, np.arange(len(markers)))[order]
        is_marker, is_first = order >= len(nodes), np.append(True, replay[1:] != replay[:-1])
        began = np.append(0, np.maximum.accumulate(end)[:-1])
        is_late = ~is_first & (replays["launched"][replay] - began > _LATE_MARKER_NS)
        began = np.maximum(began, replays["launched"][replay])
        # Before its first record, a replay may have been waiting for any other work.
        other_ends = np.maximum.accumulate(np.append(self._latest_end, work["end"]))
        waited_until = other_ends[np.searchsorted(work["start"], start)]
        began = np.where(is_first, np.maximum(began, waited_until), began)

        is_explained = np.where(is_first, lowest[replay] > 0, True) & skips_nodes[replay]
        may_launch = replays["suspicion"][replay] == MAY_LAUNCH_GRAPHS
        counts = (start - began > _SHORTEST_GAP_NS) & (is_marker | is_explained)
        counts &= may_launch | ~has_bodies[replay]
        is_telling = np.where(is_marker, may_launch, is_explained)
        gaps = began, start, replay, is_telling, is_late
        return _Gaps(*(column[counts] for column in gaps))


def _gpu_tables(draft: Draft) -> list[Rows]:
    tables = (draft.arrays.get(table) for table in schema.GPU_TABLES)
    needed = {"start", "end", "correlation_id", "graph_id", "device_id"}
    return [rows for rows in tables if rows is not None and needed <= set(rows.dtype.names or ())]


def _remove_markers(draft: Draft, table: str, replays: Rows) -> tuple[NDArray[np.intp], Rows]:
    """Returns the position of each marker's replay, and the markers, in the table's order."""
    memsets = draft.arrays[table]
    candidates = np.flatnonzero((memsets["graph_id"] == 0) & (memsets["bytes"] == 1))
    logged_ids = memsets["correlation_id"][candidates] & np.uint64(0xFFFFFFFF)
    _, found, ended = np.intersect1d(logged_ids, replays["correlation_id"], return_indices=True)
    order = np.argsort(found)
    draft.arrays[table] = np.delete(memsets, candidates[found])
    return ended[order], take(memsets, candidates[found[order]])


def _remove_late_markers(draft: Draft) -> None:
    """A thread's buffer can take markers after the call log has ended. Their ids give them away."""
    for table in ("memsets", schema.INCOMPLETE + "memsets"):
        memsets = draft.arrays.get(table)
        if memsets is None or not (memsets["bytes"][-_MOST_KEPT:] == 1).any():
            continue
        names = [prefix + name for prefix in ("", schema.INCOMPLETE) for name in schema.NODE_TABLES]
        latest = [draft.arrays[name][-_MOST_KEPT:] for name in names if name in draft.arrays]
        draft.arrays[table] = without_markers(memsets, latest)


def without_markers(memsets: Rows, work: Iterable[Rows]) -> Rows:
    """A marker is the one memset outside a graph that has the id of a replay in `work`."""
    replays = np.concatenate([rows["correlation_id"][rows["graph_id"] != 0] for rows in work])
    is_marker = (memsets["graph_id"] == 0) & np.isin(memsets["correlation_id"], replays)
    return take(memsets, np.flatnonzero(~is_marker)) if is_marker.any() else memsets


def _work_between(draft: Draft, since: int, until: int, device_id: int) -> Rows:
    """A device's GPU work of all kinds that began between two times, in the order of its starts."""
    dtype = schema.dtype("kernels", ["start", "end", "correlation_id", "graph_node_id"])
    parts = []
    for rows in _gpu_tables(draft):
        first, last = (bisect_left(rows["start"], time) for time in (since, until + 1))
        rows = rows[first:last]
        rows = take(rows, np.flatnonzero(rows["device_id"] == device_id))
        part = np.zeros(len(rows), dtype)
        for name in set(dtype.names or ()) & set(rows.dtype.names or ()):
            part[name] = rows[name]
        parts.append(part)
    return in_time_order(join("kernels", parts))
