"""`WindowEnding`: ends a member's window, and flushes until its buffers are back.

CUPTI holds a buffer until its work has finished, on whatever device or context, so this needs no
CUDA synchronisation. That could hang, create a context or break a capture.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cuda_monitor.cupti import _driver

if TYPE_CHECKING:
    from cuda_monitor.recording.interrupts import Deadline
    from cuda_monitor.recording.session.backend import Backend
    from cuda_monitor.recording.session.member import Member
    from cuda_monitor.recording.session.session import Session

_ERROR_CHECK_PERIOD = 0.25
_UNHURRIED_WAIT = 1.0
_log = logging.getLogger(__name__)


@dataclass
class WindowEnding:
    """It holds the session's lock for each flush, and not while it sleeps in between."""

    session: Session
    member: Member
    deadline: Deadline
    context: int = 0
    """The CUDA context that is watched for a fatal error, if any."""

    def run(self, *, may_hasten: bool = True) -> bool:
        """False if some buffers never come."""
        member = self.member
        with self.session.flushed(member) as backend:
            if backend is None:
                return True
        queue, decoder, began = backend.queue, member.decoder.native, time.monotonic()

        def is_whole() -> bool:
            if queue.held(decoder) and may_hasten and time.monotonic() - began > _UNHURRIED_WAIT:
                backend.hasten(member)
            return not queue.held(decoder)

        # The records of a conditional node's body are made only once it has run, so the window
        # has to stay open until the marker behind its replay is back.
        has_markers = backend.workarounds.has_marked_replays
        in_time = not has_markers or self.catch_up()
        with self.session.lock:
            if member.backend is not backend:
                return True
            _log.debug("Ending a window, and waiting for its work.")
            backend.end_window(member)
        return in_time and self._flush_until(is_whole, backend)

    def catch_up(self) -> bool:
        """Wait for the work launched so far, with the window open. False if some never ends."""
        with self.session.flushed(self.member) as backend:
            if backend is None:
                return True
            queue, decoder = backend.queue, self.member.decoder.native
            later = queue.next_serial()
        return self._flush_until(lambda: all(n >= later for n in queue.held(decoder)), backend)

    def _flush_until(self, is_done: Callable[[], bool], backend: Backend) -> bool:
        began = checked = time.monotonic()
        while True:
            with self.session.flushed(self.member) as current:
                if current is not backend or is_done():
                    return True
            now = time.monotonic()
            problem = None
            if self.deadline.has_passed:
                problem = self.deadline.reason
            elif now - checked >= _ERROR_CHECK_PERIOD:
                checked = now
                if error := _driver.fatal_error(self.context):
                    problem = f"the program's CUDA context failed with {error}"
            if problem:
                with self.session.lock:
                    self.member.note(problem)
                return False
            # Each flush strands a buffer, so ease off. This adds an eighth to the wait at most.
            time.sleep(min(max((now - began) / 8, 0.0002), 0.05))
