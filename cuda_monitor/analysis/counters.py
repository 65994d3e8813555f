"""Hardware counters and the device's environment: over time, and averaged by scope."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cuda_monitor._errors import UsageError
from cuda_monitor.analysis.attribution import can_attribute, scope_spans
from cuda_monitor.analysis.columns import Column, column, has, largest_first, rows_of, texts
from cuda_monitor.tables import Rows, Tables

_COUNTERS = ("sm_activity", "tensor_activity", "dram_throughput")
_ENVIRONMENT = {
    "power": ("W", 1e-3),
    "sm_clock": ("MHz", 1.0),
    "memory_clock": ("MHz", 1.0),
    "gpu_temperature": ("°C", 1.0),
}
"""Each column's unit, and what to multiply CUPTI's number by to have it."""


class Series(NamedTuple):
    """One quantity of one device. Each value holds from its time until the next."""

    name: str
    unit: str
    device_id: int
    times: Column
    values: Column


def series(tables: Tables) -> list[Series]:
    """The counters, as fractions of their peaks, then power, clocks and temperature."""
    found = [
        Series(name, "fraction", device, rows["start"], rows[name].astype(float))
        for device, rows in _by_device(tables["counters"])
        for name in _COUNTERS
        if has(rows, "start", name)
    ]
    for device, rows in _by_device(tables["environment"]):
        for name, (unit, scale) in _ENVIRONMENT.items():
            # A record has only the columns of its own environment_kind. The others read 0.
            known = column(rows, name) > 0
            if has(rows, "timestamp") and known.any():
                times, values = rows["timestamp"][known], rows[name][known] * scale
                found.append(Series(name, unit, device, times, values))
    return found


def counters_by_scope(tables: Tables) -> Rows:
    """Each counter's mean from the start to the end of each scope's GPU work.

    `sampled_ns` is how much of that time the samples cover, summed over streams.
    """
    samples = tables.require("counters", ("start", "end", *_COUNTERS), "Averaging counters")
    if not len(samples) or not can_attribute(tables):
        raise UsageError(
            "This trace lacks hardware counters, or the calls that tie GPU work to scopes."
            " Record with Monitor(['default', 'counters']), and see trace.health for any problem."
        )
    spans = scope_spans(tables)
    totals = np.zeros((1 + len(_COUNTERS), len(tables.strings)))
    for device, rows in _by_device(samples):
        here = spans[spans["device_id"] == device]
        quantities = [np.ones(len(rows)), *(rows[name] for name in _COUNTERS)]
        for total, values in zip(totals, quantities, strict=True):
            np.add.at(total, here["name_id"], _integrals(rows, values, here))
    names = np.flatnonzero(totals[0])
    sampled, *integrals = totals[:, names]
    result = rows_of(
        name=texts(tables.strings)[names],
        sampled_ns=np.rint(sampled).astype(np.int64),
        **{name: total / sampled for name, total in zip(_COUNTERS, integrals, strict=True)},
    )
    return largest_first(result, sampled)


def _integrals(samples: Rows, values: Column, spans: Rows) -> Column:
    """For each span, the sum of each sample's value times the nanoseconds that they share."""
    origin = samples["start"][0]  # A float64 cannot hold nanoseconds since the epoch.
    edges = np.stack([samples["start"], samples["end"]], axis=1).ravel() - origin
    after = np.cumsum(values.astype(float) * (samples["end"] - samples["start"]))
    # The integral at a sample's start is the one after the sample before it.
    at_edges = np.stack([np.append(0, after[:-1]), after], axis=1).ravel()
    first, last = (np.interp(spans[edge] - origin, edges, at_edges) for edge in ("start", "end"))
    result: Column = last - first
    return result


def _by_device(rows: Rows) -> Iterator[tuple[int, Rows]]:
    devices = column(rows, "device_id")
    for device in np.unique(devices).tolist():
        yield device, rows[devices == device]
