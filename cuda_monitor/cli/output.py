"""Writing a report as a table, JSON or CSV."""

from __future__ import annotations

import csv
import json
import math
import shutil
from typing import Any, TextIO

from cuda_monitor.display.report import Report, title
from cuda_monitor.formats.tabular.to_csv import defuse
from cuda_monitor.tables import Rows

ROWS_SHOWN = 10


def write_table(report: Report, stream: TextIO, limit: int | None = None) -> None:
    """Write for people: styled on a terminal, and plain anywhere else."""
    from rich.console import Console
    from rich.text import Text

    from cuda_monitor.display.text import table

    width = None if stream.isatty() else shutil.get_terminal_size((120, 24)).columns
    console = Console(file=stream, width=width, force_jupyter=False)
    # Rich exits the process if it writes to a closed pipe, so its text is written from here.
    with console.capture() as rendered:
        for number, line in enumerate(report.lines):
            console.print(Text(line, "" if number else "bold"), soft_wrap=True)
        for name, rows in report.sections.items():
            console.print(Text(f"\n{title(name)}", "bold"))
            console.print(table(rows, limit or ROWS_SHOWN))
    stream.writelines(f"{line.rstrip()}\n" for line in rendered.get().splitlines())
    stream.flush()


def write_json(report: Report, stream: TextIO, limit: int | None = None) -> None:
    """Write one object: the facts, and a list of objects for each section."""
    tables = {**report.sections, **report.empty}
    sections = {name: _records(rows[:limit]) for name, rows in tables.items()}
    json.dump({"summary": report.lines, **report.facts, **sections}, stream, indent=2)
    stream.write("\n")


def write_csv(report: Report, stream: TextIO, limit: int | None = None) -> None:
    """Write the report's first section."""
    rows = next(iter(report.sections.values()))
    writer = csv.writer(stream)
    writer.writerow(rows.dtype.names or ())
    for record in _records(rows[:limit]):
        writer.writerow(defuse(v) if isinstance(v, str) else v for v in record.values())


def _records(rows: Rows) -> list[dict[str, Any]]:
    def plain(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    names = rows.dtype.names or ()
    return [dict(zip(names, map(plain, row), strict=True)) for row in rows.tolist()]


WRITERS = {"table": write_table, "json": write_json, "csv": write_csv}
