"""A program's steps, and which of them are steady."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from cuda_monitor.analysis.code_loading import code_loading
from cuda_monitor.analysis.columns import Column, has, rows_of, run_or_where, where
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.launch_order import launch_times
from cuda_monitor.analysis.name_patterns import without_step_number
from cuda_monitor.analysis.pieces import EVER, LAUNCHED_WORK, Piece, Pieces, as_pieces
from cuda_monitor.analysis.pieces.census import Census, keep_census
from cuda_monitor.analysis.pieces.seams import map_noting_edges
from cuda_monitor.analysis.pieces.spool import Spool
from cuda_monitor.analysis.steps.launches import Launches, Symbols, launches
from cuda_monitor.analysis.steps.log import LaunchLog
from cuda_monitor.analysis.steps.repetition import Rounds, repeated_steps
from cuda_monitor.analysis.steps.scopes import NamedRanges, step_scope
from cuda_monitor.analysis.units import counted, duration
from cuda_monitor.analysis.work import timed
from cuda_monitor.analysis.workers import keep_hosts
from cuda_monitor.tables import Rows, Tables, allocations, schema
from cuda_monitor.tables.container import in_time_order, join
from cuda_monitor.tables.health import SAMPLED
from cuda_monitor.tables.memo import remembering

__all__ = ["NO_STEPS", "Steps", "find_steps", "steady", "steps", "without_step_number"]

_DTYPE = np.dtype(
    [
        ("start", np.int64),
        ("end", np.int64),
        ("duration_ns", np.int64),
        ("busy_ns", np.int64),
        ("steady", np.bool_),
        ("slow", np.bool_),
    ],
    align=True,
)
_NO_TIMES = np.empty(0, np.int64)
_SLOW, _SLOW_DEVIATIONS, _SLOW_NS = 1.5, 6, 50_000
"""A slow step exceeds the median by all of: this factor, these deviations, and this time."""
_MOST_EARLY_STEPS = 10
_SETTLING_ERRORS = 3.5
"""By how many standard errors the first steps must differ from the rest to count as warm-up."""
_MOST_NAMED = 3
_CLOCK_ERROR_NS = 10_000_000
"""Work is taken never to seem to start more than this before its call."""


@dataclass(frozen=True)
class Steps:
    """The steps of a trace. A program without steps has no rows."""

    rows: Rows
    launched_from: Column
    launched_until: Column
    """For each step, the times between which the host launched its work."""
    source: str = ""
    """`"repetition"`, or the name of the scope that marks a step."""
    left_out: str = ""
    """A sentence on what is not in the steady steps, or nothing."""

    @property
    def steady_rows(self) -> Rows:
        return where(self.rows, self.rows["steady"])

    @property
    def count(self) -> int:
        """How many steps are steady."""
        return int(self.rows["steady"].sum())

    @property
    def median_ns(self) -> int:
        return int(np.median(self.steady_rows["duration_ns"])) if self.count else 0

    @property
    def steady_ns(self) -> int:
        """The steady steps' time together."""
        return int(self.steady_rows["duration_ns"].sum())

    @property
    def busy_fraction(self) -> float:
        return int(self.steady_rows["busy_ns"].sum()) / max(self.steady_ns, 1)

    @property
    def outliers(self) -> str:
        """A sentence that names the slowest of the slow steps, counted from 1, or nothing."""
        slow, times = np.flatnonzero(self.rows["slow"]), self.rows["duration_ns"]
        if not len(slow):
            return ""
        slowest = slow[np.argsort(-times[slow], kind="stable")[:_MOST_NAMED]]
        named = ", ".join(f"step {index + 1:,} took {duration(times[index])}" for index in slowest)
        return f"{counted(len(slow), 'step was', 'steps were')} slow: {named}."

    def numbers(self, tables: Tables, rows: Rows) -> Column:
        """For each of these calls or pieces of GPU work, the index of its step, or -1."""
        is_work = has(rows, "stream_id") or not has(rows, "thread_id")
        return self.at(launch_times(tables, rows)[0] if is_work else rows["start"])

    def at(self, host_times: Column) -> Column:
        """For each time, the index of the step that the host was launching, or -1."""
        index = np.searchsorted(self.launched_from, host_times, "right") - 1
        return np.where(host_times < np.append(self.launched_until, 0)[index], index, -1)

    def is_steady(self, numbers: Column) -> Column:
        """Which of these indices of steps, or -1s, are those of steady steps."""
        return np.append(self.rows["steady"], False)[numbers]

    def only(self, chosen: Column) -> Steps:
        """The steps that this mask picks."""
        since, until = self.launched_from[chosen], self.launched_until[chosen]
        return Steps(where(self.rows, chosen), since, until, self.source)

    def narrow(self, trace: Pieces, chosen: Column) -> Pieces:
        """What the steps that this mask picks launched and called."""
        since, until = self.launched_from[chosen], self.launched_until[chosen]
        ran = Intervals.union(
            np.minimum(since, self.rows["start"][chosen]) - _CLOCK_ERROR_NS,
            np.maximum(until, self.rows["end"][chosen]) + 1,
        )
        keep = partial(_launched_in, Intervals.union(since, until))
        return trace.narrowed(keep, LAUNCHED_WORK, ran)


