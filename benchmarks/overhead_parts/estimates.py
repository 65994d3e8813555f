"""Robust estimates from interleaved timings, with bootstrap intervals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .plan import BASELINE

Floats = NDArray[np.float64]
Rounds = Sequence[Mapping[str, float]]
"""For each round, each configuration's time, in the order of their turns."""

_DRAWS = 400
_REACH = 2
_random = np.random.default_rng(0)


@dataclass(frozen=True)
class Estimate:
    """A figure, followed by what it would be in each of many resamplings of the data."""

    draws: Floats

    @property
    def value(self) -> float:
        """The figure from the data as they are."""
        return float(self.draws[0])

    @property
    def interval(self) -> tuple[float, float]:
        """Where 90% of the resamplings fall."""
        low, high = np.nanquantile(self.draws, [0.05, 0.95])
        return float(low), float(high)

    def __mul__(self, factor: float) -> Estimate:
        return Estimate(self.draws * factor)

    def __truediv__(self, other: Estimate) -> Estimate:
        with np.errstate(divide="ignore", invalid="ignore"):
            return Estimate(self.draws / other.draws)

    def describe(self, digits: int) -> str:
        """The value and, in brackets, its interval."""
        return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(self.value, *self.interval, n=digits)

    def as_json(self) -> dict[str, float]:
        """The value and its interval."""
        return dict(zip(("value", "low", "high"), (self.value, *self.interval), strict=True))


def _resamplings(count: int) -> NDArray[Any]:
    return np.vstack([np.arange(count), _random.integers(count, size=(_DRAWS, count))])


def median(samples: Sequence[float] | Floats) -> Estimate:
    """The median of independent samples."""
    return Estimate(np.median(np.asarray(samples, float)[_resamplings(len(samples))], axis=1))


def paired_ratio(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """The median ratio of samples that were taken in pairs."""
    return median(np.divide(first, second))


_shared_resamplings = cache(_resamplings)


def pooled(repeats: Sequence[Estimate], *, paired: bool = False) -> Estimate:
    """The mean over sets of fresh processes, its spread including theirs.

    `paired` figures come from the same sets, so that a ratio of two cancels the machine's drift.
    """
    draws = np.array([repeat.draws for repeat in repeats])
    chosen = (_shared_resamplings if paired else _resamplings)(len(repeats))
    return Estimate(draws[chosen, np.arange(_DRAWS + 1)[:, None]].mean(axis=1))


def _median_of_neighbours(values: Floats) -> Floats:
    """For each turn, over the few before and after it in its round."""
    padded = np.pad(values, ((0, 0), (_REACH, _REACH)), constant_values=np.nan)
    windows = sliding_window_view(padded, 2 * _REACH + 1, axis=1)
    medians: Floats = np.nanmedian(np.delete(windows, _REACH, axis=2), axis=2)
    return medians


def _levels(rounds: Rounds) -> dict[str, Floats]:
    """Each configuration's median log time, once the drift that its neighbours saw is taken out."""
    names = list(rounds[0])
    who = np.array([[names.index(name) for name in turns] for turns in rounds])
    when = np.argsort(who, axis=1)
    logs = np.log([list(turns.values()) for turns in rounds])
    steady = np.take_along_axis(logs - logs.mean(axis=1, keepdims=True), when, axis=1)
    for _ in range(3):
        level = np.median(steady, axis=0)
        drift = _median_of_neighbours(logs - level[who])
        steady = np.take_along_axis(logs - drift, when, axis=1)
    draws = np.median(steady[_resamplings(len(rounds))], axis=1)
    return dict(zip(names, draws.T, strict=True))


def slowdowns(rounds: Rounds) -> dict[str, Estimate]:
    """How much longer than the baseline each configuration takes: 0.25 is a quarter longer."""
    levels = _levels(rounds)
    return {name: Estimate(np.expm1(level - levels[BASELINE])) for name, level in levels.items()}
