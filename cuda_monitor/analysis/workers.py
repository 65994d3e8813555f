"""Which thread a framework's worker thread is working for: its host.

PyTorch launches a backward pass from a worker, while the thread that called `backward()` waits.
CUPTI does not say which thread that is. The candidates are the threads that launch kernels and use
the same stream, which leaves out most loaders. `turns` chooses among several.

Two tables of `Tables.context` stand in for the calls that a part of a trace lacks. `keep_hosts`
makes one for a selection, `lasting` for the pieces of a trace, and `carry_over` for the next batch.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis import _durations, turns
from cuda_monitor.analysis.columns import Column, column, constant, has, rows_of, split, where
from cuda_monitor.analysis.name_patterns import LAUNCHES, named
from cuda_monitor.analysis.work import find_calls
from cuda_monitor.tables import Rows, Tables, schema
from cuda_monitor.tables.container import distinct, in_time_order, take
from cuda_monitor.tables.memo import remembered

UNKNOWN = 0
"""The host of a worker for which no other thread has launched anything."""

HOSTS_TABLE, _LAUNCHERS_TABLE = "worker_hosts", "launchers"
_HOSTS = np.dtype([("start", "<i8"), ("end", "<i8"), ("thread_id", "<u8"), ("host_id", "<u8")])
"""From `start` to `end`, a worker worked for this host."""
_CHANGES = np.dtype([("start", "<i8"), ("thread_id", "<u8"), ("host_id", "<u8")], align=True)
_LAUNCHERS = np.dtype(
    [
        ("start", "<i8"),
        ("thread_id", "<u8"),
        ("device_id", "<u8"),
        ("stream_id", "<u8"),
        ("launches", "<u8"),
    ]
)
"""A thread uses this stream, and counts as having launched so many kernels at `start`."""
_WORK = np.dtype([("call", np.intp), ("device_id", np.uint64), ("stream_id", np.uint64)])

_MOST_CARRIED, _SAMPLE_ROWS = 256, 1000
_LAST_TIME = 1 << 62


@remembered
def host_changes(tables: Tables) -> Rows:
    """From each `start` on, the worker `thread_id` works for `host_id`, which can be `UNKNOWN`."""
    parts = [np.empty(0, _CHANGES)]
    if not tables.info.worker_threads:
        return parts[0]
    all_kept = tables.context.get(HOSTS_TABLE, np.empty(0, _HOSTS))
    is_settled = (all_kept["end"] == _LAST_TIME).any()
    all_inferred = all_kept[:0] if is_settled else _Evidence(tables).hosts()
    for worker in tables.info.worker_threads:
        inferred = where(all_inferred, all_inferred["thread_id"] == worker)
        kept = where(all_kept, all_kept["thread_id"] == worker)
        times = distinct(np.concatenate([[0], inferred["start"], kept["start"], kept["end"] + 1]))
        changes = np.zeros(len(times), _CHANGES)
        changes["start"], changes["thread_id"] = times, worker
        if len(inferred):
            changes["host_id"] = inferred["host_id"][_latest(inferred, times)]
        if len(kept):
            # Periods that were kept for different parts of one trace can lie inside one another.
            reach, latest = np.maximum.accumulate(kept["end"]), _latest(kept, times)
            kept = take(kept, latest)
            covered = (kept["start"] <= times) & (times <= reach[latest])
            changes["host_id"][covered] = kept["host_id"][covered]
        parts.append(changes)
    return in_time_order(np.concatenate(parts))


def is_worker(tables: Tables, threads: Column) -> Column:
    """Which of these threads a framework owns."""
    return np.isin(threads, np.array(list(tables.info.worker_threads), np.uint64), kind="sort")


def keep_hosts(tables: Tables) -> dict[str, Rows]:
    """The context with which any part of this trace has the same hosts as the whole."""
    calls = tables.with_context("api_calls")
    if not tables.info.worker_threads or not has(calls, "start", "thread_id"):
        return {}
    changes, parts = host_changes(tables), []
    for worker in tables.info.worker_threads:
        is_own, own = calls["thread_id"] == worker, where(changes, changes["thread_id"] == worker)
        if (own["host_id"] == own["host_id"][0]).all() and is_own.any():
            times = calls["start"][[is_own.argmax(), -1 - is_own[::-1].argmax()]]
        else:
            times = calls["start"][is_own]
        threads = np.full(len(times), worker, np.uint64)
        parts.append(_as_periods(times, threads, own["host_id"][_latest(own, times)]))
    return {HOSTS_TABLE: in_time_order(np.concatenate(parts))}


def launchers(tables: Tables) -> tuple[frozenset[int], Rows | None]:
    """The threads that may be hosts, and `host_changes` if one of them is the host throughout."""
    if not tables.info.worker_threads:
        return frozenset(), None
    evidence = _Evidence(tables)
    is_plain = evidence.has_one_host and HOSTS_TABLE not in tables.context
    return frozenset(evidence.launch_counts), host_changes(tables) if is_plain else None


def changes_between(changes: Rows, start: int, end: int) -> Rows:
    """Those of `host_changes` that fall in this time, and at its start those that are in force."""
    parts = [changes[:0]]
    for own in split(changes["thread_id"]):
        first, stop = np.searchsorted(changes["start"][own], [start, end - 1], "right")
        parts.append(changes[own[first - 1 : stop]])
        parts[-1]["start"][0] = start
    return np.concatenate(parts)


def lasting(changes: Rows) -> Rows:
    """A table of hosts that covers all time, from the changes of a whole trace."""
    periods = _as_periods(changes["start"], changes["thread_id"], changes["host_id"])
    for own in split(periods["thread_id"]):
        periods["end"][own] = np.append(periods["start"][own[1:]] - 1, _LAST_TIME)
    return periods


def carry_over(batch: Tables) -> dict[str, Rows]:
    """The context that tells the next batch who has been launching, in at most 10 kB.

    It has no strings. `batch` needs its `info`, and the context that this gave for the one before.
    """
    rows = _Evidence(batch).launchers()
    return {_LAUNCHERS_TABLE: rows} if len(rows) else {}


def _latest(rows: Rows, times: Column) -> Column:
    """For each time, the last row that has started by then, or else the first."""
    return np.searchsorted(rows["start"][1:], times, "right")


def _as_periods(times: Column, threads: Column, hosts: Column) -> Rows:
    """A row for each run of one worker's calls that have the same host."""
    order = np.lexsort((times, threads))
    times, threads, hosts = times[order], threads[order], hosts[order]
    begins = np.ones(len(times), bool)
    begins[1:] = (threads[1:] != threads[:-1]) | (hosts[1:] != hosts[:-1])
    rows = np.empty(begins.sum(), _HOSTS)
    ends = np.roll(begins, -1)  # The call before one that begins a period, and the last call.
    rows["start"], rows["end"] = times[begins], times[ends]
    rows["thread_id"], rows["host_id"] = threads[begins], hosts[begins]
    return in_time_order(rows)