NO_STEPS = Steps(np.empty(0, _DTYPE), _NO_TIMES, _NO_TIMES)
_FOUND: WeakKeyDictionary[Tables | Pieces, Steps] = WeakKeyDictionary()


def steps(tables: Tables) -> Rows:
    """A row for each step, warm-up included."""
    return find_steps(tables).rows.copy()


def find_steps(trace: Tables | Pieces) -> Steps:
    """The steps, which are looked for once for each trace."""
    pieces = as_pieces(trace)
    key = pieces if pieces.cuts else pieces.gather()
    if key not in _FOUND:
        _FOUND[key] = _find(pieces)
    return _FOUND[key]


def steady(tables: Tables) -> Tables:
    """What the steady steps launched and called, or all of a program that has no steps."""
    found = find_steps(tables)
    if not found.count:
        return tables
    kept = found.only(found.rows["steady"])
    info = replace(tables.info, start=int(kept.rows["start"][0]), end=int(kept.rows["end"][-1]))
    part = replace(found.narrow(as_pieces(tables), found.rows["steady"]).gather(), info=info)
    _FOUND[part] = kept
    return part


@remembering()
def _launched_in(times: Intervals, tables: Tables) -> Tables:
    work = [table for table in schema.GPU_TABLES if table in tables.arrays]
    keep, launched = (
        {},
        dict(zip(work, launch_times(tables, *map(tables.arrays.__getitem__, work)), strict=True)),
    )
    for table, rows in tables.arrays.items():
        time = schema.time_column(rows.dtype.names)
        if time is None or table.startswith(schema.INCOMPLETE):
            keep[table] = np.ones(len(rows), bool)
        elif table in launched:
            keep[table] = times.hold(launched[table])
        else:
            keep[table] = times.hold_ordered(rows[time])
    if all(mask.all() for mask in keep.values()):
        return tables
    arrays = {table: run_or_where(rows, keep[table]) for table, rows in tables.arrays.items()}
    return replace(tables, arrays=arrays, context=_context_in(times, tables, keep))


def _context_in(times: Intervals, tables: Tables, keep: dict[str, Column]) -> dict[str, Rows]:
    """What explains the calls in these times. Work that is kept has its call among those."""
    context = {**tables.context, **keep_hosts(tables)}
    if "api_calls" in context and has(calls := context["api_calls"], "start"):
        context["api_calls"] = where(calls, times.hold(calls["start"]))
    for table in ("ranges", "task_runs", "operators"):
        own, earlier = timed(tables, table), context.get(table, np.empty(0, schema.dtype(table)))
        if len(own):
            own = where(own, ~keep[table] & times.meet(own["start"], own["end"]))
        if has(earlier, "start", "end"):
            earlier = where(earlier, times.meet(earlier["start"], earlier["end"]))
            context[table] = in_time_order(join(table, [own, earlier]))
    if "tensors" in keep:
        context |= allocations.context_of_part(tables, keep["tensors"])
    return {table: rows for table, rows in context.items() if len(rows)}


