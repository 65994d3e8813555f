"""Counts and durations of kernels, copies and calls, by group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from cuda_monitor._support import unknown_name
from cuda_monitor.analysis.alike_launches import alike_launches
from cuda_monitor.analysis.attribution import (
    launch_calls,
    members_by_name,
    path_groups,
    require_calls,
)
from cuda_monitor.analysis.columns import (
    Column,
    column,
    extents,
    group,
    largest_first,
    pick,
    rows_of,
    split,
    sums,
    texts,
    where,
)
from cuda_monitor.analysis.durations import (
    TALLIED,
    Durations,
    as_columns,
    by_name,
    name_summary,
    ranked,
)
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.module_tree import module_tree
from cuda_monitor.analysis.name_patterns import without_step_numbers
from cuda_monitor.analysis.origin_names import ORIGIN_GROUPINGS, OriginGroups, require_grouping
from cuda_monitor.analysis.origins import Frame, Origin, has_origins
from cuda_monitor.analysis.pieces.tally import DurationTally
from cuda_monitor.analysis.slices import Slices
from cuda_monitor.analysis.work import COPY, executions, graph_name, name_groups
from cuda_monitor.tables import Rows, Tables
from cuda_monitor.tables.container import take
from cuda_monitor.tables.memo import remembered, remembering

NO_SCOPE = "(no scope)"
_TALLIED_AT_ONCE = 1 << 20


def summary(tables: Tables, by: str = "name", *, is_part: bool = False) -> Rows:
    """Kernel time by one of `GROUPINGS`, largest first.

    A part of a run, such as a batch, may have no modules or operators merely by chance.
    """
    if by not in GROUPINGS:
        raise unknown_name("grouping", by, GROUPINGS)
    has_work = len(tables["kernels"]) or len(tables["graph_trace"])
    if by in ORIGIN_GROUPINGS and has_work and not (is_part and has_origins(tables)):
        require_grouping(tables, by)
    return _SUMMARIES[by](tables)


def copy_summary(tables: Tables, tally: DurationTally | None = None) -> Rows:
    """Copies by direction and kinds of memory, with the bandwidth while they ran."""
    copies = tables.require("memcpys", ("start", "end", "bytes"), "A summary of copies")
    groups, names = name_groups("memcpys", copies)
    stats = Durations.of(copies["start"], copies["end"], groups).describe(len(names), tally)
    moved = sums(groups, copies["bytes"], len(names))
    rate = bandwidth(moved, stats["total_ns"])
    return ranked(name=texts(names), **stats, bytes=moved, bytes_per_s=rate)


def bandwidth(moved: Column, total_ns: Column) -> Column:
    """In bytes a second."""
    return moved * 1e9 / np.where(total_ns > 0, total_ns, np.nan)


def api_summary(tables: Tables, tally: DurationTally | None = None) -> Rows:
    """Host time by runtime or driver call."""
    calls = tables.require("api_calls", ("start", "end", "name_id"), "A summary of API calls")
    return by_name(calls, tables.strings, tally)


def launch_latency(tables: Tables) -> Rows:
    """By stream, the time from the start of a launch call to the start of its first kernel."""
    rows = executions(tables, _STREAM, "Launch latency").rows
    calls = launch_calls(tables, rows)
    launches = group(calls)[1]
    launches = launches[calls[launches] >= 0]
    called = tables.with_context("api_calls")["start"][calls[launches]]
    rows = take(rows, launches)
    groups, firsts = group(*(rows[name] for name in _STREAM))
    # The two clocks can disagree by more than the latency, which is never really negative.
    stats = Durations.of(called, np.maximum(rows["start"], called), groups).describe(len(firsts))
    del stats["total_ns"]
    keys = {name: rows[name][firsts] for name in _STREAM}
    result = rows_of(name=_lane_names(tables, keys), **keys, **stats)
    return largest_first(result, stats["count"])


_STREAM = ("device_id", "stream_id")


@remembered
def _durations_of(rows: Rows, groups: Column) -> Durations:
    return Durations.of(rows["start"], rows["end"], groups)


def _describe_slices(
    slices: Slices, durations: Durations, groups: Column, tally: DurationTally | None
) -> tuple[Column, dict[str, Column]]:
    _, values, counts = durations
    found, statistics = slices.describe(values, counts, groups, with_quantiles=tally is None)
    if tally is None:
        return found, as_columns(statistics)
    for own in split(np.cumsum(slices.lengths) // _TALLIED_AT_ONCE):
        part = Slices(slices.first[own], slices.stop[own])
        places = part.positions()
        tally.add(np.repeat(groups[own], part.lengths), values[places], counts[places])
    return found, as_columns(statistics) | {TALLIED: found}


def scope_summary(tables: Tables) -> Rows:
    """Kernel time by the name of each scope that launched it."""
    return by_scope(tables, executions(tables, (), "A summary by scope").rows, None)


@remembering()
def by_scope(tables: Tables, rows: Rows, tally: DurationTally | None) -> Rows:
    """`scope_summary` of these kernels, or of these rows of `gpu_work` without their copies."""
    groups, examples = alike_launches(tables, rows)
    is_copy = column(examples, "activity", np.uint8) == COPY
    kinds, firsts = group(is_copy.view(np.uint8), *_name_signatures(tables, examples))
    durations = Durations.of(rows["start"], rows["end"], pick(kinds, groups))
    durations, edges = durations.in_group_order(len(firsts))
    counted = np.flatnonzero(~is_copy[firsts])
    members, strings = members_by_name(tables, take(examples, firsts[counted]))
    # The members are kinds of rows. Each is replaced by the entries of its durations.
    entries = Slices(edges[counted[members.order]], edges[counted[members.order] + 1])
    before = np.append(0, np.cumsum(entries.lengths)).astype(np.int32)
    slices = Slices(before[members.slices.first], before[members.slices.stop])
    durations = durations.at(entries.positions())
    names, stats = _describe_slices(slices, durations, members.name_id, tally)
    return ranked(name=strings.take(names), **stats)


def _name_signatures(tables: Tables, rows: Rows) -> list[Column]:
    """Two columns in which rows agree if they are in scopes of the same names.

    Each is the sum of a random 64-bit number for each name, so that others never agree by chance.
    """
    members, strings = members_by_name(tables, rows)
    signatures = []
    for marks in np.random.default_rng(0).integers(-(2**63), 2**63, (2, len(strings))):
        begun, ended = (
            sums(edge, marks[members.name_id], len(members.order) + 1) for edge in members.slices
        )
        signatures.append(sums(members.order, np.cumsum(begun - ended)[:-1], len(rows)))
    return signatures


def _by_path(tables: Tables) -> Rows:
    rows = executions(tables, (), "A summary by path").rows
    groups, paths = path_groups(tables, rows)
    paths = [without_step_numbers(path) for path in paths]
    numbers, firsts = _numbered(paths)
    found = OriginGroups.of(tables, rows, with_operators=False)
    pairs, examples = group(groups, found.groups)
    is_backward = found.is_backward[found.groups[examples]]
    durations = _durations_of(rows, pairs)
    stats = _describe_passes(durations, numbers[groups[examples]], len(firsts), is_backward)
    return ranked(name=texts(paths[first] or NO_SCOPE for first in firsts), **stats)


def _by_origin(by: str, tables: Tables) -> Rows:
    rows = executions(tables, (), f"A summary by {by}").rows
    require_calls(tables)
    return origin_summary(tables, rows, by)


def origin_summary(tables: Tables, rows: Rows, by: str) -> Rows:
    """The time of any of the trace's GPU work, by one of `ORIGIN_GROUPINGS`."""
    found = OriginGroups.of(tables, rows, with_operators=by in ("operator", "shape"))
    return grouped_summary(rows, found, by, None)


