"""Compares the ranks of a job, and tells a slow rank from those that wait for it.

Only the ranks' profiles are needed, in any order, so results from different workers merge by
concatenation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from cuda_monitor.analysis.columns import Column, largest_first, rows_of, texts
from cuda_monitor.analysis.rank_profile import GAP_EDGES, JOINED_LATE, KernelLaunches, Profile
from cuda_monitor.tables import Rows

_NOTICEABLE = 0.05
"""The share of the job's time that a straggler must cost."""
_MORE_WORK = 0.1
_CLOCK_ERROR_NS = 5_000_000
"""How far the clocks of two hosts are assumed to disagree."""
_FEWEST_WAITS = 3


class Straggler(NamedTuple):
    """A rank that holds the others up by about `delay_ns` in all."""

    profile: Profile
    cause: str
    """`"gpu"` if it has more GPU work, `"host"` if it is late to launch it."""
    delay_ns: int
    kernel: str
    """The kernel that shows the cause best, or `""`."""


@dataclass(frozen=True)
class Comparison:
    """A row for each rank, the stragglers with the worst first, and the whole job's kernels."""

    ranks: Rows
    stragglers: Sequence[Straggler]
    kernels: Rows
    compared: int
    """How many ranks ran at the same time, and so could be compared."""
    window_ns: int
    evidence: str
    """What shows waiting: NCCL or NVSHMEM `"collectives"`, the times of `"launches"`, or nothing
    but the amount of GPU `"work"`, in which case a slow host goes unseen."""


class _Delays(NamedTuple):
    """How long the others wait for each rank and, for some ranks, the kernel that shows it."""

    ns: Column
    kernels: dict[int, str]


def compare(profiles: Iterable[Profile]) -> Comparison:
    """Find the stragglers among the ranks that ran at the same time."""
    everyone = sorted(profiles, key=lambda p: (p.rank is None, p.rank or 0, p.name))
    peers, start, end = _contemporaries(everyone)
    evidence, stragglers = _judge(peers, start, end) if peers else ("work", [])
    verdicts = dict.fromkeys(peers, "waiting" if stragglers else "in step")
    verdicts |= {straggler.profile: "straggler" for straggler in stragglers}
    return Comparison(
        ranks=_rank_rows(everyone, verdicts),
        stragglers=stragglers,
        kernels=_kernel_rows(everyone),
        compared=len(peers),
        window_ns=end - start,
        evidence=evidence,
    )


def _contemporaries(everyone: list[Profile]) -> tuple[list[Profile], int, int]:
    """The ranks that worked at the same time, and when that began and ended.

    If fewer than two did, there is nothing to compare, and the list is empty.
    """
    working = [p for p in everyone if len(p.knots)]
    working = [p for p in working if p.rank is not None] or working
    if len(working) < 2:
        return [], 0, 0
    middle = len(working) // 2
    start = sorted(int(p.knots[0]) for p in working)[middle]
    end = sorted((int(p.knots[-1]) for p in working), reverse=True)[middle]
    slack = (end - start) // 4
    peers = [p for p in working if p.knots[0] <= start + slack and p.knots[-1] >= end - slack]
    if start >= end or len(peers) < 2:
        return [], 0, 0
    return peers, max(int(p.knots[0]) for p in peers), min(int(p.knots[-1]) for p in peers)


def _judge(peers: list[Profile], start: int, end: int) -> tuple[str, list[Straggler]]:
    """The kind of evidence that these ranks offer, and the stragglers that it shows."""
    compute, communication, _ = np.array([p.spent_between(start, end) for p in peers]).T
    noticeable = max(_NOTICEABLE * min(end - start, median(p.steady_ns for p in peers)), 1)
    if communication.max() >= noticeable:
        # A collective's kernel runs until the last rank joins it, so that rank's is the shortest.
        delays = _Delays(-communication - _brisk(-communication), {})
        return "collectives", _stragglers(peers, compute, delays, noticeable, certain=True)
    matches = _matching_launches(peers)
    found = _stragglers(peers, compute, _lateness(peers, matches), noticeable, certain=False)
    return "launches" if matches else "work", found


def _stragglers(
    peers: list[Profile], compute: Column, waited_for: _Delays, noticeable: float, *, certain: bool
) -> list[Straggler]:
    """The ranks that delay the rest. Unless the delays are `certain`, extra GPU work is one."""
    # The window's edges can cut a step from one rank and not from another. So work counts as
    # extra only as far as the rank's whole trace has more work too.
    totals = np.array([p.spent[0, -1] for p in peers])
    extra = np.minimum(compute - _brisk(compute), totals - _brisk(totals))
    extra[extra < _MORE_WORK * _brisk(compute)] = 0
    delay = waited_for.ns if certain else np.maximum(waited_for.ns, extra)
    found = []
    for index in np.flatnonzero(delay >= max(noticeable, delay.max() / 2)).tolist():
        peer, lost = peers[index], int(delay[index])
        if extra[index] >= lost / 2:
            found.append(Straggler(peer, "gpu", lost, _most_excessive_kernel(peer, peers)))
        else:
            found.append(Straggler(peer, "host", lost, waited_for.kernels.get(index, "")))
    return sorted(found, key=lambda straggler: -straggler.delay_ns)


