"""A trace laid out as the rows of a timeline, for the plot and the HTML report alike."""

from __future__ import annotations

from itertools import groupby
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.attribution import host_spans, scope_spans, start_end_ranges
from cuda_monitor.analysis.columns import Column, column, split, where
from cuda_monitor.analysis.names import short_name
from cuda_monitor.analysis.work import gpu_work, timed
from cuda_monitor.display import _levels
from cuda_monitor.tables import Rows, Strings, Tables
from cuda_monitor.tables.container import take

SCOPE = 0
"""The activity of a bar that is no GPU work."""

_NAME_WIDTH = 20
_Key = tuple[int, ...]


class Room(NamedTuple):
    """How much a timeline can show. What covers the least time is left out first."""

    lanes: int
    streams: int
    threads: int
    levels: int
    """Of the bars under one label."""
    has_calls: bool


class TimelineLane(NamedTuple):
    """Bars in start order. Several levels of bars are consecutive lanes with the same label."""

    label: str
    start: Column
    end: Column
    name_id: Column
    activity: Column

    @property
    def is_stream(self) -> bool:
        return bool(self.activity[0] != SCOPE)

    @property
    def total_ns(self) -> int:
        return int((self.end - self.start).sum())


class LaneLayout(NamedTuple):
    """Lanes from top to bottom, the names of their bars, and how many more had no room."""

    lanes: list[TimelineLane]
    strings: Strings
    hidden: int


def layout(tables: Tables, room: Room) -> LaneLayout:
    """Each device's streams and scopes, then each thread's scopes, start/end ranges and calls."""
    work, strings = gpu_work(tables)
    streams = _by(work, "device_id", "stream_id")
    shown_streams = _busiest({key: [rows] for key, rows in streams.items()}, room.streams)
    scopes = _by(scope_spans(tables, by=["device_id"]), "device_id")
    threads = _host_bars(tables, work, room.has_calls)
    bars = {thread: list(topics.values()) for thread, topics in threads.items()}
    shown_threads = _busiest(bars, room.threads)
    hidden = len(streams) - len(shown_streams) + len(threads) - len(shown_threads)

    labelled: list[tuple[str, list[Rows]]] = []
    for device, keys in groupby(shown_streams, key=lambda key: key[0]):
        labelled += [(f"GPU {device} stream {key[1]}", [streams[key]]) for key in keys]
        if (device,) in scopes:
            labelled.append((f"GPU {device} scopes", _stacked(scopes[device,])))
    for (thread,) in shown_threads:
        name = short_name(tables.info.thread_names.get(thread) or f"thread {thread}", _NAME_WIDTH)
        labelled += [
            (f"{name} {topic}", _stacked(rows)) for topic, rows in threads[thread,].items()
        ]

    lanes = [
        _lane(label, rows) for label, own in labelled for rows in _chosen_levels(own, room.levels)
    ]
    ranked = sorted(range(len(lanes)), key=lambda n: (not lanes[n].is_stream, -lanes[n].total_ns))
    kept = [lanes[n] for n in sorted(ranked[: room.lanes])]
    hidden += sum(len(levels) for _, levels in labelled) - len(kept)
    return LaneLayout(kept, strings, hidden)


def _by(rows: Rows, *names: str) -> dict[_Key, Rows]:
    """The rows of each combination of values in these columns."""
    keys = [column(rows, name) for name in names]
    return {tuple(int(key[own[0]]) for key in keys): take(rows, own) for own in split(*keys)}


def _busiest(bars: dict[_Key, list[Rows]], limit: int) -> list[_Key]:
    """The keys whose bars cover most time, in their own order."""
    time = {key: sum(int((r["end"] - r["start"]).sum()) for r in own) for key, own in bars.items()}
    return sorted(sorted(time, key=time.__getitem__, reverse=True)[:limit])


def _host_bars(tables: Tables, work: Rows, has_calls: bool) -> dict[_Key, dict[str, Rows]]:
    """By thread and then by topic."""
    calls = timed(tables, "api_calls")
    own = [rows for rows in (work, calls, timed(tables, "ranges")) if len(rows)]
    if not own:
        return {}
    first = min(int(rows["start"][0]) for rows in own)
    last = max(int(rows["end"].max()) for rows in own)
    topics = {
        "scopes": _cut(host_spans(tables), first, last),
        "NVTX start/end": _cut(start_end_ranges(tables), first, last),
    }
    if has_calls:
        topics["calls"] = calls
    found: dict[_Key, dict[str, Rows]] = {}
    for topic, rows in topics.items():
        for thread, bars in _by(rows, "thread_id").items():
            found.setdefault(thread, {})[topic] = bars
    return found


def _cut(ranges: Rows, first: int, last: int) -> Rows:
    """The ranges around a batch or a selection can reach far beyond it."""
    ranges = where(ranges, (ranges["end"] >= first) & (ranges["start"] <= last)).copy()
    for edge in ("start", "end"):
        ranges[edge] = ranges[edge].clip(first, last)
    return ranges


def _stacked(rows: Rows) -> list[Rows]:
    """The rows in levels on which none overlap, with outer rows above the ones inside them."""
    rows = take(rows, np.lexsort((-rows["end"], rows["start"])))
    return [take(rows, level) for level in split(_levels.levels(rows["start"], rows["end"]))]


def _chosen_levels(levels: list[Rows], limit: int) -> list[Rows]:
    """The outermost levels. Those with one bar, as of a range that was left open, give way."""
    ranked = sorted(range(len(levels)), key=lambda level: len(levels[level]) == 1)
    return [levels[level] for level in sorted(ranked[:limit])]


def _lane(label: str, rows: Rows) -> TimelineLane:
    names, activity = column(rows, "name_id"), column(rows, "activity", np.uint8)
    return TimelineLane(
        label, *map(np.ascontiguousarray, (rows["start"], rows["end"], names, activity))
    )
