"""The flight recorder's memory: the latest batches, bounded in time and in bytes."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from cuda_monitor.tables import Health, Tables, concat, schema

_BATCH_OVERHEAD = 4096
"""About what the Python objects of a batch take, however few its rows."""


class _Entry(NamedTuple):
    tables: Tables
    end: int
    nbytes: int


class Ring:
    """Keeps the `seconds` before the latest GPU work, in at most `max_bytes`.

    A batch with no GPU work does not age the others, so what led up to a hang outlasts the hang.
    The caller serialises the calls.
    """

    def __init__(self, seconds: float, max_bytes: int) -> None:
        self._span = round(seconds * 1e9)
        self._max_bytes = max_bytes
        self._entries: deque[_Entry] = deque()
        self._latest = Tables()
        self.nbytes = 0

    def add(self, batch: Tables) -> None:
        """Keep a batch, and let go of what is now too old or too much."""
        nbytes, room = batch.nbytes, self._max_bytes - _BATCH_OVERHEAD
        if nbytes > room:
            batch = _tail(batch, room)
            nbytes = batch.nbytes
        self._latest = batch
        if batch.health.ok and not any(map(len, batch.arrays.values())):
            return
        entry = _Entry(batch, batch.info.end or time.time_ns(), nbytes + _BATCH_OVERHEAD)
        self._entries.append(entry)
        self.nbytes += entry.nbytes
        worked = any(len(batch[table]) for table in schema.GPU_TABLES)
        oldest = entry.end - self._span if worked else 0
        while self._entries and (self.nbytes > self._max_bytes or self._entries[0].end < oldest):
            self.nbytes -= self._entries.popleft().nbytes

    def batches(self) -> list[Tables]:
        """What is kept, oldest first. The latest batch has the open scopes, so it always is."""
        kept = [entry.tables for entry in self._entries]
        return kept if kept and kept[-1] is self._latest else [*kept, self._latest]


def as_trace(batches: list[Tables]) -> Tables:
    """One trace that stands alone: a scope that is still open ends where the trace does."""
    whole = concat(batches)
    arrays = {**whole.arrays, **{table: whole.with_context(table) for table in whole.context}}
    return Tables(arrays, whole.strings, whole.health, replace(whole.info, finished=True))


def _tail(batch: Tables, max_bytes: int) -> Tables:
    """The latest rows of each table, as many as fit."""
    health = batch.health + Health(notes=("A batch was larger than keep_bytes, and was cut.",))
    fixed = replace(batch, arrays={}).nbytes
    if fixed >= max_bytes:
        return Tables(health=health, info=batch.info)
    share = (max_bytes - fixed) / (batch.nbytes - fixed)
    arrays = {
        table: rows[len(rows) - int(len(rows) * share) :].copy()
        for table, rows in batch.arrays.items()
    }
    return replace(batch, arrays=arrays, health=health)