class _Stream(NamedTuple):
    """The workers' calls that put work on one stream, and the other threads that use it."""

    device_id: int
    stream_id: int
    worker_calls: Rows
    last_call: int
    """When the last call began, on any thread, whose work on the stream is in the trace."""
    launch_times: dict[int, Column]
    """When each of the other threads launched kernels, on this stream or another."""


class _Evidence:
    """What a trace knows of who launched what."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._carried = tables.context.get(_LAUNCHERS_TABLE, np.empty(0, _LAUNCHERS))
        self._calls = tables.with_context("api_calls")
        if not has(self._calls, "start", "thread_id", "correlation_id"):
            self._calls = np.empty(0, schema.dtype("api_calls"))

    def hosts(self) -> Rows:
        """Periods of each worker with their hosts. Between two periods, the earlier one holds."""
        counts = self.launch_counts
        if self.has_one_host:
            (only,) = counts  # The usual case, which needs no look at the streams.
            return np.array([(0, 0, w, only) for w in self._tables.info.worker_threads], _HOSTS)
        parts = [np.empty(0, _HOSTS)]
        for stream in self._streams(self._tables.arrays) if counts else ():
            calls = stream.worker_calls
            part = np.zeros(len(calls), _HOSTS)
            part["start"], part["thread_id"] = calls["start"], calls["thread_id"]
            part["host_id"] = turns.waiting_threads(calls, stream.launch_times)
            # A stream that only the worker uses, as for collectives, follows its other calls.
            parts.append(where(part, part["host_id"] != UNKNOWN))
        rows = np.concatenate(parts)
        return _as_periods(rows["start"], rows["thread_id"], rows["host_id"])

    def launchers(self) -> Rows:
        """How each thread stands on each of its streams, after the last work there."""
        work = self._tables.arrays
        if len(self.launch_counts) < 2 or not self._on_worker.any():
            # There are no turns to follow, and a sample of the work shows who uses which stream.
            work = {table: rows[:: 1 + len(rows) // _SAMPLE_ROWS] for table, rows in work.items()}
        found = [
            (last_launch, thread, stream.device_id, stream.stream_id, launches)
            for stream in self._streams(work)
            for thread, last_launch, launches in turns.summarise(
                stream.worker_calls, stream.launch_times, stream.last_call
            )
        ]
        return in_time_order(np.array(found, _LAUNCHERS))[-_MOST_CARRIED:]

    @property
    def has_one_host(self) -> bool:
        counts = self.launch_counts
        return len(counts) == 1 and max(counts.values()) >= turns.FORWARD_LAUNCHES

    @cached_property
    def _on_worker(self) -> Column:
        return is_worker(self._tables, self._calls["thread_id"])

    @cached_property
    def launch_counts(self) -> dict[int, int]:
        """How many `_launch_times` each thread has, with the launches that were carried over."""
        calls, counts = self._calls, dict[int, int]()
        zeros, ones = constant(0, len(calls)), constant(1, len(calls))
        name_ids, threads = column(calls, "name_id").view(np.int32), calls["thread_id"]
        name_ids, threads, sizes = _durations.count(zeros, threads.view(np.int64), name_ids, ones)
        threads = threads.view(np.uint64)
        wanted = self._is_launch(name_ids) & ~is_worker(self._tables, threads)
        for thread, launches in zip(threads[wanted].tolist(), sizes[wanted].tolist(), strict=True):
            counts[thread] = counts.get(thread, 0) + launches
        for thread, launches in self._carried[["thread_id", "launches"]].tolist():
            counts[thread] = counts.get(thread, 0) + launches
        return counts

    @cached_property
    def _launch_times(self) -> dict[int, Column]:
        """When each thread that is no worker launched kernels."""
        calls = self._calls
        wanted = ~self._on_worker & self._is_launch(column(calls, "name_id"))
        threads, times = calls["thread_id"][wanted], calls["start"][wanted]
        return {int(threads[rows[0]]): times[rows] for rows in split(threads)}

    def _is_launch(self, name_ids: Column) -> Column:
        """Without names, any call counts."""
        if not has(self._calls, "name_id"):
            return np.ones(len(name_ids), bool)
        return named(self._tables.strings, name_ids, LAUNCHES)

    def _streams(self, arrays: Mapping[str, Rows]) -> Iterator[_Stream]:
        calls, carried = self._calls, self._carried
        parts = [self._launched(arrays[table]) for table in schema.GPU_TABLES if table in arrays]
        work = np.concatenate([np.empty(0, _WORK), *parts])
        devices, streams = (np.append(work[n], carried[n]) for n in ("device_id", "stream_id"))
        for rows in split(devices, streams):
            # The rows past those of `work` are the carried ones.
            own = take(calls, distinct(work["call"][rows[rows < len(work)]]))
            earlier = carried[rows[rows >= len(work)] - len(work)]
            on_worker = is_worker(self._tables, own["thread_id"])
            threads = distinct(np.append(own["thread_id"][~on_worker], earlier["thread_id"]))
            times = {thread: self._with_carried(thread, earlier) for thread in threads.tolist()}
            own_ends = np.maximum(own["start"], column(own, "end", np.int64))
            yield _Stream(
                int(devices[rows[0]]),
                int(streams[rows[0]]),
                rows_of(start=own["start"], end=own_ends, thread_id=own["thread_id"])[on_worker],
                int(max(own["start"].max(initial=0), earlier["start"].max(initial=0))),
                {thread: launches for thread, launches in times.items() if len(launches)},
            )

    def _launched(self, rows: Rows) -> Rows:
        """The call and the stream of each row whose call is known."""
        work = np.empty(len(rows), _WORK)
        work["call"] = find_calls(self._calls, rows)
        work["device_id"], work["stream_id"] = column(rows, "device_id"), column(rows, "stream_id")
        return where(work, work["call"] >= 0)

    def _with_carried(self, thread: int, carried: Rows) -> Column:
        times = self._launch_times.get(thread, np.empty(0, np.int64))
        if not len(own := carried[carried["thread_id"] == thread]):
            return times
        earlier = np.repeat(own["start"], own["launches"].astype(np.intp))
        return np.sort(np.append(earlier, times), kind="stable")
