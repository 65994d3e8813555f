"""GPU work, counted by the calls of operators that launched it.

The tallies of a trace's pieces add up to that of the whole, also where a cut splits a call.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from cuda_monitor.analysis.columns import (
    Column,
    column,
    extents,
    group,
    pick,
    refine,
    sums,
    texts,
    where,
)
from cuda_monitor.analysis.name_patterns import named
from cuda_monitor.analysis.operators import enclosing_operator_rows
from cuda_monitor.analysis.origin_names import OriginGroups
from cuda_monitor.analysis.origins import Origin
from cuda_monitor.analysis.roofline import cost
from cuda_monitor.analysis.roofline.families import family_of
from cuda_monitor.analysis.work import COMMUNICATION, gpu_work
from cuda_monitor.tables import Rows, Strings, Tables
from cuda_monitor.tables.container import take
from cuda_monitor.tables.memo import remembering

_AUXILIARY = re.compile(
    r"^memset$|splitKreduce|split_k_kernel|epilogue::|reduce_1Block|ReduceSplitK|scal_kernel"
    r"|nchwToNhwc|nhwcToNchw|AddPadding|[cC]onvertTensor|tensorTransform|scalePackedTensor"
    r"|init_device_workspace|Compute\w*OffsetsKernel|dot_do_o|convert_dq|splitkv_combine"
)
"""Work that prepares or finishes an operator's main kernels. Alone, it is not a call."""
_THROUGH_HOST = re.compile(r"^memcpy (?!dtod)")

_Key = TypeVar("_Key")


class WorkSource(NamedTuple):
    """Where calls come from, and where their work runs."""

    recorded_origin: Origin
    is_unheard: bool
    """Whether that origin is of a graph's replay, and tells nothing of its nodes."""
    is_replayed: bool
    device_id: int

    @property
    def origin(self) -> Origin:
        return Origin() if self.is_unheard else self.recorded_origin


class Amount(NamedTuple):
    """How often something ran, and how long in all."""

    runs: int = 0
    total_ns: int = 0

    def plus(self, other: Amount) -> Amount:
        return Amount(self.runs + other.runs, self.total_ns + other.total_ns)


@dataclass(frozen=True)
class CallTally:
    """Main kernels are known by their names, in sorted order. Auxiliary work has no name here."""

    whole: Mapping[tuple[WorkSource, tuple[str, ...]], Amount] = field(default_factory=dict)
    """Calls that have all their work in one piece, by their main kernels."""
    at_edges: Mapping[tuple[WorkSource, tuple[int, ...], str], Amount] = field(default_factory=dict)
    """The kernels of calls that may have more in another piece, by the call's thread and times."""
    without_call: Mapping[tuple[WorkSource, str], Amount] = field(default_factory=dict)
    """Kernels whose call on the host is not known, as a replayed node's is not."""

    def __add__(self, other: CallTally) -> CallTally:
        return CallTally(
            _added(self.whole, other.whole),
            _added(self.at_edges, other.at_edges),
            _added(self.without_call, other.without_call),
        )

    def calls(self) -> dict[tuple[WorkSource, tuple[str, ...]], Amount]:
        """All the calls by their main kernels, once every piece has been added."""
        found = defaultdict(Amount, self.whole)
        by_call: dict[tuple[WorkSource, tuple[int, ...]], dict[str, Amount]] = defaultdict(dict)
        for (site, call, name), amount in self.at_edges.items():
            by_call[site, call][name] = amount
        for (site, _), kernels in by_call.items():
            names = sorted(name for name in kernels if name for _ in range(kernels[name].runs))
            one = Amount(1, sum(amount.total_ns for amount in kernels.values()))
            found[site, tuple(names)] = found[site, tuple(names)].plus(one)

        by_site: dict[WorkSource, dict[str, Amount]] = defaultdict(dict)
        for (site, name), amount in self.without_call.items():
            by_site[site][name] = amount
        for site, kernels in by_site.items():
            for main, amount in _inferred_calls(site, kernels).items():
                found[site, main] = found[site, main].plus(amount)
        return found


