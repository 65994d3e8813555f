"""Messages and progress bars, both on stderr."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cuda_monitor.analysis.names import printable


def say(message: str) -> None:
    """Write one line to stderr, with control characters spelt out. A closed stderr is no error."""
    with suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(f"cuda-monitor: {printable(message)}\n")
        sys.stderr.flush()


def describe(error: BaseException) -> str:
    """An error's message, without Python's `[Errno 28]`."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Give a function `(done, total)` that moves a bar. The bar shows only on a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
