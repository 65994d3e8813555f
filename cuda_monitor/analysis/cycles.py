"""For joining traces, in memory or on disk: which ids can clash, and what lies between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuda_monitor.analysis.columns import rows_of
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.tables import Info, Rows, schema

_GPU_SIDE = (*schema.GPU_TABLES, "synchronization")
ID_SPACES: dict[str, dict[str, tuple[str, ...] | None]] = {
    "correlation": {"correlation_id": None},
    "thread": {"thread_id": None},
    "stream": {"stream_id": _GPU_SIDE},
    "graph": {"graph_id": None},
    "node": {"graph_node_id": None},
    "range": {"id": ("ranges",), "range_id": None},
    "origin": {"id": ("origins",), "origin_id": None, "source_id": None},
    "frame": {"id": ("frames",), "parent_id": None, "frame_id": None},
}
"""The ids that count within one process: their columns, and the tables if not all that have one."""
DEFINITIONS = {
    "correlation": ("api_calls", "correlation_id"),
    "range": ("ranges", "id"),
    "origin": ("origins", "id"),
    "frame": ("frames", "id"),
}
"""The ids that a cycle may count anew, with the table and the column that define them."""


def id_columns(space: str, table: str, dtype: np.dtype[Any]) -> list[str]:
    """Those of a table's columns that hold ids of one of `ID_SPACES`."""
    kind = table.removeprefix(schema.INCOMPLETE)
    return [
        name
        for name, tables in ID_SPACES[space].items()
        if name in (dtype.names or ()) and (tables is None or kind in tables)
    ]


def gaps(cycles: Sequence[Info]) -> Rows:
    """The rows of `schema.UNRECORDED`."""
    spans = [(cycle.start, cycle.end) for cycle in cycles if cycle.start and cycle.end]
    recorded = Intervals.union(*np.array(spans, np.int64).reshape(-1, 2).T)
    return rows_of(start=recorded.end[:-1], end=recorded.start[1:])
