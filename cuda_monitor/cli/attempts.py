"""A job folder that the same command has written more than once, as a requeued job does.

The first attempt's traces lie in the folder itself, and each later one's in `attempt-2` and so on.
"""

from __future__ import annotations

import re
from pathlib import Path

from cuda_monitor import formats

_NAME = re.compile(r"attempt-([1-9][0-9]*)")


def folder_of(job: Path, number: int) -> Path:
    """The path by which the commands know an attempt. For the first, nothing is at that path."""
    return job / f"attempt-{number}"


def last_number(job: Path) -> int:
    """The number of the latest attempt. It is 1 for a folder that was written once, or never."""
    later = (path for path in job.glob("attempt-*") if formats.identify(path) == "folder")
    return max(
        (int(match[1]) for path in later if (match := _NAME.fullmatch(path.name))), default=1
    )


def next_folder(job: Path, *, append: bool) -> Path:
    """Where a command that starts now puts its traces. With `append`, in the latest attempt."""
    last = last_number(job)
    if append:
        return job if last == 1 else folder_of(job, last)
    # Plain files, such as a scheduler's log, are not an earlier attempt. Nor are hidden drafts.
    is_used = any(entry.is_dir() for entry in job.glob("[!.]*"))
    return folder_of(job, last + 1) if is_used else job


def first_traces(path: Path) -> list[Path] | None:
    """The traces of the first attempt, if that is what `path` names."""
    job = path.parent
    if path != folder_of(job, 1) or path.exists():
        return None
    later = {folder_of(job, number) for number in range(2, last_number(job) + 1)}
    return [trace for trace in formats.find_traces(job) if later.isdisjoint(trace.parents)]