class _Clues(NamedTuple):
    """What one piece tells of steps."""

    launches: Launches
    symbols: Symbols
    ranges: NamedRanges
    loading: Intervals
    census: Census

    @classmethod
    def of(cls, piece: Piece) -> _Clues:
        tables = piece.tables
        return cls(
            *launches(tables), NamedRanges.of(tables), code_loading(tables), Census.of(piece)
        )


def _first_time(trace: Pieces) -> int:
    """When the first row of any table began. Only the first pieces are read."""
    needs = {table: () for table in schema.NAMES if table != "tensors"}
    return next((time for time in trace.map(_first_start, needs) if time < EVER), EVER)


def _first_start(piece: Piece) -> int:
    tables = (piece.tables[table] for table in schema.NAMES)
    return min((int(r["start"][0]) for r in tables if len(r) and has(r, "start")), default=EVER)


def _find(trace: Pieces) -> Steps:
    if SAMPLED in trace.outline.health.notes:  # The samples would pass for steps.
        return NO_STEPS
    log, loading, taken = LaunchLog(trace.cuts), [], []
    ranges: Spool[NamedRanges] = Spool(on_disk=bool(trace.cuts))
    for clues in map_noting_edges(trace, _Clues.of, {**LAUNCHED_WORK, "overhead": None}):
        log.add(clues.launches, clues.symbols)
        ranges.append(clues.ranges)
        loading.append(clues.loading)
        taken.append(clues.census)
        del clues
    log.close()
    keep_census(trace, reduce(Census.merged, taken))
    if not log.last_end:
        return NO_STEPS
    first_time, first_launch = _first_time(trace), int(log[:1].time[0])
    scope = step_scope(ranges, log)
    rounds = None if scope and scope.is_named_so else repeated_steps(log)
    # A scope that runs several times in each repetition is a part of the step, such as a layer.
    if scope and (rounds is None or len(rounds.first) > 0.6 * len(scope.start)):
        since, until = scope.start, _scope_ends(log, scope.start, scope.end)
        rounds = Rounds(log.before(since), log.before(until), np.ones(len(since), bool))
        began, source = since, scope.name
    elif rounds is not None:
        # The host's time before a step's first launch, as for loading data, belongs to that step.
        began, until, source = log.times(rounds.first), log.times(rounds.stop - 1) + 1, "repetition"
        follows = rounds.first == np.append(0, rounds.stop[:-1])
        since = np.where(follows, np.append(min(first_launch, first_time), until[:-1]), began)
    else:
        return NO_STEPS

    # No step reaches across the time between two cycles of a profiler.
    gaps = trace.outline.context.get(schema.UNRECORDED, NO_STEPS.rows)
    cycle = np.searchsorted(gaps["end"], began, "right")
    resumed = np.append(0, gaps["end"])[cycle]
    since = np.maximum(since, resumed)
    until = np.minimum(until, np.append(gaps["start"] + 1, EVER)[cycle])
    rows = timed_steps(log, rounds, began, resumed)
    found = Steps(rows, since, until, source)
    starts, ends = zip(*((each.start, each.end) for each in loading), strict=True)
    loads = found.at(Intervals.union(np.concatenate(starts), np.concatenate(ends)).start)
    warm_up = _warm_up(rows["duration_ns"], rounds.alike, loads[loads >= 0])
    if trace.outline.health.joined_late and len(rows) > 1:
        warm_up = max(warm_up, 1)  # The first step lacks its beginning.
    rows["steady"][warm_up:] = True
    rows["slow"][warm_up:] = _is_slow(rows["duration_ns"][warm_up:], rows["duration_ns"][warm_up:])
    return replace(found, left_out=_left_out(rows, warm_up, first_time, first_launch, log.last_end))


