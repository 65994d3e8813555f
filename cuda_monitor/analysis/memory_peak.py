"""Which lines and modules had allocated the tensors that were live when memory peaked."""

from __future__ import annotations

from bisect import bisect_right
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from cuda_monitor._errors import UsageError
from cuda_monitor.analysis import _groups
from cuda_monitor.analysis.columns import distinct_values, largest_first, where
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.origin_names import OriginGroups, module_name
from cuda_monitor.analysis.pieces import Piece, Pieces, as_pieces
from cuda_monitor.tables import Rows, Tables
from cuda_monitor.tables.allocations import live_after
from cuda_monitor.tables.container import in_time_order, join, not_in, take

BEFORE_RECORDING = "(allocated before recording)"
UNSEEN_RELEASES = "(releases that were not recorded)"
_DTYPE = np.dtype(
    [
        ("line", object),
        ("module", object),
        ("bytes", np.int64),
        ("count", np.int64),
        ("backward_bytes", np.int64),
        ("device_id", np.uint32),
        ("timestamp", np.int64),
    ],
    align=True,
)


def memory_peak(trace: Tables | Pieces) -> Rows:
    """A row for each line and module, largest first. A device's rows sum to its peak."""
    trace = as_pieces(trace)
    devices: dict[int, _PeakSearch] = {}
    until = _levels(trace).peak_time
    during = Intervals(np.array([0]), np.array([until + 1]))
    for stretches, context in trace.map(partial(_stretches, until), {"tensors": None}, during):
        for device, stretch in stretches.items():
            devices.setdefault(device, _PeakSearch(context, device)).add(stretch)
    devices = {device: search for device, search in devices.items() if search.peak[1] >= 0}
    if not devices:
        raise UsageError(
            "This trace has no allocations of tensors. Record the kinds 'default' and 'tensors',"
            " or give torch.profiler profile_memory=True."
        )
    peaks = [_peak_rows(trace.outline, device, *devices[device].peak) for device in sorted(devices)]
    return np.concatenate(sorted(peaks, key=lambda rows: -rows["bytes"].sum()))


def most_allocated(trace: Pieces) -> int:
    """The most that tensors took of one device after any event, or -1 if there is none."""
    return _levels(trace).most_bytes


class _Levels(NamedTuple):
    most_bytes: int
    peak_time: int
    """By this time every device has had its peak, so no later event matters."""


class _Peak(NamedTuple):
    """The highest total among some events of one device."""

    total: int
    time: int
    passed: int
    """How many of the events had happened."""
    most_after: int
    """The highest total after an event."""


_LEVELS: WeakKeyDictionary[Pieces, _Levels] = WeakKeyDictionary()


def _levels(trace: Pieces) -> _Levels:
    """They are found once for each `Pieces`."""
    if trace not in _LEVELS:
        most, peaks = -1, dict[int, _Peak]()
        needs = {"tensors": ("allocated_bytes", "bytes", "device_id")}
        for own in trace.map(_piece_peaks, needs):
            for device, peak in own.items():
                most = max(most, peak.most_after)
                if device not in peaks or peak.total > peaks[device].total:
                    peaks[device] = peak
        _LEVELS[trace] = _Levels(most, max((peak.time for peak in peaks.values()), default=0))
    return _LEVELS[trace]


def _piece_peaks(piece: Piece) -> dict[int, _Peak]:
    return _peaks(piece.tables["tensors"])


def _peaks(events: Rows) -> dict[int, _Peak]:
    """By device."""
    found, totals, times = {}, events["allocated_bytes"], events["timestamp"]
    for device, (first, at) in _groups.first_largest(events["device_id"], totals).items():
        most, before = int(totals[at]), int(totals[first] - events["bytes"][first])
        # The total before the first event counts too: a trace can begin at its peak.
        if before >= most:
            found[device] = _Peak(before, int(times[first]), first, most)
        else:
            found[device] = _Peak(most, int(times[at]), at + 1, most)
    return found


def _by_device(events: Rows) -> dict[int, Rows]:
    devices = distinct_values(events["device_id"])
    if len(devices) == 1:
        return {devices[0]: events}
    return {device: where(events, events["device_id"] == device) for device in devices}


class _Stretch(NamedTuple):
    """What happened on one device in one piece. Only the last event at each address is kept."""

    peak: tuple[Rows, int, int]
    """The events until the highest total, that total or else -1, and its time."""
    events: Rows
    left_out: Rows
    """All the events that a selection left out."""
    last_time: int


def _stretches(until: int, piece: Piece) -> tuple[dict[int, _Stretch], Rows]:
    """Each device's stretch up to and with this time, and the context of them all."""
    whole = piece.unselected or piece.tables
    events, unselected = (
        rows[: bisect_right(rows["timestamp"], until)]
        for rows in (piece.tables["tensors"], whole["tensors"])
    )
    none = events[:0]
    counted = _by_device(events)
    left_out = _by_device(not_in(unselected, events) if len(unselected) > len(events) else none)
    found = {}
    for device in counted.keys() | left_out.keys():
        own, others, peak = counted.get(device, none), left_out.get(device, none), (none, -1, 0)
        if len(own):
            total, time, passed, _ = _peaks(own)[device]
            peak = _latest_by_address(own[:passed]), total, time
        last_time = max(int(rows["timestamp"][-1]) for rows in (own, others) if len(rows))
        found[device] = _Stretch(peak, _latest_by_address(own), others, last_time)
    return found, whole.context.get("tensors", none)


def _latest_by_address(events: Rows) -> Rows:
    return take(events, len(events) - 1 - _groups.first_rows(events["address"][::-1])[::-1])


class _PeakSearch:
    """Follows what is live on one device."""

    def __init__(self, context: Rows, device: int) -> None:
        self._context = where(context, context["device_id"] == device)
        self._live = context[:0]
        self.peak: tuple[Rows, int, int] = self._live, -1, 0
        """What was live at the highest total so far, that total, and its time."""

    def add(self, stretch: _Stretch) -> None:
        self._context = join("tensors", [self._context, stretch.left_out])
        until_peak, total, time = stretch.peak
        if total > self.peak[1]:
            self.peak = self._live_after(until_peak, time), total, time
        self._live = self._live_after(stretch.events, stretch.last_time)
        self._context = where(self._context, self._context["timestamp"] > stretch.last_time)

    def _live_after(self, events: Rows, time: int) -> Rows:
        earlier = where(self._context, self._context["timestamp"] <= time)
        return live_after(in_time_order(join("tensors", [self._live, earlier, events])))


def _peak_rows(tables: Tables, device: int, live: Rows, total: int, time: int) -> Rows:
    found = OriginGroups.of(tables, live)
    places = list(zip(found.names("line"), map(module_name, found.origins), strict=True))
    numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
    groups = np.array([numbers[place] for place in places], np.intp)[found.groups]
    rows = np.array([(*place, 0, 0, 0, device, time) for place in numbers], _DTYPE)
    np.add.at(rows["bytes"], groups, live["bytes"])
    np.add.at(rows["count"], groups, 1)
    np.add.at(rows["backward_bytes"], groups, live["bytes"] * found.is_backward[found.groups])
    if rest := int(total - live["bytes"].sum()):
        name = BEFORE_RECORDING if rest > 0 else UNSEEN_RELEASES
        rows = np.append(rows, np.array([(name, "", rest, 0, 0, device, time)], _DTYPE))
    return largest_first(rows, rows["bytes"])
