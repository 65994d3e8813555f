"""A trace as lanes of marks for the HTML report, bounded in size whatever the trace's length."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cuda_monitor.analysis.attribution import scope_spans
from cuda_monitor.analysis.columns import Column, column, group, sums
from cuda_monitor.analysis.work import gpu_work, timed
from cuda_monitor.display.cells import printable, short_name
from cuda_monitor.tables import Rows, Strings, Tables
from cuda_monitor.tables.container import take

MAX_MARKS = 200_000
MAX_LANES = 120
MAX_NAMES = 2_000
_LONGEST_NAME = 600
_DEEPEST = 8
_STREAMS, _GPU_SCOPES, _HOST = range(3)


class _Lane(NamedTuple):
    place: tuple[int, ...]
    """Orders the lanes from the top of the page."""
    label: str
    start: Column
    end: Column
    name_id: Column


def timeline(tables: Tables) -> dict[str, Any]:
    """The data that the page's script draws. Times are nanoseconds from the first mark."""
    work, strings = gpu_work(tables)
    every = [*_gpu_lanes(work, scope_spans(tables)), *_host_lanes(tables)]
    if not every:
        return {"lanes": []}
    # The streams of the GPUs come first, then whatever covers the most time.
    every.sort(key=lambda lane: (lane.place[0] != _STREAMS, -int((lane.end - lane.start).sum())))
    lanes = sorted(every[:MAX_LANES], key=lambda lane: lane.place)
    origin = min(int(lane.start[0]) for lane in lanes)
    allowance = _allowance([len(lane.start) for lane in lanes])
    marks = [_marks(lane, origin, allowance) for lane in lanes]
    names, index = _names(strings, marks)
    for lane_marks in marks:
        lane_marks["name"] = index[lane_marks["name"]]
    return {
        "span": max(int(lane.end.max()) for lane in lanes) - origin,
        "names": names,
        "hiddenLanes": len(every) - len(lanes),
        "lanes": [
            {"label": lane.label, **{key: values.tolist() for key, values in lane_marks.items()}}
            for lane, lane_marks in zip(lanes, marks, strict=True)
        ],
    }


def _split(rows: Rows, *keys: Column) -> Iterator[tuple[list[int], tuple[Column, Column, Column]]]:
    """For each combination of keys: its values, and the starts, ends and names of its rows."""
    groups, firsts = group(*keys)
    rows = take(rows, np.argsort(groups, kind="stable"))
    parts = np.split(rows, np.cumsum(np.bincount(groups))[:-1]) if len(rows) else []
    for first, part in zip(firsts, parts, strict=True):
        spans = part["start"], part["end"], column(part, "name_id")
        yield [int(key[first]) for key in keys], spans


def _gpu_lanes(work: Rows, scopes: Rows) -> Iterator[_Lane]:
    for (device, stream), spans in _split(work, work["device_id"], work["stream_id"]):
        yield _Lane((_STREAMS, device, stream), f"GPU {device} stream {stream}", *spans)
    scopes = scopes[scopes["depth"] < _DEEPEST]
    keys = scopes["device_id"], scopes["stream_id"], scopes["depth"].astype(np.uint32)
    for (device, stream, depth), spans in _split(scopes, *keys):
        place = (_GPU_SCOPES, device, stream, depth)
        yield _Lane(place, f"GPU {device} stream {stream} scopes", *spans)


def _host_lanes(tables: Tables) -> Iterator[_Lane]:
    for table, what, top in (("ranges", "scopes", 0), ("api_calls", "calls", _DEEPEST)):
        rows = timed(tables, table)
        for (thread,), (start, end, names) in _split(rows, column(rows, "thread_id", np.uint64)):
            label = short_name(tables.info.thread_names.get(thread) or f"thread {thread}", 20)
            order = np.lexsort((-end, start))
            ended = np.searchsorted(np.sort(np.maximum(end, start + 1)), start[order], "right")
            depths = np.minimum(np.arange(len(order)) - ended, _DEEPEST - 1)
            for depth in np.unique(depths).tolist():
                level = order[depths == depth]
                place = (_HOST, thread, top + depth)
                yield _Lane(place, f"{label} {what}", start[level], end[level], names[level])


def _allowance(sizes: list[int]) -> int:
    """The most marks that a lane may have, when small lanes leave their share to large ones."""
    left = MAX_MARKS
    for done, size in enumerate(sorted(sizes)):
        share = left // (len(sizes) - done)
        if size > share:
            return share
        left -= size
    return MAX_MARKS


def _marks(lane: _Lane, origin: int, allowance: int) -> dict[str, Column]:
    """One mark a row or, past the allowance, a mark for each run of short rows close together."""
    length = lane.end - lane.start
    firsts = np.arange(len(length))
    if len(length) > allowance:
        part = allowance // 6
        longest = np.argpartition(length, -part)[-part:]
        after_gaps = np.argpartition(lane.start[1:] - lane.end[:-1], -part)[-part:] + 1
        regular = np.linspace(0, len(length) - 1, 3 * part).astype(np.intp)
        firsts = np.unique(np.concatenate([longest, longest + 1, after_gaps, regular]))
        firsts = firsts[firsts < len(length)]
    count = np.diff(firsts, append=len(length))
    leaders = np.flatnonzero(length == np.repeat(np.maximum.reduceat(length, firsts), count))
    start = lane.start[firsts]
    extent = np.maximum.reduceat(lane.end, firsts) - start
    return {
        "step": np.diff(start, prepend=origin),
        "length": extent,
        "idle": extent - np.add.reduceat(length, firsts),
        "count": count,
        "name": lane.name_id[leaders[np.searchsorted(leaders, firsts)]],
    }


def _names(strings: Strings, marks: list[dict[str, Column]]) -> tuple[list[list[str]], Column]:
    """The short and full form of the names that cover most time, and each string's place there."""
    ids, lengths = (np.concatenate([lane[key] for lane in marks]) for key in ("name", "length"))
    weight = sums(ids, lengths + 1, len(strings))
    kept = np.argsort(-weight, kind="stable")[: min(MAX_NAMES, np.count_nonzero(weight))]
    index = np.full(len(strings), len(kept))
    index[kept] = np.arange(len(kept))
    full = [strings[name_id] for name_id in kept.tolist()] + ["(a rare name, left out)"]
    return [[short_name(name), printable(_clipped(name))] for name in full], index


def _clipped(name: str) -> str:
    """A name that is short enough for thousands of them to fit in a page."""
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}…"
