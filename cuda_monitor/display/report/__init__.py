"""What a report says, about one trace or a whole job, before it is given a format."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from cuda_monitor._errors import UsageError
from cuda_monitor.analysis.advice import advice
from cuda_monitor.analysis.ranks import Comparison, Straggler
from cuda_monitor.analysis.summary import api_summary, copy_summary, summary
from cuda_monitor.analysis.units import counted, duration
from cuda_monitor.analysis.utilization import utilization
from cuda_monitor.display import overview
from cuda_monitor.display.cells import printable, short_name
from cuda_monitor.tables import Rows, Tables

TRACE_SECTIONS: Mapping[str, Callable[[Tables], Rows]] = {
    "devices": utilization,
    "scopes": partial(summary, by="scope"),
    "kernels": summary,
    "copies": copy_summary,
    "api_calls": api_summary,
    "advice": advice,
}
_TITLES = {"api_calls": "API calls"}
_MOST_TOLD = 5
_VERDICTS = ("straggler", "waiting", "in step", "not compared")


@dataclass(frozen=True)
class Report:
    """Sentences and tables for people, and the same facts for programs."""

    lines: Sequence[str]
    """Printable sentences. The first is the headline."""
    sections: Mapping[str, Rows]
    facts: Mapping[str, Any] = field(default_factory=dict)
    empty: Mapping[str, Rows] = field(default_factory=dict)
    """Sections without rows. People are spared them, but a program can count on them."""


def title(section: str) -> str:
    """A section's heading."""
    return _TITLES.get(section, section.capitalize())


def of_trace(tables: Tables) -> Report:
    """The report on one process."""
    answers = {}
    for name, answer in TRACE_SECTIONS.items():
        with suppress(UsageError):  # The records that it needs were not selected.
            answers[name] = answer(tables)
    sections = {name: rows for name, rows in answers.items() if len(rows)}
    # If there was GPU work, an empty list of advice is shown too, as good news.
    if "devices" in sections and "advice" in answers:
        sections["advice"] = answers["advice"]
    empty = {name: rows for name, rows in answers.items() if name not in sections}
    info = tables.info
    rank = None if info.rank is None else f"rank {info.rank}"
    models = dict.fromkeys(device.name for device in info.devices)
    origin = ", ".join(part for part in (rank, info.host, *models) if part)
    facts = {
        "rank": info.rank,
        "host": info.host,
        "pid": info.pid,
        "finished": info.finished,
        "health": asdict(tables.health),
    }
    lines = [overview.headline(tables)]
    if origin:
        lines.append(printable(origin))
    return Report(lines, sections, facts, empty)


def of_job(job: Comparison, problems: Sequence[str]) -> Report:
    """The report on several processes. `problems` are sentences on traces that are not whole."""
    headline = counted(len(job.ranks), "process", "processes")
    if job.compared:
        headline += f", {job.compared:,} compared over {duration(job.window_ns)}"
    lines = [headline, *_findings(job), *map(printable, problems[:_MOST_TOLD])]
    if len(problems) > _MOST_TOLD:
        lines.append(f"{len(problems) - _MOST_TOLD:,} more traces are not whole.")
    stragglers = [
        {"rank": slow.rank, "trace": slow.name, "cause": cause, "delay_ns": lost, "kernel": kernel}
        for slow, cause, lost, kernel in job.stragglers
    ]
    # Stragglers lead, so that a table which is cut short still shows them.
    order = np.argsort([_VERDICTS.index(v) for v in job.ranks["verdict"]], kind="stable")
    sections = {"ranks": job.ranks[order], "kernels": job.kernels}
    return Report(lines, sections, {"stragglers": stragglers, "problems": list(problems)})


def _findings(job: Comparison) -> list[str]:
    if not job.compared:
        return ["Too few ranks worked at the same time, so none are compared."]
    if not job.stragglers and job.evidence == "work":
        return ["No rank has more GPU work. Their launches do not match, so a slow host is unseen."]
    if not job.stragglers:
        return ["No straggler: no rank keeps the others waiting noticeably."]
    lines = [_sentence(straggler, job) for straggler in job.stragglers[:_MOST_TOLD]]
    if len(job.stragglers) > _MOST_TOLD:
        lines.append(f"{len(job.stragglers) - _MOST_TOLD:,} more ranks are stragglers.")
    return lines


def _sentence(straggler: Straggler, job: Comparison) -> str:
    why = "has more GPU work" if straggler.cause == "gpu" else "is late to launch its work"
    kernel = f" ({short_name(straggler.kernel)})" if straggler.kernel else ""
    where = "in collective kernels" if job.evidence == "collectives" else "with an idle GPU"
    return (
        f"Straggler: {printable(straggler.profile.label)} {why}{kernel}."
        f" The others wait about {duration(straggler.delay_ns)} {where}."
    )