def _brisk(values: Column) -> Any:
    """The value of a rank that is not slow, even if most ranks are: the lower quartile."""
    return np.sort(values, axis=0)[(len(values) - 1) // 4]


def _matching_launches(peers: list[Profile]) -> list[tuple[str, list[int]]]:
    """Each kernel that most ranks launched equally often from their start, and those ranks."""
    matches = defaultdict(list)
    for index, peer in enumerate(peers):
        if JOINED_LATE not in peer.health.notes and not peer.health.dropped:
            for name, track in peer.tracks.items():
                matches[name, track.launches].append(index)
    fewest = max(2, len(peers) // 2)
    return [(name, members) for (name, _), members in matches.items() if len(members) >= fewest]


def _lateness(peers: list[Profile], matches: list[tuple[str, list[int]]]) -> _Delays:
    """How long the others idle because each rank launches late.

    A collective that runs on the host leaves the same idle time on every GPU. But all ranks leave
    it together, so the n-th launch of a kernel comes later on the slow rank, step after step.
    """
    delays = _Delays(np.zeros(len(peers)), {})
    least = GAP_EDGES[0] if len({p.host for p in peers}) == 1 else _CLOCK_ERROR_NS
    for name, members in matches:
        starts = np.array([peers[index].tracks[name].starts for index in members])
        seldom, usual = np.quantile(starts - _brisk(starts), [0.2, 0.5], axis=1)
        # Only an idle gap as long as the lag can be a wait for it. Unrelated processes have none.
        promptest = int(np.abs(usual).argmin())
        prompt = peers[members[promptest]]
        shortest_wait = 0.8 * usual
        edge = np.searchsorted(GAP_EDGES, shortest_wait, side="right") - 1
        waits = prompt.gaps[np.maximum(edge, 0)]
        steadily = (usual >= least) & (seldom >= -0.1 * usual) & (waits >= _FEWEST_WAITS)
        # A burst of launches, as at start-up, is one wait however many launches it has.
        pauses = np.diff(np.sort(starts[promptest]))
        steadily &= 1 + (pauses >= shortest_wait[:, None]).sum(axis=1) >= _FEWEST_WAITS
        losses = np.where(steadily, usual * waits, 0).tolist()
        for index, lost in zip(members, losses, strict=True):
            if lost > delays.ns[index]:
                delays.ns[index], delays.kernels[index] = lost, name
    return delays


def _most_excessive_kernel(slow: Profile, peers: list[Profile]) -> str:
    def excess(name: str) -> float:
        totals = np.array([p.tracks[name].total_ns if name in p.tracks else 0 for p in peers])
        return float(slow.tracks[name].total_ns - _brisk(totals))

    return max(slow.tracks, key=excess, default="")


def _rank_rows(everyone: list[Profile], verdicts: Mapping[Profile, str]) -> Rows:
    spent = np.array([p.spent[:, -1] if len(p.knots) else (0, 0, 0) for p in everyone], np.int64)
    compute, communication, busy = spent.reshape(-1, 3).T
    span = np.array([np.ptp(p.knots) if len(p.knots) else 0 for p in everyone], np.int64)
    return rows_of(
        rank=np.array([p.rank for p in everyone], object),
        trace=texts(p.name for p in everyone),
        span_ns=span,
        compute_ns=compute,
        communication_ns=communication,
        idle_ns=span - busy,
        verdict=texts(verdicts.get(p, "not compared") for p in everyone),
    )


def _kernel_rows(everyone: list[Profile]) -> Rows:
    """The kernels that each rank tracks, summed over the ranks that track them."""
    found: dict[str, list[KernelLaunches]] = {}
    for member in everyone:
        for name, track in member.tracks.items():
            found.setdefault(name, []).append(track)
    totals = [[track.total_ns for track in tracks] for tracks in found.values()]
    rows = rows_of(
        name=texts(found),
        processes=np.array([len(times) for times in totals], np.int64),
        count=np.array([sum(t.launches for t in tracks) for tracks in found.values()], np.int64),
        total_ns=np.array([sum(times) for times in totals], np.int64),
        least_ns=np.array([min(times) for times in totals], np.int64),
        most_ns=np.array([max(times) for times in totals], np.int64),
    )
    return largest_first(rows, rows["total_ns"])
