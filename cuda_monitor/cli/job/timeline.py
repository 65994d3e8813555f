"""All the ranks of a job in one Perfetto timeline, on one clock."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path
from tempfile import TemporaryFile

from cuda_monitor import formats
from cuda_monitor.analysis.pieces import Pieces, as_pieces
from cuda_monitor.analysis.ranks.clocks import Clock, clock_name, estimate_clocks
from cuda_monitor.analysis.ranks.processes import JobProcess, by_cycle, gather
from cuda_monitor.analysis.units import counted, duration
from cuda_monitor.cli.job.executors import executor_for
from cuda_monitor.cli.job.reading import JobProfiles, read_job, trace_files
from cuda_monitor.cli.terminal import progress, say
from cuda_monitor.formats import files
from cuda_monitor.formats.timeline.events import EventBatch, EventTimeline
from cuda_monitor.formats.timeline.to_pftrace import write_timeline
from cuda_monitor.tables import Tables

_ARROW_BITS = 44
"""An arrow's id is a correlation id. Above these bits goes the number of its process."""


def export_job(
    traces: Sequence[Path],
    output: str,
    *,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Tables | Pieces | None:
    """Write every process's timeline to one file, with only one file in memory at a time.

    One process is no job. Then nothing is written, and its trace is returned.
    """
    sources = trace_files(traces)
    if len(sources) == 1:
        with progress("Loading"):
            if large := formats.open_large(sources[0].path, *sources[0].further):
                return large
            loaded = sources[0].processes(None)
        if len(loaded) == 1:
            return loaded[0]
        sources, workers, scheduler = [sources[0]._replace(loaded=loaded)], 1, None
    with files.new_stream(files.as_path(output), overwrite) as file, TemporaryFile() as shelf:
        pool = executor_for(workers, scheduler, len(sources))
        with pool as executor, progress("Reading ranks") as advance:
            job = read_job(sources, executor, shelf, advance)
        processes, notes = gather(job.sources)
        clocks: dict[str, Clock] = {}
        for cycle in by_cycle(processes):
            clocks = estimate_clocks(list(cycle.values())) | clocks
        with progress("Exporting") as advance:
            _write(job, processes, clocks, file, advance)
    for line in [*job.problems, *notes]:
        say(line)
    say(f"wrote {output} with {counted(len(processes), 'process', 'processes')}{_aligned(clocks)}")
    return None


class _RankTimeline(EventTimeline):
    """One process's events, moved to the job's clock and titled so that they stand apart."""

    def __init__(self, trace: Pieces, label: str, number: int, offset_ns: int) -> None:
        super().__init__(trace)
        # Perfetto takes equal pids for one process, and those of different hosts can be equal.
        self.info = replace(self.info, pid=None)
        self._label, self._process, self._offset_ns = label, number, offset_ns

    def batches(self) -> Iterator[EventBatch]:
        for batch in super().batches():
            batch.events["start"] -= self._offset_ns
            batch.events["end"] -= self._offset_ns
            batch.events["arrow"][batch.events["arrow"] != 0] += self._process << _ARROW_BITS
            yield batch

    def host_title(self) -> str:
        return " on ".join(filter(None, (self._label, self.info.host)))

    def devices(self) -> dict[int, str]:
        return {id: f"{self._label}: {title}" for id, title in super().devices().items()}


def _write(
    job: JobProfiles,
    processes: Sequence[JobProcess],
    clocks: dict[str, Clock],
    file: BufferedIOBase,
    advance: Callable[[int, int], object],
) -> None:
    first_track = 0
    for number, process in enumerate(processes, 1):
        clock = clocks.get(clock_name(process.cycles[0]), Clock(""))
        timeline = _RankTimeline(
            as_pieces(job.load(process)), process.label, number, clock.offset_ns
        )
        write_timeline(timeline, file, lambda done, total: None, number, first_track)
        first_track += len(timeline.tracks)
        advance(number, len(processes))


def _aligned(clocks: dict[str, Clock]) -> str:
    if len(clocks) < 2:
        return ""
    text = f", on {len(clocks):,} clocks"
    if moved := max(abs(clock.offset_ns) for clock in clocks.values()):
        text += f", which were moved by up to {duration(moved)} to agree"
    if loose := sum(clock.error_ns is None for clock in clocks.values()):
        text += f". No collective ties {loose:,} of them to the first, so those may be off"
    if in_doubt := sum(clock.is_in_doubt for clock in clocks.values()):
        text += f". {in_doubt:,} may be off by whole steps, which are too regular to tell apart"
    return text
