"""Replays of a trace with holes, one unbroken block at a time.

No link crosses a hole, so no change of the delays can gain or lose time there. All that a block
takes from the past is the host's lead: how long the GPU still needs for the work that is missing.
Of several GPUs that is the last to finish, and a block also takes how far ahead each other one is.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.columns import Column, split
from cuda_monitor.analysis.critical_path import _replay
from cuda_monitor.analysis.critical_path.dependencies import (
    UNLINKED,
    Delays,
    Dependencies,
    Links,
    Times,
)

_CALL_LINKS, _CALL_DELAYS = 4, 4
"""How many of the `Links` and of the `Delays` are for calls."""


class Leads(NamedTuple):
    """How far the host is ahead of the GPU as a block begins, and as it ends."""

    first: int
    last: int


class DeviceLeads(NamedTuple):
    """How far a GPU is ahead of the last to finish, as it begins a block and as it ends it."""

    first: int
    last: int


class Replay(NamedTuple):
    """The times of all the blocks. Each block's work follows that of the block before it."""

    times: Times
    leads: list[Leads]
    device_leads: list[dict[int, DeviceLeads]]


class _Releases(NamedTuple):
    """Rows of a block that wait for something outside it, and the recorded end of each wait."""

    rows: Column
    times: Column


class _SampledBlock:
    """Some calls and their work. Times count from when the host began the block."""

    def __init__(
        self, found: Dependencies, recorded: Times, calls: slice, rows: slice, began: int, lead: int
    ) -> None:
        self._calls, self._rows, self.lead = calls, rows, lead
        links, delays = found.links, found.delays
        own = [calls] * _CALL_LINKS + [rows] * (len(links) - _CALL_LINKS)
        targets = calls, calls, rows, rows, calls, calls, rows, rows
        self._links = Links(
            *(
                np.maximum(values[part] - np.int32(target.start), -1)
                for values, part, target in zip(links, own, targets, strict=True)
            )
        )

        def outside(link: Column, delay: Column) -> _Releases:
            waiting = np.flatnonzero((link < rows.start) & (delay != UNLINKED))
            ended = np.where(link[waiting] >= 0, recorded.end[link[waiting]], 0)
            return _Releases(waiting, ended + delay[waiting] - began)

        self._wakes = outside(links.awaited[calls], delays.wake[calls])
        self._events = outside(links.other_stream[rows], delays.event_gap[rows])
        # The first work on each stream waits for the missing work, unless it ran beside that.
        firsts = np.flatnonzero(self._links.same_stream < 0)
        before = links.same_stream[rows][firsts]
        queued = np.where(before >= 0, recorded.end[before], 0) + delays.gap[rows][firsts] - began
        held = np.minimum(recorded.start[rows][firsts] - began, lead)
        self._gaps = _Releases(firsts, np.maximum(queued, held))
        devices = found.work["device_id"][rows]
        self._by_device = {int(devices[own[0]]): own for own in split(devices)}
        self._first_devices = devices[firsts]

    def replay(self, delays: Delays, lead: int, most_ahead: Mapping[int, int]) -> Times:
        """The block's times if the host begins it so far ahead, and these GPUs at most so far."""
        own = Delays(
            *(values[self._calls] for values in delays[:_CALL_DELAYS]),
            *(values[self._rows] for values in delays[_CALL_DELAYS:]),
        )
        wake = self._released(own.wake, self._wakes, lead)
        own = own._replace(
            thread_pause=np.where(self._links.same_thread < 0, UNLINKED, own.thread_pause),
            wake=np.where(own.wake == UNLINKED, UNLINKED, wake),
            gap=self._released(own.gap, self._gaps, lead),
            event_gap=self._released(own.event_gap, self._events, lead),
        )
        for device, ahead in most_ahead.items():
            firsts = self._gaps.rows[self._first_devices == device]
            own.gap[firsts] = np.maximum(own.gap[firsts], lead - ahead)
        return Times(*_replay.replay(self._links, own, UNLINKED))

    def device_leads(self, times: Times, lead: int) -> dict[int, DeviceLeads]:
        finished = int(times.end.max(initial=lead))
        return {
            device: DeviceLeads(
                lead - int(times.start[own].min()), finished - int(times.end[own].max())
            )
            for device, own in self._by_device.items()
        }

    def _released(self, delays: Column, releases: _Releases, lead: int) -> Column:
        """The waits shrink with a shorter lead, and all end later with a longer one."""
        left = self.lead - releases.times
        if lead < self.lead:
            left = np.where(left > 0, left * (lead / self.lead), left)
        delays = delays.copy()
        delays[releases.rows] = lead - left
        return delays


