"""A trace laid out as the rows of a timeline."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.attribution import host_spans, scope_spans
from cuda_monitor.analysis.columns import Column, column, extents, group, rows_of, sums, where
from cuda_monitor.analysis.names import short_name
from cuda_monitor.analysis.work import gpu_work
from cuda_monitor.tables import Rows, Strings, Tables
from cuda_monitor.tables.container import take

SCOPE = 0
"""The activity of a bar that is a scope."""

_MOST_THREADS, _MOST_LEVELS, _MOST_STREAMS = 4, 4, 32


class Lane(NamedTuple):
    """One row of bars. The inner levels of scopes have no label."""

    label: str
    start: Column
    end: Column
    name_id: Column
    activity: Column


class Layout(NamedTuple):
    """Lanes from top to bottom, the names of their bars, and how many streams had no room."""

    lanes: list[Lane]
    strings: Strings
    hidden_streams: int


def layout(tables: Tables) -> Layout:
    """The host's scopes by thread, then each device's scopes and streams."""
    work, strings = gpu_work(tables)
    lanes = list(_host_lanes(tables))
    streams, firsts = group(work["device_id"], work["stream_id"])
    shown = _busiest(streams, work, len(firsts), _MOST_STREAMS)
    keys = work[firsts][["device_id", "stream_id"]].tolist()
    spans, previous = scope_spans(tables), None
    for stream in sorted(shown.tolist(), key=keys.__getitem__):
        device, stream_id = keys[stream]
        if device != previous:
            lanes += _device_lanes(device, where(spans, spans["device_id"] == device))
        previous = device
        lanes.append(_lane(f"GPU {device} stream {stream_id}", where(work, streams == stream)))
    return Layout(lanes, strings, len(firsts) - len(shown))


def _busiest(groups: Column, rows: Rows, count: int, limit: int) -> Column:
    return np.argsort(-sums(groups, rows["end"] - rows["start"], count), kind="stable")[:limit]


def _lane(label: str, rows: Rows) -> Lane:
    columns = (rows["start"], rows["end"], rows["name_id"], column(rows, "activity", np.uint8))
    return Lane(label, *map(np.ascontiguousarray, columns))


def _levels(label: str, rows: Rows, depth: Column) -> Iterator[Lane]:
    for level in np.unique(depth)[:_MOST_LEVELS]:
        yield _lane(label, where(rows, depth == level))
        label = ""


def _host_lanes(tables: Tables) -> Iterator[Lane]:
    spans = host_spans(tables)
    spans = where(spans, spans["end"] > spans["start"])
    threads, firsts = group(spans["thread_id"])
    for thread in _busiest(threads, spans, len(firsts), _MOST_THREADS):
        own = where(spans, threads == thread)
        own = take(own, np.lexsort((own["range_id"], -own["end"], own["start"])))
        depth = np.arange(len(own)) - np.searchsorted(np.sort(own["end"]), own["start"], "right")
        thread_id = int(own["thread_id"][0])
        name = tables.info.thread_names.get(thread_id) or f"thread {thread_id}"
        yield from _levels(f"host: {short_name(name, 24)}", own, depth)


def _device_lanes(device: int, spans: Rows) -> Iterator[Lane]:
    """Each scope from its first work on the device to its last, on whichever streams."""
    ranges, firsts = group(spans["range_id"], spans["name_id"])
    start, end = extents(ranges, spans["start"], spans["end"], len(firsts))
    rows = rows_of(start=start, end=end, name_id=spans["name_id"][firsts])
    return _levels(f"GPU {device} scopes", rows, spans["depth"][firsts])
