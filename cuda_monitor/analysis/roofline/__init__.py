"""How near each operator comes to the device's peaks of arithmetic and of memory bandwidth."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from cuda_monitor.analysis.attribution import require_calls
from cuda_monitor.analysis.columns import largest_first
from cuda_monitor.analysis.origin_names import NO_OPERATOR, require_grouping, shape_name
from cuda_monitor.analysis.roofline.call_tally import tally_calls
from cuda_monitor.analysis.roofline.calls import AlikeCalls, alike_calls
from cuda_monitor.analysis.roofline.peaks import DevicePeaks, device_peaks, precision
from cuda_monitor.tables import Rows, Tables

_LATENCY_NS = 2_000
"""A call that the peaks would allow in less time than this is mostly a kernel's fixed cost."""

_DTYPE = np.dtype(
    [
        ("name", object),
        ("device_id", np.uint32),
        ("family", object),
        ("calls", np.int64),
        ("total_ns", np.int64),
        ("flops", np.float64),
        ("bytes", np.float64),
        ("flops_per_s", np.float64),
        ("bytes_per_s", np.float64),
        ("precision", object),
        ("peak_fraction", np.float64),
        ("bound", object),
        ("note", object),
    ]
)


def roofline(tables: Tables) -> Rows:
    """A row for each operator, shape and device, by its time."""
    require_grouping(tables, "shape")
    require_calls(tables)
    peaks = cache(partial(device_peaks, tables))
    groups: dict[tuple[str, int, str, str], list[AlikeCalls]] = defaultdict(list)
    without_calls = []
    for alike in alike_calls(tally_calls(tables), tables):
        name, device = shape_name(alike.origin) or NO_OPERATOR, alike.device_id
        unit = precision(alike.family, alike.each.dtype, alike.kernels, peaks(device))
        if alike.calls:
            groups[name, device, unit, alike.each.note].append(alike)
        else:
            without_calls.append((name, device, alike))
    # Auxiliary work whose main kernel is outside the trace joins the other calls of its shape.
    keys = {key[:2]: key for key in groups}
    for name, device, alike in without_calls:
        groups[keys.get((name, device), (name, device, "", "no main kernel"))].append(alike)
    rows = np.array([_row(*key, members, peaks(key[1])) for key, members in groups.items()], _DTYPE)
    return largest_first(rows, rows["total_ns"])


def _row(
    name: str, device: int, unit: str, note: str, members: Sequence[AlikeCalls], peaks: DevicePeaks
) -> tuple[object, ...]:
    calls, time = sum(each.calls for each in members), sum(each.total_ns for each in members)
    flops = sum(float(each.each.flops) * each.calls for each in members) if calls else math.nan
    moved = sum(float(each.each.bytes) * each.calls for each in members) if calls else math.nan
    seconds = time / 1e9 if time > 0 else math.nan
    rates = flops / seconds, moved / seconds
    compute, memory = rates[0] / peaks.of(unit) if flops else 0.0, rates[1] / peaks.bytes_per_s
    share, bound = math.nan, ""
    if compute > 1:
        note = "above the peak: it does less than its shapes say"
    elif memory > 1:
        bound, note = "cache", note or "faster than memory: cached or expanded tensors"
    elif not math.isnan(compute + memory):
        share, bound = max(compute, memory), "compute" if compute > memory else "memory"
        if share * time < _LATENCY_NS * calls:
            bound = "latency"
    elif not math.isnan(sum(rates)):
        note = "the device's peak is not known"
    return (
        name,
        device,
        members[0].family,
        calls,
        time,
        flops,
        moved,
        *rates,
        unit if flops else "",
        share,
        bound,
        note,
    )
