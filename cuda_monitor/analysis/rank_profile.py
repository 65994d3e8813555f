"""One rank's trace, reduced to a few kilobytes whatever its length."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.columns import Column, sums
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.work import COMMUNICATION, COMPUTE, gpu_work
from cuda_monitor.tables import Health, Tables

JOINED_LATE = "Recording began in mid-run."
"""The health note of a trace whose n-th kernel need not be its peers' n-th."""

_KNOTS = 48
_TRACKED_KERNELS = 12
_LONGEST_NAME = 1000
# Which launches are sampled, as fractions. Multiples of the golden ratio are evenly spread, and
# never keep hitting the same part of a training loop.
_SAMPLED_AT = (np.arange(1, 33) * (5**0.5 - 1) / 2) % 1
GAP_EDGES = 1000 * 2 ** (np.arange(100) / 4)


class KernelLaunches(NamedTuple):
    """The launches of one kernel: how many, how long, and when a fixed sample of them began."""

    launches: int
    total_ns: int
    starts: Column


@dataclass(frozen=True, eq=False)
class Profile:
    """What a comparison of ranks needs to know of one process."""

    name: str
    rank: int | None
    host: str | None
    health: Health
    finished: bool
    knots: Column
    """Times from the first GPU work to the last. Empty if there was none."""
    spent: Column
    """The compute, communication and busy time before each knot: three rows."""
    steady_ns: int
    """The span that the work would take at its middle pace, free of start-up and shutdown."""
    gaps: Column
    """How many idle gaps were at least as long as each of `GAP_EDGES`."""
    tracks: Mapping[str, KernelLaunches]

    @property
    def label(self) -> str:
        return f"process {self.name}" if self.rank is None else f"rank {self.rank}"

    def spent_between(self, start: int, end: int) -> Column:
        """The compute, communication and busy time in a window, interpolated between knots."""
        window = np.array([start, end]) - self.knots[0]
        knots = self.knots - self.knots[0]
        return np.array([np.diff(np.interp(window, knots, row))[0] for row in self.spent])


def profile(tables: Tables, name: str) -> Profile:
    """Reduce one process's trace."""
    rows, strings = gpu_work(tables)
    start, end, activity = (np.ascontiguousarray(rows[key]) for key in ("start", "end", "activity"))
    parts = [activity == COMPUTE, activity == COMMUNICATION, np.ones(len(rows), bool)]
    covers = [Intervals.union(start[part], end[part]) for part in parts]
    knots, steady = start[:0], 0
    if len(rows):
        by_row = start[np.linspace(0, len(rows) - 1, _KNOTS).astype(np.intp)]
        by_time = start[0] + np.linspace(0, end.max() - start[0], _KNOTS).astype(np.int64)
        knots = np.union1d(by_row, by_time)
        margin = len(rows) // 10
        steady = int(end[-1 - margin] - start[margin]) * len(rows) // (len(rows) - 2 * margin)
    gaps = np.sort(covers[-1].start[1:] - covers[-1].end[:-1])

    names = np.ascontiguousarray(rows["name_id"])
    totals = sums(names, end - start, len(strings))
    tracks: dict[str, KernelLaunches] = {}
    for name_id in np.argsort(-totals, kind="stable")[:_TRACKED_KERNELS].tolist():
        if totals[name_id]:
            starts = start[names == name_id]
            sample = starts[(_SAMPLED_AT * len(starts)).astype(np.intp)]
            track = KernelLaunches(len(starts), int(totals[name_id]), sample)
            tracks.setdefault(strings[name_id][:_LONGEST_NAME], track)
    return Profile(
        name=name,
        rank=tables.info.rank,
        host=tables.info.host,
        health=tables.health,
        finished=tables.info.finished,
        knots=knots,
        spent=np.array([cover.before(knots) for cover in covers]),
        steady_ns=steady,
        gaps=len(gaps) - np.searchsorted(gaps, GAP_EDGES),
        tracks=tracks,
    )