def _added(one: Mapping[_Key, Amount], other: Mapping[_Key, Amount]) -> dict[_Key, Amount]:
    found = dict(one)
    for key, amount in other.items():
        found[key] = amount.plus(found.get(key, Amount()))
    return found


def _inferred_calls(
    site: WorkSource, kernels: Mapping[str, Amount]
) -> dict[tuple[str, ...], Amount]:
    """The calls that these kernels must have come from. The first get any time that is left over.

    Each main kernel of a matmul or an elementwise operator is a call. Other operators launch
    several, so there the n-th launches of all the names are the n-th call.
    """
    main = {name: kernels[name] for name in sorted(kernels) if name}
    found: dict[tuple[str, ...], Amount] = {}
    if family_of(site.origin) in (cost.MATMUL, cost.ELEMENTWISE):
        found = {(name,): amount for name, amount in main.items()}
    else:
        done = 0
        for runs in sorted({amount.runs for amount in main.values()}):
            own = {name: amount for name, amount in main.items() if amount.runs >= runs}
            time = sum(amount.total_ns * (runs - done) // amount.runs for amount in own.values())
            found[tuple(own)], done = Amount(runs - done, time), runs
    left = sum(each.total_ns for each in kernels.values())
    left -= sum(each.total_ns for each in found.values())
    return _added(found, {next(iter(found), ()): Amount(0, left)})


@remembering()
def tally_calls(
    tables: Tables, is_wanted: Callable[[str, str], object] = lambda family, name: True
) -> CallTally:
    """All GPU work but communication and copies that leave the device.

    Work is left out unless `is_wanted` takes its origin's family with its own name.
    """
    rows, strings = gpu_work(tables)
    if not len(rows):
        return CallTally()
    found = OriginGroups.of(tables, rows)
    kept = np.flatnonzero(_is_wanted(rows, strings, found, is_wanted))
    if not len(kept):
        return CallTally()
    operators, around = enclosing_operator_rows(tables, rows)
    rows, origins = take(rows, kept), found.groups.take(kept)
    is_replayed = rows["graph_node_id"] != 0
    places, firsts = refine(origins.copy(), is_replayed.view(np.uint8), rows["device_id"])
    keys = (values[firsts].tolist() for values in (origins, is_replayed, rows["device_id"]))
    sites = [
        WorkSource(found.origins[own], found.is_unheard[own], replayed, device)
        for own, replayed, device in zip(*keys, strict=True)
    ]

    calls = _own_calls(tables.strings, operators, around.take(kept), places, sites)
    names = np.where(named(strings, rows["name_id"], _AUXILIARY), 0, rows["name_id"])
    work = _CalledWork(places, calls, names, rows["end"] - rows["start"])
    has_call = calls >= 0
    is_at_edge = has_call.copy()
    is_at_edge[has_call] = _is_at_edge(where(rows, has_call), operators, calls[has_call])

    at_edges: dict[tuple[WorkSource, tuple[int, ...], str], Amount] = defaultdict(Amount)
    without_call: dict[tuple[WorkSource, str], Amount] = defaultdict(Amount)
    for place, call, name, amount in work.only(is_at_edge | ~has_call).amounts():
        site, text = sites[place], strings[name]
        if call < 0:
            without_call[site, text] = without_call[site, text].plus(amount)
        else:
            key = site, operators[["thread_id", "start", "end"]][call].tolist(), text
            at_edges[key] = at_edges[key].plus(amount)
    whole = work.only(has_call & ~is_at_edge).whole_calls(sites, strings)
    return CallTally(whole, at_edges, without_call)


def _is_wanted(
    rows: Rows, strings: Strings, found: OriginGroups, is_wanted: Callable[[str, str], object]
) -> Column:
    """Which rows `tally_calls` counts."""
    pairs, firsts = refine(found.groups.copy(), rows["name_id"])
    owners, examples = found.groups[firsts], take(rows, firsts)
    origins = zip(found.origins, found.is_unheard, strict=True)
    families = texts(
        cost.OTHER if is_unheard else family_of(origin) for origin, is_unheard in origins
    )
    wanted = list(map(bool, map(is_wanted, families[owners], strings.take(examples["name_id"]))))
    is_kept = np.array(wanted) & (examples["activity"] != COMMUNICATION)
    is_kept &= ~named(strings, examples["name_id"], _THROUGH_HOST)
    return pick(is_kept.view(np.uint8), pairs).view(bool)


def _own_calls(
    strings: Strings, operators: Rows, around: Column, places: Column, sites: Sequence[WorkSource]
) -> Column:
    """For each row of work, the operator `around` it if that is the call that made it, or -1."""
    names = pick(column(operators, "name_id"), around)
    pairs, firsts = refine(places.copy(), names)
    is_own = [
        name and not sites[place].is_replayed and sites[place].origin.operator == strings[name]
        for place, name in zip(places[firsts].tolist(), names[firsts].tolist(), strict=True)
    ]
    return np.where(np.array(is_own, bool)[pairs], around, -1)


def _is_at_edge(rows: Rows, operators: Rows, calls: Column) -> Column:
    """Which work is of a call that may have more before or after all these rows.

    A stream runs work in the order of its launches. So a call has no more if, on each of its
    streams, there is work of an operator that ended before it and of one that began after it.
    """
    if not len(rows):
        return np.zeros(0, bool)
    start, end = operators["start"][calls], operators["end"][calls]
    streams, firsts = group(rows["device_id"], rows["stream_id"])
    first_end, last_start = extents(streams, end, start, len(firsts))
    return np.isin(calls, calls[(start <= first_end[streams]) | (end >= last_start[streams])])


class _CalledWork(NamedTuple):
    """For each row of work its site's index, its call's, its name's id or 0, and its time."""

    places: Column
    calls: Column
    names: Column
    times: Column

    def only(self, is_kept: Column) -> _CalledWork:
        return _CalledWork(*(values[is_kept] for values in self))

    def amounts(self) -> list[tuple[int, int, int, Amount]]:
        """How much work there is of each site, call and name."""
        keys = self.places, self.calls, self.names
        groups, firsts = group(*keys)
        runs, times = np.bincount(groups), sums(groups, self.times, len(firsts))
        amounts = map(Amount, runs.tolist(), times.tolist())
        return list(zip(*(values[firsts].tolist() for values in keys), amounts, strict=True))

    def whole_calls(
        self, sites: Sequence[WorkSource], strings: Strings
    ) -> dict[tuple[WorkSource, tuple[str, ...]], Amount]:
        calls, firsts = refine(self.places.copy(), self.calls)
        is_main = self.names != 0
        # The sum of a random number for each name tells one set of kernels from another.
        marks = np.random.default_rng(0).integers(1, 2**40, len(strings))
        signatures = sums(calls, marks[self.names] * is_main, len(firsts))
        kinds, examples = group(self.places[firsts], signatures)
        runs, times = np.bincount(kinds), sums(kinds[calls], self.times, len(examples))
        kernels: list[list[str]] = [[] for _ in examples]
        for row in np.flatnonzero(is_main & (examples[kinds[calls]] == calls)).tolist():
            kernels[kinds[calls[row]]].append(strings[self.names[row]])
        found: dict[tuple[WorkSource, tuple[str, ...]], Amount] = defaultdict(Amount)
        amounts = map(Amount, runs.tolist(), times.tolist())
        for row, names, amount in zip(firsts[examples], kernels, amounts, strict=True):
            key = sites[self.places[row]], tuple(sorted(names))
            found[key] = found[key].plus(amount)
        return found
