"""Which of several threads is waiting for a worker, judged by how they take turns on one stream.

The thread that calls `backward()` has just launched a forward pass, and launches nothing while the
worker runs. A loader launches a few kernels, or launches them in the middle of the worker's.

A stretch is a run of the worker's calls with no pause in it. A pass is many launches by another
thread within one pause, after which that thread lets a whole stretch go by.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.columns import Column
from cuda_monitor.tables import Rows

FORWARD_LAUNCHES = 8
"""Fewer launches than this may be a loader's conversions, and not a pass."""
_PAUSE_NS = 100_000
"""Most gaps within a backward pass are shorter, and a Python thread's turn is longer."""
_QUIET_CALLS = 16
"""A thread seems to wait if it launches nothing during this many calls, or a whole stretch."""
_MOST_RIVALS = 16
"""A thread is forgotten once this many others have made their last launch after its own."""


def waiting_threads(calls: Rows, launch_times: Mapping[int, Column]) -> Column:
    """For each of a worker's calls, the likeliest of these threads, or 0 if none has launched yet.

    That is one that waits, then one that made the latest pass, then the last to launch.
    """
    threads = np.zeros(len(calls), np.uint64)
    best_score, best_launch = np.full(len(calls), -1), np.zeros(len(calls), np.int64)
    for candidate, launches in _candidates(calls, launch_times):
        own = candidate.calls
        score = 2 * candidate.waits + (launches >= FORWARD_LAUNCHES)
        is_later = candidate.last_launch > best_launch[own]
        better = (score > best_score[own]) | ((score == best_score[own]) & is_later)
        threads[own][better] = candidate.thread
        best_score[own][better] = score[better]
        best_launch[own][better] = candidate.last_launch[better]
    return threads


def summarise(
    calls: Rows, launch_times: Mapping[int, Column], now: int
) -> Iterator[tuple[int, int, int]]:
    """Each thread, a time, and a number of launches at that time that stand for its past."""
    calls = np.append(calls, np.zeros(1, calls.dtype))
    calls["start"][-1] = calls["end"][-1] = now + 1  # Ask about a call that would come next.
    for candidate, launches in _candidates(calls, launch_times):
        if candidate.calls.stop == len(calls):
            count = min(max(launches[-1], 1), FORWARD_LAUNCHES)
            yield candidate.thread, candidate.last_launch[-1], count


class _Stretches(NamedTuple):
    """Each stretch's start, end and number of calls, and each call's time and stretch."""

    start: Column
    end: Column
    size: Column
    call_times: Column
    of_call: Column


def _stretches(calls: Rows) -> _Stretches:
    times, reach = np.ascontiguousarray(calls["start"]), np.maximum.accumulate(calls["end"])
    begins = np.append(True, times[1:] - reach[:-1] > _PAUSE_NS)
    of_call = np.cumsum(begins) - 1
    return _Stretches(
        times[begins], reach[np.roll(begins, -1)], np.bincount(of_call), times, of_call
    )


class _Candidate:
    """A thread as it stands at some consecutive `calls`. The arrays have a value for each."""

    def __init__(self, thread: int, times: Column, stretches: _Stretches, calls: slice) -> None:
        self.thread, self.calls, self._times = thread, calls, times
        stretch = stretches.of_call[calls]
        self._launched = self._count_by(stretches.call_times[calls])
        self.last_launch = times[self._launched - 1]

        by_start, by_end = (
            self._count_by(edge[stretch]) for edge in (stretches.start, stretches.end)
        )
        intrudes = by_end > by_start
        # Launching during a stretch shows that the thread's launches until then were no pass.
        self._discounted = np.maximum.accumulate(np.where(intrudes, by_end, 0))

        # The calls of one stretch that have none of the thread's launches between them.
        quiet_run = np.cumsum(np.append(0, np.diff(self._launched + stretch) > 0))
        needed = np.minimum(stretches.size[stretch], _QUIET_CALLS)
        self.waits = np.bincount(quiet_run)[quiet_run] >= needed

        stretch_before = np.searchsorted(stretches.start, self.last_launch, "right")
        pause_start = np.append(0, stretches.end)[stretch_before]
        self.made_pass = ~intrudes & (self._launches_after(pause_start) >= FORWARD_LAUNCHES)

    def launches_that_count(self, latest_pass: Column) -> Column:
        """A pass's worth if the latest is its own, and otherwise those that it has made since."""
        is_own = self.made_pass & (self.last_launch >= latest_pass)
        return np.where(is_own, FORWARD_LAUNCHES, self._launches_after(latest_pass))

    def _launches_after(self, times: Column) -> Column:
        count: Column = self._launched - np.maximum(self._count_by(times), self._discounted)
        return count

    def _count_by(self, times: Column) -> Column:
        return np.searchsorted(self._times, times, "right")


def _candidates(
    calls: Rows, launch_times: Mapping[int, Column]
) -> Iterator[tuple[_Candidate, Column]]:
    """Each thread that is a candidate for any of the calls, with its launches that count."""
    if not len(calls):
        return
    stretches, candidates = _stretches(calls), []
    threads = sorted(launch_times, key=lambda thread: launch_times[thread][-1])
    for index, thread in enumerate(threads):
        times = launch_times[thread]
        first, stop = int(np.searchsorted(stretches.call_times, times[0])), len(calls)
        if index + _MOST_RIVALS < len(threads):
            forgotten = launch_times[threads[index + _MOST_RIVALS]][-1]
            stop = int(np.searchsorted(stretches.call_times, forgotten))
        if first < stop:
            candidates.append(_Candidate(thread, times, stretches, slice(first, stop)))

    latest_pass = np.zeros(len(calls), np.int64)
    for candidate in candidates:
        own_pass = np.where(candidate.made_pass, candidate.last_launch, 0)
        latest_pass[candidate.calls] = np.maximum(latest_pass[candidate.calls], own_pass)
    latest_pass = np.maximum.accumulate(latest_pass)
    for candidate in candidates:
        yield candidate, candidate.launches_that_count(latest_pass[candidate.calls])
