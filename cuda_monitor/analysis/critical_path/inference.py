"""Reads a program's dependencies from the times in its trace.

A trace does not say which stream a sync was for, or which event a stream waited for. So whatever
ended last before a wait was over is taken to be what was awaited. The link that decided a time gets
the delay that was recorded. Every other link gets a usual delay, so that it has slack.
"""

from __future__ import annotations

import re

import numpy as np

from cuda_monitor.analysis.code_loading import code_loading
from cuda_monitor.analysis.columns import Column, split, where
from cuda_monitor.analysis.critical_path.dependencies import UNLINKED, Delays, Dependencies, Links
from cuda_monitor.analysis.critical_path.frameworks import Framework, framework
from cuda_monitor.analysis.critical_path.holes import Holes
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.launch_order import launch_times, usable_calls
from cuda_monitor.analysis.name_patterns import ALLOCATES, LOADS_CODE, SYNCHRONIZES, named
from cuda_monitor.analysis.steps import NO_STEPS, Steps
from cuda_monitor.analysis.work import find_calls, gpu_work
from cuda_monitor.tables import Rows, Strings, Tables
from cuda_monitor.tables.container import take

_WAITS = re.compile(r"Synchronize|^(?:cu|cuda|hip)(?:Mem)?Free(?!.*Async)")
_COPIES_AND_WAITS = re.compile(r"Memcpy(?!.*Async)")
_PAGEABLE = re.compile(r"^memcpy .*pageable")
_DOWNLOAD = re.compile(r"^memcpy dtoh")

CALL_NS, _WAKE_NS, _START_NS, _GAP_NS = 5_000, 3_000, 2_000, 1_300
"""Usual times: of a call, from work's end to a sync's return, from a launch's return to the start
of its work, and between two queued kernels."""
_SKEW_NS = 50_000
"""How far the GPU's clock may be from the host's."""
_EVENT_NS = 50_000
"""Work that starts this soon after another stream's ended may have waited for it."""
_SHORTEST_QUEUE, _USUAL_QUEUE, _NEARLY_FULL = 256, 1024, 0.9
"""How many rows the driver's queue holds. Events and large arguments leave room for fewer."""
_HIDDEN_WAIT_NS, _FAR_AHEAD = 500_000, 8


def dependencies(tables: Tables, parts: Steps = NO_STEPS) -> Dependencies:
    """The dependencies of all the trace's GPU work. Without calls, only work has any.

    `parts` are the parts of the run that the trace holds, which tell where it has holes.
    """
    work, strings = gpu_work(tables)
    calls, launch = _notable_calls(tables, work)
    owner = launch
    if (launch < 0).any():
        neighbours = np.searchsorted(calls["start"], launch_times(tables, work)[0], "right") - 1
        owner = np.where(launch >= 0, launch, neighbours)
    order = np.argsort(owner, kind="stable")
    positions = np.empty(len(work), np.int32)
    positions[order] = np.arange(len(work))
    # Only kernels have names of the trace's own, and they keep their order among the other work.
    kernel_rows = positions[work["name_id"] < len(tables.strings)]
    work, launch, owner = take(work, order), launch[order], owner[order]
    origin = int(min([*calls["start"][:1], *([work["start"].min()] if len(work) else [])] or [0]))

    launched_at = np.where(owner >= 0, np.append(calls["start"], 0)[owner], work["start"])
    holes = Holes.between(parts, calls["start"], launched_at)

    waits = _CallWaits(calls, work, strings, owner, launch, holes, origin)
    if len(holes.resumed):
        waits.add_waits_for_missing_work(code_loading(tables))
    used = framework(tables)
    if used is Framework.JAX:
        waits.add_hidden_waits()
    after, same_thread, pause, thread_pause = _host_chain(calls, waits.returned, holes, origin)
    same_stream, other_stream, *starts = _work_chain(
        calls, work, launch, waits.cost, holes.drained_at(launched_at), origin
    )
    awaited = waits.awaited, waits.waits_for_other_devices()
    links = after, same_thread, *awaited, owner, launch, same_stream, other_stream
    delays = pause, thread_pause, waits.cost, waits.wake, *starts, work["end"] - work["start"]
    return Dependencies(
        calls,
        work,
        kernel_rows,
        strings,
        used,
        origin,
        Links(*(np.ascontiguousarray(values, np.int32) for values in links)),
        Delays(*(np.ascontiguousarray(values, np.int64) for values in delays)),
        launched_at,
        holes,
    )


