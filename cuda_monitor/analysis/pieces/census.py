"""How much a trace holds, and from when to when."""

from __future__ import annotations

from collections import Counter
from functools import reduce
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cuda_monitor.analysis.columns import column, distinct_values
from cuda_monitor.analysis.pieces import Needs, Piece, Pieces, as_pieces
from cuda_monitor.analysis.work import timed
from cuda_monitor.tables import Tables, schema

_HOST = ("api_calls", "ranges")
NEEDS: Needs = dict.fromkeys((*schema.GPU_TABLES, *_HOST), ("start", "end", "device_id"))


class Census(NamedTuple):
    """An extent is when the first row began and the last ended, or two zeros if there is none."""

    launches: Counter[str]
    """The rows of each table of GPU work."""
    devices: frozenset[int]
    work_extent: tuple[int, int]
    extent: tuple[int, int]
    """With the host's calls and scopes."""

    @classmethod
    def of(cls, piece: Piece) -> Census:
        tables = piece.tables
        ids = [column(timed(tables, kind), "device_id") for kind in schema.GPU_TABLES]
        work = _extent(tables, schema.GPU_TABLES)
        return cls(
            Counter({kind: len(tables[kind]) for kind in schema.GPU_TABLES}),
            frozenset(each for own in ids for each in distinct_values(own)),
            work,
            _around(work, _extent(tables, _HOST)),
        )

    def merged(self, other: Census) -> Census:
        return Census(
            self.launches + other.launches,
            self.devices | other.devices,
            _around(self.work_extent, other.work_extent),
            _around(self.extent, other.extent),
        )


_TAKEN: WeakKeyDictionary[Pieces, Census] = WeakKeyDictionary()


def census(trace: Tables | Pieces) -> Census:
    """It is taken once for each `Pieces`."""
    trace = as_pieces(trace)
    if trace not in _TAKEN:
        _TAKEN[trace] = reduce(Census.merged, trace.map(Census.of, NEEDS))
    return _TAKEN[trace]


def keep_census(trace: Pieces, taken: Census) -> None:
    """Spare `census` its pass, as another pass took it on the way."""
    _TAKEN[trace] = taken


def _extent(tables: Tables, kinds: tuple[str, ...]) -> tuple[int, int]:
    found = [rows for kind in kinds if len(rows := timed(tables, kind))]
    return (
        min((int(rows["start"][0]) for rows in found), default=0),
        max((int(rows["end"].max()) for rows in found), default=0),
    )


def _around(one: tuple[int, int], other: tuple[int, int]) -> tuple[int, int]:
    return min(one[0] or other[0], other[0] or one[0]), max(one[1], other[1])
