"""`FolderClaim`: the right of one writer to a trace's folder."""

from __future__ import annotations

import fcntl
import os
import weakref
from contextlib import suppress
from pathlib import Path

from cuda_monitor.formats import files

LOCK_FILE = ".writing"

_claims: weakref.WeakSet[FolderClaim] = weakref.WeakSet()


class FolderClaim:
    """Creates the folder and locks a file in it. The lock ends when its process does.

    Raises `ExistsError` if another writer, in this process or any other, holds the folder.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / LOCK_FILE
        self._created = [path for path in (folder, *folder.parents) if not path.exists()]
        try:
            while not self._lock():
                self._close()
        except BaseException:
            self.remove_created_folders()
            raise
        _claims.add(self)

    def check(self) -> None:
        """Raise if the folder was deleted, or taken over where the file system has no locks."""
        if not self._is_held():
            raise files.ExistsError(
                f"{self._folder} was deleted, or another process writes it now."
            )

    def release(self) -> None:
        """Let the next writer in."""
        if self._is_held():
            with suppress(OSError):
                self._path.unlink()
        self._close()

    def remove_created_folders(self) -> None:
        """Delete the folders that were created for this claim, as far as they are empty."""
        for folder in self._created:
            with suppress(OSError):
                folder.rmdir()

    def _lock(self) -> bool:
        """False if the file's last holder deleted it between our opening and locking it."""
        self._open()
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._close()
            raise files.ExistsError(
                f"{self._folder} is being written by another process or monitor. Give each its"
                " own path, such as one with the rank in it."
            ) from None
        except OSError:
            # Some network file systems have no locks. With a new file, any earlier writer that is
            # still alive fails its next `check`.
            self._path.unlink(missing_ok=True)
            self._close()
            self._open()
        return self._is_held()

    def _open(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False  # Traces are still being closed at exit.

    def _is_held(self) -> bool:
        try:
            return self._close.alive and os.path.samestat(
                os.fstat(self._descriptor), self._path.stat()
            )
        except OSError:
            return False


def _close_inherited_locks() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent was killed."""
    for claim in _claims:
        claim._close()


os.register_at_fork(after_in_child=_close_inherited_locks)
