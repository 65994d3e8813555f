"""Assemble decoded rows, scopes and NVTX markers into one `Tables` a batch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._native.host.scopes import ScopeLog
from cuda_monitor.cupti import _calls
from cuda_monitor.recording.batches import carryover
from cuda_monitor.recording.instruments import nvtx
from cuda_monitor.recording.sink import Sink
from cuda_monitor.tables import Health, Rows, Strings, StringsBuilder, Tables, schema
from cuda_monitor.tables.container import in_time_order, join, not_in, renumber, take

_MOST_OPEN_MARKERS = 1 << 16
_FORGOTTEN = "some GPU work came too long after its launch for its own batch to tell its scope"
_STATIC_TABLES = ("device", "context", "stream")


class Batcher:
    """Cuts one monitor's records into batches."""

    def __init__(self, sink: Sink, since: int) -> None:
        self._sink = sink
        self._since = since
        self.scopes = ScopeLog(sink.decoder.budget, since)
        self.history = carryover.History(sink.decoder.budget.limit // 16)
        self._markers: tuple[Rows, Strings] | None = None
        self._latest_correlation = 0

    def take(self, now: int, mark: Callable[[], carryover.IsSettled] | None) -> Tables:
        """The rows so far. `mark` returns a test of whether the work launched by then has arrived.

        It is None for the last batch, which also gets the ranges that are still open.
        """
        strings = StringsBuilder()
        arrays, tidy, health = self._sink.take(strings)
        is_settled = mark() if mark else None
        self._widen_correlation_ids(arrays)
        for table in _STATIC_TABLES:
            if len(arrays.get(table, ())):  # Each monitor that starts has CUPTI list these again.
                arrays[table] = np.unique(arrays[table])
        open_log = ScopeLog(Budget(sys.maxsize), self._since)
        if is_settled is not None:
            open_log.add_open()  # Before the closed ones: one that closes in between is in both.
        own, dropped = _scope_rows(self.scopes, strings)
        still_open, _ = _scope_rows(open_log, strings)
        earlier = self.history.context(arrays, strings, self._widen)
        under_way = [call for call in self._sink.calls_under_way if call["start"] >= self._since]
        if under_way and "api_calls" in arrays:
            earlier["api_calls"].append(self._open_launches(under_way, arrays, strings))
        if self._sink.selection.nvtx and "marker" in arrays:
            closed, waiting = self._pair_markers(arrays, strings)
            own["ranges"].append(closed)
            (still_open if is_settled else own)["ranges"].append(nvtx.open_ranges(waiting, now))
        arrays.update(carryover.merge(own))
        batch = Tables.build(arrays, strings.build(), health + Health(dropped), tidy=tidy)
        parts = {table: rows + still_open.get(table, []) for table, rows in earlier.items()}
        neighbours = {
            table: in_time_order(rows if table == "api_calls" else not_in(rows, batch[table]))
            for table, rows in carryover.merge(parts).items()
        }
        if is_settled is None:
            self._markers = None
            self.history.clear()
        elif not self.history.add(batch, carryover.merge(still_open), is_settled):
            batch = replace(batch, health=batch.health + Health(notes=(_FORGOTTEN,)))
        return replace(batch, context=neighbours)

    def _open_launches(
        self, under_way: list[dict[str, int]], arrays: dict[str, Rows], strings: StringsBuilder
    ) -> Rows:
        """Rows for those calls whose work is here before them."""
        calls = np.zeros(len(under_way), arrays["api_calls"].dtype)
        for row, call in zip(calls, under_way, strict=True):
            name = _calls.names(call["kind"]).get(call["cbid"], "")
            values = {**call, "name_id": strings.add(name)}
            for column in values.keys() & set(calls.dtype.names or ()):
                row[column] = values[column]
        self._widen(calls)
        return carryover.missing_launches(calls, arrays)

    def _pair_markers(self, arrays: dict[str, Rows], strings: StringsBuilder) -> tuple[Rows, Rows]:
        markers = arrays["marker"]
        if probe := strings.find(nvtx.PROBE):
            markers = arrays["marker"] = take(markers, np.flatnonzero(markers["name_id"] != probe))
        if not self._sink.selection.keep_markers:
            del arrays["marker"]
        if self._markers is not None:
            markers = join("marker", [carryover.adopt("marker", *self._markers, strings), markers])
        closed, waiting = nvtx.pair(markers)
        waiting = in_time_order(waiting)[-_MOST_OPEN_MARKERS:]
        self._markers = (waiting, strings.build()) if len(waiting) else None
        return closed, waiting

    def _widen_correlation_ids(self, arrays: dict[str, Rows]) -> None:
        """API callbacks give the low 32 bits of ids that v2 records give whole."""
        for rows in filter(len, (arrays.get(table, ()) for table in schema.GPU_TABLES)):
            assert isinstance(rows, np.ndarray)
            if "correlation_id" in (rows.dtype.names or ()):
                latest = int(rows["correlation_id"][-1])
                self._latest_correlation = max(self._latest_correlation, latest)
        if "api_calls" in arrays:
            self._widen(arrays["api_calls"])

    def _widen(self, calls: Rows) -> None:
        near = self._latest_correlation
        if near >> 32 and "correlation_id" in (calls.dtype.names or ()):
            low = calls["correlation_id"].astype(np.uint32) - np.uint32(near & 0xFFFFFFFF)
            calls["correlation_id"] = low.view(np.int32).astype(np.int64) + near


def _scope_rows(log: ScopeLog, strings: StringsBuilder) -> tuple[dict[str, list[Rows]], int]:
    ranges, runs, texts, dropped = log.take()
    ids = strings.add_all(texts)
    found = {}
    for table, memory in (("ranges", ranges), ("task_runs", runs)):
        rows = np.frombuffer(memory, schema.dtype(table))
        renumber(table, rows, ids)
        found[table] = [rows]
    return found, dropped
