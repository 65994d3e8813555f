"""What a program asked of the GPU, in the order in which it asked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, TypeAlias

import numpy as np

from cuda_monitor.analysis.columns import Column, column, group, pick
from cuda_monitor.analysis.launch_order import launch_times, usable_calls
from cuda_monitor.analysis.name_patterns import (
    ELEMENTWISE,
    OPTIMIZER,
    SYNCHRONIZES,
    matching,
    rows_named,
)
from cuda_monitor.analysis.origins import Frame, Origin, origin_ids, origins_of
from cuda_monitor.analysis.work import COPY, gpu_work
from cuda_monitor.tables import Strings, Tables
from cuda_monitor.tables.memo import remembering

KERNEL, UPDATE, UPLOAD, WAIT, REPLAYED, SIMPLE = 1, 2, 4, 8, 16, 32
"""Bits that describe an entry. UPDATE is an optimizer's kernel, WAIT a sync or a download, and
SIMPLE an elementwise kernel."""


Place: TypeAlias = tuple[Frame | None, str]
"""A line and a module."""


class Symbols(NamedTuple):
    """What the entries with each symbol have in common: a name and a place."""

    names: Strings
    places: list[Place]
    name_ids: Column
    place_ids: Column
    """For each symbol, its indices into the two lists."""


@dataclass(frozen=True)
class Launches:
    """An entry for each piece of GPU work and each sync. A graph's nodes share their `time`."""

    time: Column
    """When the host launched it."""
    start: Column
    end: Column
    """When it ran on the GPU. Both are 0 for a sync."""
    symbol: Column
    """Equal for entries of the same name, line and module."""
    family: Column
    """Equal for entries of the same name, and for all matmuls, whose names vary with shapes.

    It is empty until a `LaunchLog` has seen all the names.
    """
    traits: Column

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, part: slice | Column) -> Launches:
        return Launches(*(getattr(self, field.name)[part] for field in fields(self)))

    def chunks(self, first: int = 0, stop: int = 0) -> Iterator[tuple[int, Launches]]:
        """Itself, as a `LaunchLog` would give it."""
        yield 0, self

    @classmethod
    def joined(cls, parts: Sequence[Launches]) -> Launches:
        """The entries of one part after those of the other."""
        if len(parts) == 1:
            return parts[0]
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*(np.concatenate(own or [np.empty(0, np.uint8)]) for own in columns))

    @classmethod
    def merged(cls, parts: Sequence[Launches]) -> Launches:
        """The parts' entries in time order. A sync comes after the work that it launched."""
        found = cls.joined(parts)
        if len(parts) < 2:
            return found
        keys = found.time.view(np.uint64) << 1
        keys |= found.end == 0
        if (keys[1:] >= keys[:-1]).all():
            return found
        order = np.argsort(keys, kind="stable")
        time, start, end, symbol = (
            c[order] for c in (found.time, found.start, found.end, found.symbol)
        )
        return cls(time, start, end, symbol, found.family, found.traits[order])


@remembering()
def launches(tables: Tables) -> tuple[Launches, Symbols]:
    """The trace's GPU work and syncs by the time of their calls, and what each symbol is."""
    work, strings = gpu_work(tables)
    calls = usable_calls(tables)
    (time,) = launch_times(tables, work)
    # Rows of one kind have the same name and origin.
    kinds, firsts = group(work["name_id"], origin_ids(tables, work))
    names = work["name_id"][firsts]

    name_traits = np.where(matching(strings, OPTIMIZER), UPDATE, 0).astype(np.uint8)
    name_traits[[text.startswith("memcpy htod") for text in strings]] = UPLOAD
    name_traits[[text.startswith("memcpy dtoh") for text in strings]] = WAIT
    name_traits[matching(strings, ELEMENTWISE)] |= SIMPLE
    traits = name_traits[names]
    places, known_places, is_update = _places(tables, origin_ids(tables, work)[firsts])
    is_kernel = work["activity"][firsts] != COPY
    traits |= is_kernel * np.uint8(KERNEL) | (is_update & is_kernel) * np.uint8(UPDATE)
    traits = pick(traits, kinds)
    traits |= (work["graph_id"] != 0) * np.uint8(REPLAYED)

    own = tables["api_calls"] if len(calls) else calls
    syncs = rows_named(tables.strings, own, SYNCHRONIZES)
    no_time, no_family = np.zeros(len(syncs), np.int64), np.empty(0, np.int32)
    places, names = (
        np.append(places, no_time.astype(places.dtype)),
        np.append(names, column(syncs, "name_id")),
    )
    symbol, firsts = group(names, places)
    of_kinds, of_syncs = np.split(symbol, [len(symbol) - len(syncs)])
    ran = work["start"], work["end"]
    waits = np.full(len(syncs), WAIT, np.uint8)
    called = column(syncs, "start", np.int64)
    parts = [
        Launches(time, *ran, pick(of_kinds, kinds), no_family, traits),
        Launches(called, no_time, no_time, of_syncs, no_family, waits),
    ]
    return Launches.merged(parts), Symbols(strings, known_places, names[firsts], places[firsts])


def is_in_optimizer(origin: Origin) -> bool:
    """Whether an optimizer made the call itself, and not a closure that it was given."""
    return any("torch/optim/" in frame.file for frame in origin.stack[-1:])


def _places(tables: Tables, ids: Column) -> tuple[Column, list[Place], Column]:
    """Each origin's index into a list of lines and modules, that list, and the optimizer's origins.

    The lines and modules tell a model's layers apart.
    """
    origins, (groups, firsts) = origins_of(tables), group(ids)
    numbers: dict[Place, int] = {(None, ""): 0}
    found = [origins[origin_id] for origin_id in ids[firsts].tolist()]
    places = np.array(
        [numbers.setdefault((o.place, o.module), len(numbers)) for o in found], np.int32
    )
    return places[groups], list(numbers), np.array(list(map(is_in_optimizer, found)), bool)[groups]
