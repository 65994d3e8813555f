"""Which call launched each piece of GPU work, and which scopes were open around that call.

A call is inside the ranges that are open on its thread when it starts. A call on a framework's
worker thread is also inside those of the other thread that entered a range most recently.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cuda_monitor._errors import UsageError
from cuda_monitor.analysis import _groups, _stacks
from cuda_monitor.analysis.columns import Column, column, extents, group, has, rows_of, texts, where
from cuda_monitor.analysis.work import gpu_work
from cuda_monitor.tables import Rows, Strings, Tables, schema
from cuda_monitor.tables.container import in_time_order, join, take


@dataclass(frozen=True)
class Stacks:
    """The scopes around some rows, as a forest of frames. A frame is a range in its context."""

    top: NDArray[np.int32]
    """For each row, its innermost frame, or -1. The other fields have one value a frame."""
    parent: NDArray[np.int32]
    depth: NDArray[np.int32]
    range_id: NDArray[np.uint64]
    name_id: NDArray[np.uint32]
    repeated: NDArray[np.bool_]
    """Whether a frame further out has the same name, as in a recursion."""

    def outwards(self) -> Iterator[tuple[Column, Column]]:
        """Rows and their innermost frames, then those that have a parent and that parent, ..."""
        rows, frames = np.arange(len(self.top)), self.top
        while len(rows):
            inside = frames >= 0
            rows, frames = rows[inside], frames[inside]
            yield rows, frames
            frames = self.parent[frames]

    def members(self) -> tuple[Column, Column]:
        """Pairs of a row and a frame around it: the outermost frame of each name."""
        levels = [(self.top[:0], self.top[:0]), *self.outwards()]
        rows, frames = map(np.concatenate, zip(*levels, strict=True))
        first = ~self.repeated[frames]
        return rows[first], frames[first]

    def inside(self, name_id: int) -> NDArray[np.bool_]:
        """Which rows are in a scope of this name, at any depth."""
        found = np.append(self.name_id == name_id, False)
        for depth in range(1, int(self.depth.max(initial=0)) + 1):
            level = np.flatnonzero(self.depth == depth)
            found[level] |= found[self.parent[level]]
        return found[self.top]

    def paths(self, strings: Strings) -> NDArray[np.object_]:
        """For each row, the names of its scopes from the outside in, joined by slashes."""
        path_of = np.zeros(len(self.parent) + 1, np.int32)
        paths = [""]
        for depth in range(int(self.depth.max(initial=-1)) + 1):
            level = np.flatnonzero(self.depth == depth)
            outer, names = path_of[self.parent[level]], self.name_id[level]
            groups, firsts = group(outer, names)
            path_of[level] = groups + len(paths)
            pairs = zip(outer[firsts].tolist(), names[firsts].tolist(), strict=True)
            paths += [f"{paths[o]}/{strings[n]}" if o else strings[n] for o, n in pairs]
        return texts(paths)[path_of[self.top]]


def can_attribute(tables: Tables) -> bool:
    """Whether the trace has the calls that tie GPU work to scopes, or no work that needs them."""
    work = [tables[kind] for kind in schema.GPU_TABLES if len(tables[kind])]
    own = tables["api_calls"]
    calls = [rows for rows in (own, tables.context.get("api_calls", own)) if len(rows)]
    return (
        bool(calls or not work)
        and all(has(rows, "correlation_id") for rows in work)
        and all(has(rows, "start", "thread_id", "correlation_id") for rows in calls)
    )


def _calls(tables: Tables, rows: Rows) -> Rows:
    if not can_attribute(tables):
        raise UsageError(
            "This trace lacks the API calls that tie GPU work to the code that launched it."
            " Record with the 'default' preset, or select api_calls with start, thread_id and"
            " correlation_id, and correlation_id for the GPU work."
        )
    if not isinstance(rows, np.ndarray) or rows.ndim != 1 or not has(rows, "correlation_id"):
        raise UsageError("Pass an array of rows with a correlation_id, such as trace.kernels[:10].")
    return tables.with_context("api_calls")


def _look_up(calls: Rows, values: NDArray[np.int32], rows: Rows) -> NDArray[np.int32]:
    """For each row, the value of the first call with its correlation id: the outermost."""
    keys = column(calls, "correlation_id", np.uint64)
    if (keys[1:] < keys[:-1]).any():
        order = np.argsort(keys, kind="stable")
        keys, values = keys[order], values[order]
    return _groups.find(keys, values, column(rows, "correlation_id", np.uint64))


def launch_calls(tables: Tables, rows: Rows) -> NDArray[np.int32]:
    """For each row, the index of its call in `tables.with_context("api_calls")`, or -1."""
    calls = _calls(tables, rows)
    return _look_up(calls, np.arange(len(calls), dtype=np.int32), rows)


def host_spans(tables: Tables) -> Rows:
    """When each range was open on a thread: a suspended task's scope only while the task ran."""
    ranges = tables.with_context("ranges")
    ranges = where(ranges, column(ranges, "source") != schema.SOURCE_TASK)
    own = np.zeros(len(ranges), schema.dtype("task_runs"))
    for name in own.dtype.names or ():
        own[name] = column(ranges, "id" if name == "range_id" else name)
    return in_time_order(join("task_runs", [own, tables.with_context("task_runs")]))


