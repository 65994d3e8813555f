"""What was noted at the capture of each graph node that a batch replays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from cuda_monitor._native.origins import captures
from cuda_monitor.analysis.columns import distinct_values, has
from cuda_monitor.recording.batches import spill
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.tables import Rows, schema

_LONGEST_QUEUE_NS = 3600 * 10**9
"""How long before its first node ran a replay may have been launched."""
LABEL = np.dtype(
    [("graph_node_id", "<u8"), ("since", "<i8"), ("origin_id", "<u4"), ("collective", "<u4")]
)


def labels(draft: Draft) -> Rows:
    """A row for each label that those nodes have had. It is worked out once for a batch."""
    if draft.node_labels is None:
        work = work_of(draft)
        earliest = min((int(rows["start"][0]) for rows in work if has(rows, "start")), default=0)
        nodes = sorted({*values(work, "graph_node_id")}) if captures.has_labels() else []
        found = captures.labels_of(nodes, max(earliest - _LONGEST_QUEUE_NS, 1))
        draft.node_labels = np.array(found, LABEL)
    return draft.node_labels


def work_of(draft: Draft) -> list[Rows]:
    """Those of its tables that can hold graph nodes and have rows."""
    names = [*schema.NODE_TABLES, *(schema.INCOMPLETE + name for name in schema.NODE_TABLES)]
    return [draft.arrays[name] for name in names if len(draft.arrays.get(name, ()))]


def values(tables: Iterable[Rows], column: str) -> Iterator[int]:
    """A column's values other than 0, most of them once, in the tables that have it."""
    for chunk in (chunk for rows in tables if has(rows, column) for chunk in spill.chunks(rows)):
        yield from filter(None, distinct_values(chunk[column]))
