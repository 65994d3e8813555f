"""Kernels, copies, memsets and graph replays as one table of named GPU work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuda_monitor.analysis import _groups, _work
from cuda_monitor.analysis.columns import Column, column, group, has, labels, pick
from cuda_monitor.tables import Rows, Strings, Tables, schema
from cuda_monitor.tables.container import in_time_order, join
from cuda_monitor.tables.memo import remembered

COMPUTE, COPY, COMMUNICATION = 1, 2, 4
"""What work keeps a device busy with. These are bits, so a set of them is their sum."""

_COPIED = (
    ("start", np.int64),
    ("end", np.int64),
    ("graph_node_id", np.uint64),
    ("stream_id", np.uint64),
    ("correlation_id", np.uint64),
    ("device_id", np.uint32),
    ("graph_id", np.uint32),
)
_DTYPE = np.dtype([*_COPIED, ("name_id", np.uint32), ("activity", np.uint8)], align=True)
WORK_COLUMNS = (*(name for name, _ in _COPIED), "name_id")
"""All that `gpu_work` reads of a kernel."""


class Work(NamedTuple):
    """Rows in start order, and the trace's strings followed by names for what had none."""

    rows: Rows
    strings: Strings


def is_communication(strings: Strings) -> NDArray[np.bool_]:
    """For each string, whether it names a kernel that communicates with other GPUs."""
    from cuda_monitor.analysis.communication import kernel_operation  # It compiles its patterns.

    return np.array([bool(kernel_operation(text)) for text in strings], bool)


def kernel_activities(strings: Strings) -> NDArray[np.uint8]:
    """For each string, the activity of a kernel of that name."""
    return np.where(is_communication(strings), COMMUNICATION, COMPUTE).astype(np.uint8)


def timed(tables: Tables, table: str) -> Rows:
    """A table's rows, or none if they were recorded without their times."""
    rows = tables[table]
    return rows if has(rows, "start", "end") else np.empty(0, schema.dtype(table))


@remembered
def gpu_work(tables: Tables, kinds: Sequence[str] = schema.GPU_TABLES) -> Work:
    """The rows of these tables together. A column that was not recorded reads 0."""
    strings, others = list(tables.strings), [np.empty(0, _DTYPE)]
    for kind in kinds:
        if kind != "kernels":
            groups, names = name_groups(kind, source := timed(tables, kind))
            others.append(part := _as_work(source))
            part["name_id"] = groups + len(strings)
            part["activity"] = COMPUTE if kind == "graph_trace" else COPY
            strings += names
    rows = in_time_order(join("", others))
    if "kernels" in kinds:
        kernels = timed(tables, "kernels")
        columns = {
            name: column(kernels, name, _DTYPE[name].type).astype(_DTYPE[name], copy=False)
            for name in WORK_COLUMNS
        }
        rows = _work.merge(columns, kernel_activities(tables.strings), rows)
    return Work(rows, Strings(strings))


def _as_work(source: Rows) -> Rows:
    rows = np.zeros(len(source), _DTYPE)
    for name, dtype in _COPIED:
        rows[name] = column(source, name, dtype)
    return rows


def executions(tables: Tables, columns: Sequence[str], purpose: str) -> Work:
    """The kernels, with each graph replay that was recorded as a whole standing in for its own."""
    kernels = tables.require("kernels", ("start", "end", *columns), purpose)
    if len(tables["graph_trace"]):
        return gpu_work(tables, ("kernels", "graph_trace"))
    return Work(kernels, tables.strings)


@remembered
def find_calls(calls: Rows, rows: Rows) -> NDArray[np.int32]:
    """For each row, the index of the outermost call with its correlation id, or -1.

    Ids repeat after 2**32 calls, and once CUPTI has been finalized. Of calls that share an id and
    follow one another, a row belongs to the latest that began before it.
    """
    keys, indices, reuses = _index_calls(calls)
    found = _groups.find(keys, column(rows, "correlation_id", np.uint64))
    if indices is not None:
        found = pick(indices, found, -1)
    if not (len(reuses) and has(rows, "start")):
        return found
    calls_before = np.searchsorted(calls["start"], rows["start"], "right")
    wanted = found.astype(np.int64) << 32 | calls_before
    latest = np.append(-1 << 40, reuses)[np.searchsorted(reuses, wanted)]
    return np.where(latest >> 32 == found, latest & 0xFFFFFFFF, found).astype(np.int32)


@remembered
def _index_calls(calls: Rows) -> tuple[Column, Column | None, Column]:
    """The ids in order, the call of each unless that is its own position, and the reuses of ids.

    A reuse has the index of the first call with its id in the high half, and its own in the low.
    Calls are in time order, so that orders the reuses by their id and then by time.
    """
    keys, no_reuses = column(calls, "correlation_id", np.uint64), np.empty(0, np.int64)
    if _groups.is_rising(keys):
        return keys, None, no_reuses
    keys = np.ascontiguousarray(keys)
    indices = np.argsort(keys, kind="stable").astype(np.int32)
    keys = pick(keys, indices)
    if not has(calls, "start", "end"):
        return keys, indices, no_reuses
    repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    firsts, later = indices[np.searchsorted(keys, keys[repeats])], indices[repeats]
    ended = np.maximum(calls["end"][firsts], calls["end"][indices[repeats - 1]])
    is_reuse = calls["start"][later] > ended
    return keys, indices, np.sort(firsts[is_reuse].astype(np.int64) << 32 | later[is_reuse])


def name_groups(kind: str, rows: Rows) -> tuple[Column, list[str]]:
    """Group copies, memsets or graph replays by what they do: each row's group, and its name."""
    if kind == "graph_trace":
        graphs = column(rows, "graph_id")
        groups, firsts = group(graphs)
        return groups, [graph_name(graph) for graph in graphs[firsts].tolist()]
    if kind == "memsets":
        return np.zeros(len(rows), np.int32), ["memset"]
    route = ("copy_kind", "src_kind", "dst_kind")
    groups, firsts = group(*(column(rows, name) for name in route))
    parts = zip(*(labels(kind, rows[firsts], name) for name in route), strict=True)
    return groups, [_copy_name(*part) for part in parts]


def _copy_name(direction: str, *memories: str) -> str:
    notable = " to ".join(memory for memory in memories if memory not in ("device", "unknown"))
    return f"memcpy {direction} ({notable})" if notable else f"memcpy {direction}"


def graph_name(graph_id: int) -> str:
    """What a whole graph is called in results."""
    return f"CUDA graph {graph_id}"
