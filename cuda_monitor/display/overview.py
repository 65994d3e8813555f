"""A whole trace at a glance."""

from __future__ import annotations

from contextlib import suppress
from html import escape

import numpy as np

from cuda_monitor._errors import UsageError
from cuda_monitor.analysis.attribution import can_attribute
from cuda_monitor.analysis.columns import column
from cuda_monitor.analysis.summary import summary
from cuda_monitor.analysis.units import counted, duration
from cuda_monitor.analysis.utilization import utilization
from cuda_monitor.analysis.work import timed
from cuda_monitor.display import html
from cuda_monitor.display.cells import printable
from cuda_monitor.tables import Rows, Tables, schema

_NOUNS = {
    "kernels": ("kernel", "kernels"),
    "memcpys": ("copy", "copies"),
    "memsets": ("memset", "memsets"),
    "graph_trace": ("graph replay", "graph replays"),
}
ROWS_SHOWN = 10


def headline(tables: Tables) -> str:
    """One line: how much GPU work there is, and whether anything is missing."""
    counts = [counted(len(tables[kind]), *_NOUNS[kind]) for kind in _NOUNS if len(tables[kind])]
    line = ", ".join(counts) or "no GPU work"
    work = [rows for kind in schema.GPU_TABLES if len(rows := timed(tables, kind))]
    if work:
        span = max(rows["end"].max() for rows in work) - min(rows["start"][0] for rows in work)
        devices = np.unique(np.concatenate([column(rows, "device_id") for rows in work]))
        line += f" on {counted(len(devices), 'device')} over {duration(span)}"
    if not tables.info.finished:
        line += "; the recording was cut short"
    if not tables.health.ok:
        line += f"; not whole: {printable(str(tables.health))}"
    return line


def sections(tables: Tables) -> dict[str, Rows]:
    """The main tables by title: those that have rows and that the recorded columns allow."""
    found = {}
    with suppress(UsageError):
        found["Devices"] = utilization(tables)
        if can_attribute(tables):
            found["Scopes"] = summary(tables, "scope")
        found["Kernels"] = summary(tables)
    return {title: rows for title, rows in found.items() if len(rows)}


def overview_html(tables: Tables, shown: dict[str, Rows] | None = None) -> str:
    """The headline and some tables: by default, the main ones."""
    parts = [f"<p><b>Trace:</b> {escape(headline(tables))}</p>"]
    for title, rows in (shown or sections(tables)).items():
        parts.append(f"<h4>{title}</h4>{html.table(rows, ROWS_SHOWN)}")
    return html.fragment("".join(parts))
