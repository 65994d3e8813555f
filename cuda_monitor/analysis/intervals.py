"""Sets of time, as sorted intervals that do not touch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cuda_monitor.analysis import _coverage
from cuda_monitor.analysis.columns import Column
from cuda_monitor.tables import Rows


@dataclass(frozen=True)
class Intervals:
    """Disjoint intervals in time order."""

    start: Column
    end: Column

    @classmethod
    def union(cls, start: Column, end: Column, chosen: Column | None = None) -> Intervals:
        """The time that any of these intervals covers, or any that the mask `chosen` picks."""
        start, end = start.astype(np.int64, copy=False), end.astype(np.int64, copy=False)
        chosen = np.ones(len(start), bool) if chosen is None else chosen
        if (edges := _coverage.union(start, end, chosen.view(np.uint8))) is None:
            order = np.argsort(start, kind="stable")
            return cls.union(start[order], end[order], chosen[order])
        return cls(*edges)

    @classmethod
    def of(cls, *tables: Rows) -> Intervals:
        """The time that any row of these tables covers."""
        start, end = (np.concatenate([rows[name] for rows in tables]) for name in ("start", "end"))
        return cls.union(start, end)

    @property
    def total(self) -> int:
        """The summed length."""
        return int((self.end - self.start).sum())

    def hold(self, times: Column) -> Column:
        """Which of these times lie in the set. An interval does not hold its end."""
        return self.meet(times, times)

    def hold_ordered(self, times: Column) -> Column:
        """`hold` for times that are in order, of which it reads only a few."""
        edges = np.searchsorted(times, np.stack([self.start, self.end], axis=1).ravel())
        lengths = np.diff(np.maximum.accumulate(edges), prepend=0, append=len(times))
        is_inside: Column = (np.arange(len(lengths)) % 2 == 1).repeat(lengths)
        return is_inside

    def meet(self, start: Column, end: Column) -> Column:
        """Which of these intervals, each with its end, hold any time of the set."""
        opened, closed = (np.ascontiguousarray(edge, np.int64) for edge in (self.start, self.end))
        start, end = start.astype(np.int64, copy=False), end.astype(np.int64, copy=False)
        return _coverage.meet(opened, closed, start, end)

    def within(self, start: Column, end: Column) -> Column:
        """How much of this set lies between each start and end."""
        result: Column = self.before(end) - self.before(start)
        return result

    def before(self, times: Column) -> Column:
        """How much of this set lies before each time."""
        begun = np.searchsorted(self.start, times)
        if not len(self.start):
            return begun
        still_to_run = np.where(begun > 0, np.maximum(self.end[begun - 1] - times, 0), 0)
        result: Column = self._lengths_before[begun] - still_to_run
        return result

    @cached_property
    def _lengths_before(self) -> Column:
        lengths = np.zeros(len(self.start) + 1, np.int64)
        np.subtract(self.end, self.start, out=lengths[1:])
        return np.cumsum(lengths, out=lengths)

    def overlap(self, other: Intervals) -> int:
        """How much time is in both sets."""
        return int(self.within(other.start, other.end).sum())
