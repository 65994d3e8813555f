"""How far the hosts' clocks differ, judged by collectives, which end together on all ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.collective_calls import CollectiveChannel
from cuda_monitor.analysis.columns import Column, where
from cuda_monitor.analysis.communication import SEND_RECV
from cuda_monitor.analysis.rank_profile import Profile
from cuda_monitor.analysis.ranks.matching import match
from cuda_monitor.analysis.ranks.offsets import (
    FEWEST_PAIRS,
    SYNCHRONISED_NS,
    OffsetFit,
    best_fit,
    fit_offset,
    steadiest,
)
from cuda_monitor.tables import Rows

_READ = 2048
"""How many of a rank's collectives are looked at."""
_CHANNELS_TRIED = _RANKS_TRIED = 16
_MOST_STAGES = 4
"""How many kinds of stage a pipeline is taken to have, such as the first, the last and the rest."""


class Clock(NamedTuple):
    """The clock of one host, or of one process whose host is not known."""

    name: str
    offset_ns: int = 0
    """How far it is ahead of the first."""
    error_ns: int | None = None
    """How uncertain that is. It is None if no collective ties this clock to the first."""

    @property
    def is_in_doubt(self) -> bool:
        """Whether the collectives fit another offset as well, as one that is a whole step away."""
        return (self.error_ns or 0) > SYNCHRONISED_NS


def clock_name(profile: Profile) -> str:
    """Processes that have the same name here read the same clock."""
    return profile.host or profile.label


def estimate_clocks(profiles: Sequence[Profile]) -> dict[str, Clock]:
    """Each clock by its name, against that of the first profile that has collectives."""
    members: dict[str, list[Profile]] = {}
    for profile in sorted(profiles, key=lambda profile: not len(profile.collectives)):
        members.setdefault(clock_name(profile), []).append(profile)
    names = list(members)
    chosen = [_by_channel(own) for own in members.values()]
    runs = _runs(list(members.values()))
    clocks: dict[int, Clock] = {}
    aligned: dict[CollectiveChannel, list[int]] = {}
    # The steadiest sends show how many hosts lie between one stage of a pipeline and the next.
    stride, stride_jump = 0, math.inf

    def links(host: int) -> Iterator[tuple[OffsetFit, tuple[CollectiveChannel, int]]]:
        shared = [channel for channel in chosen[host] if channel in aligned]
        for channel in shared[:_CHANNELS_TRIED]:
            known = aligned[channel]
            for other in sorted({known[0], known[-1], host - stride}.intersection(known)):
                own, others = chosen[host][channel], chosen[other][channel]
                if fit := _fit(own, others, channel, is_same_run=runs[host] == runs[other]):
                    yield fit, (channel, other)

    # A host that shares no group with the earlier ones gets a second chance after the later ones.
    for is_last_chance, host in product((False, True), range(len(names))):
        if host in clocks:
            continue
        # Hosts that only do the same work at about the same time fit too, but less steadily.
        tried = dict(links(host))
        good = steadiest(tried)
        implied = {fit: _moved(clocks[tried[fit][1]], fit, names[host]) for fit in tried}
        sure = [fit for fit in good if not implied[fit].is_in_doubt]
        # Two hosts' sends need not be to each other, so a collective is the better witness.
        of_collectives = [fit for fit in sure or good if tried[fit][0].operation != SEND_RECV]
        if fit := max(of_collectives or sure or good, key=_merit, default=None):
            # One of many fits can be steady by luck, so it counts for less than many that agree.
            rivals = [implied[each] for each in sure]
            rivals += _better_supported(implied[fit], list(implied.values()))
            clocks[host] = _allowing_for(implied[fit], rivals)
            channel, other = tried[fit]
            if channel.operation == SEND_RECV and fit.jump_ns < stride_jump:
                stride, stride_jump = host - other, fit.jump_ns
        elif not clocks or is_last_chance:
            clocks[host] = Clock(names[host], 0, None if clocks else 0)
        else:
            continue
        for channel in chosen[host]:
            aligned.setdefault(channel, []).append(host)
    return {name: clocks[host] for host, name in enumerate(names)}


