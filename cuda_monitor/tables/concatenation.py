"""Several batches or selections as one trace."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from cuda_monitor._errors import UsageError
from cuda_monitor.tables import allocations
from cuda_monitor.tables.container import Rows, Tables, in_time_order, join, not_in, renumber, take
from cuda_monitor.tables.health import Health
from cuda_monitor.tables.info import Device, Info, merged_reservations
from cuda_monitor.tables.strings import StringsBuilder

_ORIGIN_IDS = {
    "frames": ("id", "parent_id"),
    "origins": ("id", "frame_id"),
    "fused_sources": ("origin_id", "source_id"),
}
"""The columns that hold the id of a frame or an origin. Other tables have at most `origin_id`."""


def concat(parts: Sequence[Tables]) -> Tables:
    """One trace from several batches of the same process."""
    if not parts:
        raise UsageError("There is nothing to concatenate: pass at least one trace.")
    strings = StringsBuilder()
    ids = [strings.add_all(part.strings) for part in parts]
    context = _merged([part.context for part in parts], ids)
    if any(_ids_clash(context[table]) for table in ("frames", "origins") if table in context):
        return concat(list(_with_origins_apart(parts)))
    arrays = _merged([part.arrays for part in parts], ids)
    if "tensors" in arrays:
        recorded = [part for part in parts if len(part["tensors"])]
        releases = [allocations.releases_between(*pair) for pair in pairwise(recorded)]
        known = context.get("tensors", arrays["tensors"][:0])
        context["tensors"] = in_time_order(join("tensors", [known, *releases]))
    context = {name: not_in(rows, arrays.get(name)) for name, rows in context.items()}
    health = sum((part.health for part in parts), Health())
    return Tables(arrays, strings.build(), health, _merged_info(parts), context)


def _merged(groups: list[Mapping[str, Rows]], ids: list[NDArray[np.uint32]]) -> dict[str, Rows]:
    """Each table's rows from all the groups. `ids` gives each group's strings their new ids."""
    result = {}
    for table in dict.fromkeys(name for group in groups for name in group):
        found = [(g[table], i) for g, i in zip(groups, ids, strict=True) if table in g]
        rows = join(table, [piece for piece, _ in found])
        offset = 0
        for piece, mapping in found:
            renumber(table, rows[offset : offset + len(piece)], mapping)
            offset += len(piece)
        result[table] = in_time_order(rows)
    return result


def _ids_clash(rows: Rows) -> bool:
    """Whether rows that differ share an id, as when each part was imported from its own file."""
    rows = take(rows, np.argsort(rows["id"]))
    return bool(((rows["id"][1:] == rows["id"][:-1]) & (rows[1:] != rows[:-1])).any())


def _with_origins_apart(parts: Sequence[Tables]) -> Iterator[Tables]:
    """The parts, each with its ids of frames and origins raised above those of the earlier ones."""
    offset = 0
    for part in parts:
        # One row an id also ends the clash in a damaged file that has it within itself.
        tables = [table for table in ("frames", "origins") if table in part.context]
        context = {**part.context, **{table: not_in(part.context[table], None) for table in tables}}
        yield replace(part, arrays=_raised(part.arrays, offset), context=_raised(context, offset))
        offset += max((int(context[table]["id"].max(initial=0)) for table in tables), default=0)


def _raised(tables: Mapping[str, Rows], offset: int) -> dict[str, Rows]:
    result = dict(tables)
    for table, rows in tables.items():
        if names := set(_ORIGIN_IDS.get(table, ["origin_id"])) & set(rows.dtype.names or ()):
            result[table] = rows = rows.copy()
            for name in names:
                rows[name][rows[name] != 0] += offset
    return result


def _merged_info(parts: Sequence[Tables]) -> Info:
    infos = [part.info for part in parts]
    devices: dict[int, Device] = {}
    for device in (device for info in infos for device in info.devices):
        both = (*devices.get(device.id, device).reservations, *device.reservations)
        devices[device.id] = replace(device, reservations=merged_reservations(both))
    return replace(
        infos[-1],
        devices=tuple(devices.values()),
        start=min((info.start for info in infos if info.start is not None), default=None),
        end=max((info.end for info in infos if info.end is not None), default=None),
        # Python forgets the name of its script before the last batch is cut at exit.
        program=next((info.program for info in infos[::-1] if info.program), None),
        finished=all(info.finished for info in infos),
        thread_names={tid: name for info in infos for tid, name in info.thread_names.items()},
        worker_threads=frozenset().union(*(info.worker_threads for info in infos)),
    )
