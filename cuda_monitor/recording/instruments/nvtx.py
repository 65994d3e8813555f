"""The instrument that pairs CUPTI's NVTX markers into rows of the `ranges` table."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._support import warn
from cuda_monitor.cupti import library
from cuda_monitor.cupti._enums import ActivityFlag
from cuda_monitor.recording.batches import carryover
from cuda_monitor.recording.batches.builder import SelectionDecoder
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.recording.instruments import Instrument
from cuda_monitor.tables import Rows, Strings, schema
from cuda_monitor.tables.container import in_time_order, join, take

_PROBE = "cuda_monitor: is NVTX heard?"
_EMITTERS = {"torch.cuda.nvtx": "PyTorch", "nvtx": "the nvtx package"}
_MOST_OPEN_MARKERS = 1 << 16
ID_OFFSET = np.uint64(1 << 62)  # Keeps the ids apart from those of scopes.
_heard: dict[str, bool] = {}


def route_to_cupti() -> None:
    """Have NVTX calls go to our libcupti. Each library reads this once, at its first such call."""
    os.environ.setdefault("NVTX_INJECTION64_PATH", library.load().path)


@dataclass(eq=False)
class NvtxInstrument(Instrument):
    """CUPTI records a marker at each end of a range, and the two may come in different batches."""

    kind = "ranges"

    _unpaired: tuple[Rows, Strings] | None = None
    _start_end_ids: Rows = field(default_factory=lambda: np.empty(0, np.uint64))
    """The ranges that were begun with a start call rather than a push, and may still be open."""

    def start(self) -> None:
        for module, owner in _EMITTERS.items():
            mark = getattr(sys.modules.get(module), "mark", None)
            if mark is not None and owner not in _heard:
                is_heard = self._is_heard(mark)
                if is_heard is not None:
                    _heard[owner] = is_heard
            if not _heard.get(owner, True):
                warn(
                    f"NVTX ranges from {owner} will not be recorded: it made an NVTX call before"
                    " any monitor had started. Start one earlier, or set NVTX_INJECTION64_PATH to"
                    f" {library.load().path}."
                )

    def take(self, draft: Draft) -> None:
        if (markers := draft.arrays.get("marker")) is None:
            return
        if probe := draft.strings.find(_PROBE):
            markers = take(markers, np.flatnonzero(markers["name_id"] != probe))
            draft.arrays["marker"] = markers
        if not self.member.requested.keep_markers:
            del draft.arrays["marker"]
        if self._unpaired is not None:
            earlier = carryover.adopt("marker", *self._unpaired, draft.strings)
            markers = join("marker", [earlier, markers])
        self._start_end_ids = np.append(self._start_end_ids, draft.logged["nvtx_starts"]["id"])
        if not len(markers):
            return
        closed, unpaired = self._pair(markers)
        unpaired = in_time_order(unpaired)[-_MOST_OPEN_MARKERS:]
        self._unpaired = (unpaired, draft.strings.build()) if len(unpaired) else None
        still_open = self._as_ranges(_open_starts(unpaired, draft), draft.now)
        if draft.is_last:
            closed, self._unpaired = join("ranges", [closed, still_open]), None
        else:
            draft.still_open.setdefault("ranges", []).append(still_open)
        if len(closed):
            draft.add("ranges", closed)
        is_closed = np.isin(self._start_end_ids + ID_OFFSET, closed["id"])
        self._start_end_ids = self._start_end_ids[~is_closed][-_MOST_OPEN_MARKERS:]

    def _is_heard(self, mark: Callable[[str], object]) -> bool | None:
        """Whether a library's NVTX calls reach CUPTI. None if that cannot be told just now."""
        probe = SelectionDecoder(self.member.decoder.selection, Budget(self.member.budget.limit))
        with self.session.lock, suppress(RuntimeError):  # A torch without CUDA has no NVTX.
            if (backend := self.member.backend) is None or backend.is_waiting:
                return None
            try:
                backend.open_window(probe.native)
                mark(_PROBE)
                backend.queue.end_window(probe.native)
                backend.flush()
                is_held_back = backend.queue.held(probe.native)
                backend.queue.catch_up()
            finally:
                backend.queue.remove(probe.native)
            if probe.take().strings.find(_PROBE):
                return True
            return None if is_held_back else False
        return True

    def _pair(self, markers: Rows) -> tuple[Rows, Rows]:
        """The ranges and instants in `markers`, and the markers whose other half is yet to come."""
        starts = _flagged(markers, ActivityFlag.MARKER_START)
        ends = _flagged(markers, ActivityFlag.MARKER_END)
        instants = _flagged(markers, ActivityFlag.MARKER_INSTANTANEOUS)
        _, began, ended = np.intersect1d(
            starts["id"], ends["id"], assume_unique=True, return_indices=True
        )
        ranges = self._as_ranges(take(starts, began), ends["timestamp"][ended])
        # Without a subscription no start call is logged, but a pop cannot come from another thread.
        changed_thread = ranges["thread_id"] != ends["thread_id"][ended]
        ranges["source"][changed_thread] = schema.SOURCE_NVTX_START_END
        closed = [ranges, self._as_ranges(instants, instants["timestamp"])]
        unpaired = [np.delete(starts, began), np.delete(ends, ended)]
        return join("ranges", closed), join("marker", unpaired)

    def _as_ranges(self, starts: Rows, end: Rows | int) -> Rows:
        ranges = np.zeros(len(starts), schema.dtype("ranges"))
        ranges["start"] = starts["timestamp"]
        ranges["end"] = end
        ranges["id"] = starts["id"].astype(np.uint64) + ID_OFFSET
        ranges["source"] = schema.SOURCE_NVTX
        if len(self._start_end_ids):
            is_start_end = np.isin(starts["id"], self._start_end_ids)
            ranges["source"][is_start_end] = schema.SOURCE_NVTX_START_END
        for name in ("thread_id", "name_id", "domain_id"):
            ranges[name] = starts[name]
        return ranges


def _open_starts(unpaired: Rows, draft: Draft) -> Rows:
    """NCCL ends the ranges around making a communicator with a call that CUPTI does not hear."""
    starts = _flagged(unpaired, ActivityFlag.MARKER_START)
    if not len(starts):
        return starts
    names = draft.strings.build().take(starts["name_id"])
    return take(starts, np.flatnonzero([not name.startswith("ncclComm") for name in names]))


def _flagged(markers: Rows, flag: ActivityFlag) -> Rows:
    return take(markers, np.flatnonzero(markers["flags"] & np.uint32(flag)))
