"""Loading a trace of any format."""

from __future__ import annotations

import numbers
import re
import shutil
import tempfile
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from cuda_monitor._errors import TraceFormatError, UnavailableError, UnknownNameError, UsageError
from cuda_monitor.analysis import units
from cuda_monitor.formats import compression, files, headroom, registry, unread
from cuda_monitor.formats.locating import find_traces, identify
from cuda_monitor.formats.saved import storage
from cuda_monitor.tables import Info, Tables, schema

if TYPE_CHECKING:
    from cuda_monitor.formats.saved.pieces import SavedPieces
    from cuda_monitor.formats.saved.survey import Survey

WHOLE_BYTES = 64 << 20
"""A saved trace whose rows take no more memory than this is read at once."""
WHOLE_TEXT_BYTES = 1 << 30
"""So is another profiler's file with no more text than this, or than there is free memory."""
_LONGEST_PID = 7
"""In digits. The name of a journal's trace ends in a longer number."""
_LEAST_MEMORY_SHARE = 0.15
"""Importing a file takes at least this share of its text's size."""


def load(
    path: files.PathLike,
    *,
    kinds: Collection[str] | None = None,
    start: int | None = None,
    end: int | None = None,
    process: int | None = None,
) -> Tables:
    """The trace at `path`, or its tables `kinds`, or its rows from `start` to `end`.

    A file with several processes gives them all as one trace, unless `process` picks one of them.
    """
    _check_times(start, end)
    found = find_traces(files.as_source(path))
    if not are_one_process(found):
        found = [_only_one(found, path)]
    if identify(found[0]) == "imported":
        from cuda_monitor.formats.importers.merging import merge

        wanted = _wanted(kinds, ())
        tables = _only(merge(_chosen(found[0], _import(found[0]), process)), wanted)
    else:
        (tables,) = _chosen(found[0], [load_saved(found, kinds, start, end)], process)
    if start is None and end is None:
        return tables
    from cuda_monitor.analysis.select import select

    return select(tables, start=start, end=end)


def are_one_process(traces: list[Path]) -> bool:
    """Whether these are several traces that `run` saved of one process, and no copies."""
    if len(traces) < 2 or not traces[0].is_dir():
        return False
    # Names are looked at first, as a job can have thousands of manifests.
    try:
        numbered = re.compile(rf".*-{read_info(traces[0]).pid}(-\d+)?")
    except TraceFormatError:
        return False
    folder = traces[0].parent
    if not all(numbered.fullmatch(t.name) and t.parent == folder and t.is_dir() for t in traces):
        return False
    infos = sorted(map(read_info, traces), key=lambda info: (info.start or 0, info.end or 0))
    # An agent's trace begins before that of the library which stood in for it has ended.
    return len({info.rank for info in infos} - {None}) <= 1 and all(
        one.pid
        and (one.host, one.pid) == (later.host, later.pid)
        and ((one.end or 0) <= (later.start or 0) or one.start != later.start)
        for one, later in pairwise(infos)
    )


def by_process(traces: list[Path]) -> Iterator[list[Path]]:
    """The traces, with those together that `are_one_process`."""
    # A process may learn its rank only after it has begun a trace.
    places = [trace.with_name(re.sub(r"^rank\d+-(?=.)", "", trace.name)) for trace in traces]
    groups: dict[Path, list[Path]] = {}
    known = set(places)
    for trace, place in zip(traces, places, strict=True):
        stem, _, number = place.name.rpartition("-")
        is_further = stem and (place.with_name(stem) in known or len(number) > _LONGEST_PID)
        groups.setdefault(place.with_name(stem) if is_further else place, []).append(trace)
    for group in groups.values():
        is_one = False
        with suppress(TraceFormatError):  # Reading them one by one names the damage.
            is_one = are_one_process(group)
        yield from [group] if is_one else ([trace] for trace in group)


def load_saved(
    traces: Sequence[Path],
    kinds: Collection[str] | None = None,
    start: int | None = None,
    end: int | None = None,
) -> Tables:
    """One saved trace, or several that `are_one_process`. Rows near the times may come too."""
    from cuda_monitor.formats.saved import reading

    folders = []
    for trace in traces if kinds is not None else ():
        with storage.open_storage(trace) as stored:
            folders += stored.folders()
    return reading.read(partial(_survey, traces, _wanted(kinds, folders)), start, end)


def _survey(traces: Sequence[Path], wanted: Collection[str] | None = None) -> Survey:
    from cuda_monitor.formats.saved.survey import Survey

    def is_wanted(table: str) -> bool:
        return wanted is None or table in wanted

    if len(traces) > 1:
        from cuda_monitor.formats.saved.joining import joined_survey

        return joined_survey(traces, is_wanted)
    with storage.open_storage(traces[0]) as stored:
        return Survey.of(stored, is_wanted)


def load_processes(path: files.PathLike, *, kinds: Collection[str] | None = None) -> list[Tables]:
    """Each process of the trace at `path`: by rank, or else by its first device and its id."""
    path = _one_trace(path)
    if identify(path) != "imported":
        return [load(path, kinds=kinds)]
    wanted = _wanted(kinds, ())
    return [_only(process, wanted) for process in _import(path)]


def open_large(path: files.PathLike, *further: Path) -> SavedPieces | None:
    """The trace at `path` as pieces. None if it is small, or a file that must be read whole.

    It is joined with any `further` traces, with which it must be one of `by_process`.
    """
    path = _one_trace(path)
    if identify(path) == "imported":
        return _import_large(path)
    return _open_saved([path, *further], WHOLE_BYTES)


