"""Statistics of durations by group, and the summary by name.

That is often the first thing asked after a stop, so this module imports little.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cuda_monitor.analysis import _durations, _groups
from cuda_monitor.analysis.columns import Column, constant, largest_first, rows_of, sums, texts
from cuda_monitor.analysis.work import executions
from cuda_monitor.tables import Rows, Strings, Tables

if TYPE_CHECKING:
    from cuda_monitor.analysis.pieces.tally import DurationTally

TALLIED = "tallied"
"""A summary that is given a tally adds its durations to it, under the numbers in this column."""


class Durations(NamedTuple):
    """How often each duration occurs in each group. A pair of them can have several entries."""

    groups: Column
    values: Column
    counts: Column

    @classmethod
    def of(cls, start: Column, end: Column, groups: Column) -> Durations:
        return cls(*_durations.count(start, end, groups, constant(1, len(groups))))

    def regrouped(self, numbers: Column) -> Durations:
        """With the durations of each group `i` in the group `numbers[i]`."""
        return self._replace(groups=numbers.astype(np.int32, copy=False).take(self.groups))

    def at(self, entries: Column) -> Durations:
        """Only these entries, in this order."""
        return Durations(*(values.take(entries) for values in self))

    def in_group_order(self, group_count: int) -> tuple[Durations, Column]:
        """The entries by group, and edges: those of group `i` are `edges[i]:edges[i + 1]`."""
        if len(self.groups) and not 0 <= self.groups.min() <= self.groups.max() < group_count:
            raise IndexError("A row refers to a name that the trace does not have.")
        ordered = self.at(_groups.order_by(self.groups, group_count)[0])
        edges = np.searchsorted(ordered.groups, np.arange(group_count + 1, dtype=np.int32))
        return ordered, edges.astype(np.int32)

    def totals(self, group_count: int) -> Column:
        return sums(self.groups, self.values * self.counts, group_count)

    def describe(self, group_count: int, tally: DurationTally | None = None) -> dict[str, Column]:
        """The count, total, mean, extremes and percentiles of each group.

        With a tally, the percentiles are left for that to give.
        """
        (_, values, counts), edges = self.in_group_order(group_count)
        bounds = np.arange(group_count + 1)
        stats = as_columns(
            _durations.describe(values, counts, edges[:-1], edges[1:], bounds, tally is None)
        )
        if tally is not None:
            tally.add(*self)
            stats[TALLIED] = bounds[:-1]
        return stats


def name_summary(tables: Tables, tally: DurationTally | None = None) -> Rows:
    """Kernel time by name."""
    return by_name(*executions(tables, ("name_id",), "A summary by name"), tally)


def by_name(rows: Rows, strings: Strings, tally: DurationTally | None) -> Rows:
    """A summary of rows by their `name_id`."""
    durations = Durations.of(rows["start"], rows["end"], rows["name_id"].view(np.int32))
    return ranked(name=texts(strings), **durations.describe(len(strings), tally))


def as_columns(statistics: Sequence[Column]) -> dict[str, Column]:
    """The result of `_durations.describe`, with a summary's column names."""
    count, total, least, most, median, p99 = statistics
    return {
        "count": count,
        "total_ns": total,
        "mean_ns": total / np.maximum(count, 1),
        "min_ns": least,
        "p50_ns": median,
        "p99_ns": p99,
        "max_ns": most,
    }


def ranked(**columns: Column) -> Rows:
    """These columns as rows, largest total first, without the empty groups."""
    rows = rows_of(**columns)[columns["count"] > 0]
    return largest_first(rows, rows["total_ns"])
