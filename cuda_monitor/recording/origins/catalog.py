"""Makes the origin tables of a batch from the nodes that its calls name."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterable

import numpy as np

from cuda_monitor._native.origins import tree
from cuda_monitor.recording.origins.paths import CallSite, PathReader, StackLevel, levels
from cuda_monitor.tables import StringsBuilder, Tables, schema

_MOST_REMEMBERED_NODES = 100_000

_lock = threading.Lock()
_reader = PathReader()


def origin_tables(nodes: Iterable[int]) -> Tables:
    """Tables whose context has these origins, their sources, and the frames of both."""
    global _reader
    sites: dict[int, CallSite] = {}
    fused = []
    for node in nodes:
        with _lock:
            if len(_reader) > _MOST_REMEMBERED_NODES:
                _reader = PathReader()
            sites[node], sources = _reader.site_and_sources(node)
        for position, source in enumerate(sources):
            if source_id := tree.add_node(node, tree.NodeKind.VARIANT, b"source", position):
                sites[source_id] = source
                fused.append({"origin_id": node, "source_id": source_id})
    frames: dict[int, StackLevel] = {}
    for site in sites.values():
        for level in levels(site.level):
            if level.id in frames:
                break
            frames[level.id] = level
    strings = StringsBuilder()
    rows = {
        "frames": [_frame_row(level, strings) for level in frames.values() if level.id],
        "origins": [_origin_row(node, site, strings) for node, site in sites.items()],
        "fused_sources": fused,
    }
    context = {}
    for table, found in rows.items():
        dtype = schema.dtype(table)
        context[table] = np.array([tuple(map(row.get, dtype.names or ())) for row in found], dtype)
    return Tables(strings=strings.build(), context=context)


def forget() -> None:
    """Read every path anew from now on, as they have come to mean something else."""
    global _reader
    with _lock:
        _reader = PathReader()


def _frame_row(level: StackLevel, strings: StringsBuilder) -> dict[str, int]:
    return {
        "id": level.id,
        "parent_id": level.caller.id if level.caller else 0,
        "file_id": strings.add(level.file),
        "function_id": strings.add(level.function),
        "line": level.line,
        "is_user": level.is_user,
    }


def _origin_row(node: int, site: CallSite, strings: StringsBuilder) -> dict[str, int]:
    return {
        "id": node,
        "frame_id": site.level.id if site.level else 0,
        "model_id": strings.add(site.model),
        "module_id": strings.add(site.module),
        "scopes_id": strings.add(json.dumps(site.scopes)) if site.scopes else 0,
        "operator_id": strings.add(site.operator),
        "inputs_id": strings.add(site.inputs),
        "is_backward": site.is_backward,
    }


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
