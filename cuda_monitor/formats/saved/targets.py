"""The place of a saved trace: whether it may be written, and deleting only what is its own."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from cuda_monitor.formats import files
from cuda_monitor.formats.saved import manifest, parts
from cuda_monitor.formats.saved.claim import LOCK_FILE, FolderClaim


def claim_folder(path: Path, overwrite: bool) -> FolderClaim:
    """Take the folder for a new trace, leaving any old one in it.

    Refuses a path that is being written, cannot be written, or holds something that is to stay.
    """
    with files.creating(path):
        _check_content(path, overwrite=True)  # Put no lock file among a user's own files.
        claim = FolderClaim(path)
        try:
            _check_content(path, overwrite)
        except BaseException:
            claim.release()
            raise
    return claim


def remove_parts(folder: Path, *, keep: Path | None = None) -> None:
    """Delete the trace in `folder`, but not its manifest, the draft `keep` or a user's files."""
    for table in list(folder.iterdir()):
        if table == keep or table.is_symlink():
            continue
        if not table.is_dir():
            if table.name.startswith(files.TEMPORARY):
                table.unlink()
        elif table.name.startswith(files.TEMPORARY):
            shutil.rmtree(table)
        else:
            names = os.listdir(table)
            own = [
                name for name in names if parts.batches(name) or name.startswith(files.TEMPORARY)
            ]
            for name in own:
                (table / name).unlink()
            if own and len(own) == len(names):
                table.rmdir()


def not_a_trace(path: Path) -> files.ExistsError:
    """The error for a target that even `overwrite=True` does not replace."""
    return files.ExistsError(
        f"{path} already exists and is not a saved trace, so it is never overwritten."
        " Choose a new path."
    )


def _check_content(path: Path, overwrite: bool) -> None:
    if not os.path.lexists(path) or (path.is_dir() and _is_vacant(path)):
        return
    if not manifest.exists_in(path):
        raise not_a_trace(path)
    if not overwrite:
        raise files.already_exists(path)


def _is_vacant(folder: Path) -> bool:
    return all(name == LOCK_FILE or name.startswith(files.TEMPORARY) for name in os.listdir(folder))
