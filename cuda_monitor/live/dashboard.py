"""What `cuda-monitor top` shows, from two scrapes of a job's metrics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from prometheus_client.parser import text_string_to_metric_families
from rich.console import Group
from rich.table import Table
from rich.text import Text

from cuda_monitor.display.cells import cell, duration, printable, short_name, size
from cuda_monitor.live.metrics import PREFIX

_NAME_WIDTH = 18
"""The least room for names. Columns are left out, last first, to make it."""
_CELL_WIDTH = 10
_QUANTILES = ("0.5", "0.99")


class Scrape:
    """The values of cuda_monitor's metrics, by name and by their kernel, scope or device."""

    def __init__(self, text: str = "") -> None:
        self._values: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        ours = "\n".join(line for line in text.split("\n") if line.startswith(PREFIX))
        for family in text_string_to_metric_families(ours):
            for name, labels, value, *_ in family.samples:
                quantile = f":{labels['quantile']}" if "quantile" in labels else ""
                subject = next(
                    (labels[k] for k in ("kernel", "scope", "device") if k in labels), ""
                )
                self._values[name.removeprefix(PREFIX) + quantile][subject] += value

    def __bool__(self) -> bool:
        return bool(self["recorded_seconds_total"])

    def __getitem__(self, name: str) -> Mapping[str, float]:
        return self._values.get(name, {})

    def total(self, name: str) -> float:
        """The sum of a metric's series."""
        return sum(self[name].values())

    @property
    def seconds(self) -> float:
        """The wall time that the counters cover."""
        return self.total("recorded_seconds_total")

    def rates(self, name: str, before: Scrape) -> dict[str, float]:
        """How fast each series of a counter grew since `before`, a second."""
        seconds, earlier = self.seconds - before.seconds, before[name]
        return {
            subject: max(value - earlier.get(subject, 0), 0) / seconds if seconds > 0 else 0
            for subject, value in self[name].items()
        }


def dashboard(title: str, now: Scrape, before: Scrape, width: int, height: int) -> Group:
    """A screen of this size, with the rates between two scrapes."""
    head = [Text(printable(title), "bold"), *_warnings(now), *_devices(now, before, width)]
    for line in head:
        line.no_wrap, line.overflow = True, "ellipsis"
    kernels = _rows(now, before, "kernel", "kernel_duration_seconds_sum")
    scopes = _rows(now, before, "scope", "scope_kernel_seconds_total")
    room = max(height - len(head) - (4 if scopes else 2), 2)
    scopes = scopes[: max(room // 3, room - len(kernels), 1)]
    kernels = kernels[: room - len(scopes)]
    tables = [
        part
        for subject, rows in (("kernel", kernels), ("scope", scopes))
        if rows
        for part in (Text(), _table(subject, rows, width))
    ]
    return Group(*head, *tables)


def _warnings(now: Scrape) -> list[Text]:
    lines = []
    if (stalled := now.total("stalled_seconds")) >= 5:
        lines.append(f"No GPU progress for {stalled:.0f} s")
    if lost := now.total("lost_records_total"):
        lines.append(f"{lost:,.0f} records lost")
    return [Text(line, "bold red") for line in lines]


def _devices(now: Scrape, before: Scrape, width: int) -> list[Text]:
    launches = now.rates("device_kernel_duration_seconds_count", before)
    copied = now.rates("device_copied_bytes_total", before)
    lines = []
    for device, busy in now.rates("device_busy_seconds_total", before).items():
        busy, bar = min(busy, 1), 20 if width >= 80 else 0
        parts = [
            f"GPU {printable(device)} {busy:4.0%} busy {'█' * round(busy * bar):░<{bar}}".rstrip(),
            f"{launches.get(device, 0):,.0f} kernels/s",
            f"{size(copied.get(device, 0))}/s copied",
        ]
        parts += [
            form.format(now[name][device])
            for name, form in (
                ("device_sm_activity_ratio", "SM {:.0%}"),
                ("device_tensor_activity_ratio", "tensor {:.0%}"),
                ("device_dram_throughput_ratio", "DRAM {:.0%}"),
                ("device_power_watts", "{:.0f} W"),
                ("device_temperature_celsius", "{:.0f} °C"),
            )
            if device in now[name]
        ]
        lines.append(Text("  ".join(parts)))
    return lines or [Text("No GPU work yet.")]


def _rows(now: Scrape, before: Scrape, subject: str, gpu_time: str) -> list[list[str]]:
    """The name and cells of each kernel or scope that has run, hottest first."""
    summary = f"{subject}_duration_seconds"
    shares, calls = now.rates(gpu_time, before), now.rates(f"{summary}_count", before)
    counts, totals = now[f"{summary}_count"], now[gpu_time]
    names = [name for name in shares if counts.get(name) or totals[name]]
    return [
        [
            name,
            f"{shares[name]:.1%}",
            f"{calls.get(name, 0):,.1f}",
            *(cell("_ns", now[f"{summary}:{q}"].get(name, 0) * 1e9) for q in _QUANTILES),
            duration(totals[name] * 1e9),
        ]
        for name in sorted(names, key=lambda name: (shares[name], totals[name]), reverse=True)
    ]


def _table(subject: str, rows: Sequence[Sequence[str]], width: int) -> Table:
    headers = ["GPU", "runs/s", "p50", "p99", "GPU total"]
    headers = headers[: max((width - _NAME_WIDTH) // _CELL_WIDTH, 1)]
    name_width = max(width - len(headers) * _CELL_WIDTH, 2)
    table = Table(box=None, padding=0, header_style="reverse")
    table.add_column(subject, width=name_width, no_wrap=True)
    for header in headers:
        table.add_column(header, width=_CELL_WIDTH, justify="right", no_wrap=True)
    for name, *cells in rows:
        table.add_row(*map(Text, [short_name(name, name_width - 1), *cells[: len(headers)]]))
    return table