def _import_large(path: Path) -> SavedPieces | None:
    """The file is converted to a saved trace in a temporary folder, which goes with the pieces."""
    size, importer = compression.content_bytes(path), registry.importer_for(path)
    if size <= WHOLE_BYTES or not hasattr(importer, "write_batches"):
        return None
    if size <= min(WHOLE_TEXT_BYTES, headroom.own_bytes() or size):
        return None
    from cuda_monitor.analysis.pieces.spool import no_scratch_space
    from cuda_monitor.formats.saved.streaming import TraceWriter

    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="cuda_monitor-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            with closing(TraceWriter(folder)) as writer, _naming_unread_formats(path):
                is_written = importer.write_batches(path, writer.write)
        except OSError as error:
            raise no_scratch_space(error) from error
        if pieces := _open_saved([folder], -1) if is_written else None:
            weakref.finalize(pieces, stack.pop_all().close)
        return pieces


def _open_saved(traces: Sequence[Path], whole_bytes: int) -> SavedPieces | None:
    from cuda_monitor.formats.saved.pieces import SavedPieces

    for attempts_left in reversed(range(3)):
        survey = _survey(traces)
        if survey.nbytes <= whole_bytes:
            break
        pieces = SavedPieces(survey)
        # What looks like damage in an unfinished trace can be its writer replacing parts.
        if survey.manifest.info.finished or not (survey.damage.problems and attempts_left):
            return pieces
    return None


def loaded_bytes(path: files.PathLike) -> int:
    """How much memory the rows of a saved trace would take, from its parts' footers."""
    return _survey([_one_trace(path)]).nbytes


def read_info(path: files.PathLike) -> Info:
    """A trace's info, without its rows. Of a JSON file, only what its header says."""
    path = _one_trace(path)
    if identify(path) == "imported":
        importer = registry.importer_for(path)
        with _naming_unread_formats(path):
            has_shortcut = hasattr(importer, "read_info")
            info: Info = importer.read_info(path) if has_shortcut else load(path).info
        return info
    with storage.open_storage(path) as stored:
        return stored.manifest().info


def _import(path: Path) -> list[Tables]:
    importer = registry.importer_for(path)
    # Most of a database can be tables that are not read, so its size says little.
    size = compression.content_bytes(path) if hasattr(importer, "write_batches") else 0
    if size > WHOLE_BYTES and size * _LEAST_MEMORY_SHARE > (free := headroom.own_bytes() or size):
        raise UnavailableError(
            f"{path} holds {units.size(size)}, and cannot be loaded into the {units.size(free)} of"
            " memory that is free. If it is torch.profiler's and of one process, the commands"
            " report, diff and export take it, and part of an exported .zip can be loaded."
        )
    with _naming_unread_formats(path):
        if hasattr(importer, "read_processes"):
            return sorted(importer.read_processes(path), key=_process_order)
        return [importer.read(path)]


def _process_order(process: Tables) -> tuple[int, int, int]:
    first_device = int(process["kernels"]["device_id"].min(initial=2**32 - 1))
    return process.info.rank or 0, first_device, process.info.pid or 0


def _chosen(path: Path, processes: list[Tables], index: int | None) -> list[Tables]:
    if index is None:
        return processes
    if not isinstance(index, numbers.Integral) or not 0 <= index < len(processes):
        choices = f"0 to {len(processes) - 1}" if len(processes) > 1 else "only process 0"
        raise UsageError(f"{path} has no process {index!r}: it holds {choices}.")
    return [processes[index]]


@contextmanager
def _naming_unread_formats(path: Path) -> Iterator[None]:
    try:
        yield
    except TraceFormatError:
        if advice := unread.advice_for(path):
            raise TraceFormatError(advice) from None
        raise


def _one_trace(path: files.PathLike) -> Path:
    return _only_one(find_traces(files.as_source(path)), path)


def _only_one(found: list[Path], path: files.PathLike) -> Path:
    if len(found) > 1:
        raise TraceFormatError(
            f"{path} holds {len(found)} traces. Load one of them, such as {found[0]}, or compare"
            " them with `cuda-monitor report`."
        )
    return found[0]


def _check_times(start: int | None, end: int | None) -> None:
    for time in (start, end):
        if time is not None and not isinstance(time, numbers.Integral):
            raise UsageError(f"start and end are whole nanoseconds since the epoch, not {time!r}.")
    if start is not None and end is not None and end < start:
        raise UsageError(f"The time range ends ({end}) before it starts ({start}).")


def _wanted(kinds: Collection[str] | None, stored: Collection[str]) -> set[str] | None:
    """The tables that `kinds` names. A newer release may have stored some that this one lacks."""
    if kinds is None:
        return None
    wanted = set()
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        try:
            wanted.add(schema.canonical(kind).removeprefix(schema.INCOMPLETE))
        except UnknownNameError:
            if kind not in stored:
                raise
            wanted.add(kind)
    if not wanted:
        raise UsageError("kinds is empty. Name at least one, or leave it out to load them all.")
    return wanted


def _only(tables: Tables, wanted: set[str] | None) -> Tables:
    if wanted is None:
        return tables
    kept = [table for table in tables.arrays if table.removeprefix(schema.INCOMPLETE) in wanted]
    return replace(tables, arrays={table: tables.arrays[table] for table in kept})
