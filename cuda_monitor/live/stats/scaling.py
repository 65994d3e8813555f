"""From sampled GPU work to an estimate of all of it."""

from __future__ import annotations

import math

from cuda_monitor.analysis.columns import column
from cuda_monitor.analysis.name_patterns import LAUNCHES, named
from cuda_monitor.tables import Tables
from cuda_monitor.tables.container import distinct
from cuda_monitor.tables.health import SAMPLED


class SampleWeights:
    """Every launch is logged, so the estimate follows their number rather than the clock."""

    def __init__(self, share: float) -> None:
        # A batch may hold only the edge of a sample, which must not stand for a whole second.
        self._heaviest = math.ceil(2 / share)
        self._unaccounted = 0
        self._weight = 1
        self.has_estimates = False

    def next(self, batch: Tables) -> int:
        """How many times each of this batch's GPU rows counts."""
        names = column(batch["api_calls"], "name_id")
        self._unaccounted += int(named(batch.strings, names, LAUNCHES).sum())
        sampled = len(distinct(column(batch["kernels"], "correlation_id")))
        self.has_estimates |= SAMPLED in batch.health.notes
        if sampled and self.has_estimates:
            self._weight = min(max(self._unaccounted // sampled, 1), self._heaviest)
        self._unaccounted -= self._weight * sampled
        return self._weight
