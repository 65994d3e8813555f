"""How each device's time divides into compute, copies, communication and idleness."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from cuda_monitor.analysis import _coverage
from cuda_monitor.analysis.columns import Column, column, rows_of
from cuda_monitor.analysis.work import (
    COMMUNICATION,
    COMPUTE,
    COPY,
    gpu_work,
    kernel_activities,
)
from cuda_monitor.tables import Rows, Tables, schema
from cuda_monitor.tables.memo import remembered


def utilization(tables: Tables) -> Rows:
    """A row for each device that did work. Time in which two things ran counts once."""
    kernels = tables.require("kernels", ("start", "end"), "Utilization")
    others = gpu_work(tables, [kind for kind in schema.GPU_TABLES if kind != "kernels"]).rows
    devices = _coverage.cover(
        kernels["start"],
        kernels["end"],
        column(kernels, "device_id"),
        column(kernels, "name_id"),
        kernel_activities(tables.strings),
        others,
    )
    return utilization_rows(devices)


@remembered
def covered_by_device(work: Rows) -> dict[int, tuple[int, int, list[int]]]:
    """For these rows of `gpu_work`, what `_coverage.cover` gives."""
    none = work[:0]
    columns = none["start"], none["end"], none["device_id"], none["name_id"]
    return _coverage.cover(*columns, np.zeros(1, np.uint8), work)


def utilization_rows(devices: Mapping[int, tuple[int, int, Sequence[int] | Column]]) -> Rows:
    """The table, from `covered_by_device`."""
    span = np.array([last - first for first, last, _ in devices.values()], np.int64)
    covered = np.array([times for *_, times in devices.values()], np.int64).reshape(-1, 8).T
    busy, compute = covered[COMPUTE | COPY | COMMUNICATION], covered[COMPUTE]
    return rows_of(
        device_id=np.array(list(devices), np.uint32),
        span_ns=span,
        busy_ns=busy,
        idle_ns=span - busy,
        busy_fraction=busy / np.maximum(span, 1),
        compute_ns=compute,
        copy_ns=covered[COPY],
        communication_ns=covered[COMMUNICATION],
        copy_overlap_ns=compute + covered[COPY] - covered[COMPUTE | COPY],
        communication_overlap_ns=compute
        + covered[COMMUNICATION]
        - covered[COMPUTE | COMMUNICATION],
    )
