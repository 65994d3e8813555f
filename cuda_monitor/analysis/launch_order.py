"""When the host launched each piece of GPU work, also one whose call is missing."""

from __future__ import annotations

import numpy as np

from cuda_monitor.analysis.attribution import can_attribute
from cuda_monitor.analysis.columns import Column, column, has, pick
from cuda_monitor.analysis.work import find_calls, timed
from cuda_monitor.tables import Rows, Tables, schema
from cuda_monitor.tables.memo import remembered


def usable_calls(tables: Tables) -> Rows:
    """The calls with those of the context, or none if they lack a column that ties them to work."""
    calls = tables.with_context("api_calls")
    if can_attribute(tables) and has(calls, "start", "end", "name_id"):
        return calls
    return np.empty(0, schema.dtype("api_calls"))


def needs_lead(tables: Tables) -> bool:
    """Whether there are calls, but not that of the first work, whose time earlier rows decide."""
    calls = usable_calls(tables)
    firsts = [rows[:1] for table in schema.GPU_TABLES if len(rows := timed(tables, table))]
    if not (len(calls) and firsts):
        return False
    began = min(rows["start"][0] for rows in firsts)
    return any(find_calls(calls, rows)[0] < 0 for rows in firsts if rows["start"][0] == began)


@remembered
def launch_times(tables: Tables, *work: Rows) -> list[Column]:
    """When each row of these tables of work was launched.

    A row whose call is missing goes with the latest row, of any of the tables, that has one and
    began before it. Without such a row it comes before all calls, unless no row has a call.
    """
    calls = usable_calls(tables)
    starts = [column(rows, "start", np.int64) for rows in work]
    if not len(calls):
        return starts
    found = [find_calls(calls, rows) for rows in work]
    if all(own.min(initial=0) >= 0 for own in found):
        return [_starts(calls, own) for own in found]
    order = np.argsort(np.concatenate(starts), kind="stable")
    start, call = np.concatenate(starts)[order], np.concatenate(found)[order]
    known = np.maximum.accumulate(np.where(call >= 0, np.arange(len(call)), -1))
    leads = tables.context.get(schema.LAUNCH_LEADS)
    if leads is not None and len(own := leads["launched"][leads["start"] == start[0]]):
        leading = np.minimum(start, own[0])
    else:
        leading = np.minimum(start, calls["start"][0] - 1) if known[-1] >= 0 else start
    times = np.empty(len(order), np.int64)
    times[order] = np.where(known >= 0, calls["start"][call[known]], leading)
    return np.split(times, np.cumsum(list(map(len, work)))[:-1])


@remembered
def _starts(calls: Rows, found: Column) -> Column:
    return pick(calls["start"], found)
