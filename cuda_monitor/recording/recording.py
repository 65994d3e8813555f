"""`Run`: a recording in progress, and all the ways in which it can end."""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from contextlib import suppress

from cuda_monitor._support import warn
from cuda_monitor.cupti import _driver
from cuda_monitor.recording.interrupts import (
    INTERRUPTED_WAIT,
    Deadline,
    Errand,
    gets_signals,
    holds_a_lock,
    new_lock,
)
from cuda_monitor.recording.recorder import Recorder
from cuda_monitor.recording.streamer import Delivery
from cuda_monitor.tables import Health, Tables, concat
from cuda_monitor.trace import Trace

EXIT_TIMEOUT = 5.0
_COLLECTION_WAIT = 0.5

_unfinished: dict[Run, None] = {}


class Run:
    """It outlives a forgotten `Monitor` just long enough to end well."""

    def __init__(self, owner: object, recorder: Recorder, delivery: Delivery | None) -> None:
        self.recorder = recorder
        self.delivery = delivery
        self._pid = os.getpid()
        self._stopping = False
        self._deadline = Deadline()
        self._ending = new_lock()
        self._taking = new_lock()
        self._unclaimed: list[Tables] = []  # Drained, but the caller was interrupted.
        self._trace: Trace | None = None
        self._finalizer = weakref.finalize(owner, self._stop_forgotten)
        self._finalizer.atexit = False
        _unfinished[self] = None
        _stop_at_exit()

    @property
    def active(self) -> bool:
        return not self._stopping and self._pid == os.getpid()

    def drain(self) -> Tables:
        """The rows that have finished since the last drain."""
        if self._pid != os.getpid():
            return _without_rows("this monitor belongs to the parent process")
        if holds_a_lock():
            return Tables()
        if not gets_signals():
            return (self.delivery or self.recorder).take()
        Errand(self._take).wait()
        return self._claim([])

    def stop(self, timeout: float | None, *, detach: bool = False) -> Trace:
        """End the run, or wait for whoever is ending it. Every caller gets the same trace."""
        if self._pid != os.getpid():
            return Trace(_without_rows("this monitor belongs to the parent process"))
        if self._trace is None:
            # An earlier stop waits for on_batch, so on_batch must not wait for it in turn.
            cannot_wait = holds_a_lock() or (self._stopping and self._is_consumer())
            errand = self._begin_stopping(timeout, detach)
            try:
                errand.wait(0 if cannot_wait else None)
            except BaseException:
                self._deadline.shorten(0, "stopping was interrupted")
                errand.wait(INTERRUPTED_WAIT)
                raise
        if self._trace is None:
            return Trace(_without_rows("the monitor is still stopping: see monitor.trace"))
        return self._trace

    def stop_quietly(self, timeout: float = EXIT_TIMEOUT) -> None:
        """Stop, with a warning in place of any error."""
        try:
            self.stop(timeout)
        except Exception as error:
            warn(f"The monitor did not stop cleanly: {error!r}")

    def _is_consumer(self) -> bool:
        return self.delivery is not None and self.delivery.is_caller()

    def _begin_stopping(self, timeout: float | None, detach: bool) -> Errand:
        self._deadline.shorten(timeout)
        context, by_consumer = _driver.current_context(), self._is_consumer()
        self._stopping = True
        return Errand(lambda: self._end(context, detach, by_consumer))

    def _end(self, context: int, detach: bool, by_consumer: bool) -> None:
        with self._ending:
            if self._trace is not None:
                return
            try:
                self.recorder.finish(self._deadline, context, detach=detach)
            finally:
                if self.delivery is not None and not by_consumer:
                    self.delivery.send_last(self._deadline)
                with self._taking:
                    last = self.delivery.finish() if self.delivery else self.recorder.take()
                    self._trace = Trace(self._claim([last]))
                self._finalizer.detach()
                _unfinished.pop(self, None)

    def _take(self) -> None:
        with self._taking:
            self._unclaimed.append((self.delivery or self.recorder).take())

    def _claim(self, later: list[Tables]) -> Tables:
        claimed, self._unclaimed = self._unclaimed, []
        parts = claimed + later
        return concat(parts) if len(parts) > 1 else parts[0] if parts else Tables()

    def _stop_forgotten(self) -> None:
        if self.active:
            warn("A Monitor was garbage-collected while recording, and stops. Keep a reference.")
            with suppress(Exception):
                errand = self._begin_stopping(EXIT_TIMEOUT, False)
                errand.wait(0 if holds_a_lock() else _COLLECTION_WAIT)


def _without_rows(note: str) -> Tables:
    return Tables(health=Health(notes=(note,)))


def _stop_all() -> None:
    runs = list(_unfinished)
    for run in runs:
        run._deadline.shorten(EXIT_TIMEOUT)
    for run in runs:
        run.stop_quietly()


_finalizing_pid = 0


def _stop_at_exit() -> None:
    global _finalizing_pid
    # Registered anew, to run before the handlers of whatever has been imported since.
    atexit.unregister(_stop_all)
    atexit.register(_stop_all)
    # A forked multiprocessing worker runs its own finalizers in place of atexit's.
    util = sys.modules.get("multiprocessing.util")
    if util is not None and _finalizing_pid != os.getpid():
        _finalizing_pid = os.getpid()
        util.Finalize(None, _stop_all, exitpriority=0)
