"""Which call launched each piece of GPU work, and which scopes were open around that call.

A call is inside the ranges that are open on its thread when it starts. A call on a framework's
worker thread is also inside those of its host: the thread that the worker is working for.

Backward work and replayed nodes are also inside the scopes that their origin carries. Those have
names but no ranges, so only the functions that go by name or by path take them in.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuda_monitor._errors import UsageError
from cuda_monitor.analysis import _groups, _stacks, workers
from cuda_monitor.analysis.carried_scopes import carried_scopes, extend_path
from cuda_monitor.analysis.columns import (
    Column,
    column,
    extents,
    group,
    has,
    rows_of,
    sums,
    texts,
    where,
)
from cuda_monitor.analysis.slices import Slices
from cuda_monitor.analysis.work import find_calls, gpu_work
from cuda_monitor.tables import Rows, Strings, Tables, schema
from cuda_monitor.tables.container import distinct, in_time_order, join, take
from cuda_monitor.tables.memo import remembered

_FEW_ROWS = 8
"""With this many calls for each row, sorting the rows is quicker than a counter for each call."""


class Moments(NamedTuple):
    """Points in time, in order. Those of one section have the same thread and the same host."""

    rows: Column
    """For each moment, the index of the row that it stands for."""
    times: Column
    sections: Column
    section_threads: Column
    section_hosts: Column
    """A thread that borrows no scopes is its own host."""

    @property
    def threads(self) -> Column:
        return self.section_threads.take(self.sections)

    @property
    def hosts(self) -> Column:
        return self.section_hosts.take(self.sections)


@dataclass(frozen=True)
class Membership:
    """Which rows are inside which ranges.

    The rows are put in an order in which those of one range form a slice, or a few. So a thousand
    ranges that are open together take a thousand slices, and nothing for each row.
    """

    order: Column
    """The rows' indices in that order, without the rows whose launch is not known."""
    slices: Slices
    range_id: Column
    """For each slice, its range. Of slices that begin together, an outer range's comes first."""
    name_id: Column

    def once_by_name(self) -> Membership:
        """By name, with each row only in the outermost range of that name, as in a recursion."""
        by_name = np.lexsort((self.slices.first, self.name_id))
        first, stop = self.slices.first[by_name], self.slices.stop[by_name]
        # The offset keeps one name's running maximum from reaching into the next name.
        offset = self.name_id[by_name].astype(np.int64) * (len(self.order) + 1)
        taken_until = np.maximum.accumulate(offset + stop)
        first[1:] = np.maximum(first[1:], taken_until[:-1] - offset[1:])
        left = first < stop
        slices, kept = Slices(first[left], stop[left]), by_name[left]
        return Membership(self.order, slices, self.range_id[kept], self.name_id[kept])

    def durations(self, rows: Rows) -> Column:
        """How long each row ran, in the order that the slices refer to."""
        return _groups.durations(rows["start"], rows["end"], self.order)

    def inside(self, name_id: int, row_count: int) -> NDArray[np.bool_]:
        """Which rows are in a scope of this name, at any depth."""
        named = self.name_id == name_id
        slices = Slices(self.slices.first[named], self.slices.stop[named])
        found = np.zeros(row_count, bool)
        found[self.order[slices.covered(len(self.order))]] = True
        return found

    def holds(self, name_ids: Column, places: Column) -> Column:
        """Whether each place in the order is in a scope of its name. Call `once_by_name` first."""
        width = len(self.order) + 1
        edges = self.name_id.astype(np.int64)[:, None] * width + np.stack(self.slices, axis=1)
        passed = np.searchsorted(edges.ravel(), name_ids.astype(np.int64) * width + places, "right")
        is_inside: Column = passed % 2 == 1
        return is_inside

    def with_rows(self, rows: Column, name_ids: Column) -> Membership:
        """By name, with each of these rows also in the scope of its name, and in no range."""
        counts = np.bincount(name_ids)
        names = np.flatnonzero(counts)
        stop = len(self.order) + np.cumsum(counts[names])
        first = np.append(self.slices.first, stop - counts[names]).astype(np.int32)
        stop = np.append(self.slices.stop, stop).astype(np.int32)
        all_names = np.append(self.name_id, names).astype(np.uint32)
        by_name = np.argsort(all_names, kind="stable")
        return Membership(
            np.append(self.order, rows[_groups.order_by(name_ids, len(counts))[0]]),
            Slices(first[by_name], stop[by_name]),
            np.append(self.range_id, np.zeros(len(names), np.uint64))[by_name],
            all_names[by_name],
        )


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


