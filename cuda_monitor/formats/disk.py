"""Keeps what is written in the background from taking the room that the job's own files need."""

from __future__ import annotations

import errno
import os
import shutil
from collections import Counter
from pathlib import Path

from cuda_monitor._disk_room import RESERVE_VARIABLE, chosen_reserve, default_reserve
from cuda_monitor.analysis.units import size
from cuda_monitor.formats.files import nearest_existing

# Both are bytes, by the device number of a file system.
_most_room_seen: Counter[int] = Counter()
_granted: Counter[int] = Counter()


def require_room(folder: str | os.PathLike[str], nbytes: int) -> None:
    """Call before writing `nbytes` under `folder`, which need not exist yet.

    Raises `OSError` with `ENOSPC` if that would leave less than the reserve free.
    """
    existing = nearest_existing(Path(folder))
    usage, device = shutil.disk_usage(existing), existing.stat().st_dev
    if not usage.total:  # Some file systems, such as mounts of an object store, give no figures.
        return
    _most_room_seen[device] = max(_most_room_seen[device], usage.free)
    reserve = chosen_reserve()
    if reserve is None:
        reserve = default_reserve(usage.total, _most_room_seen[device], _granted[device] + nbytes)
    if usage.free - nbytes < reserve:
        raise OSError(
            errno.ENOSPC,
            f"The disk of {folder} has {size(usage.free)} free, and {size(reserve)} are kept for"
            f" the job's own files. Make room, use another disk, or set {RESERVE_VARIABLE}",
        )
    _granted[device] += nbytes
