"""How often each duration occurs in each group, from which quantiles can be merged."""

from __future__ import annotations

import numpy as np

from cuda_monitor.analysis import _groups
from cuda_monitor.analysis.columns import Column, constant

MOST_ENTRIES = 1 << 20
"""Durations are rounded only as far as it takes to keep this many pairs of group and duration."""

# A key has the group in its high bits, and below them the exponent and the leading fraction bits of
# one more than the duration as a float. So keys sort by group and duration, durations up to 8 s are
# exact, and clearing low bits rounds every duration by the same relative amount.
_FRACTION_BITS, _CODE_BITS, _LEAST_FRACTION_BITS = 32, 38, 7
_CODE_MASK = (1 << _CODE_BITS) - 1
_FLOAT_ONE, _FLOAT_SHIFT = 1023 << 52, 52 - _FRACTION_BITS


class DurationTally:
    """What it tells depends on the durations that were added, and not on their order or batches."""

    def __init__(self) -> None:
        self._keys: Column = np.empty(0, np.int64)
        self._counts: Column = np.empty(0, np.int64)
        self._cleared = 0
        self._waiting: list[tuple[Column, Column]] = []
        self._waiting_count = 0

    def add(self, groups: Column, durations: Column, counts: Column | None = None) -> None:
        """Count each duration for its group: once, or as often as `counts` says."""
        keys = (np.maximum(durations, 0) + 1.0).view(np.int64)
        keys -= _FLOAT_ONE
        keys >>= _FLOAT_SHIFT
        keys |= groups.astype(np.int64) << _CODE_BITS
        keys, counts = _sorted(keys, constant(1, len(keys)) if counts is None else counts)
        firsts = _firsts(keys)
        self._wait(keys[firsts], np.add.reduceat(counts, firsts))

    def add_tally(self, other: DurationTally, groups: Column) -> None:
        """Count what another has counted. Its group `i` is `groups[i]` here."""
        self._cleared = max(self._cleared, other._cleared)
        for keys, counts in [(other._keys, other._counts), *other._waiting]:
            renumbered = groups[keys >> _CODE_BITS].astype(np.int64) << _CODE_BITS
            keys = renumbered | keys & (_CODE_MASK & -1 << self._cleared)
            # In a long trace most keys are known already, and those need no sorting.
            found = _groups.find(self._keys.view(np.uint64), keys.view(np.uint64))
            new = np.flatnonzero(found < 0)
            if len(new) < len(keys):
                np.add.at(self._counts, found, counts)
                self._counts[-1] -= counts[new].sum()  # The new keys were counted at -1.
            self._wait(keys[new], counts[new])

    def sizes(self, group_count: int) -> Column:
        """How many durations each group has."""
        self._settle()
        owners = self._keys >> _CODE_BITS
        return np.bincount(owners, self._counts, group_count).astype(np.int64)

    def nth_smallest(self, places: Column) -> Column:
        """For each group, its duration at this place in sorted order. No group may be empty."""
        sizes = self.sizes(len(places))
        at = np.searchsorted(np.cumsum(self._counts), np.cumsum(sizes) - sizes + places, "right")
        codes = self._keys[at] & _CODE_MASK
        ends = (codes, codes + (1 << self._cleared))
        low, high = (((code << _FLOAT_SHIFT) + _FLOAT_ONE).view(np.float64) for code in ends)
        middle: Column = (np.ceil(low) + np.ceil(high) - 1) // 2 - 1
        return middle

    def quantile(self, fraction: float, group_count: int) -> Column:
        """For each group, as `numpy.quantile` defines it."""
        places = (self.sizes(group_count) - 1) * fraction
        below, above = (self.nth_smallest(f(places).astype(np.int64)) for f in (np.floor, np.ceil))
        found: Column = below + places % 1 * (above - below)
        return found

    def _wait(self, keys: Column, counts: Column) -> None:
        self._waiting.append((keys, counts))
        self._waiting_count += len(keys)
        if self._waiting_count > max(len(self._keys), MOST_ENTRIES) // 2:
            self._settle()

    def _settle(self) -> None:
        if not self._waiting:
            return
        parts, self._waiting = [(self._keys, self._counts), *self._waiting], []
        self._waiting_count = 0
        keys, counts = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(keys, kind="stable")
        keys, counts = keys[order], counts[order]
        while True:
            keys &= -1 << self._cleared
            firsts = _firsts(keys)
            keys, counts = keys[firsts], np.add.reduceat(counts, firsts)
            if len(keys) <= MOST_ENTRIES or _FRACTION_BITS - self._cleared == _LEAST_FRACTION_BITS:
                break
            self._cleared += 1
        self._keys, self._counts = keys, counts


def _sorted(keys: Column, counts: Column) -> tuple[Column, Column]:
    """Both by key. Sorting one column is much quicker, so the counts go into it if they fit."""
    spare_bits = 63 - int(keys.max(initial=0)).bit_length()
    if int(counts.max(initial=0)) >> spare_bits:
        order = np.argsort(keys)
        return keys[order], counts[order]
    both = keys << spare_bits | counts
    both.sort()
    return both >> spare_bits, both & (1 << spare_bits) - 1


def _firsts(ordered: Column) -> Column:
    return np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)])
