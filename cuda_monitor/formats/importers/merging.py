"""The processes of one file as a single trace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cuda_monitor.analysis import attribution, workers
from cuda_monitor.analysis.columns import Column, column, group, where
from cuda_monitor.analysis.cycles import DEFINITIONS, ID_SPACES, gaps, id_columns
from cuda_monitor.tables import Rows, Tables, concat, schema


def merge(processes: Sequence[Tables]) -> Tables:
    """One trace of them all, which takes over their arrays.

    Where a process has ids that an earlier one has too, all its ids of that kind are raised above
    the earlier ones. Processes that have one device id share that device.
    """
    if len(processes) == 1:
        return processes[0]
    processes = [_with_hosts_scopes(process) for process in processes]
    for space in ID_SPACES:
        _keep_apart([[process] for process in processes], space)
    merged = concat(processes)
    return replace(merged, info=replace(merged.info, pid=None, rank=None))


def join_cycles(cycles: Sequence[Tables]) -> Tables:
    """One trace from several of one process. It takes their arrays.

    Each may have ids of its own. Or they go on from one another, and a launch is in one while its
    kernel is in the next.
    """
    if len(cycles) == 1:
        return cycles[0]
    for space, (table, name) in DEFINITIONS.items():
        _keep_apart(_sharing_ids(cycles, table, name), space)
    joined, unrecorded = concat(cycles), gaps([cycle.info for cycle in cycles])
    return replace(joined, context={**joined.context, schema.UNRECORDED: unrecorded})


def _sharing_ids(cycles: Sequence[Tables], table: str, name: str) -> list[list[Tables]]:
    """Runs of cycles in which no id is defined twice."""
    found = [each.context if table in schema.ORIGIN_TABLES else each.arrays for each in cycles]
    defined = [column(own.get(table, np.empty(0)), name, np.uint64) for own in found]
    if table == "api_calls" and not any(map(len, defined)):
        return [[cycle] for cycle in cycles]  # Without calls, that cannot be told.
    runs: list[list[Tables]] = [[]]
    taken = np.zeros(0, np.uint64)
    for cycle, ids in zip(cycles, defined, strict=True):
        if np.isin(ids[ids != 0], taken).any():
            runs.append([])
            taken = taken[:0]
        runs[-1].append(cycle)
        taken = np.append(taken, ids)
    return runs


def _columns(process: Tables, space: str) -> Iterator[Column]:
    for table, rows in (*process.arrays.items(), *process.context.items()):
        yield from (rows[name] for name in id_columns(space, table, rows.dtype))


def _keep_apart(sharers: Sequence[Sequence[Tables]], space: str) -> None:
    taken = np.zeros(0, np.uint64)
    for traces in sharers if len(sharers) > 1 else ():
        columns = [each for trace in traces for each in _columns(trace, space)]
        ids = np.concatenate([taken[:0], *(each[group(each)[1]] for each in columns)])
        ids = ids[ids != 0]
        if np.isin(ids, taken).any():
            offset = taken.max()
            ids += offset
            for each in columns:
                each[each != 0] += offset.astype(each.dtype)
        taken = np.concatenate([taken, ids])


def _with_hosts_scopes(process: Tables) -> Tables:
    """The trace with its worker threads inside their hosts' scopes for good.

    Among the threads of several processes, a worker's host could no longer be told.
    """
    spans, changes = attribution.host_spans(process), workers.host_changes(process)
    borrowed = [spans[:0]]
    for worker in process.info.worker_threads:
        own = where(changes, changes["thread_id"] == worker)
        hosts = np.where(own["host_id"] == workers.UNKNOWN, process.info.pid or 0, own["host_id"])
        is_change = np.append(True, hosts[1:] != hosts[:-1])
        starts = own["start"][is_change]
        ends = np.append(starts[1:], np.iinfo(np.int64).max)
        for start, end, host in zip(starts, ends, hosts[is_change], strict=True):
            borrowed.append(_lent(spans, host, worker, start, end))
    context = {**process.context, "task_runs": np.concatenate(borrowed)}
    return replace(process, context=context, info=replace(process.info, worker_threads=frozenset()))


def _lent(spans: Rows, host: int, worker: int, start: int, end: int) -> Rows:
    """The host's spans from `start` to `end`, as the worker's."""
    is_open = (spans["start"] < end) & (spans["end"] > start)
    lent: Rows = spans[(spans["thread_id"] == host) & is_open]
    lent["thread_id"] = worker
    lent["start"], lent["end"] = lent["start"].clip(min=start), lent["end"].clip(max=end)
    return lent
