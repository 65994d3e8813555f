"""The instrument that folds the nodes of each replay into one `graph_trace` row.

It is the remedy for `Quirk.GRAPH_MODE_STICKS`, where CUPTI must not be asked for such rows.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cuda_monitor.recording.batches import spill
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.recording.instruments import Instrument
from cuda_monitor.tables import Rows, schema
from cuda_monitor.tables.container import join, take, with_columns

_TABLE = "graph_trace"


@dataclass(eq=False)
class WholeGraphInstrument(Instrument):
    """It does nothing unless the selection has that table with no CUPTI kind to fill it."""

    _unfinished: Rows | None = None
    """Replays whose last nodes may be in a later batch."""

    def take(self, draft: Draft) -> None:
        choice = self.member.decoder.selection.tables.get(_TABLE)
        if choice is None or choice.kinds:
            return
        requested = self.member.requested.tables
        parts = [np.empty(0, schema.dtype(_TABLE))]
        if self._unfinished is not None:
            parts.append(self._unfinished)
        for table in schema.GPU_TABLES:
            rows = draft.arrays.pop(table)
            others = [rows[:0]]
            for chunk in spill.chunks(rows):
                is_node = chunk["graph_id"] != 0
                parts.append(_fold(_as_replays(take(chunk, np.flatnonzero(is_node)))))
                others.append(take(chunk, np.flatnonzero(~is_node)))
            if table != _TABLE and table in requested:
                draft.arrays[table] = with_columns(
                    table, join(table, others), requested[table].columns
                )
        replays = _fold(join(_TABLE, parts))
        is_unfinished = np.zeros(len(replays), np.bool_)
        if draft.is_more_coming:
            # The end of a buffer can cut only the last replay that was launched on a stream.
            _, from_end = np.unique(replays["stream_id"][::-1], return_index=True)
            is_unfinished[len(replays) - 1 - from_end] = True
        self._unfinished = replays[is_unfinished]
        draft.add(_TABLE, with_columns(_TABLE, replays[~is_unfinished], requested[_TABLE].columns))


def _as_replays(nodes: Rows) -> Rows:
    """Each node as if it were a whole replay."""
    replays = np.zeros(len(nodes), schema.dtype(_TABLE))
    for name in replays.dtype.names or ():
        if (source := name.removeprefix("end_")) in (nodes.dtype.names or ()):
            replays[name] = nodes[source]
    return replays


def _fold(parts: Rows) -> Rows:
    """One row for each correlation id, in their order, that spans all the parts with that id."""
    if not len(parts):
        return parts
    ids = parts["correlation_id"]
    by_start, by_end = (np.lexsort((parts[time], ids)) for time in ("start", "end"))
    firsts = np.flatnonzero(np.append(True, ids[by_start][1:] != ids[by_start][:-1]))
    replays = take(parts, by_start[firsts])
    lasts = by_end[np.append(firsts[1:], len(parts)) - 1]
    for name in ("end", "end_device_id", "end_context_id"):
        replays[name] = parts[name][lasts]
    return replays
