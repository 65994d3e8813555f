"""GPU work in groups that are in the same scopes, so that one row can answer for each group."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis import _stacks, workers
from cuda_monitor.analysis.attribution import host_spans, launch_calls
from cuda_monitor.analysis.carried_scopes import carried_chains
from cuda_monitor.analysis.columns import Column, column, pick, refine
from cuda_monitor.analysis.work import COPY
from cuda_monitor.tables import Rows, Tables
from cuda_monitor.tables.container import take
from cuda_monitor.tables.memo import remembered


class AlikeLaunches(NamedTuple):
    """The rows of a group were launched inside the very same ranges, and carry the same scopes.

    Copies and memsets are never in a group with kernels.
    """

    groups: Column
    examples: Rows
    """The first row of each group."""


@remembered
def alike_launches(tables: Tables, rows: Rows) -> AlikeLaunches:
    """Group these kernels, or these rows of `gpu_work`."""
    found, calls = launch_calls(tables, rows), tables.with_context("api_calls")
    spans, changes = host_spans(tables), workers.host_changes(tables)
    edges = np.sort(np.concatenate([spans["start"], spans["end"], changes["start"]]))
    times, threads = column(calls, "start", np.int64), column(calls, "thread_id", np.uint64)
    groups = pick(_stacks.runs(times, threads, edges), found)
    # Each column that splits the groups is a pass over the rows, so two are joined into one.
    kinds = carried_chains(tables, rows).numbers * 2
    kinds += column(rows, "activity", np.uint8) == COPY
    groups, firsts = refine(groups, kinds)
    return AlikeLaunches(groups, take(rows, firsts))
