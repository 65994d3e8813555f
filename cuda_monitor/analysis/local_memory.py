"""Each kernel's own local memory, from a total that also holds a part which is the driver's.

CUPTI's figure for a thread stays 0 for a kernel with a stack frame. Its total is for all the
threads that the device can hold. The driver's part grows when certain code is loaded. So it is
known from a launch at which it was measured, up to the last that shows no more.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.columns import Column, column, distinct_values, group, where
from cuda_monitor.analysis.multiprocessors import LIMITS, WARP, has_no_registers_left
from cuda_monitor.tables import Device, Rows, Tables

_LARGEST_PART = 2048
"""Drivers have been seen to reserve 576, 928 and 1,104 bytes a thread."""
_NEVER = np.iinfo(np.int64).max


class LocalBytes(NamedTuple):
    """A thread's own bytes in each kernel. Both are -1 where the trace says nothing of them."""

    exact: Column
    """Also -1 where they cannot be told from the driver's."""
    least: Column


def local_bytes(tables: Tables, kernels: Rows) -> LocalBytes:
    """For these kernels, from what all the trace's kernels show."""
    stated = column(kernels, "local_memory_per_thread").astype(np.int64)
    exact = np.where(stated > 0, stated, -1)
    least = exact.copy()
    for device in tables.info.devices:
        limits = LIMITS.get(device.compute_capability)
        if limits is None or not device.multiprocessors:
            continue
        threads = device.multiprocessors * limits.warps * WARP
        if (own := _has_total(kernels, device, threads) & (stated == 0)).any():
            every = where(tables["kernels"], _has_total(tables["kernels"], device, threads))
            exact[own], least[own] = _DriverPart(device, every, threads).beyond(where(kernels, own))
    return LocalBytes(exact, least)


def _has_total(kernels: Rows, device: Device, threads: int) -> Column:
    totals = column(kernels, "local_memory_total", np.uint64)
    found: Column = (totals > 0) & (totals % threads == 0)
    found &= column(kernels, "device_id") == device.id
    return found


class _DriverPart:
    """Bounds on the driver's bytes a thread, over the time of one device's kernels."""

    def __init__(self, device: Device, kernels: Rows, threads: int) -> None:
        self._kernels, self._threads = kernels, threads
        least_ahead = np.minimum.accumulate(self._totals(kernels)[::-1])[::-1]
        lasts = np.flatnonzero(np.append(np.diff(least_ahead), 1))
        self._at_most = [
            *zip(least_ahead[lasts].tolist(), kernels["start"][lasts].tolist(), strict=True),
            *((each.bytes, each.last) for each in device.reservations),
        ]
        """It had this size or less, until this time."""
        self._at_least = [(each.bytes, each.first) for each in device.reservations]
        """It had this size or more, from this time on."""

    def beyond(self, kernels: Rows) -> LocalBytes:
        """What these kernels have besides it."""
        lower, upper = self._bounds(kernels)
        exact, totals = self._exact(kernels, lower, upper), self._totals(kernels)
        if not (is_open := exact < 0).any():
            return LocalBytes(exact, exact)
        exact[is_open] = self._as_in_other_launches(where(kernels, is_open))
        upper = np.where(_may_spill(kernels), np.minimum(upper, _LARGEST_PART), upper)
        # The bounds can cross if a device has had several contexts, each with a part of its own.
        upper = np.maximum(upper, lower)
        return LocalBytes(exact, np.where(exact < 0, (totals - upper).clip(0), exact))

    def _bounds(self, kernels: Rows) -> tuple[Column, Column]:
        return self._lower(kernels["start"]), self._upper(kernels["start"])

    def _exact(self, kernels: Rows, lower: Column, upper: Column) -> Column:
        return np.where(lower == upper, self._totals(kernels) - lower, -1)

    def _as_in_other_launches(self, kernels: Rows) -> Column:
        """The figure of a launch with the same name, registers and total, or -1."""
        totals = distinct_values(kernels["local_memory_total"])
        others = where(self._kernels, np.isin(self._kernels["local_memory_total"], totals))
        keys = "name_id", "registers_per_thread", "local_memory_total"
        groups, firsts = group(*(np.append(column(kernels, k), column(others, k)) for k in keys))
        found = np.full(len(firsts), -1)
        np.maximum.at(found, groups[len(kernels) :], self._exact(others, *self._bounds(others)))
        known: Column = found[groups[: len(kernels)]]
        return known

    def _lower(self, times: Column) -> Column:
        sizes, since = np.array(sorted([(-1, -_NEVER), *self._at_least], key=_time)).T
        found: Column = np.maximum.accumulate(sizes)[np.searchsorted(since, times, "right") - 1]
        return found

    def _upper(self, times: Column) -> Column:
        sizes, until = np.array(sorted([*self._at_most, (_NEVER, _NEVER)], key=_time)).T
        found: Column = np.minimum.accumulate(sizes[::-1])[::-1][np.searchsorted(until, times)]
        return found

    def _totals(self, kernels: Rows) -> Column:
        totals: Column = kernels["local_memory_total"].astype(np.int64) // self._threads
        return totals


def _time(bound: tuple[int, int]) -> int:
    return bound[1]


def _may_spill(kernels: Rows) -> Column:
    threads = math.prod(column(kernels, f"block_{axis}") for axis in "xyz")
    return has_no_registers_left(column(kernels, "registers_per_thread"), threads)
