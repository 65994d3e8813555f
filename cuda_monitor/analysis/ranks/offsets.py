"""The offset between two clocks, from the times at which the same collectives ended on each.

Take the difference between each end on one clock and each on the other. The pairs that are one
collective all give the same difference, which is the offset. Pairs that are a whole number of steps
or micro-batches apart form clusters too. Those are told from the true one by how much the
difference jumps from one pair to the next: it jumps with the length of a step there, whereas clocks
drift apart smoothly.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.columns import Column

FEWEST_PAIRS, _ENOUGH_PAIRS = 3, 10
_FAIR_SHARE = 0.4
"""A fit with fewer pairs than this share of another's is no rival to it."""
_ANCHORS = 32
_CANDIDATES = 6
_WIDTHS = 2000 * 3 ** np.arange(9)
"""The widths of the clusters that are looked for: from 2 µs to 13 ms."""
SYNCHRONISED_NS = 2_000_000
"""Most clocks agree this well, so such an offset is always tried."""


class OffsetFit(NamedTuple):
    """How far one clock is ahead of another."""

    offset_ns: int
    error_ns: int
    pairs: int
    jump_ns: int
    """How much the difference changes from one pair to the next."""


def fit_offset(
    own: Column, references: Sequence[Column], *, is_same_run: bool = False
) -> OffsetFit | None:
    """The best fit of these sorted times to any of the references, which are all of one clock.

    `is_same_run` says that the recordings are known to hold the same steps.
    """
    references = [ends for ends in references if len(ends) >= FEWEST_PAIRS]
    if len(own) < FEWEST_PAIRS or not references:
        return None
    outermost = references[:: max(len(references) - 1, 1)]
    clusters = [cluster for ends in outermost for cluster in _clusters(own, ends)]
    fits = [fit for ends in references for each in clusters if (fit := _paired(own, ends, *each))]
    if (best := best_fit(fits)) is None:
        return None
    is_synchronised = abs(best.offset_ns) <= SYNCHRONISED_NS
    if is_same_run and is_synchronised:
        return best
    # Where steps are very regular, a fit that is whole steps off is as steady as the true one, and
    # has the most pairs if it lays one recording over the other. So the best must be clearly the
    # steadiest. Less is asked if it is what the same steps, or clocks that agree, would give.
    rivals = [fit for fit in fits if fit.pairs >= _FAIR_SHARE * best.pairs]
    is_whole = best.pairs >= len(own) and any(len(ends) == len(own) for ends in references)
    if is_same_run and is_whole:
        rivals = [fit for fit in rivals if _beats(fit, best, 2)]
    elif is_synchronised:
        rivals = [fit for fit in rivals if fit.jump_ns < best.jump_ns]
    else:
        rivals = [fit for fit in rivals if not _beats(best, fit, 2)]
    apart = [abs(fit.offset_ns - best.offset_ns) for fit in rivals]
    return best._replace(error_ns=max([best.error_ns, *apart]))


def best_fit(fits: Iterable[OffsetFit | None]) -> OffsetFit | None:
    """The fit with the most pairs, unless one with a fair number is clearly steadier."""
    found = [fit for fit in fits if fit]
    most = max((fit.pairs for fit in found), default=0)
    found = steadiest([fit for fit in found if fit.pairs >= _FAIR_SHARE * most])
    return max(found, key=lambda fit: (fit.pairs, -abs(fit.offset_ns)), default=None)


def steadiest(fits: Collection[OffsetFit]) -> list[OffsetFit]:
    """The fits that no other beats clearly. A few pairs can be steady by luck, and beat none."""
    enough = min(_FAIR_SHARE * max((fit.pairs for fit in fits), default=0), _ENOUGH_PAIRS)
    fits = [fit for fit in fits if fit.pairs >= enough]
    return [fit for fit in fits if not any(_beats(other, fit, 3) for other in fits)]


def _beats(one: OffsetFit, other: OffsetFit, deviations: float) -> bool:
    """Whether one fit is steadier than the other by so many deviations of chance."""
    by_chance = 1.7 * math.sqrt(1 / one.pairs + 1 / other.pairs)
    factor = max(deviations, math.exp(deviations * by_chance))
    return bool(other.jump_ns > factor * one.jump_ns + _WIDTHS[0])


def _clusters(own: Column, reference: Column) -> Iterator[tuple[int, int]]:
    """The middles and the width of the differences that are least likely to be common by chance."""
    anchors = own[np.linspace(0, len(own) - 1, min(len(own), _ANCHORS)).astype(np.intp)]
    differences = np.sort((anchors[:, None] - reference).ravel())
    spacing = _spacing(reference)
    # The more differences there are, the more surprising a cluster has to be.
    best, width, counts = np.log(len(differences)) + 2, 0, differences[:0]
    for tried in _WIDTHS[spacing / 3 > _WIDTHS].tolist():
        within = np.searchsorted(differences, differences + tried) - np.arange(len(differences))
        score = _surprise(within.max(), len(anchors) * tried / spacing)
        if within.max() >= FEWEST_PAIRS and score > best:
            best, width, counts = score, tried, within
    if not width:
        return
    firsts = np.flatnonzero(counts >= max(counts.max() / 3, FEWEST_PAIRS))
    middles = differences[firsts + counts[firsts] // 2]
    middles = middles[np.lexsort((np.abs(middles), -counts[firsts]))]
    for _ in range(_CANDIDATES):
        if len(middles):
            yield int(middles[0]), width
            middles = middles[np.abs(middles - middles[0]) > width]
    if len(near := middles[np.abs(middles) <= SYNCHRONISED_NS]):
        yield int(near[0]), width


def _paired(own: Column, reference: Column, offset: int, width: int) -> OffsetFit | None:
    """Pair all the times that are about this far apart, and judge how steady that distance is."""
    shifted = own - offset
    after = np.searchsorted(reference, shifted).clip(1, len(reference) - 1)
    early, late = shifted - reference[after - 1], shifted - reference[after]
    rest = np.where(early < -late, early, late)
    rest = rest[np.abs(rest) <= width]
    if len(rest) < FEWEST_PAIRS:
        return None
    # A send and the receive right after it can both be near one time, so a pair may be skipped.
    jumps = np.minimum(np.abs(rest[2:] - rest[1:-1]), np.abs(rest[2:] - rest[:-2]))
    jump, middle = _middle(jumps), _middle(rest)
    error = max(2 * _middle(np.abs(rest - middle)), _WIDTHS[0])
    return OffsetFit(offset + middle, int(error), len(rest), jump)


def _middle(values: Column) -> int:
    return int(np.partition(values, len(values) // 2)[len(values) // 2])


def _spacing(ends: Column) -> float:
    """Collectives come in bursts, so chance is judged by their usual spacing and not the mean."""
    return max(_middle(np.diff(ends)), 1)


def _surprise(count: float, by_chance: float) -> float:
    """The log-likelihood ratio of a Poisson count against the one that chance gives, if higher."""
    count = max(count, by_chance)
    return count * math.log(count / by_chance) - count + by_chance
