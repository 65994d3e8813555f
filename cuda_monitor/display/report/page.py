"""A report as one HTML file that needs nothing else."""

from __future__ import annotations

import base64
import hashlib
import json
import zlib
from html import escape
from importlib.resources import files
from string import Template

from cuda_monitor.display import html
from cuda_monitor.display.report import Report, title
from cuda_monitor.display.report.timeline import timeline
from cuda_monitor.tables import Tables

ROWS_SHOWN = 100


def page(report: Report, tables: Tables | None = None, limit: int | None = None) -> str:
    """The page, with a timeline if the trace's tables are given."""
    limit = limit or ROWS_SHOWN
    parts = {
        name: f'<section id="{name}"><h2>{title(name)}</h2>{html.table(rows, limit)}</section>'
        for name, rows in report.sections.items()
    }
    body = [parts.pop("advice", "")]
    script = ""
    if tables is not None and (data := timeline(tables))["lanes"]:
        packed = zlib.compress(json.dumps(data, separators=(",", ":")).encode())
        body.append(Template(_asset("timeline.html")).substitute(data=_base64(packed)))
        script = _asset("timeline.js")
    text = Template(_asset("page.html")).substitute(
        script=script,
        # The browser runs this script and no other, and fetches nothing.
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        style=html.STYLE + _asset("page.css"),
        lines="".join(f"<p>{escape(line)}</p>" for line in report.lines),
        body="\n".join([*body, *parts.values()]),
    )
    # As ASCII, the page stays valid whatever the encoding of the stream that it is written to.
    return text.encode("ascii", "xmlcharrefreplace").decode()


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
