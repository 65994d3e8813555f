"""Loading the traces that a command names."""

from __future__ import annotations

from pathlib import Path

from cuda_monitor import formats
from cuda_monitor._errors import UsageError
from cuda_monitor.cli import attempts
from cuda_monitor.cli.terminal import progress, say
from cuda_monitor.formats.files import as_path
from cuda_monitor.tables import Tables

PATH_HELP = "a saved trace, a job folder, or torch.profiler's JSON"


def find(path: str) -> list[Path]:
    """The traces at `path`. Of a job that ran more than once, those of its latest attempt."""
    job = as_path(path)
    if first := attempts.first_traces(job):
        return first
    if (last := attempts.last_number(job)) == 1:
        return formats.find_traces(job)
    say(
        f"{path} was written more than once, and this is its attempt {last}."
        f" For an earlier one, name it, as in {attempts.folder_of(job, 1)}."
    )
    return formats.find_traces(attempts.folder_of(job, last))


def load_one(path: str, rank: int | None) -> Tables:
    """The only trace at `path`, or the only one of that rank."""
    return load_one_of(find(path), path, rank)


def load_one_of(found: list[Path], path: str, rank: int | None) -> Tables:
    """Like `load_one`, for the traces that `find` has found at `path`."""
    with progress("Loading"):
        if rank is not None:
            found = [trace for trace in found if formats.read_info(trace).rank == rank]
            if not found:
                raise UsageError(f"{path} holds no trace of rank {rank}.")
        if len(found) > 1:
            hint = ", or pass --rank" if rank is None else ""
            raise UsageError(
                f"{path} holds {len(found)} traces. Name one, such as {found[0]}{hint}."
            )
        return formats.load(found[0])
