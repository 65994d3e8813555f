"""All the launches of a trace, in chunks of which only a few are in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cuda_monitor.analysis.columns import Column, group, pick, split
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.name_patterns import MATMUL
from cuda_monitor.analysis.pieces import EVER
from cuda_monitor.analysis.pieces.spool import Spool
from cuda_monitor.analysis.steps.launches import KERNEL, Launches, Place, Symbols


class LaunchLog:
    """A chunk has what the host launched in the time of one piece, whenever the GPU ran it.

    Each piece is added in turn. Once the log is closed, it reads like one long `Launches`.
    """

    def __init__(self, cuts: Sequence[int]) -> None:
        self._cuts = np.array(cuts, np.int64)
        self._spool: Spool[Launches] = Spool(on_disk=bool(cuts))
        self._fragments: list[list[int]] = [[] for _ in range(len(cuts) + 1)]
        self._waiting: dict[int, list[Launches]] = {}
        self._names: dict[str, int] = {}
        self._places: dict[Place, int] = {}
        # Each symbol has the number of its name in the high half, and of its place in the low.
        self._symbols = np.empty(0, np.int64)
        self._sizes, self._kernels = np.zeros((2, len(cuts) + 1), np.int64)
        self._first_starts = np.full(len(cuts) + 1, EVER)
        self._loaded: dict[int, Launches] = {}
        self.last_end = 0

    def add(self, launches: Launches, symbols: Symbols) -> None:
        """Take a piece's entries, and what each of its symbols stands for."""
        launches = replace(launches, symbol=pick(self._number(symbols), launches.symbol))
        self.last_end = max(self.last_end, int(launches.end.max(initial=0)))
        # What a piece ran was mostly launched in its own time or in that of the piece before.
        earlier = list(self._waiting)
        edges = [0, *np.searchsorted(launches.time, self._cuts), len(launches)]
        for number in np.flatnonzero(np.diff(edges)).tolist():
            own = launches[edges[number] : edges[number + 1]]
            self._waiting.setdefault(number, []).append(own)
            self._sizes[number] += len(own)
            self._kernels[number] += np.count_nonzero(own.traits & KERNEL)
            first = own.start.min(where=own.end > 0, initial=self._first_starts[number])
            self._first_starts[number] = first
        self._put_away(earlier)

    def close(self) -> None:
        """Families are numbered by their names, so that it does not matter where the cuts are."""
        self._put_away(list(self._waiting))
        used, firsts = group(name_ids := self._symbols >> 32)
        known = list(self._names)
        names = [known[name_id] for name_id in name_ids[firsts].tolist()]
        names = ["" if MATMUL.search(name) else name for name in names]
        numbers = {name: number for number, name in enumerate(sorted(set(names)))}
        self._families = np.array([numbers[name] for name in names], np.int32)[used]
        self._offsets = np.append(0, np.cumsum(self._sizes))

    def __len__(self) -> int:
        return int(self._offsets[-1])

    @property
    def kernel_count(self) -> int:
        return int(self._kernels.sum())

    def __getitem__(self, part: slice) -> Launches:
        first, stop, _ = part.indices(len(self))
        chunks = self.chunks(first, stop)
        found = [chunk[max(first - offset, 0) : stop - offset] for offset, chunk in chunks]
        return Launches.joined(found)

    def chunks(self, first: int = 0, stop: int = EVER) -> Iterator[tuple[int, Launches]]:
        """Those that hold any entry from `first` to `stop`, each after its first entry's index."""
        is_wanted = (self._sizes > 0) & (self._offsets[1:] > first) & (self._offsets[:-1] < stop)
        for number in np.flatnonzero(is_wanted).tolist():
            yield int(self._offsets[number]), self._chunk(number)

    def before(self, times: Column, *, only_kernels: bool = False) -> Column:
        """How many entries were launched before each time."""
        counts = self._kernels if only_kernels else self._sizes
        numbers = np.searchsorted(self._cuts, times, "right")
        found: Column = (np.cumsum(counts) - counts)[numbers]
        for own in split(numbers):
            chunk = self._chunk(int(numbers[own[0]]))
            known = chunk.time[chunk.traits & KERNEL > 0] if only_kernels else chunk.time
            found[own] += np.searchsorted(known, times[own])
        return found

    def times(self, entries: Column) -> Column:
        """When each of these entries was launched. They are in order, and any at -1 gets 0."""
        found = np.zeros(len(entries), np.int64)
        for offset, chunk in self.chunks(entries.min(initial=EVER), entries.max(initial=0) + 1):
            own = slice(*np.searchsorted(entries, [offset, offset + len(chunk)]))
            found[own] = chunk.time[entries[own] - offset]
        return found

    def finished(self, counts: Column) -> Column:
        """For each count, when the first so many entries had all run, or 0."""
        found, reach = np.zeros(len(counts), np.int64), 0
        for offset, chunk in self.chunks():
            ends = np.maximum(np.maximum.accumulate(chunk.end), reach)
            own = np.flatnonzero((counts > offset) & (counts <= offset + len(chunk)))
            found[own], reach = ends[counts[own] - offset - 1], ends[-1]
        return found

    def busy_within(self, start: Column, end: Column) -> Column:
        """For how long any work ran between each start and end."""
        found, unsettled = np.zeros(len(start), np.int64), Intervals(start[:0], end[:0])
        later_starts = np.minimum.accumulate(np.append(self._first_starts, EVER)[:0:-1])[::-1]
        for number in np.flatnonzero(self._sizes).tolist():
            chunk, limit = self._chunk(number), later_starts[number]
            busy = Intervals.union(chunk.start, chunk.end, chunk.end > 0)
            if len(unsettled.start):
                edges = np.append(unsettled.start, busy.start), np.append(unsettled.end, busy.end)
                busy = Intervals.union(*edges)
            count = np.searchsorted(busy.end, limit)
            unsettled = Intervals(busy.start[count:], busy.end[count:])
            if count:
                own = np.flatnonzero((end > busy.start[0]) & (start < busy.end[count - 1]))
                settled = Intervals(busy.start[:count], busy.end[:count])
                found[own] += settled.within(start[own], end[own])
        return found

    def _number(self, symbols: Symbols) -> Column:
        """The number that each of a piece's symbols has in the whole log."""
        names = [self._names.setdefault(name, len(self._names)) for name in symbols.names]
        places = [self._places.setdefault(place, len(self._places)) for place in symbols.places]
        own = np.array(names)[symbols.name_ids] << 32 | np.array(places)[symbols.place_ids]
        keys, known = np.append(self._symbols, own), len(self._symbols)
        numbers, firsts = group(keys)
        self._symbols = keys[firsts]
        return numbers[known:]

    def _put_away(self, numbers: list[int]) -> None:
        for number in numbers:
            chunk = Launches.merged(self._waiting.pop(number))
            self._fragments[number].append(self._spool.append(chunk))

    def _chunk(self, number: int) -> Launches:
        if number not in self._loaded:
            chunk = Launches.merged([self._spool[index] for index in self._fragments[number]])
            self._loaded = dict(list(self._loaded.items())[-1:])
            self._loaded[number] = replace(chunk, family=pick(self._families, chunk.symbol))
        return self._loaded[number]
