"""`InheritedBackend`: goes on from the injected library of `run`, which has stood in for the agent.

Other threads may be launching, so CUPTI is not set up anew. The library keeps its subscription and
its callbacks, and passes their calls on to ours: see `_native/injection/handover.c`.
"""

from __future__ import annotations

import ctypes
import os

from cuda_monitor._errors import CuptiError
from cuda_monitor._native.buffers.held import ADOPT_BUFFER
from cuda_monitor._native.host import clock
from cuda_monitor.cupti import Subscriber
from cuda_monitor.cupti._enums import ActivityKind
from cuda_monitor.recording.session.classic import ClassicBackend, note_clock_given
from cuda_monitor.recording.session.member import Member

_LIBRARY_NAME = "libcuda_monitor_injection.so"
"""The name by which the dynamic linker knows it, once it is loaded."""


def wait_for_agent() -> None:
    """If the library is standing in, have the agent start first. It must miss nothing."""
    if library := _library():
        library.cuda_monitor_wait_for_agent()


def open_backend() -> InheritedBackend | None:
    """None unless the library is waiting to hand over."""
    if library := _library():
        library.cuda_monitor_subscription.restype = ctypes.c_void_p
        if subscription := library.cuda_monitor_subscription():
            return InheritedBackend(library, subscription)
    return None


def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_LIBRARY_NAME, os.RTLD_NOLOAD)
    except OSError:
        return None


IS_POSSIBLE = "CUDA_MONITOR_SPOOL_PLAN" in os.environ or _library() is not None
"""Whether this process may be one of `run`. A program can clear its environment."""


class InheritedBackend(ClassicBackend):
    """It takes over as its first member is attached. Until then, the library records."""

    def __init__(self, library: ctypes.CDLL, subscription: int) -> None:
        self._library, self._subscription = library, subscription
        self._has_taken_over = False
        super().__init__()

    def close(self, *, finalized: bool = False) -> None:
        if not self._has_taken_over and self.subscriber is not None:
            self.subscriber._forget()
            self.subscriber = self._callbacks = None
        super().close(finalized=finalized)

    def _set_up(self, refusal: CuptiError | None) -> None:
        addresses = self._callback.addresses
        self.subscriber = Subscriber(_callback=addresses, _inherited=self._subscription)
        note_clock_given()

    def _enable_all(self, member: Member) -> None:
        if not self._has_taken_over:
            library = self._library
            addresses = *self._callback.addresses, *self.queue.callbacks["classic"], ADOPT_BUFFER
            library.cuda_monitor_hand_over((ctypes.c_void_p * len(addresses))(*addresses))
            self._has_taken_over, member.inherited_at = True, clock.now_ns()
            self._enabled.update(filter(library.cuda_monitor_has_enabled, ActivityKind))
            if library.cuda_monitor_is_noting_names():
                self.workarounds.note_names()
        super()._enable_all(member)
