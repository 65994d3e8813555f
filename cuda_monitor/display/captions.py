"""The words that both text and HTML put around a table."""

from __future__ import annotations

from typing import Any

from cuda_monitor.analysis.columns import has
from cuda_monitor.analysis.units import counted, duration
from cuda_monitor.tables import Rows

NO_FINDINGS = "No advice: nothing known wastes a noticeable share of GPU time."


def is_advice(rows: Rows) -> bool:
    """Whether these rows are findings, which read better as paragraphs than as a grid."""
    return has(rows, "rule", "device_id", "at_stake_ns", "span_fraction", "evidence", "fix")


def title(finding: Any) -> str:
    """The first line of a finding."""
    return (
        f"{finding['rule']}: {duration(finding['at_stake_ns'])} at stake on GPU"
        f" {finding['device_id']} ({finding['span_fraction']:.0%} of the trace)"
    )


def footnote(rows: Rows, limit: int | None) -> str:
    """What a table that shows at most `limit` rows leaves unsaid."""
    if limit is not None and len(rows) > limit:
        return f"and {counted(len(rows) - limit, 'more row')}"
    if len(rows):
        return ""
    if has(rows, "live_bytes"):
        return "no allocations (only the 'memory' kind and the 'full' preset record them)"
    return "no change beyond the noise" if has(rows, "change", "delta_ns") else "no rows"
