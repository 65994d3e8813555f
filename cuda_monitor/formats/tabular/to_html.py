"""The HTML report as an export format."""

from __future__ import annotations

from pathlib import Path

from cuda_monitor.display.report import of_trace
from cuda_monitor.display.report.page import page
from cuda_monitor.tables import Tables


def write(tables: Tables, path: Path) -> None:
    """Write one file with the summary, the advice and a timeline."""
    path.write_text(page(of_trace(tables), tables), "utf-8")
