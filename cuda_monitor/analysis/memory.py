"""Live bytes over time, from allocation and release records."""

from __future__ import annotations

import numpy as np

from cuda_monitor.analysis.columns import (
    Column,
    column,
    group,
    has,
    is_any,
    labels,
    largest_first,
    rows_of,
    sums,
    texts,
)
from cuda_monitor.tables import Rows, Tables


class _Ledger:
    """Each record's change to its account: one kind of memory on one device."""

    def __init__(self, tables: Tables) -> None:
        rows = tables.require("memory", ("timestamp", "operation_type", "bytes"), "Live memory")
        self.times = rows["timestamp"]
        self.accounts, firsts = group(column(rows, "device_id"), column(rows, "memory_kind"))
        self.devices = column(rows, "device_id")[firsts]
        self.kinds = texts(labels("memory", rows[firsts], "memory_kind"))
        self.allocates = is_any("memory", rows, "operation_type", "allocation")
        self.changes = self._changes(rows)
        self.live = np.zeros(len(rows), np.int64)
        for account in range(len(firsts)):
            own = self.accounts == account
            self.live[own] = np.cumsum(self.changes[own])

    def _changes(self, rows: Rows) -> Column:
        """A release of memory that was allocated before the trace began changes nothing."""
        sizes = rows["bytes"].astype(np.int64)
        if not has(rows, "address"):
            return np.where(self.allocates, sizes, -sizes)
        blocks = group(self.accounts, rows["address"])[0]
        order = np.argsort(blocks, kind="stable")
        earlier, later = order[:-1], order[1:]
        frees = (
            (blocks[earlier] == blocks[later]) & self.allocates[earlier] & ~self.allocates[later]
        )
        changes = np.where(self.allocates, sizes, 0)
        changes[later[frees]] = -sizes[earlier[frees]]
        return changes


def memory_timeline(tables: Tables) -> Rows:
    """After each record, the live bytes of its kind on its device that the trace saw allocated."""
    ledger = _Ledger(tables)
    return rows_of(
        timestamp=ledger.times,
        device_id=ledger.devices[ledger.accounts],
        memory_kind=ledger.kinds[ledger.accounts],
        live_bytes=ledger.live,
    )


def memory_summary(tables: Tables) -> Rows:
    """A row for each device and kind of memory, highest peak first."""
    ledger = _Ledger(tables)
    accounts, count = ledger.accounts, len(ledger.devices)
    peak = np.zeros(count, np.int64)
    np.maximum.at(peak, accounts, ledger.live)
    rows = rows_of(
        device_id=ledger.devices,
        memory_kind=ledger.kinds,
        allocations=sums(accounts, ledger.allocates, count),
        releases=sums(accounts, ~ledger.allocates, count),
        allocated_bytes=sums(accounts, np.where(ledger.allocates, ledger.changes, 0), count),
        peak_bytes=peak,
        live_bytes=sums(accounts, ledger.changes, count),
    )
    return largest_first(rows, peak)
