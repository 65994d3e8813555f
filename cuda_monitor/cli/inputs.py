"""Loading the traces that a command names."""

from __future__ import annotations

from cuda_monitor import formats
from cuda_monitor._errors import UsageError
from cuda_monitor.cli.terminal import progress
from cuda_monitor.tables import Tables

PATH_HELP = "a saved trace, a job folder, or torch.profiler's JSON"


def load_one(path: str, rank: int | None) -> Tables:
    """The only trace at `path`, or the only one of that rank."""
    with progress("Loading"):
        found = formats.find_traces(path)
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
