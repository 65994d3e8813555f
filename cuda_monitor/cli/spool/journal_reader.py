"""`JournalReader`: turns the segments of one unsaved batch into batches, by the usual builder."""

from __future__ import annotations

import json
import struct
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor.cli.agent.profiler_range import ProfilerRange
from cuda_monitor.cli.agent.settings import Settings
from cuda_monitor.cli.spool.journal_origins import JournalOrigins
from cuda_monitor.cli.spool.segments import SegmentQueue
from cuda_monitor.cupti._enums import ActivityKind
from cuda_monitor.formats.saved.manifest import Manifest
from cuda_monitor.recording.batches import carryover
from cuda_monitor.recording.batches.builder import BatchBuilder, SelectionDecoder
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.recording.instruments import Instrument
from cuda_monitor.recording.instruments.graph_replays import GraphReplayInstrument
from cuda_monitor.recording.instruments.nvtx import NvtxInstrument
from cuda_monitor.recording.instruments.operators import OperatorInstrument
from cuda_monitor.recording.instruments.origins import OriginInstrument
from cuda_monitor.recording.instruments.whole_graphs import WholeGraphInstrument
from cuda_monitor.recording.origins import torch_layout
from cuda_monitor.recording.selection import Choice, Selection, parse
from cuda_monitor.recording.session import session
from cuda_monitor.recording.session.member import Member
from cuda_monitor.tables import Health, Info, Rows, Strings, Tables, schema

FROM_JOURNAL = (
    "the last records lack tensors, collectives' sizes and compiled code's sources, as Python"
    " did not get to save them"
)
_TEXT_HEADER = struct.Struct("4xI")
"""What precedes each string in a decoder's table of them. It ends in the string's size."""


class JournalReader:
    """Reads what `_native/host/journal.pyx` writes. The first segment begins with a description."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._segments = SegmentQueue(folder)
        self._bounds: ProfilerRange | None = None
        self._info = Info()
        self._texts = [b""]
        self._absent: defaultdict[int, set[int]] = defaultdict(set)

    def batches(self, *, is_last: bool) -> Iterator[Tables]:
        """Those of the segments that are waiting. With `is_last`, open scopes end there."""
        for _ in self._segments.until_caught_up():
            yield self._batch(is_last=False)
        if is_last and self._info.end:
            yield self._batch(is_last=True)

    def _batch(self, *, is_last: bool) -> Tables:
        rows: defaultdict[int, bytearray] = defaultdict(bytearray)
        health = Health(missing_details=(FROM_JOURNAL,))
        for name, content in self._segments.take_chunks():
            match name.split(":"):
                case ["rows", table]:
                    rows[int(table)] += content
                case ["absent", table]:
                    self._absent[int(table)].add(int(content))
                case ["dropped"]:
                    health += Health(dropped=int(content))
                case ["unknown"]:
                    health += Health(unknown=int(content))
                case _:
                    self._read(name, content)
        blocks = [
            (np.frombuffer(rows[table], dtype), False, self._absent[table])
            for table, dtype in enumerate(self._decoder.dtypes.values())
        ]
        draft = self._decoder.draft(blocks, self._texts, health)
        draft.now, draft.is_last, draft.is_more_coming = self._info.end or 0, is_last, not is_last
        draft.has_v2_records = self._info.records == "v2"
        batch = replace(self._builder.build(draft, [], range(0), []), info=self._info)
        batch = self._builder.with_launchers(batch, is_last=is_last)
        return self._bounds.cut(batch) if self._bounds else batch

    def _read(self, name: str, content: bytes) -> None:
        match name:
            case "manifest":
                self._info = Manifest.decode(content, self._folder).info
            case "tables":
                self._prepare(json.loads(content))
            case "type_names":
                torch_layout.type_names.update({int(n): t for n, t in json.loads(content).items()})
            case "is_in_range" if self._settings.profiler_range:
                self._bounds = ProfilerRange(is_on=json.loads(content))
            case "began":
                self._info = replace(self._info, start=int(content))
            case "time":
                self._info = replace(self._info, end=int(content))
            case "texts":
                self._texts += _decoders_texts(content)
            case "nodes":
                self._origins.keys.frombytes(content)
            case "node_text":
                self._origins.texts.append(content)
            case "scope_text":
                self._scopes.texts.append(content.decode("utf-8", "surrogatepass"))
            case "ranges" | "task_runs" | "open_scope":
                self._scopes.rows[name] += content

    def _prepare(self, tables: dict[str, tuple[list[int], list[str]]]) -> None:
        """Make a decoder with the agent's tables, though only to turn their rows into arrays."""
        requested = parse(self._settings.kinds)
        choices = {
            table: Choice(frozenset(map(ActivityKind, kinds)), frozenset(columns))
            for table, (kinds, columns) in tables.items()
        }
        selection = Selection(choices, requested.instruments)
        self._decoder = SelectionDecoder(selection, Budget(sys.maxsize))
        owners = session.current(), Member(requested, self._decoder.budget, self._decoder), 0
        self._origins, self._scopes = JournalOrigins(*owners), _JournalScopes(*owners)
        instruments = [
            self._origins,
            GraphReplayInstrument(*owners, is_of_other_process=True),
            NvtxInstrument(*owners),
            OperatorInstrument(*owners),
            *[OriginInstrument(*owners)] * ("origins" in requested.instruments),
            self._scopes,
            WholeGraphInstrument(*owners),
        ]
        self._builder = BatchBuilder(instruments, 0, sys.maxsize)


@dataclass(eq=False)
class _JournalScopes(Instrument):
    """The program's `cm.scope`s. Each has a row from when it opened, and one once it has closed."""

    texts: list[str] = field(default_factory=lambda: [""])
    rows: defaultdict[str, bytearray] = field(default_factory=lambda: defaultdict(bytearray))

    def take(self, draft: Draft) -> None:
        closed, runs = self._take("ranges", "ranges"), self._take("task_runs", "task_runs")
        still_open = self._take("open_scope", "ranges")
        still_open = still_open[~np.isin(still_open["id"], closed["id"])]
        self.rows["open_scope"] += still_open.tobytes()
        still_open["end"] = np.maximum(still_open["start"], draft.now)
        texts = Strings(self.texts)
        for table, rows in ("ranges", closed), ("task_runs", runs), ("ranges", still_open):
            carryover.adopt(table, rows, texts, draft.strings)
            if rows is still_open and not draft.is_last:
                draft.still_open.setdefault(table, []).append(rows)
            elif len(rows):
                draft.add(table, rows)

    def _take(self, name: str, table: str) -> Rows:
        return np.frombuffer(self.rows.pop(name, bytearray()), schema.dtype(table))


def _decoders_texts(table: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(table):
        (size,) = _TEXT_HEADER.unpack_from(table, at)
        at += _TEXT_HEADER.size + size
        yield table[at - size : at]
