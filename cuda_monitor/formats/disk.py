"""Keeps what is written in the background from taking the room that the job's own files need."""

from __future__ import annotations

import errno
import os
import shutil
from pathlib import Path

from cuda_monitor._disk_room import RESERVE_VARIABLE, claim, read_chosen_reserve
from cuda_monitor.analysis.units import size
from cuda_monitor.formats.files import nearest_existing


def require_room(folder: str | os.PathLike[str], nbytes: int) -> None:
    """Call before writing `nbytes` under `folder`, which need not exist yet.

    Raises `OSError` with `ENOSPC` if that would leave less than the reserve free.
    """
    existing = nearest_existing(Path(folder))
    usage, device = shutil.disk_usage(existing), existing.stat().st_dev
    read_chosen_reserve()
    if (reserve := claim(device, usage.total, usage.free, nbytes)) is not None:
        raise OSError(
            errno.ENOSPC,
            f"The disk of {folder} has {size(usage.free)} free, and {size(reserve)} are kept for"
            f" the job's own files. Make room, use another disk, or set {RESERVE_VARIABLE}",
        )
