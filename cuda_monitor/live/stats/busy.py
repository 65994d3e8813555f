"""The time in which a device was busy, from batches that overlap and come out of order."""

from __future__ import annotations

import numpy as np

from cuda_monitor.analysis.columns import column, distinct_values, where
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.work import timed
from cuda_monitor.live.stats._passes import unite
from cuda_monitor.tables import Rows, Tables, schema

_KEPT = 1 << 18
"""How many separate busy intervals are remembered, so that late records are not counted twice."""
_MOST_SURPLUS_NS = 3_000_000_000
"""An estimate that exceeds its batch's length carries this much over, to offset low ones."""


def device_ids(*parts: Tables) -> list[int]:
    """The devices that have GPU work in any of these, finished or not."""
    tables = [prefix + table for table in schema.GPU_TABLES for prefix in ("", schema.INCOMPLETE)]
    columns = [column(part[table], "device_id") for part in parts for table in tables]
    return sorted({each for ids in columns for each in distinct_values(ids)})


class BusyTime:
    """One device's busy time, up to the end of the latest batch.

    CUPTI delivers a buffer only once all its work has finished, which on a GPU that never idles
    can be minutes later. So the work that it still holds is counted too, and a device with
    unfinished work counts as busy since its last work ended. If that proves too much, as when a
    stream was only waiting, later busy time makes up for it.
    """

    def __init__(self, device_id: int, since: int) -> None:
        self._device_id = device_id
        self._union = _Union(since)
        self._finished_ns = self._reported_ns = self._surplus_ns = 0
        self._newest_unfinished = -1  # The correlation id, as of the batch before.
        self._has_work_since = 0

    def add(
        self, batch: Tables, held: Tables, weight: int = 1, *, is_only_device: bool = False
    ) -> int:
        """The nanoseconds that this batch, and the work held back at its end, add.

        With a `weight`, the work is a sample that stands for so many times as much.
        """
        tables = (timed(part, table) for part in (batch, held) for table in schema.GPU_TABLES)
        if work := list(filter(len, tables if is_only_device else map(self._own, tables))):
            self._finished_ns += self._union.add(work)
        added = max(self._finished_ns + self._running_ns(batch, held) - self._reported_ns, 0)
        self._reported_ns += added
        if weight == 1 or batch.info.start is None or batch.info.end is None:
            return added
        estimate = added * weight + self._surplus_ns
        added = min(estimate, batch.info.end - batch.info.start)
        self._surplus_ns = min(estimate - added, _MOST_SURPLUS_NS)
        return added

    def _running_ns(self, batch: Tables, held: Tables) -> int:
        unfinished = [self._own(held[schema.INCOMPLETE + table]) for table in schema.GPU_TABLES]
        ids = np.concatenate([column(rows, "correlation_id", np.uint64) for rows in unfinished])
        if not len(ids) or batch.info.end is None:
            self._newest_unfinished = -1
            return 0
        # Held records, unlike batches, may have only the low bits of their ids.
        oldest, low_bits = int(ids.min()), np.uint64(0xFFFFFFFF)
        if oldest > self._newest_unfinished:
            calls = batch["api_calls"]
            is_launch = column(calls, "correlation_id", np.uint64) & low_bits == oldest & low_bits
            starts = column(calls, "start", np.int64)[is_launch]
            self._has_work_since = int(starts[starts > 0].min(initial=batch.info.end))
        self._newest_unfinished = int(ids.max())
        return max(batch.info.end - max(self._has_work_since, self._union.end), 0)

    def _own(self, rows: Rows) -> Rows:
        return where(rows, column(rows, "device_id") == self._device_id)


class _Union:
    """The union of all intervals given so far. It remembers the latest stretches of it."""

    def __init__(self, since: int) -> None:
        self._busy = Intervals(np.empty(0, np.int64), np.empty(0, np.int64))
        self._forgotten_until = since

    @property
    def end(self) -> int:
        """When the latest interval ended, or else when the union began."""
        return int(self._busy.end[-1]) if len(self._busy.end) else self._forgotten_until

    def add(self, work: list[Rows]) -> int:
        """The nanoseconds that these tables' rows add. Time before what is remembered adds none."""
        cut = int(np.searchsorted(self._busy.end, min(rows["start"][0] for rows in work)))
        new = old = self._busy.start[cut:], self._busy.end[cut:]
        for rows in sorted(work, key=len):  # So the longest is copied only once.
            new = unite(new, (rows["start"], rows["end"]), self._forgotten_until)
        start, end = (
            np.append(earlier[:cut], times[-_KEPT - 1 :])
            for earlier, times in zip((self._busy.start, self._busy.end), new, strict=True)
        )
        if len(end) > _KEPT:
            self._forgotten_until = int(end[-_KEPT - 1])
        self._busy = Intervals(start[-_KEPT:], end[-_KEPT:])
        return Intervals(*new).total - Intervals(*old).total
