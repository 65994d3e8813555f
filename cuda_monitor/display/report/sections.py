"""The tables of the report on one process, found in as few passes over it as can be."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cuda_monitor._errors import UsageError
from cuda_monitor.analysis.advice import advice
from cuda_monitor.analysis.attribution import require_calls
from cuda_monitor.analysis.durations import name_summary
from cuda_monitor.analysis.focus import Focus
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.memory import memory_summary
from cuda_monitor.analysis.memory_peak import memory_peak
from cuda_monitor.analysis.origin_names import OriginGroups, require_grouping
from cuda_monitor.analysis.pieces import LAUNCHED_WORK, Needs, Piece
from cuda_monitor.analysis.pieces.coverage import BusyFold, UtilizationFold
from cuda_monitor.analysis.pieces.folds import SumFold, TableFold, run_folds
from cuda_monitor.analysis.pieces.summaries import SummaryFold
from cuda_monitor.analysis.pieces.tally import DurationTally
from cuda_monitor.analysis.roofline.flop_count import FlopCount, count_flops
from cuda_monitor.analysis.scope_tree import ScopeTreeFold
from cuda_monitor.analysis.summary import (
    api_summary,
    by_scope,
    copy_summary,
    grouped_summary,
)
from cuda_monitor.tables import Rows, Tables
from cuda_monitor.tables.memo import remembering

_WITH_OPERATORS: Needs = {**LAUNCHED_WORK, "operators": ("thread_id", "name_id", "inputs_id")}


class Sections(NamedTuple):
    """Each section that was asked for is in one of the two mappings."""

    answers: dict[str, Rows]
    unavailable: dict[str, str]
    busy: Rows
    """The row of a `BusyFold`."""
    flops: FlopCount


def find_sections(part: Focus, wanted: Collection[str]) -> Sections:
    """These of `SECTIONS`."""
    # In memory, the steady steps and the sample for advice are selected with the same joins.
    with nullcontext() if part.run.cuts else remembering():
        return _find(part, wanted)


def _find(part: Focus, wanted: Collection[str]) -> Sections:
    folds, unavailable = {}, {}
    for name in _FOLDS.keys() & wanted:
        try:
            folds[name] = _FOLDS[name](part)
        except UsageError as error:
            unavailable[name] = str(error)
    # Work that ran while an earlier step was still finishing is no part of a later one.
    steady = None if part.steps is None else part.steps.steady_rows
    busy = BusyFold(None if steady is None else Intervals.of(steady))
    flops = SumFold(_flops, _WITH_OPERATORS, FlopCount())
    run_folds(part.pieces, [busy, flops, *folds.values()])

    answers: dict[str, Rows] = {}
    finders: dict[str, Callable[[], Rows]] = {
        **{name: folds.pop(name).result for name in list(folds)},
        "advice": lambda: _advice(part, answers),
        # What start-up allocated is still there in the steady steps.
        "memory": lambda: memory_summary(part.run.gather({"memory": None})),
        "memory_peak": lambda: memory_peak(part.run),
    }
    for name in [name for name in finders if name in wanted]:
        try:
            answers[name] = finders.pop(name)()
        except UsageError as error:
            unavailable[name] = str(error)
    if "devices" in answers and part.steps is not None:
        _span_steady_steps(answers["devices"], part)
    ordered = {name: answers[name] for name in SECTIONS if name in answers}
    return Sections(ordered, unavailable, busy.result(), flops.total)


def _flops(piece: Piece) -> FlopCount:
    return count_flops(piece.tables)


def _advice(part: Focus, answers: Mapping[str, Rows]) -> Rows:
    rows = advice(part.run, whole=part.steps is None)
    rows["span_fraction"] = rows["at_stake_ns"] / part.span_ns
    if part.scope is None:
        return rows
    paths = (path.split("/") for path in answers["scope_tree"]["path"])
    inside = {
        name for path in paths if part.scope in path for name in path[path.index(part.scope) :]
    }
    placed: Rows = rows[np.array([name in inside for name in rows["scope"]], bool)]
    return placed


def _span_steady_steps(rows: Rows, part: Focus) -> None:
    """What lies between steady steps is no idle time of theirs."""
    rows["span_ns"] = np.maximum(part.span_ns, rows["busy_ns"])
    rows["idle_ns"] = rows["span_ns"] - rows["busy_ns"]
    rows["busy_fraction"] = rows["busy_ns"] / rows["span_ns"]


def _origin_fold(by: str, part: Focus) -> SummaryFold:
    require_grouping(part.pieces, by)
    return SummaryFold(
        partial(_by_origin, by), _WITH_OPERATORS if by in _BY_OPERATOR else LAUNCHED_WORK
    )


def _by_origin(by: str, piece: Piece, tally: DurationTally | None) -> Rows:
    """Copies and memsets count too, since a line may do nothing but copy."""
    require_calls(piece.tables)
    work = piece.work.rows
    return grouped_summary(work, OriginGroups.of(piece.tables, work), by, tally)


def _by_scope(piece: Piece, tally: DurationTally | None) -> Rows:
    piece.tables.require("kernels", ("start", "end"), "A summary by scope")
    return by_scope(piece.tables, piece.work.rows, tally)


def _of_tables(
    summarise: Callable[[Tables, DurationTally | None], Rows],
    piece: Piece,
    tally: DurationTally | None,
) -> Rows:
    return summarise(piece.tables, tally)


_BY_OPERATOR = ("operator", "shape")
_FOLDS: Mapping[str, Callable[[Focus], TableFold[Any]]] = {
    "devices": lambda part: UtilizationFold(),
    **{f"{by}s": partial(_origin_fold, by) for by in ("module", "line", *_BY_OPERATOR)},
    "scopes": lambda part: SummaryFold(_by_scope, LAUNCHED_WORK),
    "scope_tree": lambda part: ScopeTreeFold(part.pieces),
    "kernels": lambda part: SummaryFold(
        partial(_of_tables, name_summary), {"kernels": ["name_id"]}
    ),
    "copies": lambda part: SummaryFold(partial(_of_tables, copy_summary), {"memcpys": None}),
    "api_calls": lambda part: SummaryFold(
        partial(_of_tables, api_summary), {"api_calls": ["name_id"]}
    ),
}
SECTIONS = ("advice", *_FOLDS, "memory", "memory_peak")