def grouped_summary(rows: Rows, found: OriginGroups, by: str, tally: DurationTally | None) -> Rows:
    """`origin_summary`, for rows whose origins are known already."""
    durations = _durations_of(rows, found.groups)
    if by == "module":
        return _by_module(durations, found, tally)
    names = found.names(by)
    numbers, firsts = _numbered(names)
    stats = _describe_passes(durations, numbers, len(firsts), found.is_backward, tally)
    details = _details(by, [found.origins[first] for first in firsts])
    return ranked(name=texts(names)[firsts], **stats, **details)


def _numbered(names: Sequence[str]) -> tuple[Column, Column]:
    """Each name's number among the distinct ones, and where each of those first appears."""
    numbers: dict[str, int] = {}
    return group(np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int32))


def _describe_passes(
    durations: Durations,
    numbers: Column,
    count: int,
    is_backward: Column,
    tally: DurationTally | None = None,
) -> dict[str, Column]:
    """The statistics of the groups with each number, and their time in backward passes."""
    backward = sums(numbers, durations.totals(len(numbers)) * is_backward, count)
    return durations.regrouped(numbers).describe(count, tally) | {"backward_ns": backward}


def _details(by: str, origins: Sequence[Origin]) -> dict[str, Column]:
    """The parts of each origin's name, as columns."""
    if by == "line":
        places = [origin.place or Frame("", 0, "") for origin in origins]
        return {
            "file": texts(place.file for place in places),
            "line": np.array([place.line for place in places], np.uint32),
            "function": texts(place.function for place in places),
            "is_user": np.array([origin.is_users_place for origin in origins], bool),
        }
    if by == "shape":
        return {
            "operator": texts(origin.operator for origin in origins),
            "inputs": texts(origin.inputs for origin in origins),
        }
    return {}


