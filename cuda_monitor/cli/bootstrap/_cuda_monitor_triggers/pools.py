"""Saves the last records of `multiprocessing.Pool` workers, which `with Pool()` ends by SIGTERM."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

Finisher = Callable[[], Callable[[], None] | None]
"""Gives the function that saves this process's records, or None if it is not recording."""


def finish_on_terminate(pool: Any, finisher: Finisher) -> None:
    """Make the workers of the module `pool` save their records before they die."""
    work = pool.worker

    @wraps(work)
    def worker(tasks: Any, results: Any, *args: object) -> None:
        if threading.current_thread() is not threading.main_thread():  # In a ThreadPool.
            work(tasks, results, *args)
            return
        guard = _Guard(finisher)
        get, put = tasks.get, results.put

        def get_task() -> object:
            task = get()
            if task is not None:  # None tells the worker to leave.
                guard.lower()
            return task

        def put_result(result: object) -> None:
            guard.lift()
            put(result)

        tasks.get, results.put = get_task, put_result
        work(tasks, results, *args)
        guard.save()

    pool.worker = worker


class _Guard:
    """Holds SIGTERM up while saving. It is lowered during a task, so a busy worker dies at once."""

    def __init__(self, finisher: Finisher) -> None:
        self._finisher = finisher
        self._saving = False
        self._terminated = False

    def lift(self) -> None:
        if self._finisher() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_signal)

    def lower(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def save(self) -> None:
        self._saving = True
        if finish := self._finisher():
            finish()
        self.lower()
        if self._terminated:
            signal.raise_signal(signal.SIGTERM)

    def _on_signal(self, number: int, frame: object) -> None:
        self._terminated = True
        if not self._saving:
            self.save()
