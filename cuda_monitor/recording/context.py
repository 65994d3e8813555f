"""What one batch must remember for the next, so that each can be attributed by itself."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from cuda_monitor.tables import Rows, Strings, StringsBuilder, Tables, schema
from cuda_monitor.tables.container import join, take

HOST_TABLES = ("api_calls", "ranges", "task_runs")
_CALL_COLUMNS = {"start", "correlation_id"}


def adopt(table: str, rows: Rows, old: Strings, new: StringsBuilder) -> Rows:
    """Move the strings that `rows` use into another table, changing the rows in place."""
    for name in schema.string_columns(table, rows.dtype.names or ()):
        used, inverse = np.unique(rows[name], return_inverse=True)
        rows[name] = new.add_all(old[i] for i in used.tolist())[inverse]
    return rows


class _Earlier(NamedTuple):
    tables: Tables
    is_settled: Callable[[], bool]
    size: int


class History:
    """The host rows of earlier batches, kept while work that they launched is undelivered."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._batches: deque[_Earlier] = deque()
        self._settled = 0

    def note_settled(self) -> None:
        """Call before taking a batch: it will hold the last GPU rows of those settled by now."""
        self._settled = 0
        while self._settled < len(self._batches) and self._batches[self._settled].is_settled():
            self._settled += 1

    def context(self, arrays: Mapping[str, Rows], strings: StringsBuilder) -> dict[str, list[Rows]]:
        """The earlier rows that these arrays may need."""
        found: dict[str, list[Rows]] = {table: [] for table in HOST_TABLES}
        calls = arrays.get("api_calls")
        if not self._batches or calls is None or not set(calls.dtype.names or ()) >= _CALL_COLUMNS:
            return found

        def collect(table: str, column: str, lowest: list[int]) -> None:
            for earlier in self._batches if lowest else ():
                rows = earlier.tables[table]
                if len(index := np.flatnonzero(rows[column] >= min(lowest))):
                    rows = adopt(table, take(rows, index), earlier.tables.strings, strings)
                    found[table].append(rows)

        work = [arrays[table] for table in schema.GPU_TABLES if table in arrays]
        collect("api_calls", "correlation_id", _minimums(work, "correlation_id"))
        since = _minimums([calls, *found["api_calls"]], "start")
        collect("ranges", "end", since)
        collect("task_runs", "end", since)
        return found

    def add(self, batch: Tables, is_settled: Callable[[], bool]) -> None:
        """Remember a batch, and forget those that are no longer needed or do not fit."""
        for _ in range(self._settled):
            self._batches.popleft()
        self._settled = 0
        host = {table: batch[table] for table in HOST_TABLES if len(batch[table])}
        if host and "api_calls" in batch.arrays:
            kept = Tables(host, batch.strings)
            self._batches.append(_Earlier(kept, is_settled, kept.nbytes))
        while sum(earlier.size for earlier in self._batches) > self._max_bytes:
            self._batches.popleft()


def merge(parts: Mapping[str, list[Rows]]) -> dict[str, Rows]:
    """Each table's parts as one array, leaving out the tables that have no rows."""
    return {table: join(table, rows) for table, rows in parts.items() if any(map(len, rows))}


def _minimums(tables: list[Rows], column: str) -> list[int]:
    return [int(r[column].min()) for r in tables if len(r) and column in (r.dtype.names or ())]
