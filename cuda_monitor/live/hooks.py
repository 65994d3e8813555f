"""Seeing unhandled exceptions and the end of the process, without getting in their way."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType


@contextmanager
def calling_at_exit(function: Callable[[], None]) -> Iterator[None]:
    """Call `function` if the process ends during the block, before any running monitor stops.

    Of several such functions, the one that was given last is called first.
    """
    with ExitStack() as cleanup:
        atexit.register(function)
        cleanup.callback(atexit.unregister, function)
        # A worker of multiprocessing runs these finalizers, highest priority first, and not atexit.
        if util := sys.modules.get("multiprocessing.util"):
            cleanup.callback(util.Finalize(None, function, exitpriority=1).cancel)
        yield


class ExceptionHooks:
    """Shows each unhandled exception to the hook that was there, and then to `callback`.

    `callback` also learns whether the exception ends the program, or only a thread.
    """

    def __init__(self, callback: Callable[[BaseException | None, bool], None]) -> None:
        self._callback: Callable[[BaseException | None, bool], None] | None = callback
        # Only ids are kept, as an exception keeps its frames and their tensors alive.
        self._seen_ids = {id(getattr(sys, "last_value", None)), id(sys.exception())}
        self._previous_main, sys.excepthook = sys.excepthook, self._in_main
        self._previous_thread, threading.excepthook = threading.excepthook, self._in_thread

    def close(self) -> None:
        """Put the previous hooks back. Under a hook that was set later, only pass things on."""
        self._callback = None
        if sys.excepthook == self._in_main:
            sys.excepthook = self._previous_main
        if threading.excepthook == self._in_thread:
            threading.excepthook = self._previous_thread

    def check_at_exit(self) -> None:
        """Find an exception that is ending the process, and that has passed these hooks by."""
        # A hook that was set later may have called no other. Python keeps the exception regardless,
        # but at a prompt that is only the latest mistake.
        unhandled = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        # A worker of multiprocessing calls no hook. It runs its finalizers in a `finally` block.
        error = sys.exception() or unhandled
        if error is not None and id(error) not in self._seen_ids and (callback := self._callback):
            callback(error, True)

    def _in_main(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._seen_ids.add(id(error))
        try:
            self._previous_main(kind, error, traceback)
        finally:
            if callback := self._callback:
                callback(error, True)

    def _in_thread(self, arguments: threading.ExceptHookArgs) -> None:
        try:
            self._previous_thread(arguments)
        finally:
            if callback := self._callback:
                callback(arguments.exc_value, False)