def require_calls(tables: Tables) -> None:
    """Raise an error that says what to record, unless `can_attribute`."""
    if not can_attribute(tables):
        raise UsageError(
            "This trace lacks the API calls that tie GPU work to the code that launched it."
            " Record with the 'default' preset, or select api_calls with start, thread_id and"
            " correlation_id, and correlation_id for the GPU work."
        )


def _calls(tables: Tables, rows: Rows) -> Rows:
    require_calls(tables)
    if not isinstance(rows, np.ndarray) or rows.ndim != 1 or not has(rows, "correlation_id"):
        raise UsageError("Pass an array of rows with a correlation_id, such as trace.kernels[:10].")
    return tables.with_context("api_calls")


def launch_calls(tables: Tables, rows: Rows) -> NDArray[np.int32]:
    """For each row, the index of its call in `tables.with_context("api_calls")`, or -1."""
    return find_calls(_calls(tables, rows), rows)


@remembered
def host_spans(tables: Tables) -> Rows:
    """When each range was open on a thread: a suspended task's scope only while the task ran.

    NVTX start/end ranges hold nothing, and are left out. The spans are in start order, and of two
    that begin together, the outer one comes first.
    """
    ranges = tables.with_context("ranges")
    source = column(ranges, "source")
    ranges = where(
        ranges, (source != schema.SOURCE_TASK) & (source != schema.SOURCE_NVTX_START_END)
    )
    own = np.zeros(len(ranges), schema.dtype("task_runs"))
    for name in own.dtype.names or ():
        own[name] = column(ranges, "id" if name == "range_id" else name)
    spans = in_time_order(join("task_runs", [own, tables.with_context("task_runs")]))
    same_start = np.flatnonzero(spans["start"][1:] == spans["start"][:-1])
    is_tied = np.zeros(len(spans), bool)
    is_tied[same_start] = is_tied[same_start + 1] = True
    tied = spans[is_tied]
    spans[is_tied] = tied[np.lexsort((tied["range_id"], -tied["end"], tied["start"]))]
    return spans


def start_end_ranges(tables: Tables) -> Rows:
    """The NVTX ranges that were begun with nvtxRangeStart, and not pushed."""
    ranges = tables.with_context("ranges")
    return where(ranges, column(ranges, "source") == schema.SOURCE_NVTX_START_END)


def moments_at(tables: Tables, times: Column, threads: Column) -> Moments:
    """These times, which must be in order, on these threads."""
    rows = np.arange(len(times), dtype=np.int32)
    return _moments(tables, rows, times, threads, rows)


@remembered
def launch_moments(tables: Tables, rows: Rows) -> Moments:
    """The launches of those rows whose call is known."""
    calls = _calls(tables, rows)
    found = find_calls(calls, rows)
    if _FEW_ROWS * len(rows) > len(calls):
        order, launches = _groups.order_by(found, len(calls))
    else:
        order = np.argsort(found, kind="stable")[np.count_nonzero(found < 0) :].astype(np.int32)
        launches = found[order]
    times, threads = column(calls, "start", np.int64), column(calls, "thread_id", np.uint64)
    return _moments(tables, order, times, threads, launches)


def _moments(
    tables: Tables, rows: Column, times: Column, threads: Column, chosen: Column
) -> Moments:
    changes = workers.host_changes(tables)
    if (changes["host_id"] == workers.UNKNOWN).any():
        changes = in_time_order(np.concatenate([changes, _hosts_by_ranges(tables)]))
    times, sections, keys = _stacks.sections(times, threads, chosen, changes)
    return Moments(rows, times, sections, *np.array(keys, np.uint64).reshape(-1, 2).T)


