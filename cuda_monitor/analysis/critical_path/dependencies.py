"""What each call and each piece of GPU work had to wait for, and for how long after that.

Replaying the delays as they are gives the recorded times. Replaying changed delays gives the times
of a changed program. `inference.py` finds both links and delays in a trace.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.columns import Column
from cuda_monitor.analysis.critical_path import _replay
from cuda_monitor.analysis.critical_path.frameworks import Framework
from cuda_monitor.analysis.critical_path.holes import Holes
from cuda_monitor.tables import Rows, Strings

UNLINKED = -(1 << 61)
"""A delay that keeps its link from ever deciding a time."""
LAUNCH_LATENCY_NS = 3_000
"""About the least time from a call's start to that of its work."""


class Cause(IntEnum):
    """What decided a time. Each stands for one of the `Delays`, in their order."""

    HOST, THREAD, CALL, WAIT, LAUNCH, STREAM, EVENT, WORK = range(8)


class Links(NamedTuple):
    """Indices of earlier rows, or -1. The first four are for calls, and the rest for work."""

    after: Column
    """The last call to return before this one began, on any thread."""
    same_thread: Column
    awaited: Column
    """The work that the call waits for. If that is missing, `wake` counts from the origin."""
    also_awaited: Column
    """More work that it waits for, with a column for each device if there are several. This never
    decides a recorded time."""
    owner: Column
    """The call among whose work the row is sorted, even if its own `launch` is not known."""
    launch: Column
    same_stream: Column
    other_stream: Column
    """The work that it was seen to wait for through an event or a graph's edge."""


class Delays(NamedTuple):
    """Nanoseconds. The first four are for calls, and the rest for work."""

    pause: Column
    """From the end of the call `after` to this one's start: the host's own code."""
    thread_pause: Column
    cost: Column
    """How long the call takes if it need not wait."""
    wake: Column
    """From the end of the awaited work to the call's return."""
    latency: Column
    """From the start of the launch call to that of the work."""
    gap: Column
    event_gap: Column
    duration: Column

    def copy(self) -> Delays:
        return Delays(*(values.copy() for values in self))


class Times(NamedTuple):
    """The outcome of a replay: nanoseconds after `Dependencies.origin`, and their causes."""

    call_start: Column
    call_end: Column
    start: Column
    end: Column
    why_called: Column
    why_returned: Column
    why_started: Column


@dataclass(frozen=True)
class Dependencies:
    """The calls that launch, wait, allocate or load code, and the work in the order of launch."""

    calls: Rows
    work: Rows
    kernel_rows: Column
    """For each row of the trace's kernels, its index in `work`."""
    strings: Strings
    framework: Framework
    origin: int
    links: Links
    delays: Delays
    launched_at: Column
    """When each row of work was launched, or else when it started."""
    holes: Holes

    def replay(self, delays: Delays) -> Times:
        return Times(*_replay.replay(self.links, delays, UNLINKED))

    def shorten_calls(self, delays: Delays, calls: Column, by: Column) -> None:
        """Take time out of these calls, and start their work that much sooner."""
        saved = np.zeros(len(self.calls) + 1, np.int64)
        saved[calls] = np.clip(by, 0, delays.cost[calls])
        delays.cost[:] -= saved[:-1]
        least = np.minimum(delays.latency, LAUNCH_LATENCY_NS)
        delays.latency[:] = np.maximum(delays.latency - saved[self.links.launch], least)