def _scope_ends(log: LaunchLog, start: Column, end: Column) -> Column:
    """A step lasts until the next, unless the program launches more between them than in them."""
    first, stop = log.before(start), log.before(end)
    is_followed = first[1:] - stop[:-1] <= np.median(stop - first)
    return np.append(np.where(is_followed, start[1:], end[:-1]), end[-1])


def timed_steps(log: LaunchLog, rounds: Rounds, began: Column, earliest: Column | int = 0) -> Rows:
    """A step ends with its last work, and starts where the step before it ended.

    These are the GPU's times, since a host that runs ahead launches many steps in a moment.
    """
    start, end = np.split(log.finished(np.append(rounds.first, rounds.stop)), 2)
    is_first = rounds.first != np.append(-1, rounds.stop[:-1])
    start = np.minimum(np.where(is_first, np.maximum(start, began), start).clip(earliest), end)
    no = np.zeros(len(start), bool)
    return rows_of(
        start=start,
        end=end,
        duration_ns=end - start,
        busy_ns=log.busy_within(start, end),
        steady=no,
        slow=no,
    )


def _is_slow(times: Column, usual: Column) -> Column:
    median = np.median(usual)
    deviation = 1.48 * np.median(np.abs(usual - median))
    limit = max(_SLOW * median, median + _SLOW_DEVIATIONS * deviation, median + _SLOW_NS)
    slow: Column = times > limit
    return slow


def _warm_up(times: Column, alike: Column, loading: Column) -> int:
    """How many steps pass before the steady ones. `loading` has those in which code was loaded."""
    is_odd = _is_slow(times, times[len(times) // 2 :]) | ~alike
    early = min(_MOST_EARLY_STEPS, max(len(times) // 3, 1))
    # Slow steps that keep coming are the program's own, as when a loader runs dry.
    if is_odd[early:].sum() >= max(2, 0.1 * len(times)):
        is_odd[1:] = ~alike[1:]
    is_odd[loading[loading < early]] = True
    count = int(np.flatnonzero(is_odd[:early]).max(initial=-1)) + 1
    count += int(np.append(is_odd[count:], False).argmin())
    count = min(count, len(times) - 1)
    return count + _settling(times[count:], early - count)


def _settling(times: Column, most: int) -> int:
    """How many of the first steps run at a pace of their own, as while clocks and caches settle."""
    if len(times) < 2 * _MOST_EARLY_STEPS or most < 2:
        return 0
    counts = np.arange(2, most + 1)
    later = times[most:]
    # The very first step may lack the wait that comes before the others, so it cannot decide.
    shift = np.abs(np.cumsum(times[1:most] - later.mean()) / (counts - 1))
    errors = shift / (max(later.std(), 0.01 * later.mean(), 1) / np.sqrt(counts - 1))
    return int(counts[errors.argmax()]) if errors.max() > _SETTLING_ERRORS else 0


def _left_out(rows: Rows, warm_up: int, first_time: int, first_launch: int, last_end: int) -> str:
    kept = rows[warm_up:]
    slight = np.median(kept["duration_ns"]) / 2
    before = kept["start"][0] - min(first_time, kept["start"][0])
    between = (kept["start"][1:] - kept["end"][:-1]).sum()
    after = last_end - kept["end"][-1]
    parts = []
    if warm_up:
        first = "step" if warm_up == 1 else f"{warm_up:,} steps"
        has_start_up = first_launch < rows["start"][0] - slight
        parts.append(
            f"{'start-up and ' if has_start_up else ''}the first {first} ({duration(before)})"
        )
    elif before > slight:
        parts.append(f"start-up ({duration(before)})")
    if between > slight:
        parts.append(f"other work between steps ({duration(between)})")
    if after > slight:
        parts.append(f"what follows the last step ({duration(after)})")
    if not parts:
        return ""
    listed = parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"
    verb = "are" if len(parts) > 1 or " and " in listed or warm_up > 1 else "is"
    return f"{listed[0].upper()}{listed[1:]} {verb} left out."
