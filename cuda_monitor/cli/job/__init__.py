"""The report on a job: several traces, or one file with several processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from pathlib import Path
from tempfile import TemporaryFile

from cuda_monitor import formats
from cuda_monitor._errors import Error
from cuda_monitor.analysis import ranks
from cuda_monitor.analysis.pending_collective import pending_collective
from cuda_monitor.analysis.pieces import Pieces, as_pieces
from cuda_monitor.analysis.rank_profile import Profile
from cuda_monitor.analysis.ranks import causes
from cuda_monitor.analysis.ranks.hangs import Hang, find_hangs
from cuda_monitor.analysis.ranks.processes import gather, world_size
from cuda_monitor.cli import inputs
from cuda_monitor.cli.job.executors import executor_for
from cuda_monitor.cli.job.reading import HANG_DUMP, JobProfiles, TraceFile, read_job, trace_files
from cuda_monitor.cli.terminal import progress, say
from cuda_monitor.display.report import Report
from cuda_monitor.display.report.job import MOST_TOLD, of_job
from cuda_monitor.formats.files import as_source
from cuda_monitor.formats.loading import are_one_process
from cuda_monitor.tables import Tables

__all__ = ["load_or_compare", "report_on"]


def load_or_compare(
    path: str, rank: int | None = None, workers: int | None = None, scheduler: str | None = None
) -> Tables | Pieces | Report:
    """The trace at `path` if it is of one process or `rank` picks one, or else the job's report."""
    traces = inputs.find(path)
    if rank is not None or are_one_process(traces):
        return inputs.open_one_of(traces, path, rank)
    files = trace_files(traces)
    if len(traces) == 1:
        with progress("Loading"):
            if large := files[0].large():
                return large
            loaded = formats.load_processes(traces[0])
        # A rank that never arrived leaves no dump, so a folder of one dump can tell of a job.
        is_dump_folder = traces[0] != as_source(path) and HANG_DUMP.search(traces[0].name)
        if len(loaded) == 1 and not (is_dump_folder and pending_collective(loaded[0])):
            return loaded[0]
        files, workers, scheduler = [files[0]._replace(loaded=loaded)], 1, None
    pool = executor_for(workers, scheduler, len(files))
    with pool as executor, TemporaryFile() as shelf, progress("Reading ranks") as advance:
        job = read_job(files, executor, shelf, advance)
        processes, notes = gather(job.sources)
        if len(processes) > 1 or job.problems or _hangs(job):
            return _report(job, executor)
    for note in notes:
        say(note)
    return job.load(processes[0])


def report_on(
    traces: Sequence[Path],
    executor: Executor,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Report:
    """Compare several traces. One that cannot be read is named, and the rest go on."""
    with TemporaryFile() as shelf:
        return _report(read_job(trace_files(traces), executor, shelf, progress), executor)


def _report(job: JobProfiles, executor: Executor) -> Report:
    comparison = ranks.compare(job.sources)
    explanations = {
        straggler.profile: executor.submit(
            _explain,
            (*job.sources[straggler.witness.late], straggler.witness.late_window),
            (*job.sources[straggler.witness.prompt], straggler.witness.prompt_window),
            straggler.cause,
            straggler.witness.delay_ns,
        )
        for straggler in comparison.stragglers[:MOST_TOLD]
    }
    explained = {profile: future.result() for profile, future in explanations.items()}
    return of_job(comparison, job.problems, explained, job.unnamed, _hangs(job))


def _explain(
    late: tuple[TraceFile, int, tuple[int, int]],
    prompt: tuple[TraceFile, int, tuple[int, int]],
    cause: str,
    delay_ns: int,
) -> causes.Explanation | None:
    """Read two ranks again, one after the other, for where in the code they differ."""
    try:
        usual = causes.spending(_pieces(*prompt[:2]), prompt[2], cause)
        return causes.explain(_pieces(*late[:2]), late[2], cause, usual, delay_ns)
    except (Error, OSError):
        return None  # The verdict stands without it, as when a dump has been deleted since.


def _pieces(file: TraceFile, place: int) -> Pieces:
    return file.large() or as_pieces(file.processes()[place])


def _hangs(job: JobProfiles) -> list[Hang]:
    """What the latest hang dump of each rank shows."""
    dumps = [p for p, (file, _) in job.sources.items() if HANG_DUMP.search(file.path.name)]
    if not any(dump in job.pending for dump in dumps):
        return []
    # A dump's name begins with its time. Any other trace counts only if it ends in a collective.
    latest: dict[int, Profile] = {}
    for profile in [*job.pending, *sorted(dumps, key=lambda p: job.sources[p][0].path.name)]:
        if profile.rank is not None:
            latest[profile.rank] = profile
    pending = {rank: job.pending.get(profile) for rank, profile in latest.items()}
    return find_hangs(pending, world_size(job.sources))