class Blocks:
    """A trace's dependencies, cut at its holes. A trace without holes is one block."""

    def __init__(self, found: Dependencies, is_sample: bool) -> None:
        self._is_sample = is_sample
        self.found = found
        """The same, but that no pause holds a hole. Only `replay` below gives times from them."""
        self._blocks: list[_SampledBlock] = []
        self._recorded: list[Leads] = []
        if len(found.holes.resumed):
            self._cut(found)

    def _cut(self, found: Dependencies) -> None:
        recorded, pause = found.replay(found.delays), found.delays.pause.copy()
        stopped, resumed, drained = (np.append(0, times - found.origin) for times in found.holes)
        call_edges, row_edges = (
            np.append(
                np.searchsorted(found.holes.before(times), np.arange(len(resumed))), len(times)
            )
            for times in (found.calls["start"], found.launched_at)
        )
        for number, began in enumerate(np.minimum(resumed, drained).tolist()):
            calls, rows = (slice(*edges[number : number + 2]) for edges in (call_edges, row_edges))
            if calls.start < calls.stop:
                if calls.start:
                    # The end of the block before stands in for that of the last missing step.
                    unused = stopped[number] - recorded.call_end[calls.start - 1]
                    began = min(resumed[number] - unused, drained[number])
                began = int(min(began, recorded.call_start[calls.start]))
                pause[calls.start] = recorded.call_start[calls.start] - began
            block = _SampledBlock(found, recorded, calls, rows, began, int(drained[number]) - began)
            self._blocks.append(block)
            last = _last_lead(recorded.call_end[calls], recorded.end[rows], int(drained[number]))
            self._recorded.append(Leads(block.lead, last))
        self.found = replace(found, delays=found.delays._replace(pause=pause))

    def replay(self, delays: Delays, baseline: Replay | None = None) -> Replay:
        """The times with these delays, which are those of `baseline` with some change.

        Each block begins with the lead that it has in the baseline, changed as the delays changed
        the lead by the end of the block before. A baseline has at least the recorded leads.
        """
        if not self._blocks:
            return Replay(self.found.replay(delays), [], [])
        replay, share, device_shares = self._in_turn(delays, baseline, 1.0, {})
        if self._is_sample and min([share, *device_shares.values()]) < 1:
            # A faster GPU uses up the lead once, and not in each block that the first stands for.
            replay, _, _ = self._in_turn(delays, baseline, share, device_shares)
        return replay

    def _in_turn(
        self, delays: Delays, baseline: Replay | None, share: float, device_shares: dict[int, float]
    ) -> tuple[Replay, float, dict[int, float]]:
        """A replay that starts with these shares of the leads, and the shares that it ends with.

        Without its own share, a GPU that falls behind as another gets faster would start afresh in
        every block.
        """
        leads: list[Leads] = []
        found, device_leads, finished, gain = [], [], 0, 0
        usuals = baseline.leads if baseline else self._recorded
        for number, (block, usual) in enumerate(zip(self._blocks, usuals, strict=True)):
            if number:
                before = usuals[number - 1].last
                gain = max(leads[-1].last - before, 0)
                if baseline and (most := max(before, usual.first)):
                    # A short lead tells little of what becomes of a long one.
                    share += (min(leads[-1].last, before) - share * before) / most
            lead = int(share * usual.first) + gain
            usual_devices = baseline.device_leads[number] if baseline else {}
            most_ahead = {
                device: int(device_shares[device] * max(own.first, 0))
                for device, own in usual_devices.items()
                if device_shares.get(device, 1) < 1
            }
            times = block.replay(delays, lead, most_ahead)
            device_leads.append(block.device_leads(times, lead))
            device_shares = device_shares | {
                device: device_leads[-1][device].last / own.last
                for device, own in usual_devices.items()
                if own.last
            }
            leads.append(Leads(lead, _last_lead(times.call_end, times.end, lead)))
            for values in times.call_start, times.call_end, times.start, times.end:
                values += finished - lead
            finished = int(times.end.max(initial=finished))
            found.append(times)
        joined = Times(*map(np.concatenate, zip(*found, strict=True)))
        return Replay(joined, leads, device_leads), share, device_shares


def _last_lead(returned: Column, ended: Column, drained: int) -> int:
    return max(int(ended.max(initial=drained) - returned.max()), 0) if len(returned) else 0