def _runs(hosts: Sequence[Sequence[Profile]]) -> Sequence[object]:
    """For each host, a value that is equal for those that recorded the same steps.

    Those launch equally many kernels. Two of many hosts can do so by chance, so it counts only if
    the hosts fall into a few such sets, as the stages of a pipeline do.
    """
    counts = [frozenset(int(each.kernels.launches.sum()) for each in own) for own in hosts]
    return counts if len(set(counts)) <= min(len(hosts) / 2, _MOST_STAGES) else range(len(hosts))


def _moved(other: Clock, fit: OffsetFit, name: str) -> Clock:
    """The clock that has this fit to another."""
    error = None if other.error_ns is None else other.error_ns + fit.error_ns
    return Clock(name, other.offset_ns + fit.offset_ns, error)


def _better_supported(clock: Clock, estimates: Sequence[Clock]) -> list[Clock]:
    """The estimates that over twice as many of them agree with as with this one."""

    def support(one: Clock) -> int:
        return sum(abs(own.offset_ns - one.offset_ns) <= SYNCHRONISED_NS for own in estimates)

    return [own for own in estimates if support(own) > 2 * support(clock)]


def _allowing_for(clock: Clock, others: Sequence[Clock]) -> Clock:
    """The clock, with an error that reaches to each other estimate of it that is far away."""
    if clock.error_ns is None:
        return clock
    apart = [abs(own.offset_ns - clock.offset_ns) for own in others if own.error_ns is not None]
    return clock._replace(
        error_ns=max([clock.error_ns, *(n for n in apart if n > SYNCHRONISED_NS)])
    )


def _merit(fit: OffsetFit) -> tuple[int, int]:
    """Fits to different hosts often pair every step. The steadier is then the real peer's."""
    return fit.pairs, -fit.jump_ns


def _by_channel(profiles: Sequence[Profile]) -> dict[CollectiveChannel, list[Profile]]:
    """Some of a host's ranks in each channel."""
    found: dict[CollectiveChannel, list[Profile]] = {}
    for profile in profiles:
        for channel in profile.channels:
            found.setdefault(channel, []).append(profile)
    return {channel: own[:_RANKS_TRIED] for channel, own in found.items()}


def _fit(
    own: Sequence[Profile],
    others: Sequence[Profile],
    channel: CollectiveChannel,
    *,
    is_same_run: bool,
) -> OffsetFit | None:
    """The recordings may have begun together, or else the clocks may nearly agree."""
    beginnings = [0]
    if max(len(own[0].collectives), len(others[0].collectives)) > _READ:
        beginnings.append(max(own[0].span[0], others[0].span[0]))
    # Any of the other host's ranks can be the one that sends to this host's first.
    peers = others if channel.operation == SEND_RECV else others[:1]
    fits = []
    for beginning in beginnings:
        fit = None
        # A channel without a group's name can mix a group within the host with one across hosts.
        # Only the second tells of the clocks, and its kernels are far slower.
        if not channel.group and channel.operation != SEND_RECV:
            slow = [_slow_ends(ranks, channel, beginning) for ranks in (own, others)]
            if min(map(len, slow)) >= 2 * FEWEST_PAIRS:
                fit = fit_offset(slow[0], slow[1:], is_same_run=is_same_run)
        ends = [_kernels(profile, channel, beginning)["end"] for profile in (own[0], *peers)]
        fits.append(fit or fit_offset(ends[0], ends[1:], is_same_run=is_same_run))
    return best_fit(fits)


def _kernels(profile: Profile, channel: CollectiveChannel, beginning: int) -> Rows:
    first = profile.collectives_before(beginning)
    rows = profile.collectives[first : first + _READ]
    return where(rows, rows["channel"] == profile.channels.index(channel))


def _slow_ends(ranks: Sequence[Profile], channel: CollectiveChannel, beginning: int) -> Column:
    """The ends of the first rank's kernels that take several times as long as most.

    A kernel that is quick on another rank of the host only waited for that rank.
    """
    kernels = [_kernels(profile, channel, beginning) for profile in ranks]
    rank = np.repeat(np.arange(len(ranks)), list(map(len, kernels)))
    start, end = (np.concatenate([rows[edge] for rows in kernels]) for edge in ("start", "end"))
    meetings, times = match(rank, np.zeros_like(rank), start, end), end - start
    times[meetings.members] = meetings.least(times[meetings.members])
    end, times = end[rank == 0], times[rank == 0]
    ends: Column = end[times > 4 * np.median(times if len(times) else 0)]
    return ends
