"""Keeps the program's interruptions out of the monitor's critical sections.

Ctrl-C, a signal handler or a finalizer can cut in between any two lines of the program's thread,
and may call `stop()` from there. So starting, draining and stopping run as errands, on threads of
their own, while the caller only waits.
"""

from __future__ import annotations

import _thread
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

from cuda_monitor._support import held_warnings, warn

INTERRUPTED_WAIT = 2.0
_THREAD_END_WAIT = 0.01
_locks: set[weakref.ref[Any]] = set()


def new_lock() -> threading.RLock:
    """A re-entrant lock that `holds_a_lock` knows of."""
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def holds_a_lock() -> bool:
    """Whether this thread holds one of those locks, and so must not wait for an errand."""
    return any((lock := reference()) and lock._is_owned() for reference in list(_locks))


def gets_signals() -> bool:
    """Whether Python runs signal handlers on this thread."""
    return threading.get_ident() == threading.main_thread().ident


def has_green_threads() -> bool:
    """Whether a new thread would share this one, so that a native wait in it stops the program."""
    return not isinstance(_thread.get_ident, BuiltinFunctionType)


class Errand:
    """Calls a function on a new thread. Where none can start, as during exit, it calls it here."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._error: BaseException | None = None
        self._done = False
        self._task = ""
        self._running = _thread.allocate_lock()
        self._running.acquire()
        try:
            # Not `threading`, whose own locks a finalizer may have interrupted.
            _thread.start_new_thread(self._run_on_own_thread, (function,))
        except RuntimeError:
            self._run(function)

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the function, and raise what it raised."""
        if not self._done:
            self._running.acquire(timeout=-1 if timeout is None else timeout)
        # Let the thread end too, so that nothing of it is left when the caller goes on or exits.
        deadline = Deadline(_THREAD_END_WAIT)
        while self._done and os.path.exists(self._task) and not deadline.has_passed:
            time.sleep(0)
        if self._error is not None:
            raise self._error

    def _run_on_own_thread(self, function: Callable[[], object]) -> None:
        self._task = f"/proc/self/task/{threading.get_native_id()}"
        self._run(function)
        # Joining a thread makes `threading` list this one, and before 3.13 it does so for good.
        vars(threading)["_active"].pop(threading.get_ident(), None)
        self._running.release()

    def _run(self, function: Callable[[], object]) -> None:
        try:
            function()
        except BaseException as error:
            self._error = error
        self._done = True


def run_uninterrupted(function: Callable[[], object]) -> None:
    """Call a function that no signal may cut short. If the caller is interrupted, it runs on."""
    if holds_a_lock() or not gets_signals():
        function()
        return
    warnings: list[str] = []

    def hold_warnings_and_run() -> None:
        held_warnings.messages = warnings
        try:
            function()
        finally:
            held_warnings.messages = None

    Errand(hold_warnings_and_run).wait()
    for message in warnings:  # Given from here, they point at the program's own line.
        warn(message)


class Deadline:
    """When to give up waiting. Any thread can bring it forward."""

    def __init__(self, timeout: float | None = None) -> None:
        self.reason = ""
        self._at = math.inf
        self.shorten(timeout)

    def shorten(self, timeout: float | None, reason: str = "") -> None:
        """Give up `timeout` seconds from now, if that is sooner."""
        if timeout is not None and (at := time.monotonic() + timeout) < self._at:
            self.reason = reason or f"some GPU work had not finished after waiting {timeout:g} s"
            self._at = at

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._at
