"""Reading the GPU work in buffers that CUPTI has not returned, without disturbing it."""

from __future__ import annotations

import sys
from array import array
from dataclasses import replace

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor.cupti._enums import ActivityKind
from cuda_monitor.cupti._records import FAMILY_OF
from cuda_monitor.cupti._values import parse_layout
from cuda_monitor.recording.batches.builder import SelectionDecoder
from cuda_monitor.recording.instruments.graph_replays import without_markers
from cuda_monitor.recording.selection import Selection
from cuda_monitor.tables import Health, Tables, concat, schema
from cuda_monitor.tables.container import join


def decode(
    like: SelectionDecoder, finished: bytes, unfinished: bytes, layout: array[int]
) -> Tables:
    """The GPU tables of a decoder's selection, from copies of records.

    Unfinished work is in the `incomplete_` tables, in the order of its launches.
    """
    if not finished and not unfinished:
        return Tables()
    # The usual columns follow no pointer but the name's. Others may have gone stale by now.
    tables = {
        table: replace(choice, columns=choice.columns.intersection(schema.usual_columns(table)))
        for table, choice in like.selection.tables.items()
        if table in schema.GPU_TABLES and choice.columns >= {"start", "end"}
    }
    decoder = SelectionDecoder(Selection(tables), Budget(sys.maxsize), noted_names=like.noted_names)
    decoder.replay(finished, layout)
    done = decoder.take().tables()
    decoder.replay(unfinished, layout)
    waiting = decoder.take().tables()
    arrays = {}
    for table in tables:
        incomplete = schema.INCOMPLETE + table
        rows = join(table, [waiting[table], waiting.arrays.get(incomplete, waiting[table][:0])])
        rows["start"] = rows["end"] = 0  # CUPTI keeps notes of its own there until the work ends.
        arrays[incomplete] = rows
    if like.selection.has_usual_gpu_work:
        memsets = schema.INCOMPLETE + "memsets"
        arrays[memsets] = without_markers(arrays[memsets], arrays.values())
    health = Health(incomplete=sum(map(len, arrays.values())))
    done = Tables({table: done[table] for table in tables}, done.strings)
    return concat([done, Tables(arrays, waiting.strings, health)])


def decode_for_good(
    decoder: SelectionDecoder, finished: bytes, unfinished: bytes, layout: array[int]
) -> None:
    """Give a decoder copies of records as a forced flush would: the unfinished have no times."""
    layouts, records, at = parse_layout(layout), bytearray(unfinished), 0
    while at < len(records):
        kind = ActivityKind(int.from_bytes(records[at : at + 4], sys.byteorder))
        columns = FAMILY_OF[kind].columns if kind in FAMILY_OF else {}
        for name in columns.keys() & {"start", "end"}:
            offset, size = layouts[kind].fields.get(columns[name].field, (0, 0))
            records[at + offset : at + offset + size] = bytes(size)
        at += layouts[kind].size
    decoder.replay(finished + records, layout)
