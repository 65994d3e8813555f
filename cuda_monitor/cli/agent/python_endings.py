"""Has a process save before the functions of `os` that end it without its exit handlers."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NoReturn

from cuda_monitor.cli.terminal import say


@cache  # A forked child inherits all of this.
def guard(finish: Callable[[], None]) -> None:
    """Multiprocessing ends a forked child by `_exit`. Each `exec` calls `execv` or `execve`."""
    end = os._exit

    def finish_and_exit(status: int) -> NoReturn:
        try:
            finish()
        finally:
            end(status)

    os._exit = finish_and_exit
    os.execv, os.execve = (_finishing(each, finish) for each in (os.execv, os.execve))


def _finishing(replace_program: Callable[..., Any], finish: Callable[[], None]) -> Any:
    @wraps(replace_program)
    def call(*arguments: Any, **named: Any) -> None:
        path = arguments[0] if arguments else named.get("path", "")
        # `execvp` tries each folder of the PATH in turn, and a program may go on if all fail.
        if not (isinstance(path, int) or (os.path.isfile(path) and os.access(path, os.X_OK))):
            replace_program(*arguments, **named)
        finish()
        try:
            replace_program(*arguments, **named)
        finally:
            say(f"process {os.getpid()} is not recorded after an exec that failed")

    if replace_program in os.supports_fd:
        os.supports_fd.add(call)
    return call