def stacks_at(tables: Tables, times: Column, threads: Column) -> Stacks:
    """The scopes that were open on these threads at these times, which must be in order."""
    spans = host_spans(tables)
    top, (parent, span, depth, repeated) = _stacks.sweep(
        spans, tables.info.worker_threads, times, threads
    )
    return Stacks(top, parent, depth, spans["range_id"][span], spans["name_id"][span], repeated > 0)


def launch_stacks(tables: Tables, rows: Rows) -> Stacks:
    """The scopes around the call that launched each row."""
    calls = _calls(tables, rows)
    if 8 * len(rows) < len(calls):  # For a few rows, the other calls' stacks are not worth making.
        used = np.unique(launch_calls(tables, rows))
        calls = take(calls, used[used >= 0].astype(np.intp))
    stacks = stacks_at(
        tables, column(calls, "start", np.int64), column(calls, "thread_id", np.uint64)
    )
    return replace(stacks, top=_look_up(calls, stacks.top, rows))


def scope_paths(tables: Tables, rows: Rows) -> NDArray[np.object_]:
    """For each row, the scopes that launched it, as in `"step/forward"`, or `""`."""
    return launch_stacks(tables, rows).paths(tables.strings)


def innermost_names(tables: Tables, rows: Rows) -> NDArray[np.uint32]:
    """For each row, the string id of the innermost scope that launched it, or 0."""
    stacks = launch_stacks(tables, rows)
    return np.append(stacks.name_id, np.uint32(0))[stacks.top]


def scope_members(tables: Tables, rows: Rows) -> tuple[Column, Column]:
    """Pairs of a row's index and the string id of a scope that launched it, at any depth."""
    stacks = launch_stacks(tables, rows)
    members, frames = stacks.members()
    return members, stacks.name_id[frames]


def scope_spans(tables: Tables) -> Rows:
    """When the work of each range ran on each stream. Empty if that cannot be told."""
    if not can_attribute(tables):
        tables = Tables()
    work = gpu_work(tables).rows
    stacks = launch_stacks(tables, work)
    lanes, lane_rows = group(work["device_id"], work["stream_id"])

    # Reduce the work to its innermost frames first: there are far fewer of those to carry outwards.
    groups, firsts = group(lanes, stacks.top)
    start, end = extents(groups, work["start"], work["end"], len(firsts))
    levels = [(firsts[:0], firsts[:0]), *replace(stacks, top=stacks.top[firsts]).outwards()]
    parts, frames = map(np.concatenate, zip(*levels, strict=True))
    lanes = lanes[firsts][parts]

    groups, firsts = group(lanes, stacks.range_id[frames], stacks.name_id[frames])
    start, end = extents(groups, start[parts], end[parts], len(firsts))
    frames, lane_rows = frames[firsts], lane_rows[lanes[firsts]]
    spans = rows_of(
        start=start,
        end=end,
        range_id=stacks.range_id[frames],
        name_id=stacks.name_id[frames],
        device_id=work["device_id"][lane_rows],
        stream_id=work["stream_id"][lane_rows],
        depth=stacks.depth[frames],
    )
    return take(spans, np.lexsort((spans["depth"], start)))
