"""`Member`: one recording's place in the session."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cuda_monitor._support import warn
from cuda_monitor.tables import Health

if TYPE_CHECKING:
    from cuda_monitor._native.buffers.memory import Budget
    from cuda_monitor.recording.batches.builder import SelectionDecoder
    from cuda_monitor.recording.selection import Selection
    from cuda_monitor.recording.session.backend import Backend


@dataclass(eq=False)
class Member:
    """The session's lock guards it."""

    requested: Selection
    budget: Budget
    decoder: SelectionDecoder
    """An empty one until it first gets CUPTI. Then it is for as much as that can record."""
    waits_for_cupti: bool = False
    """Whether it joins even though another tool has CUPTI, to record once that has finished."""
    is_sampled: bool = False
    """Whether the tracing of its GPU work is to be turned off and on again all the time."""
    has_skipped_work: bool = False
    detach_obstacle: str | None = None
    backend: Backend | None = None
    """None before it joins, after it leaves, and while another tool has CUPTI."""
    records: str = "classic"
    has_recorded: bool = False
    was_unsubscribed: bool = False
    """Whether it has had to record without callbacks."""
    has_window_ended: bool = False
    gap: str | None = None
    """What health should say for as long as another tool has CUPTI."""
    gap_began: int = 0
    earlier_gaps_ns: int = 0
    problems: Health = field(default_factory=Health)
    """What has gone wrong outside the decoder since the last batch."""
    total_health: Health = field(default_factory=Health)
    """That of all its batches so far."""
    calls_under_way: list[dict[str, int]] = field(default_factory=list)
    """Those at the last flush in its window, which may have delivered their work."""
    knows_of_old_graph: bool = False
    has_warned: bool = False

    def note(self, problem: str, *, is_known: bool = False) -> None:
        """Have the next batch's `health` say this. If `is_known`, the user has been warned."""
        if is_known:
            self.total_health += Health(notes=(problem,))
        self.problems += Health(notes=(problem,))

    def warn_once(self, problem: str, *, has_dropped: bool) -> None:
        """Tell the user that the trace is not whole, unless they have been told."""
        if not self.has_warned:
            self.has_warned = True
            advice = " Raise max_memory, or take the rows sooner." if has_dropped else ""
            warn(f"The trace is not whole: {problem}. See trace.health.{advice}")
