"""Lets a recorded process save its records before a signal or C code ends it."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from cuda_monitor.cli.agent import _termination
from cuda_monitor.cli.agent._termination import (
    EXIT_HOOK,
    LONGEST_DELAY,
    end_save,
    fatal,
    is_ending,
    release,
    wait_for_failed_exec,
    wants_save,
)
from cuda_monitor.cli.agent.bootstrap._cuda_monitor_triggers import injection

__all__ = [
    "EXIT_HOOK",
    "LONGEST_DELAY",
    "SIGNALS",
    "end_save",
    "fatal",
    "guard",
    "is_ending",
    "release",
    "take_requests_to_end",
    "wait_for_failed_exec",
    "wants_save",
]

_REQUESTS_TO_END = {signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGXCPU}
"""These mean that the job is to end, even if the program has a handler for them."""
SIGNALS = _REQUESTS_TO_END | {
    signal.SIGALRM,
    signal.SIGINT,
    signal.SIGPIPE,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
"""The signals that are put off when they would end the process."""


def guard(on_signal: Callable[[], object], may_pause_main_thread: Callable[[], bool]) -> None:
    """Call `on_signal`, on a thread of its own, after each signal that is fatal or asks to end.

    So does `EXIT_HOOK`. If `is_ending()` then, the process lives until `release()` is called.
    If `wants_save()`, an `exec` waits for `wait_for_failed_exec()` or `end_save()`.
    """

    def listen() -> None:
        while True:
            _termination.wait()
            on_signal()

    _termination.guard(may_pause_main_thread)
    try:
        for task in (listen, _termination.clear_way, _termination.enforce_deadline):
            threading.Thread(target=task, name="cuda-monitor-signals", daemon=True).start()
    except RuntimeError:  # Without the threads, a signal that was put off would be lost.
        release()
        return
    _intercept_signals()


def take_requests_to_end() -> list[signal.Signals]:
    """The signals since the last call that end the process, or that ask the program to."""
    return [
        signal.Signals(number)
        for number, sender in _termination.take_arrivals().items()
        if (number in _REQUESTS_TO_END or number == fatal()) and not _is_own_pool(sender)
    ]


def _is_own_pool(sender: int) -> bool:
    """Whether this is a worker of the sender's `multiprocessing.Pool`, which always ends so."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or sender != os.getppid():
        return False
    return "PoolWorker" in multiprocessing.current_process().name


@cache  # A forked child inherits all of this.
def _intercept_signals() -> None:
    """Install the native handler now, and again whenever the program replaces it from Python."""
    builtin: Any = sys.modules["_signal"]
    set_handler, stand_in = builtin.signal, injection.signal_handler()

    @wraps(set_handler)
    def set_handler_and_intercept(number: int, handler: object, /) -> object:
        previous = set_handler(number, handler)
        if number in SIGNALS:
            _termination.intercept(number, number in _REQUESTS_TO_END, stand_in)
        return previous

    builtin.signal = set_handler_and_intercept
    for number in SIGNALS:
        _termination.intercept(number, number in _REQUESTS_TO_END, stand_in)
