"""Reducing each trace of a job to its profile, through any `concurrent.futures` executor."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import BrokenExecutor, Executor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from cuda_monitor import formats
from cuda_monitor._errors import Error, TraceFormatError, UnavailableError
from cuda_monitor.analysis.collective_calls import communication_of
from cuda_monitor.analysis.pending_collective import PendingCollective, pending_collective
from cuda_monitor.analysis.pieces import Pieces
from cuda_monitor.analysis.rank_profile import Profile, profile
from cuda_monitor.analysis.ranks import find_unnamed_collectives
from cuda_monitor.analysis.ranks.processes import JobProcess
from cuda_monitor.analysis.ranks.shelf import shelve
from cuda_monitor.formats.loading import by_process, load_saved
from cuda_monitor.tables import Tables, schema

KINDS = (*schema.GPU_TABLES, *schema.HOST_TABLES, "collectives")
HANG_DUMP = re.compile(r"-hang(\.zip)?$")


class TraceFile(NamedTuple):
    """A trace as a report calls it. One that is `loaded` already is not read again."""

    path: Path
    name: str
    loaded: Sequence[Tables] = ()
    further: Sequence[Path] = ()
    """The other traces that `run` saved of its process."""

    def processes(self, kinds: Collection[str] | None = KINDS) -> Sequence[Tables]:
        if self.further:
            return [load_saved([self.path, *self.further], kinds)]
        return self.loaded or formats.load_processes(self.path, kinds=kinds)

    def large(self) -> Pieces | None:
        """Its one process as pieces, if it is large. A hang is told from a dump that is whole."""
        is_whole = self.loaded or HANG_DUMP.search(self.path.name)
        return None if is_whole else formats.open_large(self.path, *self.further)


@dataclass
class JobProfiles:
    """What was read of a job."""

    sources: dict[Profile, tuple[TraceFile, int]] = field(default_factory=dict)
    """Each profile, with its file and the place of its process there."""
    pending: dict[Profile, PendingCollective] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    unnamed: Collection[str] = ()

    def load(self, process: JobProcess) -> Tables | Pieces:
        """All of one process, with its cycles joined."""
        from cuda_monitor.formats.importers.merging import join_cycles

        sources = [self.sources[cycle] for cycle in process.cycles]
        if len(sources) == 1 and (large := sources[0][0].large()):
            return large
        return join_cycles([file.processes(None)[place] for file, place in sources])


def trace_files(traces: Sequence[Path]) -> list[TraceFile]:
    """The traces, each named by its path from the folder that holds them all."""
    paths = [trace.absolute() for trace in traces]
    folder = os.path.commonpath([path.parent for path in paths])
    files = []
    for path, *further in by_process(paths):
        name = str(path.relative_to(folder)).encode(errors="backslashreplace").decode()
        files.append(TraceFile(path, name, further=further))
    return files


def read_job(
    files: Sequence[TraceFile],
    executor: Executor,
    shelf: IO[bytes],
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> JobProfiles:
    """Profile every process. A trace that cannot be read is named, and the rest go on.

    The profiles keep their rows in `shelf`, an empty temporary file.
    """
    job = _read(files, executor, shelf, progress, ())
    if unnamed := find_unnamed_collectives(job.sources):
        shelf.truncate(0)
        return _read(files, executor, shelf, progress, unnamed)
    return job


def _read(
    files: Sequence[TraceFile],
    executor: Executor,
    shelf: IO[bytes],
    progress: Callable[[int, int], object],
    unnamed: Collection[str],
) -> JobProfiles:
    job = JobProfiles(unnamed=unnamed)
    futures = {executor.submit(_profiles, file, unnamed): n for n, file in enumerate(files)}
    problems: list[list[str]] = [[] for _ in files]
    try:
        for done, future in enumerate(as_completed(futures), 1):
            # A future holds on to its result, so each is let go once that is on the shelf.
            number, result = futures.pop(future), future.result()
            progress(done, len(files))
            if isinstance(result, str):
                problems[number].append(result)
                continue
            for place, (whole, pending) in enumerate(result):
                shelved = shelve(whole, shelf)
                job.sources[shelved] = files[number], place
                if pending:
                    job.pending[shelved] = pending
                if problem := _problem(shelved):
                    problems[number].append(problem)
    except BrokenExecutor as error:
        raise UnavailableError(
            "A worker died, perhaps for lack of memory. Try fewer --workers."
        ) from error
    finally:
        for future in futures:
            future.cancel()
    job.problems = [problem for own in problems for problem in own]
    if not job.sources:
        raise TraceFormatError(f"None of the {len(files)} traces can be read. {job.problems[0]}")
    return job


def _profiles(
    file: TraceFile, unnamed: Collection[str]
) -> list[tuple[Profile, PendingCollective | None]] | str:
    """The profile and the unfinished collective of each process, or why the file has none."""
    try:
        if large := file.large():
            is_cut_off = schema.INCOMPLETE + "kernels" in large.outline.arrays
            pending = pending_collective(communication_of(large)) if is_cut_off else None
            return [(profile(large, file.name, unnamed), pending)]
        processes = file.processes()
        names = [f"{file.name} #{n}" if processes[1:] else file.name for n in range(len(processes))]
        return [
            (profile(tables, name, unnamed), pending_collective(tables))
            for tables, name in zip(processes, names, strict=True)
        ]
    except (Error, OSError) as error:
        return f"{file.name} is left out: {error}"


def _problem(profile: Profile) -> str:
    if not profile.health.ok:
        return f"{profile.label} is not whole: {profile.health}"
    return "" if profile.finished else f"{profile.label} is not whole: the recording was cut short"
