"""Which lines and modules had allocated the tensors that were live when memory peaked."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cuda_monitor._errors import UsageError
from cuda_monitor.analysis import _groups
from cuda_monitor.analysis.columns import distinct_values, largest_first, where
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.origin_names import OriginGroups, module_name
from cuda_monitor.analysis.pieces import EVER, Piece, Pieces, as_pieces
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
    always = Intervals(np.array([0]), np.array([EVER]))
    for stretches, context in trace.map(_stretches, {"tensors": None}, always):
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


class _Stretch(NamedTuple):
    """What happened on one device in one piece. Only the last event at each address is kept."""

    peak: tuple[Rows, int, int]
    """The events until the highest total, that total or else -1, and its time."""
    events: Rows
    """In the last piece, which nothing follows, there are none."""
    left_out: Rows
    """All the events that a selection left out."""
    last_time: int


def _stretches(piece: Piece) -> tuple[dict[int, _Stretch], Rows]:
    """Each device's stretch, and the context of them all."""
    events, whole = piece.tables["tensors"], piece.unselected or piece.tables
    left_out = (
        not_in(whole["tensors"], events) if len(whole["tensors"]) > len(events) else events[:0]
    )
    devices = {
        device for rows in (events, left_out) for device in distinct_values(rows["device_id"])
    }
    found = {}
    for device in devices:
        own, others = (
            rows if len(devices) == 1 else where(rows, rows["device_id"] == device)
            for rows in (events, left_out)
        )
        latest = own[:0] if piece.end == EVER else _latest_by_address(own)
        last_time = max(int(rows["timestamp"][-1]) for rows in (own, others) if len(rows))
        found[device] = _Stretch(_peak(own), latest, others, last_time)
    return found, whole.context.get("tensors", events[:0])


def _peak(events: Rows) -> tuple[Rows, int, int]:
    if not len(events):
        return events, -1, 0
    passed = int(events["allocated_bytes"].argmax()) + 1
    total = int(events["allocated_bytes"][passed - 1])
    # The total before the first event counts too: a trace can begin at its peak.
    if (before := int(events["allocated_bytes"][0] - events["bytes"][0])) >= total:
        passed, total = 0, before
    return _latest_by_address(events[:passed]), total, int(events["timestamp"][max(passed - 1, 0)])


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
