"""Keeps what is written in the background from taking the room that the job's own files need."""

from __future__ import annotations

import errno
import math
import os
import shutil
from collections import Counter
from pathlib import Path

from cuda_monitor._errors import UsageError
from cuda_monitor.analysis.units import size
from cuda_monitor.formats.files import nearest_existing

RESERVE_VARIABLE = "CUDA_MONITOR_RESERVE_GB"
_LEAST_RESERVE = 10**9
_GREATEST_RESERVE = 250 * 10**9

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
        reserve = _default_reserve(usage.total, _most_room_seen[device], _granted[device] + nbytes)
    if usage.free - nbytes < reserve:
        raise OSError(
            errno.ENOSPC,
            f"The disk of {folder} has {size(usage.free)} free, and {size(reserve)} are kept for"
            f" the job's own files. Make room, use another disk, or set {RESERVE_VARIABLE}",
        )
    _granted[device] += nbytes


def chosen_reserve() -> float | None:
    """The reserve in bytes, if the user has set one."""
    if not (text := os.environ.get(RESERVE_VARIABLE)):
        return None
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not 0 <= gigabytes < math.inf:
        raise UsageError(f"{RESERVE_VARIABLE} is a number of gigabytes, such as 20, not {text!r}.")
    return gigabytes * 1e9


def _default_reserve(disk_size: int, most_room: int, own_bytes: int) -> float:
    # A checkpoint's size is not known, but it was meant to fit the room that there was. All the
    # processes of a job see that same room, so together they take a tenth of it.
    reserve = min(0.9 * most_room, _GREATEST_RESERVE)
    # When others have used the room up, our files may go on while they are too small to matter.
    reserve = min(reserve, 100 * own_bytes)
    return max(reserve, min(_LEAST_RESERVE, 0.1 * disk_size))
