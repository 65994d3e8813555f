"""Loading the traces that a command names."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from cuda_monitor import formats
from cuda_monitor._errors import TraceFormatError, UsageError
from cuda_monitor.analysis.pieces import Pieces
from cuda_monitor.cli import attempts
from cuda_monitor.cli.terminal import progress, say
from cuda_monitor.formats.files import as_source
from cuda_monitor.formats.loading import are_one_process, by_process, load_saved
from cuda_monitor.tables import Tables

PATH_HELP = "a saved trace, a job folder, or another profiler's file"


def find(path: str) -> list[Path]:
    """The traces at `path`. Of a job that ran more than once, those of its latest attempt."""
    job = as_source(path)
    if first := attempts.first_traces(job):
        return first
    if (last := attempts.last_number(job)) == 1:
        return formats.find_traces(job)
    say(
        f"{path} was written more than once, and this is its attempt {last}."
        f" For an earlier one, name it, as in {attempts.folder_of(job, 1)}."
    )
    return formats.find_traces(attempts.folder_of(job, last))


def open_one(path: str, rank: int | None) -> Tables | Pieces:
    """The only trace at `path`, or the only one of that rank. A large one is not yet read."""
    return open_one_of(find(path), path, rank)


def open_one_of(found: list[Path], path: str, rank: int | None) -> Tables | Pieces:
    """Like `open_one`, for the traces that `find` has found at `path`."""
    with progress("Loading"):
        if rank is not None:
            return _open_rank(found, path, rank)
        if are_one_process(found):
            return _open_process(found)
        if len(found) > 1:
            raise UsageError(
                f"{path} holds {len(found)} traces. Name one, such as {found[0]}, or pass --rank."
            )
        return formats.open_large(found[0]) or formats.load(found[0])


def _open_process(traces: list[Path]) -> Tables | Pieces:
    """Traces that `are_one_process`."""
    return formats.open_large(*traces) or load_saved(traces)


def _open_rank(found: list[Path], path: str, rank: int) -> Tables | Pieces:
    """All the cycles of one rank, from whichever files hold them."""
    possible = [
        trace
        for group in by_process(found)
        if len(found) == 1 or any(_may_hold(each, rank) for each in group)
        for trace in group
    ]
    with suppress(TraceFormatError):
        if are_one_process(possible):
            return _open_process(possible)
        large = formats.open_large(possible[0]) if len(possible) == 1 else None
        if large and large.outline.info.rank == rank:
            return large
    loaded: list[tuple[str, Tables]] = []
    for trace in possible:
        try:
            processes = formats.load_processes(trace)
        except TraceFormatError as error:
            if len(found) == 1:
                raise
            say(f"{trace} is left out: {error}")
            continue
        # Nsight Systems records no ranks, so there a rank is the n-th process.
        is_numbered = len(processes) > 1 and all(each.info.rank is None for each in processes)
        for place, process in enumerate(processes):
            if (place if is_numbered else process.info.rank) == rank:
                loaded.append((str(trace), process))
    if not loaded:
        raise UsageError(f"{path} holds no trace of rank {rank}.")
    return loaded[0][1] if len(loaded) == 1 else _joined(loaded, path)


def _may_hold(trace: Path, rank: int) -> bool:
    """Another profiler's file that states no rank at its start may hold several."""
    try:
        stated = formats.read_info(trace).rank
    except TraceFormatError as error:
        say(f"{trace} is left out: {error}")
        return False
    return stated == rank or (stated is None and formats.identify(trace) == "imported")


def _joined(loaded: list[tuple[str, Tables]], path: str) -> Tables:
    from cuda_monitor.analysis.rank_profile import profile
    from cuda_monitor.analysis.ranks.processes import gather
    from cuda_monitor.formats.importers.merging import join_cycles

    traces = {profile(tables, name): tables for name, tables in loaded}
    processes, notes = gather(traces)
    if len(processes) > 1:
        raise UsageError(
            f"{path} holds {len(processes)} processes of that rank. Name the trace of one, such as"
            f" {processes[0].cycles[0].name}."
        )
    for note in notes:
        say(note)
    return join_cycles([traces[cycle] for cycle in processes[0].cycles])