def _by_module(durations: Durations, found: OriginGroups, tally: DurationTally | None) -> Rows:
    tree, totals = module_tree(found), durations.totals(len(found.origins))
    nodes = np.arange(len(tree.names))
    by_node, edges = durations.regrouped(tree.own_nodes).in_group_order(len(nodes))
    own_backward = sums(tree.own_nodes, totals * found.is_backward, len(nodes))
    return ranked(
        name=texts(tree.names),
        **_describe_slices(Slices(edges[:-1], edges[tree.stop]), by_node, nodes, tally)[1],
        backward_ns=Slices(nodes, tree.stop).sums(own_backward),
        self_ns=sums(tree.own_nodes, totals, len(nodes)),
        model=texts(tree.models),
        depth=tree.depths,
    )


def _by_lane(columns: Sequence[str], tables: Tables) -> Rows:
    rows = executions(tables, columns, "This summary").rows
    groups, firsts = group(*(rows[name] for name in columns))
    keys = {name: rows[name][firsts] for name in columns}
    stats = _durations_of(rows, groups).describe(len(firsts))
    # Kernels of one stream overlap under programmatic dependent launch, and count once here.
    busy = [Intervals.union(rows["start"][own], rows["end"][own]).total for own in split(groups)]
    names = _lane_names(tables, keys)
    return ranked(name=names, **keys, **stats, busy_ns=np.array(busy, np.int64))


def _lane_names(tables: Tables, keys: dict[str, Column]) -> Column:
    if "stream_id" in keys:
        pairs = zip(keys["device_id"], keys["stream_id"], strict=True)
        return texts(f"GPU {device} stream {stream}" for device, stream in pairs)
    models = {device.id: device.name for device in tables.info.devices}
    return texts(models.get(device) or f"GPU {device}" for device in keys["device_id"].tolist())


def _by_graph(tables: Tables) -> Rows:
    """A replay lasts from the start of its first kernel to the end of its last."""
    rows = executions(tables, ("graph_id", "correlation_id"), "A summary by graph").rows
    rows = where(rows, rows["graph_id"] != 0)
    replays, firsts = group(rows["graph_id"], rows["correlation_id"])
    start, end = extents(replays, rows["start"], rows["end"], len(firsts))
    graph_ids = rows["graph_id"][firsts]
    groups, firsts = group(graph_ids)
    graph_ids = graph_ids[firsts]
    stats = Durations.of(start, end, groups).describe(len(firsts))
    return ranked(name=texts(map(graph_name, graph_ids.tolist())), graph_id=graph_ids, **stats)


def _by_graph_node(tables: Tables) -> Rows:
    columns = ("graph_id", "graph_node_id")
    rows = tables.require("kernels", ("start", "end", *columns), "A summary by graph node")
    rows = where(rows, rows["graph_id"] != 0)
    names = column(rows, "name_id")
    groups, firsts = group(*(rows[name] for name in columns), names)
    keys = {name: rows[name][firsts] for name in columns}
    stats = _durations_of(rows, groups).describe(len(firsts))
    return ranked(name=tables.strings.take(names[firsts]), **keys, **stats)


_SUMMARIES: dict[str, Callable[[Tables], Rows]] = {
    "name": name_summary,
    "scope": scope_summary,
    "path": _by_path,
    **{by: partial(_by_origin, by) for by in ORIGIN_GROUPINGS},
    "stream": partial(_by_lane, _STREAM),
    "device": partial(_by_lane, ("device_id",)),
    "graph": _by_graph,
    "graph_node": _by_graph_node,
}
GROUPINGS = tuple(_SUMMARIES)
