"""From raw timings to the figures that the report shows and the targets judge."""

from __future__ import annotations

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from . import estimates
from .estimates import Estimate
from .plan import BASELINE, KERNELS_PER_UNIT

Table = dict[str, dict[str, Estimate]]
"""Figures by configuration, then by measure."""


@dataclass
class Figures:
    """Everything that was measured."""

    workloads: dict[str, Table] = field(default_factory=dict)
    sessions: dict[str, Table] = field(default_factory=dict)
    session_kernels: dict[str, int] = field(default_factory=dict)
    host: dict[str, Table] = field(default_factory=dict)

    @classmethod
    def of(cls, raw: dict[str, Any]) -> Figures:
        """The figures of a run, which may be unfinished."""
        workloads, sessions = defaultdict(list), defaultdict(list)
        figures = cls(host={name: _costs(rounds) for name, rounds in raw["host"].items()})
        for repeat in raw["repeats"]:
            for name, timings in repeat.get("workloads", {}).items():
                if "traced" in timings and {BASELINE} < timings["traced"][0].keys():
                    workloads[name].append(_workload(name, timings))
            for kind, session in repeat.get("sessions", {}).items():
                figures.session_kernels[kind] = session["kernels"]
                sessions[kind].append(_session(session["bursts"], session["kernels"]))
            if rounds := repeat.get("scope_recording"):
                figures.host["scope, recording"] = _costs(rounds)
        figures.workloads = {name: _pooled(tables) for name, tables in workloads.items()}
        figures.sessions = {kind: _pooled(tables) for kind, tables in sessions.items()}
        return figures


def _pooled(tables: list[Table]) -> Table:
    gathered: dict[str, dict[str, list[Estimate]]] = defaultdict(lambda: defaultdict(list))
    for table in tables:
        for name, row in table.items():
            for measure, estimate in row.items():
                gathered[name][measure].append(estimate)
    return {
        name: {measure: estimates.pooled(each, paired=True) for measure, each in row.items()}
        for name, row in gathered.items()
    }


def _workload(workload: str, timings: dict[str, Any]) -> Table:
    rows = {name: count for name, count in timings["rows"].items() if count is not None}
    # Where the workload does not fix its number of kernels, most tracers will agree on it.
    kernels = KERNELS_PER_UNIT.get(workload) or statistics.median(rows.values() or [0])
    unit = statistics.median(turns[BASELINE] for turns in timings["traced"])
    slowdowns = estimates.slowdowns(timings["traced"])
    table: Table = {}
    for name in timings["start"]:
        if name not in slowdowns:
            continue
        row = table[name] = {
            "unit_ns": estimates.median([turns[name] for turns in timings["traced"]]),
            "slowdown": slowdowns[name],
        }
        if kernels:
            row["added_ns"] = slowdowns[name] * (unit / kernels)
        if name in rows:
            row["recorded"] = estimates.median([rows[name] / (kernels or 1)])
            row["start_ns"] = estimates.median([timings["start"][name]])
    return table


def _session(bursts: dict[str, dict[str, Any]], kernels: int) -> Table:
    table: Table = {}
    for name, burst in bursts.items():
        row = table[name] = {m: estimates.median([v]) for m, v in burst.items() if v is not None}
        row["background_cores"] = row.pop("background_cpu_ns") / row["work_ns"]
        row["kernel_ns"] = row.pop("work_ns") * (1 / kernels)
        if "rows" in row:
            row["recorded"] = row.pop("rows") * (1 / kernels)
    return table


def _costs(rounds: dict[str, list[float]]) -> Table:
    """Each cost, and its ratio to the first."""
    reference = next(iter(rounds.values()))
    return {
        name: {
            "cost_ns": estimates.median(costs),
            "ratio": estimates.paired_ratio(costs, reference),
        }
        for name, costs in rounds.items()
    }
