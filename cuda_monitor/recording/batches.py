"""Assemble decoded rows, scopes and NVTX markers into one `Tables` a batch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cuda_monitor._native.memory import Budget
from cuda_monitor._native.scopes import ScopeLog
from cuda_monitor.recording import context, nvtx
from cuda_monitor.recording.sink import Sink
from cuda_monitor.tables import Health, Rows, Strings, StringsBuilder, Tables, schema
from cuda_monitor.tables.container import in_time_order, join, renumber, take

_MOST_OPEN_MARKERS = 1 << 16
_STATIC_TABLES = ("device", "context", "stream")


class Batcher:
    """Cuts one monitor's records into batches."""

    def __init__(self, sink: Sink, since: int) -> None:
        self._sink = sink
        self._since = since
        self.scopes = ScopeLog(sink.decoder.budget, since)
        self.history = context.History(sink.decoder.budget.limit // 16)
        self._markers: tuple[Rows, Strings] | None = None
        self._latest_correlation = 0

    def take(self, now: int, is_settled: Callable[[], bool] | None) -> Tables:
        """The rows so far. `is_settled` tells when the GPU work launched so far has arrived.

        It is None for the last batch, which also gets the ranges that are still open.
        """
        strings = StringsBuilder()
        arrays, tidy, health = self._sink.take(strings)
        self._widen_correlation_ids(arrays)
        for table in _STATIC_TABLES:
            if table in arrays:  # Each monitor that starts has CUPTI list these again.
                arrays[table] = np.unique(arrays[table])
        own, dropped = _scope_rows(self.scopes, strings)
        beside = self.history.context(arrays, strings)
        if self.scopes.active:
            still_open = ScopeLog(Budget(sys.maxsize), self._since)
            still_open.add_open()
            for table, rows in _scope_rows(still_open, strings)[0].items():
                beside[table] += rows
        if self._sink.selection.nvtx and "marker" in arrays:
            closed, waiting = self._pair_markers(arrays, strings)
            own["ranges"].append(closed)
            (beside if is_settled else own)["ranges"].append(nvtx.open_ranges(waiting, now))
        arrays.update(context.merge(own))
        batch = Tables.build(arrays, strings.build(), health + Health(dropped), tidy=tidy)
        neighbours = {t: in_time_order(rows) for t, rows in context.merge(beside).items()}
        self.history.add(batch, is_settled or (lambda: True))
        return replace(batch, context=neighbours)

    def _pair_markers(self, arrays: dict[str, Rows], strings: StringsBuilder) -> tuple[Rows, Rows]:
        markers = arrays["marker"]
        if probe := strings.find(nvtx.PROBE):
            markers = arrays["marker"] = take(markers, np.flatnonzero(markers["name_id"] != probe))
        if not self._sink.selection.keep_markers:
            del arrays["marker"]
        if self._markers is not None:
            markers = join("marker", [context.adopt("marker", *self._markers, strings), markers])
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
        calls = arrays.get("api_calls")
        near = self._latest_correlation
        if near >> 32 and calls is not None and "correlation_id" in (calls.dtype.names or ()):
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
