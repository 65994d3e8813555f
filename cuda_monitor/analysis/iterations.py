"""The GPU time of each call in a trace where a marker memset separates the calls."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cuda_monitor._errors import UnavailableError, UsageError
from cuda_monitor.analysis.columns import Column, largest_first, rows_of, sums, where
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.work import gpu_work
from cuda_monitor.tables import Rows, Tables


def split(tables: Tables, marker_bytes: int, calls: int) -> tuple[Column, Rows]:
    """The busy time after each of `calls` markers, and the time a call spends in each kernel."""
    memsets = tables["memsets"]
    is_marker = memsets["bytes"] == marker_bytes
    starts = memsets["start"][is_marker]
    if len(starts) != calls or tables.health.dropped:
        raise UnavailableError(
            f"bench() made {calls:,} calls but could tell {len(starts):,} apart ({tables.health})."
            " Pass a lower repeat, and stop any other profiler."
        )
    tables = replace(tables, arrays={**tables.arrays, "memsets": where(memsets, ~is_marker)})
    work, strings = gpu_work(tables)
    work = where(work, work["start"] >= starts[0])
    if not len(work):
        raise UsageError(
            "The function put no work on a GPU. Check that its data is on the device, and that it"
            " calls the operation rather than returning it."
        )
    times = Intervals.of(work).within(starts, np.append(starts[1:], work["end"].max()))

    launches = np.bincount(work["name_id"], minlength=len(strings))
    total = sums(work["name_id"], work["end"] - work["start"], len(strings))
    seen = np.flatnonzero(launches)
    kernels = rows_of(
        name=strings.take(seen),
        launches_per_call=launches[seen] / calls,
        per_call_ns=total[seen] / calls,
        time_fraction=total[seen] / max(total.sum(), 1),
    )
    return times, largest_first(kernels, kernels["per_call_ns"])
