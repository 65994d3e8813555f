"""A bounded number of rows for an unbounded number of names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuda_monitor.live.stats.tally import Tally

OTHER = 0
"""The row of every name that has none of its own."""


class SeriesNames:
    """Gives rows to at most `limit` names.

    A name's weight is its time. Once all rows are taken, a new name replaces the lightest only if
    its weight in one batch is over twice that row's total. So warm-up kernels give way to those
    that matter, but replacements get ever rarer, and a metrics server sees few new series.
    """

    def __init__(self, limit: int) -> None:
        self.names = ["other"]
        self._rows = {"other": OTHER}
        self._weights = np.zeros(limit + 1)

    def assign(
        self, names: Sequence[str], weights: NDArray[Any], tallies: Sequence[Tally]
    ) -> NDArray[np.intp]:
        """The row of each name. Only a name with some weight can get a new one.

        What `tallies` hold for a name that loses its row moves to `OTHER`.
        """
        present = np.flatnonzero(weights)
        rows = np.full(len(weights), OTHER, np.intp)
        rows[present] = [self._rows.get(names[index], -1) for index in present.tolist()]
        new = np.flatnonzero(rows < 0)
        rows[new] = OTHER
        np.add.at(self._weights, rows[present], weights[present])
        for index in new[np.argsort(-weights[new], kind="stable")]:
            if len(self.names) < len(self._weights):
                row = len(self.names)
                self.names.append("")
            else:
                row = 1 + int(self._weights[1:].argmin())
                if weights[index] <= 2 * self._weights[row]:
                    break
                del self._rows[self.names[row]]
                rows[rows == row] = OTHER
                for tally in tallies:
                    tally.move(row, OTHER)
            self.names[row] = names[index]
            self._rows[names[index]] = rows[index] = row
            self._weights[row] = weights[index]
        return rows
