"""What a piece cannot tell by itself, as it depends on the rows beyond its edges."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from cuda_monitor.analysis import workers
from cuda_monitor.analysis.columns import rows_of
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.launch_order import needs_lead, usable_calls
from cuda_monitor.analysis.pieces import EVER, Answer, Needs, Piece, Pieces
from cuda_monitor.analysis.work import find_calls, timed
from cuda_monitor.tables import Rows, concat, schema

MARGIN_ROWS = 50_000
"""This many calls and launches are taken to hold a forward pass, or all that explains a gap."""
_NEEDS: Needs = {
    "api_calls": ("correlation_id", "thread_id", "name_id"),
    **dict.fromkeys(schema.GPU_TABLES, ("correlation_id", "device_id", "stream_id")),
}


def with_margins(trace: Pieces, needs: Needs) -> Iterator[Piece]:
    """Each piece in turn. Its tables also hold `MARGIN_ROWS` of its neighbours on either side."""
    held: list[Piece] = []
    pieces, place = trace.map(_itself, needs), 0
    while True:
        while _rows(held[place + 1 :]) < MARGIN_ROWS and (piece := next(pieces, None)):
            held.append(piece)
        if place == len(held):
            return
        while _rows(held[1:place]) >= MARGIN_ROWS:
            held, place = held[1:], place - 1
        tables = concat([piece.tables for piece in held]) if held[1:] else held[0].tables
        yield Piece(tables, held[place].start, held[place].end)
        place += 1


def _itself(piece: Piece) -> Piece:
    return piece


def _rows(pieces: list[Piece]) -> int:
    return sum(len(piece.tables[table]) for piece in pieces for table in _NEEDS)


def map_noting_edges(
    trace: Pieces, ask: Callable[[Piece], Answer], needs: Needs
) -> Iterator[Answer]:
    """`trace.map` for a question that reads all the work and calls, but asks for no worker's host.

    It spares `shared_context` its own pass. That context matters to such a question only in a
    piece whose first work lacks its call, so from there on the pieces are read with it.
    """
    if not trace.cuts or trace.unselected is not trace:
        yield from trace.map(ask, needs)
        return
    # A question that names its columns of the calls gets no shared context.
    alone = {**needs, "api_calls": list(schema.columns("api_calls"))}
    found, rest = [], None
    for start, edges, answer in trace.map(partial(_with_edges, ask), alone):
        if edges is None:
            rest = Intervals(np.array([start]), np.array([EVER]))
            break
        found.append(edges)
        yield answer
        del answer
    if rest is None:
        _EDGES[trace] = found
    else:
        yield from trace.map(ask, needs, rest)


def _with_edges(ask: Callable[[Piece], Answer], piece: Piece) -> tuple[int, _Edges | None, Answer]:
    """There are no edges if the answer cannot be trusted without the shared context."""
    return piece.start, None if needs_lead(piece.tables) else _Edges.of(piece), ask(piece)


def shared_context(trace: Pieces) -> dict[str, Rows]:
    """The context that gives each piece the launch times and the hosts of the whole trace."""
    needs = {**_NEEDS, **dict.fromkeys(schema.GPU_TABLES, ("correlation_id",))}
    found = _EDGES.pop(trace, None) or list(trace.map(_Edges.of, needs))
    context = {schema.LAUNCH_LEADS: _leads(found)}
    if trace.outline.info.worker_threads:
        context[workers.HOSTS_TABLE] = workers.lasting(_host_changes(trace, found))
    return {table: rows for table, rows in context.items() if len(rows)}


class _Edges(NamedTuple):
    """A time is `EVER` if the piece has no such row."""

    first_work: int
    first_call: int
    last_launch: int
    """When the last work that has a call was launched."""
    launchers: frozenset[int]
    sole_host: Rows | None

    @classmethod
    def of(cls, piece: Piece) -> _Edges:
        calls, firsts, launched = usable_calls(piece.tables), [], []
        for order, rows in enumerate(timed(piece.tables, table) for table in schema.GPU_TABLES):
            firsts += rows["start"][:1].tolist()
            found = find_calls(calls, rows)
            if len(known := np.flatnonzero(found >= 0)):
                last = known[-1]
                launched.append((rows["start"][last], order, int(calls["start"][found[last]])))
        return cls(
            min(firsts, default=EVER),
            int(calls["start"][0]) if len(calls) else EVER,
            max(launched)[2] if launched else EVER,
            *workers.launchers(piece.tables),
        )


_EDGES: WeakKeyDictionary[Pieces, list[_Edges]] = WeakKeyDictionary()


def _leads(found: list[_Edges]) -> Rows:
    """For each piece's first work, the launch before it."""
    leads, before = [], min(edges.first_call for edges in found) - 1
    if any(edges.last_launch < EVER for edges in found):
        for edges in found:
            if edges.first_work < EVER:
                leads.append((edges.first_work, before))
            if edges.last_launch < EVER:
                before = edges.last_launch
    start, launched = np.array(leads, np.int64).reshape(-1, 2).T
    return rows_of(start=start, launched=launched)


def _host_changes(trace: Pieces, found: list[_Edges]) -> Rows:
    """Only where several threads launch is the trace read again, for how they take turns."""
    sole = [edges.sole_host for edges in found if edges.sole_host is not None]
    if sole and len(frozenset().union(*(edges.launchers for edges in found))) == 1:
        return sole[0]
    return np.concatenate(
        [
            workers.changes_between(workers.host_changes(piece.tables), piece.start, piece.end)
            for piece in with_margins(trace, _NEEDS)
        ]
    )
