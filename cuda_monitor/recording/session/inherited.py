"""`InheritedBackend`: goes on from the injected library of `run`, which has stood in for the agent.

Other threads may be launching, so CUPTI is not set up anew. The library keeps its subscription and
its callbacks, and passes their calls on to ours: see `_native/injection/handover.c`.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cuda_monitor._errors import CuptiError
from cuda_monitor._native.buffers.held import ADOPT_BUFFER
from cuda_monitor._native.host import clock
from cuda_monitor._native.workarounds.stale_names import NOTE_NAME
from cuda_monitor.cupti import Subscriber
from cuda_monitor.cupti._enums import ActivityKind
from cuda_monitor.recording.session.classic import ClassicBackend, note_clock_given
from cuda_monitor.recording.session.member import Member

_LIBRARY_NAME = "libcuda_monitor_injection.so"
"""The name by which the dynamic linker knows it, once it is loaded."""


def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_LIBRARY_NAME, os.RTLD_NOLOAD)
    except OSError:
        return None


IS_POSSIBLE = "CUDA_MONITOR_SPOOL_PLAN" in os.environ or _library() is not None
"""Whether this process may be one of `run`. A program can clear its environment."""
_agent_thread: int | None = None
_backend: InheritedBackend | None = None


@contextmanager
def taking_over(session_lock: threading.RLock) -> Iterator[None]:
    """The agent starts in this block. The library, if it is standing in, records until its end."""
    global _agent_thread, _backend
    _agent_thread = threading.get_ident()
    try:
        yield
    finally:
        with session_lock:
            backend, _backend, _agent_thread = _backend, None, None
            if backend is not None:
                backend.take_over()


def wait_for_agent() -> None:
    """If the library is standing in, have the agent start first. Call on the program's thread."""
    if threading.get_ident() != _agent_thread and (library := _library()):
        library.cuda_monitor_wait_for_agent()


def adopt_clock() -> None:
    """CUPTI keeps the library's clock, so calls and scopes must be timed by that too."""
    if (
        _agent_thread is not None
        and (library := _library())
        and library.cuda_monitor_has_stood_in()
    ):
        library.cuda_monitor_clock_offset.restype = ctypes.c_int64
        clock.set_offset(library.cuda_monitor_clock_offset())


def open_backend() -> InheritedBackend | None:
    """None unless the agent is starting, and the library is standing in for it."""
    global _backend
    if _agent_thread is None or (library := _library()) is None:
        return None
    library.cuda_monitor_subscription.restype = ctypes.c_void_p
    if subscription := library.cuda_monitor_subscription():
        _backend = InheritedBackend(library, subscription)
    return _backend


class InheritedBackend(ClassicBackend):
    """It gets no records until `take_over`, and leaves all flushing to the library."""

    def __init__(self, library: ctypes.CDLL, subscription: int) -> None:
        self._library, self._subscription = library, subscription
        super().__init__()

    def take_over(self) -> None:
        """Have the library end its spool, and pass everything on."""
        if not self.is_waiting:
            return
        library, queue = self._library, self.queue
        addresses = *self._callback.addresses, *queue.callbacks["classic"], ADOPT_BUFFER, NOTE_NAME
        successor = (ctypes.c_void_p * len(addresses))(*addresses)
        hand_over = ctypes.cast(library.cuda_monitor_hand_over, ctypes.c_void_p).value or 0
        self._note_names_if_library_does()
        self._stop_waiting(hand_over, ctypes.addressof(successor))
        self._note_names_if_library_does()  # A module may have been unloaded just now.

    def flush(self, *, forced: bool = False) -> None:
        if not self.is_waiting:
            super().flush(forced=forced)

    def close(self, *, finalized: bool = False) -> None:
        if self.is_waiting and self.subscriber is not None:  # The subscription stays the library's.
            self._stop_waiting()
            self.subscriber._forget()
            self.subscriber = self._callbacks = None
        super().close(finalized=finalized)

    def _set_up(self, refusal: CuptiError | None) -> None:
        addresses = self._callback.addresses
        self.subscriber = Subscriber(_callback=addresses, _inherited=self._subscription)
        note_clock_given()
        self.is_waiting = True
        self.workarounds.note_switching(True)

    def _stop_waiting(self, function: int = 0, argument: int = 0) -> None:
        self.is_waiting = False
        self.workarounds.note_switching(False, function, argument)

    def _note_names_if_library_does(self) -> None:
        if self._library.cuda_monitor_is_noting_names():
            self.workarounds.note_names()

    def _enable_all(self, member: Member) -> None:
        if self.is_waiting:
            self._enabled.update(filter(self._library.cuda_monitor_has_enabled, ActivityKind))
        super()._enable_all(member)
