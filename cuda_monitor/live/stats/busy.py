"""The time in which a device was busy, from batches that overlap and come out of order."""

from __future__ import annotations

import numpy as np

from cuda_monitor.analysis.columns import Column
from cuda_monitor.analysis.intervals import Intervals

_KEPT = 1 << 18
"""How many separate busy intervals are remembered, so that late records are not counted twice."""


class BusyTime:
    """The union of all intervals given so far. It remembers the latest stretches of it."""

    def __init__(self) -> None:
        self._busy = Intervals(np.empty(0, np.int64), np.empty(0, np.int64))
        self._forgotten_until = 0

    def add(self, start: Column, end: Column) -> int:
        """The nanoseconds that these intervals add. Time before what is remembered adds none."""
        start, end = (np.maximum(times, self._forgotten_until) for times in (start, end))
        cut = int(np.searchsorted(self._busy.end, start.min()))
        old = Intervals(self._busy.start[cut:], self._busy.end[cut:])
        new = Intervals.union(np.append(old.start, start), np.append(old.end, end))
        start = np.append(self._busy.start[:cut], new.start)
        end = np.append(self._busy.end[:cut], new.end)
        if len(end) > _KEPT:
            self._forgotten_until = int(end[-_KEPT - 1])
        self._busy = Intervals(start[-_KEPT:], end[-_KEPT:])
        return new.total - old.total