def _hosts_by_ranges(tables: Tables) -> Rows:
    """Changes of the host that stands in for an unknown one, as where workers do all the launching.

    It is the main thread if that is in a range, and else the last thread to enter one.
    """
    spans = host_spans(tables)
    spans = spans[~workers.is_worker(tables, spans["thread_id"])]
    times = distinct(np.append(spans["start"], spans["end"]))
    owners = spans["thread_id"].copy()
    main = np.full(len(times), tables.info.pid or 0, np.uint64)
    found = _stacks.innermost(spans, times, main)
    spans["thread_id"] = tables.info.pid or 0  # As if one thread had entered them all.
    found = np.where(found >= 0, found, _stacks.innermost(spans, times, main))
    hosts = np.zeros(len(times), np.uint64)
    hosts[found >= 0] = owners[found[found >= 0]]
    threads = np.full(len(times), workers.UNKNOWN, np.uint64)
    return rows_of(start=times, thread_id=threads, host_id=hosts)


def members_at(tables: Tables, moments: Moments, apart: Sequence[Column] = ()) -> Membership:
    """Which of these moments are in which ranges. No slice mixes values of the columns `apart`."""
    spans = host_spans(tables)
    rows, times, sections, threads, hosts = moments
    if apart:
        parts, firsts = group(sections, *apart)
        sections, threads, hosts = parts, threads[sections[firsts]], hosts[sections[firsts]]
    order, (span, first, stop) = _stacks.slices(spans, times, rows, sections, threads, hosts)
    return Membership(order, Slices(first, stop), spans["range_id"][span], spans["name_id"][span])


def scope_members(tables: Tables, rows: Rows, apart: Sequence[str] = ()) -> Membership:
    """Which of these rows were launched in which ranges. `apart` names columns of the rows."""
    moments = launch_moments(tables, rows)
    return members_at(tables, moments, [rows[name][moments.rows] for name in apart])


def _path_groups_at(tables: Tables, moments: Moments) -> tuple[Column, list[str]]:
    """For each moment an index into a list of paths, and that list, which begins with `""`."""
    spans, times, threads, hosts = host_spans(tables), moments.times, moments.threads, moments.hosts
    inner, paths = _stacks.paths(spans, tables.strings, times, threads)
    borrowing = np.flatnonzero(hosts != threads)
    outer, outer_paths = _stacks.paths(spans, tables.strings, times[borrowing], hosts[borrowing])
    pairs, firsts = group(outer, inner[borrowing])
    whole = [
        f"{outer_paths[o]}/{paths[i]}" if o and i else outer_paths[o] or paths[i]
        for o, i in zip(outer[firsts].tolist(), inner[borrowing[firsts]].tolist(), strict=True)
    ]
    inner[borrowing] = pairs + len(paths)
    return inner, [*paths, *whole]


def paths_at(tables: Tables, moments: Moments) -> NDArray[np.object_]:
    """For each moment, the names of its scopes from the outside in, joined by slashes."""
    groups, paths = _path_groups_at(tables, moments)
    found: NDArray[np.object_] = texts(paths)[groups]
    return found


def path_groups(tables: Tables, rows: Rows) -> tuple[Column, list[str]]:
    """For each row an index into a list of scope paths, and that list, in which paths can repeat.

    A path has the scopes around the launch, and then those that the row's origin carries.
    """
    moments = launch_moments(tables, rows)
    groups = np.zeros(len(rows), np.int32)
    groups[moments.rows], paths = _path_groups_at(tables, moments)
    carried = carried_scopes(tables, rows)
    launched = groups[carried.rows]
    pairs, firsts = group(launched, carried.groups)
    groups[carried.rows] = pairs + len(paths)
    combinations = zip(launched[firsts].tolist(), carried.groups[firsts].tolist(), strict=True)
    return groups, paths + [extend_path(paths[p], carried.chains[c]) for p, c in combinations]


def scope_paths(tables: Tables, rows: Rows) -> NDArray[np.object_]:
    """For each row, the scopes that it is in, as in `"step/forward"`, or `""`."""
    groups, paths = path_groups(tables, rows)
    found: NDArray[np.object_] = texts(paths)[groups]
    return found


