"""NVTX: send its calls to CUPTI, and pair its start and end markers into ranges."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor.cupti import library
from cuda_monitor.cupti._enums import ActivityFlag, ActivityKind
from cuda_monitor.recording.selection import Choice, Selection
from cuda_monitor.recording.session.session import Member, Session
from cuda_monitor.recording.sink import Sink
from cuda_monitor.tables import Rows, StringsBuilder, schema
from cuda_monitor.tables.container import join, take

PROBE = "cuda_monitor: is NVTX heard?"

_EMITTERS = {"torch.cuda.nvtx": "PyTorch", "nvtx": "the nvtx package"}
_ID_OFFSET = np.uint64(1 << 62)  # Keeps the ids apart from those of scopes.
_heard: dict[str, bool] = {}


def route_to_cupti() -> None:
    """Each library reads this variable once, at its first NVTX call."""
    os.environ.setdefault("NVTX_INJECTION64_PATH", library.load().path)


def unheard(session: Session, member: Member) -> list[str]:
    """The imported libraries whose NVTX was set up too early to reach CUPTI."""
    for module, owner in _EMITTERS.items():
        mark = getattr(sys.modules.get(module), "mark", None)
        if mark is not None and owner not in _heard:
            heard = _is_heard(mark, session, member)
            if heard is not None:
                _heard[owner] = heard
    return [owner for owner, heard in _heard.items() if not heard]


def _is_heard(mark: Callable[[str], object], session: Session, member: Member) -> bool | None:
    """None if unfinished work holds the answer back."""
    markers = Choice(frozenset([ActivityKind.MARKER]), frozenset(["name_id"]))
    sink = Sink(Selection({"marker": markers}), Budget(member.sink.decoder.budget.limit))
    strings = StringsBuilder()
    with session.lock, suppress(RuntimeError):  # A torch without CUDA has no NVTX.
        if source := member.source:
            try:
                source.open_window(sink)
                mark(PROBE)
                source.collector.end_window(sink.decoder)
                source.flush()
                is_held_back = source.collector.pending(sink.decoder)
                source.collector.catch_up()
            finally:
                source.collector.remove(sink.decoder)
            sink.take(strings)
            return PROBE in strings.build() or (None if is_held_back else False)
    return True


def pair(markers: Rows) -> tuple[Rows, Rows]:
    """The ranges and instants in `markers`, and the markers whose other half is yet to come."""
    starts = _flagged(markers, ActivityFlag.MARKER_START)
    ends = _flagged(markers, ActivityFlag.MARKER_END)
    instants = _flagged(markers, ActivityFlag.MARKER_INSTANTANEOUS)
    _, began, ended = np.intersect1d(
        starts["id"], ends["id"], assume_unique=True, return_indices=True
    )
    ranges = [
        _as_ranges(take(starts, began), ends["timestamp"][ended]),
        _as_ranges(instants, instants["timestamp"]),
    ]
    waiting = [np.delete(starts, began), np.delete(ends, ended)]
    return join("ranges", ranges), join("marker", waiting)


def open_ranges(waiting: Rows, now: int) -> Rows:
    """The ranges that have begun, as if they ended now."""
    return _as_ranges(_flagged(waiting, ActivityFlag.MARKER_START), now)


def _flagged(markers: Rows, flag: ActivityFlag) -> Rows:
    return take(markers, np.flatnonzero(markers["flags"] & np.uint32(flag)))


def _as_ranges(starts: Rows, end: Rows | int) -> Rows:
    ranges = np.zeros(len(starts), schema.dtype("ranges"))
    ranges["start"] = starts["timestamp"]
    ranges["end"] = end
    ranges["id"] = starts["id"].astype(np.uint64) + _ID_OFFSET
    ranges["source"] = schema.SOURCE_NVTX
    for name in ("thread_id", "name_id", "domain_id"):
        ranges[name] = starts[name]
    return ranges
