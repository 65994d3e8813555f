"""Tallies over the whole run and over its last minute."""

from __future__ import annotations

from collections.abc import Sequence

from cuda_monitor.live.stats.tally import Tally


class PeriodTallies:
    """Three tallies: the current period, the one before it, and all before that."""

    def __init__(self, rows: int, sums: Sequence[str] = ()) -> None:
        self._shape = rows, sums
        self.parts = [Tally(rows, sums) for _ in range(3)]

    @property
    def current(self) -> Tally:
        """The tally to add to."""
        return self.parts[0]

    def turn(self) -> None:
        """Begin a new period."""
        current, previous, older = self.parts
        older.merge(previous)
        self.parts = [Tally(*self._shape), current, older]

    def merged(self, *, recent: bool) -> Tally:
        """The last two periods, or all, as one tally."""
        whole = Tally(*self._shape)
        for part in self.parts[:2] if recent else self.parts:
            whole.merge(part)
        return whole
