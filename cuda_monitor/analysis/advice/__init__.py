"""What wastes GPU time in a trace, and what to do about it."""

from __future__ import annotations

import numpy as np

from cuda_monitor.analysis.advice.rules import RULES
from cuda_monitor.analysis.advice.scene import scenes
from cuda_monitor.analysis.columns import largest_first
from cuda_monitor.tables import Rows, Tables

# A finding must be worth both this share of the trace and this much time.
_LEAST_FRACTION, _LEAST_NS = 0.05, 200_000

_DTYPE = np.dtype(
    [
        ("rule", object),
        ("device_id", np.uint32),
        ("at_stake_ns", np.int64),
        ("span_fraction", np.float64),
        ("evidence", object),
        ("fix", object),
    ]
)


def advice(tables: Tables) -> Rows:
    """Findings by the time at stake. A rule whose records are missing stays silent."""
    findings = []
    for scene in scenes(tables):
        for rule in RULES:
            finding = rule(scene)
            if finding and finding.at_stake >= max(_LEAST_FRACTION * scene.span, _LEAST_NS):
                at_stake, evidence, fix = finding
                share = at_stake / scene.span
                findings.append((rule.__name__, scene.device, at_stake, share, evidence, fix))
    rows = np.array(findings, _DTYPE)
    return largest_first(rows, rows["at_stake_ns"])
