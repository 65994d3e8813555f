"""The FLOPs of a run's matmuls, convolutions and attention, and their share of the peak."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cache, partial

from cuda_monitor.analysis.origin_names import can_group
from cuda_monitor.analysis.roofline.call_tally import CallTally, tally_calls
from cuda_monitor.analysis.roofline.calls import alike_calls
from cuda_monitor.analysis.roofline.cost import MATRIX_FAMILIES, OTHER
from cuda_monitor.analysis.roofline.peaks import device_peaks, precision
from cuda_monitor.analysis.units import duration, operations
from cuda_monitor.tables import Tables

_MATRIX_KERNEL = re.compile(
    r"^(?!triton_(?:poi|red|per)_).*(?:gemm|gemv|nvjet|xmma|matmul|mm_|Cijk_"
    r"|triton_tem|flash|fmha|attn|attention|conv(?!ert)|moe|CUDA graph)",
    re.IGNORECASE,
)
"""Work outside the known operators that may hold such FLOPs."""
_POINTWISE = re.compile(r"triton_poi")
"""A compiled kernel that only prepares a matmul's operands has that matmul as its origin."""


@dataclass(frozen=True)
class FlopCount:
    """The counts of the parts of a trace add up to that of the whole.

    A call's cost depends on all its kernels, so it is worked out only once the parts are added.
    """

    calls: CallTally = field(default_factory=CallTally)

    def __add__(self, other: FlopCount) -> FlopCount:
        return FlopCount(self.calls + other.calls)


def count_flops(tables: Tables) -> FlopCount:
    """The count is empty if neither these tables nor other parts of their trace can have shapes."""
    if "operators" not in tables.arrays and not can_group(tables, "shape"):
        return FlopCount()
    return FlopCount(tally_calls(tables, cache(_may_multiply)))


def _totals(count: FlopCount, tables: Tables) -> tuple[Counter[tuple[int, str]], int]:
    """The FLOPs by device and precision, and the time of such work whose FLOPs are not known."""
    peaks = cache(partial(device_peaks, tables))
    flops: Counter[tuple[int, str]] = Counter()
    uncounted = 0
    for alike in alike_calls(count.calls, tables):
        if alike.family in MATRIX_FAMILIES:
            device = alike.device_id
            unit = precision(alike.family, alike.each.dtype, alike.kernels, peaks(device))
            total = alike.each.flops * alike.calls
            if math.isnan(total):
                uncounted += alike.total_ns * (not any(map(_POINTWISE.match, alike.kernels)))
            elif total > peaks(device).of(unit) * alike.total_ns / 1e9:
                uncounted += alike.total_ns
            elif total:
                flops[device, unit] += int(total)
        else:
            uncounted += alike.total_ns
    return flops, uncounted


def _may_multiply(family: str, kernel: str) -> bool:
    return family in MATRIX_FAMILIES or (family == OTHER and bool(_MATRIX_KERNEL.search(kernel)))


def flop_utilization(count: FlopCount, tables: Tables, span_ns: int, steps: int) -> str:
    """A sentence on the FLOPs of `steps` steps, or of no steps, or nothing if none were counted.

    Only the devices and origins of `tables` are looked at, so any part of the trace will do.
    """
    counted, uncounted_ns = _totals(count, tables)
    total = counted.total()
    if not total:
        return ""
    rate, each = total / span_ns * 1e9, " a step" if steps else ""
    least = "at least " if uncounted_ns else ""
    sentence = (
        f"Matmuls, convolutions and attention do {least}{operations(total / max(steps, 1))}{each},"
        f" or {operations(rate)}/s"
    )
    by_precision: Counter[str] = Counter()
    for (_, unit), flops in counted.items():
        by_precision[unit] += flops
    devices = [device_peaks(tables, device) for device in {device for device, _ in counted}]
    # The peak is that of the precision with most FLOPs, unless faster ones take the rate above it.
    for unit, _ in by_precision.most_common():
        share = rate / sum(peaks.of(unit) for peaks in devices)
        if share <= 1:
            sentence += f": {share:.1%} of the {unit} peak"
        if not share > 1:
            break
    if uncounted_ns:
        time = duration(uncounted_ns / max(steps, 1))
        return f"{sentence}. The FLOPs of {time} of them{each} are not known."
    return f"{sentence}."
