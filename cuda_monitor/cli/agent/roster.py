"""Tells `cuda-monitor run` about the recording processes of its job on this host.

They need not be its children. Each holds a shared lock on one file, which ends with the process.
Why one could not record or save goes into another file, since a launcher may hide its stderr.
"""

from __future__ import annotations

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_LOCK = "recording"
_PROBLEM = "problem"


@contextmanager
def create() -> Iterator[str]:
    """Yield the path of a new roster. Without a temporary folder it is "", which lists nobody."""
    with ExitStack() as cleanup:
        try:
            folder = cleanup.enter_context(
                tempfile.TemporaryDirectory(prefix="cuda-monitor-", ignore_cleanup_errors=True)
            )
        except OSError:
            folder = ""
        yield folder


def join(roster: str) -> None:
    """List this process for as long as it lives. On another host there is no roster to join."""
    if roster:
        with suppress(OSError):
            descriptor = os.open(Path(roster, _LOCK), os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.lockf(descriptor, fcntl.LOCK_SH)


def note_problem(roster: str, cause: str) -> None:
    """Leave the cause of a failure, unless another process has left one already."""
    if roster:
        with suppress(OSError), Path(roster, _PROBLEM).open("xb") as file:
            file.write(cause.encode(errors="backslashreplace"))


def first_problem(roster: str) -> str:
    """The cause that `note_problem` left, or ""."""
    path = Path(roster, _PROBLEM)
    return path.read_text("utf-8", "replace") if roster and path.exists() else ""


def has_members(roster: str) -> bool:
    """Whether a process that joined is still alive."""
    if not roster:
        return False
    try:
        with Path(roster, _LOCK).open("r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