def members_by_name(tables: Tables, rows: Rows) -> tuple[Membership, Strings]:
    """Which rows are in the scopes of each name, once each, by their launch or by their origin.

    The slices are in the order of their names. These refer to the strings that come with them,
    which are the trace's followed by the names that only origins have.
    """
    launched = scope_members(tables, rows).once_by_name()
    carried = carried_scopes(tables, rows)
    if not len(carried.rows):
        return launched, tables.strings
    ids = {text: index for index, text in enumerate(tables.strings)}
    added = sorted({name for chain in carried.chains for name in chain} - ids.keys())
    ids |= {name: len(tables.strings) + index for index, name in enumerate(added)}
    chains = [[ids[name] for name in dict.fromkeys(chain)] for chain in carried.chains]
    places = np.full(len(rows), -1, np.int32)
    places[launched.order] = np.arange(len(launched.order), dtype=np.int32)
    joining, joined = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
    carriers, groups = carried.rows.astype(np.int32), carried.groups
    for level in zip_longest(*chains, fillvalue=-1):
        names = np.array(level, np.int32)[groups]
        carriers, groups, names = (values[names >= 0] for values in (carriers, groups, names))
        is_new = ~launched.holds(names, places[carriers])
        joining.append(carriers[is_new])
        joined.append(names[is_new])
    strings = Strings([*tables.strings, *added])
    return launched.with_rows(np.concatenate(joining), np.concatenate(joined)), strings


def innermost_names(tables: Tables, rows: Rows) -> NDArray[np.uint32]:
    """For each row, the string id of the innermost scope that launched it, or 0."""
    return innermost_names_at(tables, launch_moments(tables, rows), len(rows))


def innermost_names_at(tables: Tables, moments: Moments, row_count: int) -> NDArray[np.uint32]:
    """For each row that the moments stand for, the string id of its innermost scope, or 0."""
    spans, times, threads, hosts = host_spans(tables), moments.times, moments.threads, moments.hosts
    found = _stacks.innermost(spans, times, threads)
    borrowing = (found < 0) & (hosts != threads)
    found[borrowing] = _stacks.innermost(spans, times[borrowing], hosts[borrowing])
    names = np.zeros(row_count, np.uint32)
    names[moments.rows[found >= 0]] = spans["name_id"][found[found >= 0]]
    return names


def range_totals(tables: Tables, rows: Rows) -> Rows:
    """Each range's `range_id` and `name_id`, and the `count` and `total_ns` of what it launched.

    They are by name and then by age. A row counts only for the outermost range of each name.
    """
    members = scope_members(tables, rows).once_by_name()
    durations = members.durations(rows)
    ranges, firsts = group(members.range_id, members.name_id)
    totals = rows_of(
        range_id=members.range_id[firsts],
        name_id=members.name_id[firsts],
        count=sums(ranges, members.slices.lengths, len(firsts)),
        total_ns=sums(ranges, members.slices.sums(durations), len(firsts)),
    )
    return take(totals, np.lexsort((totals["range_id"], totals["name_id"])))


def scope_spans(tables: Tables, by: Sequence[str] = ("device_id", "stream_id")) -> Rows:
    """When the work of each range ran on each stream, or device. Empty if that cannot be told."""
    if not can_attribute(tables):
        tables = Tables()
    work = gpu_work(tables).rows
    members = scope_members(tables, work, by)
    slices = members.slices
    start = slices.extremes(work["start"][members.order], np.minimum)
    end = slices.extremes(work["end"][members.order], np.maximum)
    # A slice is as deep as the number of slices that begin before it and have not stopped.
    depth = np.empty(len(start), np.int32)
    depth[np.argsort(slices.first, kind="stable")] = np.arange(len(start))
    depth -= np.searchsorted(np.sort(slices.stop), slices.first, "right")

    places = {name: work[name][members.order[slices.first]] for name in by}
    groups, firsts = group(*places.values(), members.range_id, members.name_id)
    start, end = extents(groups, start, end, len(firsts))
    spans = rows_of(
        start=start,
        end=end,
        range_id=members.range_id[firsts],
        name_id=members.name_id[firsts],
        **{name: values[firsts] for name, values in places.items()},
        depth=depth[firsts],
    )
    return take(spans, np.lexsort((spans["depth"], start)))