def _notable_calls(tables: Tables, work: Rows) -> tuple[Rows, Column]:
    """The calls that matter, and each row's index among them. The rest count as the host's code."""
    calls = usable_calls(tables)
    found = find_calls(calls, work) if len(calls) and len(work) else np.full(len(work), -1)
    launches = np.zeros(len(calls) + 1, bool)
    launches[found] = True
    launches = launches[:-1]
    strings, names = tables.strings, calls["name_id"]
    holds_up = named(strings, names, SYNCHRONIZES) | named(strings, names, ALLOCATES)
    # A thread that launches nothing, such as a watchdog, holds up nothing by waiting.
    is_launcher = np.isin(calls["thread_id"], calls["thread_id"][launches])
    keep = launches | (holds_up & is_launcher) | named(strings, names, LOADS_CODE)
    kept = np.flatnonzero(keep)
    for own in split(calls["thread_id"][kept]):
        rows = kept[own]
        is_nested = calls["start"][rows[1:]] < np.maximum.accumulate(calls["end"][rows])[:-1]
        keep[rows[1:][is_nested & ~launches[rows[1:]]]] = False
    return where(calls, keep), np.append(np.cumsum(keep) - 1, -1)[found]


class _QueuedWork:
    """Some rows of work. Its methods take times, and how many of all rows were launched by each."""

    def __init__(self, ends: Column, rows: Column, by_end: Column) -> None:
        self._all_ends, self._rows, self._by_end, self._ends = ends, rows, by_end, ends[by_end]

    def only(self, is_kept: Column) -> _QueuedWork:
        rows, by_end = (each[is_kept[each]] for each in (self._rows, self._by_end))
        return _QueuedWork(self._all_ends, rows, by_end)

    def depth(self, launched: Column, times: Column) -> Column:
        """How many are launched and have not ended."""
        return np.searchsorted(self._rows, launched) - np.searchsorted(self._ends, times, "right")

    def last_ended(self, launched: Column, times: Column) -> Column:
        """The last to end by each time, if it was launched by then, and else the newest."""
        found = np.append(self._by_end, -1)[np.searchsorted(self._ends, times, "right") - 1]
        newest = np.append(self._rows, -1)[np.searchsorted(self._rows, launched) - 1]
        newest = np.where(self._all_ends[newest] <= times, newest, -1)
        return np.where(found < launched, found, newest)


