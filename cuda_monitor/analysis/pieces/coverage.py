"""Time in which GPU work ran, counted once also where the work of two pieces overlaps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from cuda_monitor.analysis import _coverage
from cuda_monitor.analysis.columns import Column, rows_of, where
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.pieces import EVER, WORK, Piece
from cuda_monitor.analysis.pieces.folds import TableFold
from cuda_monitor.analysis.utilization import covered_by_device, utilization_rows
from cuda_monitor.analysis.work import COMMUNICATION, COMPUTE, COPY
from cuda_monitor.tables import Rows
from cuda_monitor.tables.container import join

_Measure: TypeAlias = Callable[[Rows], dict[int, Column]]
"""For rows of `gpu_work`, some amounts of the time that they cover, under any keys."""


class _Covered(NamedTuple):
    amounts: dict[int, Column]
    head: Rows
    """The work that can overlap that of earlier pieces."""
    tail: Rows
    """The work that can overlap that of later ones."""
    end: int
    extents: dict[int, tuple[int, int]]
    """By device, if the fold needs them."""


class _CoverageFold(TableFold[_Covered]):
    def __init__(self, measure: _Measure) -> None:
        super().__init__(partial(_cover, measure), WORK)
        self._measure = measure
        self._running: Rows | None = None
        self._amounts: dict[int, Column] = {}
        self._extents: dict[int, tuple[int, int]] = {}

    def add(self, answer: _Covered) -> None:
        running = answer.head[:0] if self._running is None else self._running
        terms = [(1, answer.amounts)]
        if len(running) and len(answer.head):
            # What two sets have in common is the sum of their sizes less the size of their union.
            both = join("", [running, answer.head])
            signed = (-1, running), (-1, answer.head), (1, both)
            terms += [(sign, self._measure(rows)) for sign, rows in signed]
        for sign, amounts in terms:
            for key, amount in amounts.items():
                self._amounts[key] = self._amounts.get(key, 0) + sign * amount
        self._running = join("", [where(running, running["end"] > answer.end), answer.tail])
        for device, (first, last) in answer.extents.items():
            known = self._extents.get(device, (first, last))
            self._extents[device] = known[0], max(known[1], last)


class UtilizationFold(_CoverageFold):
    """Gives what `utilization` does."""

    def __init__(self) -> None:
        super().__init__(_by_device)
        self.ask = partial(_cover_kernels, self.ask)

    def merged(self) -> Rows:
        extents = sorted(self._extents.items())
        return utilization_rows({device: (*own, self._amounts[device]) for device, own in extents})


class BusyFold(_CoverageFold):
    """Gives one row: for how long kernels, any but copies, and anything ran on any device."""

    def __init__(self, within: Intervals | None) -> None:
        super().__init__(partial(_busy, within or Intervals(np.array([0]), np.array([EVER]))))

    def merged(self) -> Rows:
        kernels, without_copies, busy = self._amounts[0].reshape(-1, 1)
        return rows_of(kernels_ns=kernels, without_copies_ns=without_copies, busy_ns=busy)


def _cover(measure: _Measure, piece: Piece) -> _Covered:
    work = piece.work.rows
    head = work[: np.searchsorted(work["start"], piece.busy_until)]
    tail = work[:0] if piece.end == EVER else where(work, work["end"] > piece.end)
    return _Covered(measure(work), head, tail, piece.end, {})


def _cover_kernels(cover: Callable[[Piece], _Covered], piece: Piece) -> _Covered:
    piece.tables.require("kernels", ("start", "end"), "Utilization")
    devices = covered_by_device(piece.work.rows)
    return cover(piece)._replace(extents={device: own[:2] for device, own in devices.items()})


def _by_device(work: Rows) -> dict[int, Column]:
    return {device: np.array(times) for device, (*_, times) in covered_by_device(work).items()}


def _busy(within: Intervals, work: Rows) -> dict[int, Column]:
    activities = COMPUTE, COMPUTE | COMMUNICATION, COMPUTE | COMMUNICATION | COPY
    return {0: np.array(_coverage.cover_within(work, activities, within.start, within.end))}
