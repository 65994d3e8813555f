"""The sentences with which the report on one trace begins."""

from __future__ import annotations

from collections.abc import Sequence

from cuda_monitor.analysis.focus import Focus, work_extent
from cuda_monitor.analysis.memory_peak import most_allocated
from cuda_monitor.analysis.names import printable
from cuda_monitor.analysis.pieces import Pieces
from cuda_monitor.analysis.roofline.flop_count import flop_utilization
from cuda_monitor.analysis.units import counted, duration, size
from cuda_monitor.display.captions import headline
from cuda_monitor.display.report.sections import Sections
from cuda_monitor.tables import Rows
from cuda_monitor.tables.health import SAMPLED

_MOST_FILES_NAMED = 3
_NOTICEABLE = 0.03
"""A median that differs from the mean by this fraction is given too."""


def opening(
    name: str,
    trace: Pieces,
    part: Focus,
    found: Sections,
    recording_ns: float,
    newer_files: Sequence[str],
) -> list[str]:
    """What is reported on, where its time went, and what the whole trace holds."""
    info = trace.outline.info
    models = ", ".join(dict.fromkeys(device.name for device in info.devices if device.name))
    subject = " ".join(filter(None, [name, models and f"on {models}", part.chosen]))
    has_work = bool(work_extent(part.pieces)[0])
    is_sampled = SAMPLED in trace.outline.health.notes
    if not has_work:
        lines = [f"{subject}: no GPU work."]
    elif is_sampled:
        lines = [f"{subject}: {duration(part.span_ns)}, of which only samples were traced."]
        lines.append("They show what takes the GPU's time, but not steps, idle time or advice.")
    elif part.steps is None:
        lines = [
            f"{subject}: {duration(part.span_ns)}, not split into steps.",
            _time_spent(part, found.busy),
        ]
    else:
        steps = part.steps
        lines = [f"{subject}: {counted(steps.count, 'steady step')}. {steps.left_out}"]
        lines += [_time_spent(part, found.busy), steps.outliers]
    if has_work and not is_sampled and part.scope is None and round(recording_ns):
        lines[1] += f" Recording itself adds about {duration(recording_ns)} or more."
    if has_work and not is_sampled:
        count = part.steps.count if part.steps else 0
        lines.append(flop_utilization(found.flops, trace.outline, part.span_ns, count))
    if (most := most_allocated(part.run)) >= 0:
        lines.append(f"Tensors take {size(most)} of a GPU at most.")
    rank = "" if info.rank is None else f" of rank {info.rank}"
    rank += f" of {info.world_size:,}" if rank and (info.world_size or 0) > 1 else ""
    host = f" from {info.host}" if info.host else ""
    lines.append(f"The trace{rank}{host} has {headline(trace).removesuffix('.')}.")
    if newer_files:
        listed = ", ".join(newer_files[:_MOST_FILES_NAMED])
        if more := len(newer_files[_MOST_FILES_NAMED:]):
            listed += f" and {more:,} more"
        lines.append(f"Source text may be off, as these files are newer than the trace: {listed}.")
    return [printable(line.strip()) for line in lines if line]


def _time_spent(part: Focus, covered: Rows) -> str:
    """Time in which several things ran counts once, for the first of them that is listed."""
    steps, (kernels, with_communication, busy) = part.steps, covered[0].tolist()
    times = {
        "kernels": kernels,
        "communication": with_communication - kernels,
        "copies": busy - with_communication,
    }
    span, count = part.span_ns, steps.count if steps else 1
    if part.scope is None:
        times["idle"] = max(span - busy, 0)
    parts = ", ".join(f"{what} {duration(time / count)}" for what, time in times.items() if time)
    share = f"{min(busy / span, 1):.0%}"
    if steps is None:
        subject = "The GPU is busy" if part.scope is None else "The scope keeps the GPU busy"
        return f"{subject} for {share} of that time: {parts}."
    takes = f"A step takes {duration(span / count)}"
    if abs(steps.median_ns - span / count) > _NOTICEABLE * span / count:
        takes += f" (median {duration(steps.median_ns)})"
    if part.scope is None:
        return f"{takes}: {parts}. The GPU is {share} busy."
    return f"{takes}, and the scope keeps the GPU busy for {share} of it: {parts}."