class _CallWaits:
    """For each call, the work that it waits for, and its time apart from that."""

    def __init__(
        self,
        calls: Rows,
        work: Rows,
        strings: Strings,
        owner: Column,
        launch: Column,
        holes: Holes,
        origin: int,
    ) -> None:
        self._calls, self._work, self._origin = calls, work, origin
        self._blocks, self._drained = holes.before(calls["start"]), holes.drained_at(calls["start"])
        self._is_sync = named(strings, calls["name_id"], _WAITS)
        by_end = np.argsort(work["end"], kind="stable")
        self._queued = _QueuedWork(work["end"], np.arange(len(work)), by_end)
        self._launched = np.searchsorted(owner, np.arange(len(calls)), "right")
        self.returned = calls["end"].copy()
        self.awaited, self.wake = np.full(len(calls), -1), np.full(len(calls), UNLINKED)
        self.cost = calls["end"] - calls["start"]
        if not (len(calls) and len(work)):
            return
        last = self._launched - 1
        has_work = np.append(launch, -1)[last] == np.arange(len(calls))
        launches = np.flatnonzero(has_work)
        devices = work["device_id"][last[launches]]
        for own in split(devices):
            queue = self._queued.only(work["device_id"] == devices[own[0]])
            self._add_full_queue(launches[own], queue)

        syncs = np.flatnonzero(self._is_sync & (last >= 0))
        ended = self._queued.last_ended(self._launched[syncs], calls["end"][syncs])
        lateness = work["end"][last[syncs]] - calls["end"][syncs]
        self._wait(syncs, np.where((lateness > 0) & (lateness < _SKEW_NS), last[syncs], ended))

        names = work["name_id"][last]
        is_pageable = named(strings, names, _PAGEABLE)
        blocks = named(strings, calls["name_id"], _COPIES_AND_WAITS) | is_pageable
        # A small upload is staged at once. Only a download is sure to be waited for.
        skew = np.where(named(strings, names, _DOWNLOAD), _SKEW_NS, 0)
        copies = np.flatnonzero(has_work & blocks & (work["start"][last] < calls["end"] + skew))
        self._wait(copies, last[copies])

    def _wait(self, calls: Column, work: Column, cost: Column | int = CALL_NS) -> None:
        start, end = self._calls["start"][calls], self.returned[calls]
        ended = self._work["end"][work]
        was_held = (work >= 0) & (ended > start)
        wake = np.where(was_held, end - ended, np.minimum(end - ended, _WAKE_NS))
        self.awaited[calls], self.wake[calls] = work, np.where(work >= 0, wake, UNLINKED)
        self.cost[calls] = np.where(was_held, np.minimum(end - start, cost), end - start)

    def _add_full_queue(self, launches: Column, queue: _QueuedWork) -> None:
        """A launch waits while the driver's queue for its device is full.

        A busy machine slows a launch at any depth of the queue. Taken for a wait, that launch would
        limit the host's lead in every replay. So the queue counts as full only about as deep as it
        gets, and only if slow launches take most of the time there.
        """
        cost, end = self.cost[launches], self.returned[launches]
        rows = np.diff(self._launched, prepend=0)[launches]
        usual = _unhindered_cost(self._calls["name_id"][launches], cost, rows)
        queued = queue.depth(self._launched[launches], end)
        length = min(queued.max(initial=0), _USUAL_QUEUE)
        is_deep = queued >= max(_NEARLY_FULL * length, _SHORTEST_QUEUE)
        is_slow = is_deep & (usual < cost)
        if 2 * cost[is_slow].sum() <= cost[is_deep].sum():
            return
        launches, usual = launches[is_slow], usual[is_slow]
        ended = queue.last_ended(self._launched[launches], end[is_slow])
        was_held = (ended >= 0) & (self._work["end"][ended] > self._calls["start"][launches])
        self._wait(launches[was_held], ended[was_held], usual[was_held])

    def waits_for_other_devices(self) -> Column:
        """For each call and device, work that the call waits for though it was done in time.

        Only the device that finishes last is seen to hold the host up, but another would once that
        one is faster. So if a device has finished by the last sync before its next launch, that
        sync is taken to wait for it, directly or through an event.
        """
        devices = split(self._work["device_id"])
        found = np.full((len(self._calls), len(devices) if devices[1:] else 0), -1, np.int32)
        syncs = np.flatnonzero(self._is_sync)
        launched, returned = self._launched[syncs], self.returned[syncs]
        for awaited, rows in zip(found.T, devices, strict=False):
            ends = self._work["end"][rows]
            is_latest = ends == np.maximum.accumulate(ends)
            count = np.searchsorted(rows, launched)
            latest = np.append([-1], np.maximum.accumulate(np.where(is_latest, rows, -1)))[count]
            is_last_sync = np.diff(count, append=-1) != 0
            is_wait = is_last_sync & (self._work["end"][latest] <= returned)
            awaited[syncs[is_wait]] = latest[is_wait]
        return found

    def add_waits_for_missing_work(self, loading: Intervals) -> None:
        """A host that is ahead makes its first calls after a hole while the missing work runs.

        What they waited for that work would pass for their own time, which no fix could shorten.
        """
        start, end = self._calls["start"], self._calls["end"]
        is_early = (start < self._drained) & ~loading.meet(start, end)
        ended = np.append(self._work["end"], 0)[self.awaited]
        is_unexplained = ended < np.minimum(self._drained, end - _SKEW_NS)
        is_held = self._is_sync & is_unexplained & (end - start > 2 * CALL_NS)
        self._wait_for_missing_work(np.flatnonzero(is_early & is_held), CALL_NS)

        rows = np.diff(self._launched, prepend=0)
        launches = np.flatnonzero(rows)
        cost, blocks = (end - start)[launches], self._blocks[launches]
        usual = _unhindered_cost(self._calls["name_id"][launches], cost, rows[launches])
        is_open = (is_early & (self.awaited < 0))[launches]
        is_slow = is_open & (usual < cost)
        # The queue's depth is not known here, so only the share of slow launches shows it full.
        is_full = 2 * np.bincount(blocks, cost * is_slow) > np.bincount(blocks, cost * is_open)
        is_slow &= is_full[blocks]
        self._wait_for_missing_work(launches[is_slow], usual[is_slow])

    def _wait_for_missing_work(self, calls: Column, cost: Column | int) -> None:
        self.awaited[calls], self.wake[calls] = -1, self.returned[calls] - self._origin
        self.cost[calls] = np.minimum(self.cost[calls], cost)

    def add_hidden_waits(self) -> None:
        """Count as a wait each pause that the GPU's progress seems to have ended.

        JAX waits for results, and for room among its computations in flight, without a CUDA call.
        """
        pauses = self._calls["start"][1:] - np.maximum.accumulate(self.returned)[:-1]
        is_long = (pauses >= _HIDDEN_WAIT_NS) & (np.diff(self._blocks) == 0)
        calls = np.flatnonzero(is_long & (self._launched[:-1] > 0))
        resumed, pauses = self._calls["start"][calls + 1], pauses[calls]
        awaited = self._queued.last_ended(self._launched[calls], resumed)
        drained = self._drained[calls]
        seen = np.append(self._work["end"], 0)[awaited]
        ended = np.maximum(seen, np.minimum(drained, resumed))
        lead = np.maximum(self._work["end"][self._launched[calls] - 1], drained) - resumed
        is_wait = (ended > 0) & (resumed - ended < pauses / 2)
        is_wait &= (lead <= 0) | (lead >= _FAR_AHEAD * pauses)
        self.returned[calls[is_wait]] = ended[is_wait]
        is_seen = is_wait & (ended == seen)
        self._wait(calls[is_seen], awaited[is_seen], self.cost[calls[is_seen]])
        calls = calls[is_wait & ~is_seen]
        self._wait_for_missing_work(calls, self.cost[calls])


