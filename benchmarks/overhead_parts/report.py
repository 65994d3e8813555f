"""A run's results, as text or as JSON."""

from __future__ import annotations

from typing import Any

from .estimates import Estimate
from .figures import Figures, Table
from .plan import SCHEDULES
from .targets import Target, targets

_COLUMNS = {
    "unit_ns": ("us a unit", 1e-3),
    "slowdown": ("% slower", 100),
    "added_ns": ("ns added a kernel", 1),
    "kernel_ns": ("us a kernel", 1e-3),
    "start_ns": ("start ms", 1e-6),
    "stop_ns": ("stop ms", 1e-6),
    "to_arrays_ns": ("to arrays ms", 1e-6),
    "to_summary_ns": ("to summary ms", 1e-6),
    "background_cores": ("background CPU %", 100),
    "peak_bytes": ("peak MB added", 1e-6),
    "recorded": ("% recorded", 100),
    "cost_ns": ("us", 1e-3),
    "ratio": ("ratio", 1),
}


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 10 else 2}f}"


def _with_spread(estimate: Estimate, unit: str = "") -> str:
    low, high = estimate.interval
    spread = f" ±{_number((high - low) / 2)}" if high > low else ""
    return f"{_number(estimate.value)}{unit}{spread}"


def _aligned(rows: list[list[str]]) -> str:
    first, *rest = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, rest)]).rstrip()
        for name, *cells in rows
    )


def _table(title: str, table: Table) -> str:
    columns = {m: column for m, column in _COLUMNS.items() if any(m in r for r in table.values())}
    rows = [["", *(heading for heading, _ in columns.values())]]
    for name, row in table.items():
        cells = [_with_spread(row[m] * by) if m in row else "" for m, (_, by) in columns.items()]
        rows.append([name, *cells])
    return f"{title}\n{_aligned(rows)}"


def _target_row(target: Target) -> list[str]:
    bound = f"{'at least' if target.at_least else 'at most'} {target.limit:g}{target.unit}"
    measured = _with_spread(target.measured, target.unit) if target.measured else ""
    return [target.title, measured, bound, target.verdict]


def as_text(raw: dict[str, Any]) -> str:
    """A table for each part of the run, then the targets."""
    figures = Figures.of(raw)
    machine = {k: v for repeat in raw["repeats"] for k, v in repeat.get("machine", {}).items()}
    parts = [", ".join(f"{key} {value}" for key, value in (raw["setup"] | machine).items())]
    parts.append(
        "Medians; ± is half of a 90% bootstrap interval. A session is timed once a process."
    )
    for name, table in figures.workloads.items():
        parts.append(_table(f"{name}: {SCHEDULES[name].title}", table))
    for kind, table in figures.sessions.items():
        parts.append(
            _table(f"a session of {figures.session_kernels[kind]:,} {kind} kernels", table)
        )
    parts += [_table(title, table) for title, table in figures.host.items()]
    rows = [_target_row(target) for target in targets(figures) if target.measured]
    parts.append(_aligned([["target", "measured", "", ""], *rows]))
    return "\n\n".join([*parts, *raw["failures"]])


def as_json(raw: dict[str, Any]) -> dict[str, Any]:
    """The figures and the targets, with the raw timings that they come from."""
    figures = Figures.of(raw)

    def plain(tree: Any) -> Any:
        if isinstance(tree, dict):
            return {key: plain(value) for key, value in tree.items()}
        return tree.as_json() if isinstance(tree, Estimate) else tree

    judged = [target.as_json() for target in targets(figures)]
    return {"targets": judged, **plain(vars(figures)), "raw": raw}
