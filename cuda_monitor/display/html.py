"""Structured arrays as HTML tables, with no scripts and with all text escaped."""

from __future__ import annotations

from html import escape
from typing import Any

from cuda_monitor.display import captions
from cuda_monitor.display.cells import cell, header, printable, short_name, text_of
from cuda_monitor.tables import Rows

# Colours are translucent or inherited, to suit light and dark themes alike.
STYLE = """
.cuda-monitor table { border-collapse: collapse; table-layout: auto; margin: 0.4em 0; }
.cuda-monitor table th, .cuda-monitor table td {
  padding: 0.25em 0.7em; text-align: right; vertical-align: top; white-space: nowrap;
  font-variant-numeric: tabular-nums; border-bottom: 1px solid #8883; }
.cuda-monitor table .text { text-align: left; }
.cuda-monitor td summary { cursor: pointer; }
.cuda-monitor td code {
  display: block; max-width: 60ch; white-space: pre-wrap; overflow-wrap: anywhere; }
.cuda-monitor td.bar {
  background: linear-gradient(to right, #3b82f640 var(--bar), transparent var(--bar)); }
.cuda-monitor li { margin-bottom: 0.6em; max-width: 100ch; }
.cuda-monitor .note { opacity: 0.7; }
"""


def fragment(body: str) -> str:
    """HTML with its style, for a notebook cell. MathJax is told that a `$` in it is not maths."""
    classes = "cuda-monitor tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><style>{STYLE}</style>{body}</div>'


def table(rows: Rows, limit: int | None = 50) -> str:
    """The first `limit` rows. A shortened name opens to the full one."""
    if captions.is_advice(rows):
        return _findings(rows)
    names = rows.dtype.names or ()
    texts = {name for name in names if rows.dtype[name].kind in "OU"}
    largest = max(rows["total_ns"].max(initial=0), 1) if "total_ns" in names else 1

    def heading(name: str) -> str:
        kind = ' class="text"' if name in texts else ""
        return f'<th{kind} title="{escape(name)}">{escape(header(name))}</th>'

    def data(name: str, value: Any) -> str:
        if name in texts:
            return f'<td class="text">{_name(text_of(value))}</td>'
        bar = f' class="bar" style="--bar: {value / largest:.1%}"' if name == "total_ns" else ""
        return f"<td{bar}>{escape(cell(name, value))}</td>"

    head = "".join(map(heading, names))
    body = "".join(f"<tr>{''.join(data(n, row[n]) for n in names)}</tr>" for row in rows[:limit])
    note = captions.footnote(rows, limit)
    grid = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return grid + (f'<p class="note">{note}</p>' if note else "")


def _name(name: str) -> str:
    short, full = escape(short_name(name)), escape(printable(name))
    if short == full:
        return full
    return f"<details><summary>{short}</summary><code>{full}</code></details>"


def _findings(rows: Rows) -> str:
    items = "".join(
        f"<li><b>{escape(captions.title(finding))}</b><br>{escape(printable(finding['evidence']))}"
        f"<br><i>Fix:</i> {escape(finding['fix'])}</li>"
        for finding in rows
    )
    return f"<ol>{items}</ol>" if items else f"<p>{captions.NO_FINDINGS}</p>"