def _unhindered_cost(names: Column, cost: Column, rows: Column) -> Column:
    """The time of each launch of so many rows, or the usual time if it took far longer than that.

    The usual time has a limit, since in a long loop of like kernels nearly every launch waits.
    """
    usual = np.zeros(len(cost), np.int64)
    for own in split(names):
        usual[own] = np.percentile(cost[own], 10)
    usual = np.minimum(usual, 2 * CALL_NS * rows)
    return np.where(cost > 2 * usual + CALL_NS, usual, cost)


def _host_chain(calls: Rows, returned: Column, holes: Holes, origin: int) -> tuple[Column, ...]:
    """Threads take turns, as when one runs the backward pass, so a call follows any thread's."""
    indices, start = np.arange(len(calls)), calls["start"]
    same_thread = np.full(len(calls), -1)
    for own in split(calls["thread_id"]):
        same_thread[own[1:]] = own[:-1]
    by_end = np.argsort(returned, kind="stable")
    after = np.append(by_end, -1)[np.searchsorted(returned[by_end], start, "right") - 1]
    blocks = np.append(holes.before(start), 0)
    after = np.where((after < indices) & (blocks[after] == blocks[:-1]), after, indices - 1)
    ends = np.append(returned, origin)
    thread_pause = np.where(same_thread >= 0, np.minimum(start - ends[same_thread], 0), UNLINKED)
    return after, same_thread, start - ends[after], thread_pause


def _work_chain(
    calls: Rows, work: Rows, launch: Column, cost: Column, drained: Column, origin: int
) -> tuple[Column, ...]:
    """Each row's links to its own stream and to another, and the three delays before its start."""
    indices, start, ends = np.arange(len(work)), work["start"], np.append(work["end"], origin)
    same_stream = np.full(len(work), -1)
    for own in split(work["device_id"], work["stream_id"]):
        # The branches of a graph overlap on one stream, so the latest end counts, not the last row.
        is_latest = ends[own] == np.maximum.accumulate(ends[own])
        same_stream[own[1:]] = np.maximum.accumulate(np.where(is_latest, own, -1))[:-1]
    by_end = np.argsort(work["end"], kind="stable")
    other = np.append(by_end, -1)[np.searchsorted(ends[by_end], start, "right") - 1]

    latency = start - np.append(calls["start"], origin)[launch]
    gap, event_gap = start - ends[same_stream], start - ends[other]
    is_first = np.diff(launch, prepend=-1) != 0
    usual_latency = np.where(is_first, np.append(cost, 0)[launch] + _START_NS, 0)
    is_event = (other >= 0) & (other < indices) & (other != same_stream)
    is_event &= (event_gap < _EVENT_NS) | (launch[other] == launch)

    never = -UNLINKED
    launch_slack = np.where(launch >= 0, latency - usual_latency, never - 1)
    stream_slack = np.where(same_stream >= 0, np.maximum(gap - _GAP_NS, 0), never)
    by_event = is_event & (event_gap < np.minimum(launch_slack, stream_slack))
    by_launch = ~by_event & (launch_slack < stream_slack) & (stream_slack > 0)
    by_stream = ~by_event & ~by_launch
    # What started by the end of the missing work was queued behind it, and not slow to start.
    by_missing = by_launch & (start < drained + _EVENT_NS) & (launch_slack > 0)
    by_launch &= ~by_missing
    event_gap = np.where(by_missing, start - origin, event_gap)
    idle_latency = np.where(launch >= 0, np.minimum(latency, usual_latency), UNLINKED)
    idle_gap = np.where(same_stream >= 0, np.minimum(gap, _GAP_NS), UNLINKED)
    return (
        same_stream,
        np.where(by_event, other, -1),
        np.where(by_launch, latency, idle_latency),
        np.where(by_stream, gap, idle_gap),
        np.where(by_event | by_missing, event_gap, UNLINKED),
    )
