"""Sums, extremes and quantiles over slices of one array, however much the slices overlap."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuda_monitor.analysis import _durations, _wavelet
from cuda_monitor.analysis.columns import Column, sums
from cuda_monitor.tables.container import distinct

# What the wavelet method costs for each value and each slice, in copies of one value.
_WAVELET_COST_PER_VALUE, _WAVELET_COST_PER_SLICE = 6, 64


class Slices(NamedTuple):
    """Slices `first:stop` of an array. None is empty."""

    first: Column
    stop: Column

    @property
    def lengths(self) -> Column:
        return (self.stop - self.first).astype(np.int64)

    def sums(self, values: Column) -> Column:
        """The sum of each slice."""
        before = np.zeros(len(values) + 1, np.int64)
        np.cumsum(values, out=before[1:])
        result: Column = before[self.stop] - before[self.first]
        return result

    def positions(self) -> Column:
        """The positions in one slice after those in the other."""
        lengths = self.lengths
        shifts = np.repeat(self.first - np.cumsum(lengths) + lengths, lengths)
        found: Column = np.arange(len(shifts)) + shifts
        return found

    def covered(self, size: int) -> NDArray[np.bool_]:
        """Which positions are in any slice."""
        begun, ended = (np.bincount(edges, minlength=size + 1)[:size] for edges in self)
        return np.cumsum(begun - ended) > 0

    def extremes(self, values: Column, extreme: np.ufunc) -> Column:
        """The `np.minimum` or `np.maximum` of each slice."""
        result = np.empty(len(self.first), values.dtype)
        if not len(result):
            return result
        # The slices' edges cut the array into pieces. Each round answers for the slices that two
        # windows of `width` pieces cover, and then doubles the width.
        edges = distinct(np.concatenate(self))
        windows = extreme.reduceat(values[: edges[-1]], edges[:-1])
        first, stop = np.searchsorted(edges, self.first), np.searchsorted(edges, self.stop)
        waiting, width = np.arange(len(result)), 1
        while len(waiting):
            fits = stop[waiting] - first[waiting] <= 2 * width
            done, waiting = waiting[fits], waiting[~fits]
            result[done] = extreme(windows[first[done]], windows[stop[done] - width])
            windows = extreme(windows[:-width], windows[width:])
            width *= 2
        return result

    def describe(
        self, values: Column, repeats: Column, groups: Column, *, with_quantiles: bool = True
    ) -> tuple[Column, tuple[Column, ...]]:
        """The distinct groups, and for each the statistics that `_durations.describe` gives.

        Each value counts as often as `repeats` says. `groups` has a value for each slice, in
        ascending order.
        """
        found, bounds, indices = np.unique(groups, return_index=True, return_inverse=True)
        bounds = np.append(bounds, len(groups))
        cost = _WAVELET_COST_PER_VALUE * repeats.sum() + _WAVELET_COST_PER_SLICE * len(groups)
        if self.lengths.sum() <= cost:
            return found, _durations.describe(values, repeats, *self, bounds, with_quantiles)
        edges = np.append(0, np.cumsum(repeats)).astype(np.int32)
        values, slices = values.repeat(repeats), Slices(edges[self.first], edges[self.stop])
        counts = sums(indices, slices.lengths, len(found))
        # The minimum, the maximum and the two percentiles, each between two values.
        exact = (counts - 1)[:, None] * np.array([0, 1, 0.5, 0.99])
        positions = np.hstack([np.floor(exact), np.ceil(exact[:, 2:])]).astype(np.int64)
        ordered = _wavelet.nth_smallest(values, slices.first, slices.stop, bounds, positions)
        below, above = ordered[:, 2:4], ordered[:, 4:]
        median, p99 = (below + (exact[:, 2:] % 1) * (above - below)).T
        totals = sums(indices, slices.sums(values), len(found))
        return found, (counts, totals, ordered[:, 0], ordered[:, 1], median, p99)
