"""Saves the last records of `multiprocessing.Pool` workers, which `with Pool()` ends by SIGTERM."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any


def finish_on_terminate(pool: Any, finisher: Callable[[], Callable[[], None] | None]) -> None:
    """Make a worker call what `finisher` gives, if anything, before it dies.

    The handler is in place only between tasks, so that a busy worker still dies at once.
    """
    work = pool.worker

    def terminate(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if finish := finisher():
            finish()
        signal.raise_signal(number)

    def swap(old: Any, new: Any) -> None:
        if finisher() and signal.getsignal(signal.SIGTERM) == old:
            signal.signal(signal.SIGTERM, new)

    @wraps(work)
    def worker(tasks: Any, results: Any, *args: object) -> None:
        get, put = tasks.get, results.put

        def get_task() -> object:
            task = get()
            if task is not None:  # None tells the worker to leave.
                swap(terminate, signal.SIG_DFL)
            return task

        def put_result(result: object) -> None:
            swap(signal.SIG_DFL, terminate)
            put(result)

        if threading.current_thread() is threading.main_thread():  # Not in a ThreadPool.
            tasks.get, results.put = get_task, put_result
        work(tasks, results, *args)

    pool.worker = worker
