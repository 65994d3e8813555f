"""Cuts batches down to what lies between a program's `cudaProfilerStart` and `cudaProfilerStop`."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from cuda_monitor.analysis.columns import has, where
from cuda_monitor.analysis.select import context_for
from cuda_monitor.tables import Rows, Tables, schema

_PROFILER_CALL = re.compile(r"cu(da)?Profiler(Start|Stop)")
_NEVER = np.iinfo(np.int64).max


class ProfilerRange:
    """GPU work goes with its launch, whenever it runs. A call comes no later than its work."""

    def __init__(self, *, is_on: bool = False) -> None:
        # The times and the correlation ids of the starts and stops, which take turns.
        self._times: list[int] = [0] * is_on
        self._ids: list[int] = [0] * is_on

    @property
    def is_on(self) -> bool:
        """Whether the batches so far end after a start."""
        return len(self._times) % 2 == 1

    def cut(self, batch: Tables) -> Tables:
        """The part of the next batch that is to be saved."""
        self._find_edges(batch)
        keep = {table: self._is_inside(table, rows) for table, rows in batch.arrays.items()}
        arrays = {table: where(rows, keep[table]) for table, rows in batch.arrays.items()}
        context = context_for(batch, keep)
        first = self._times[0] if self._times else _NEVER
        last = _NEVER if self.is_on or not self._times else self._times[-1]
        for tables in arrays, context:
            if "ranges" in tables:  # One around the whole program would stretch the trace.
                tables["ranges"] = tables["ranges"].copy()
                for edge in "start", "end":
                    tables["ranges"][edge] = tables["ranges"][edge].clip(min(first, last), last)
        start, end = max(batch.info.start or 0, first), min(batch.info.end or 0, last)
        is_empty = start > end
        info = replace(batch.info, start=None if is_empty else start, end=None if is_empty else end)
        return replace(batch, arrays=arrays, context=context, info=info)

    def _find_edges(self, batch: Tables) -> None:
        calls = batch["api_calls"]
        names = [at for at, text in enumerate(batch.strings) if _PROFILER_CALL.fullmatch(text)]
        for call in calls[np.isin(calls["name_id"], names)]:
            if batch.strings[call["name_id"]].endswith("Stop") == self.is_on:
                self._times.append(int(call["start"]))
                self._ids.append(int(call["correlation_id"]))

    def _is_inside(self, table: str, rows: Rows) -> Rows:
        time = schema.time_column(rows.dtype.names)
        is_inside = np.ones(len(rows), np.bool_)
        if time is not None and not table.startswith(schema.INCOMPLETE):
            before = np.searchsorted(self._times, rows[time], side="right")
            until = np.searchsorted(self._times, rows["end" if has(rows, "end") else time])
            is_inside = (before % 2 == 1) | (until > before)
        if has(rows, "correlation_id") and table != "api_calls":
            ids = rows["correlation_id"].astype(np.int64)
            is_inside = np.where(ids, np.searchsorted(self._ids, ids) % 2 == 1, is_inside)
        return is_inside
