"""`JournalReader`: turns the segments of one unsaved batch into batches, by the usual builder."""

from __future__ import annotations

import json
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor.cli.agent.journal import OpenRange, ProcessFacts, open_ranges
from cuda_monitor.cli.agent.profiler_range import ProfilerRange
from cuda_monitor.cli.agent.settings import Settings
from cuda_monitor.cli.spool import segments
from cuda_monitor.cli.spool.journal_origins import JournalOrigins
from cuda_monitor.cli.spool.journal_scopes import EarlierRanges, JournalScopes
from cuda_monitor.cupti._enums import ActivityKind
from cuda_monitor.formats.saved.manifest import Manifest
from cuda_monitor.recording.batches.builder import BatchBuilder, SelectionDecoder
from cuda_monitor.recording.compiled import packing
from cuda_monitor.recording.instruments.collectives import CollectiveInstrument
from cuda_monitor.recording.instruments.graph_replays import GraphReplayInstrument
from cuda_monitor.recording.instruments.local_memory import LocalMemoryInstrument
from cuda_monitor.recording.instruments.nvtx import NvtxInstrument
from cuda_monitor.recording.instruments.operators import OperatorInstrument
from cuda_monitor.recording.instruments.origins import OriginInstrument
from cuda_monitor.recording.instruments.tensors import TensorInstrument
from cuda_monitor.recording.instruments.whole_graphs import WholeGraphInstrument
from cuda_monitor.recording.origins import catalog, paths, torch_layout, tracking
from cuda_monitor.recording.selection import Choice, Selection, parse
from cuda_monitor.recording.session import session
from cuda_monitor.recording.session.member import Member
from cuda_monitor.tables import Health, Info, Tables
from cuda_monitor.tables.info import with_reservations

_TEXT_HEADER = struct.Struct("4xI")
"""What precedes each string in a decoder's table of them. It ends in the string's size."""


class JournalReader:
    """Reads what `_native/host/journal.pyx` writes. The first segment begins with a description."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._segments = segments.SegmentQueue(folder)
        self._bounds: ProfilerRange | None = None
        self._info = Info()
        self._texts = [b""]
        self._compilations = b""
        self._resident_threads: defaultdict[int, int] = defaultdict(int)
        self._is_taken = False
        self._open_ranges: list[OpenRange] = []
        self._absent: defaultdict[int, set[int]] = defaultdict(set)

    @property
    def _next_entry(self) -> tuple[str | None, int | None, int | None] | None:
        """Its process and its start, once this one has ended."""
        return (self._info.host, self._info.pid, self._info.end) if self._is_taken else None

    def batches(self, earlier: Iterable[JournalReader], *, is_last: bool) -> Iterator[Tables]:
        """Those of the segments that are waiting. With `is_last`, open scopes end there.

        One of the `earlier` readers may have the entry before this one, if that is unsaved too.
        """
        for _ in self._segments.until_caught_up():
            yield self._batch(is_last=False)
        if not self._info.end:
            return
        here = self._info.host, self._info.pid, self._info.start
        before = [each for each in earlier if each._next_entry == here]
        has_news = bool(before) and self._earlier_ranges.add(before[0]._open_ranges)
        # The scopes that are open at the end of an entry which was taken go on in the next.
        is_last &= not self._is_taken
        if is_last or has_news:
            yield self._batch(is_last=is_last)

    def _batch(self, *, is_last: bool) -> Tables:
        rows: defaultdict[int, bytearray] = defaultdict(bytearray)
        health = Health()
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
        self._stand_in_for_process()
        blocks = [
            (np.frombuffer(rows[table], dtype), False, self._absent[table])
            for table, dtype in enumerate(self._decoder.dtypes.values())
        ]
        draft = self._decoder.draft(blocks, self._texts, health)
        draft.now, draft.is_last, draft.is_more_coming = self._info.end or 0, is_last, not is_last
        draft.has_v2_records = self._info.records == "v2"
        batch = self._builder.build(draft, [], range(0), [])
        batch = replace(batch, info=with_reservations(self._info, draft.reservations))
        self._open_ranges = open_ranges(batch)
        batch = self._builder.with_launchers(batch, is_last=is_last)
        return self._bounds.cut(batch) if self._bounds else batch

    def _stand_in_for_process(self) -> None:
        """The instruments ask this process what they would ask the agent's. One thread converts."""
        torch_layout.type_names.update(self._facts.type_names)
        paths.adopted_framework_folders.update(self._facts.framework_folders)
        tracking.failures = self._facts.failures
        packing.adopt(self._compilations)
        catalog.forget()

    def _read(self, name: str, content: bytes) -> None:
        match name:
            case "manifest":
                self._info = Manifest.decode(content, self._folder).info
            case "tables":
                self._prepare(json.loads(content))
            case "facts":
                self._facts = msgspec.convert(json.loads(content), ProcessFacts, str_keys=True)
            case "compilations":
                self._compilations = content
            case "device":
                device = segments.device(content.decode(errors="backslashreplace"))
                if device.id >= len(self._info.devices):
                    self._info = replace(self._info, devices=(*self._info.devices, device))
            case "resident_threads":
                ordinal, self._resident_threads[ordinal] = map(int, content.split())
            case "is_in_range" if self._settings.profiler_range:
                self._bounds = ProfilerRange(is_on=json.loads(content))
            case "open_ranges":
                self._earlier_ranges.add(OpenRange(*each) for each in json.loads(content))
            case "taken":
                self._is_taken = True
            case "began":
                self._info = replace(self._info, start=int(content))
            case "time":
                self._info = replace(self._info, end=int(content))
            case "texts":
                self._texts += _decoders_texts(content)
            case "nodes":
                self._origins.keys.frombytes(content)
            case "labels":
                self._origins.labels = content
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
        facts, member = self._facts, Member(requested, self._decoder.budget, self._decoder)
        owners = session.current(), member, facts.began
        self._origins, self._scopes = JournalOrigins(*owners), JournalScopes(*owners)
        self._earlier_ranges = EarlierRanges(*owners)
        instruments = [
            self._origins,
            _JournalCollectives(*owners, members=facts.group_members),
            GraphReplayInstrument(*owners, is_of_other_process=True),
            LocalMemoryInstrument(*owners, self._resident_threads.__getitem__),
            self._earlier_ranges,
            NvtxInstrument(*owners),
            OperatorInstrument(*owners),
            *[OriginInstrument(*owners)] * ("origins" in requested.instruments),
            self._scopes,
            TensorInstrument(*owners),
            WholeGraphInstrument(*owners),
        ]
        self._builder = BatchBuilder(instruments)


@dataclass(eq=False)
class _JournalCollectives(CollectiveInstrument):
    members: dict[int, str] = field(default_factory=dict)

    def _members(self) -> dict[int, str]:
        return self.members

    def _note_replay(self, key: tuple[int, int]) -> bool:
        """The agent may have saved a captured call already, so here it is only ever context."""
        return False


def _decoders_texts(table: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(table):
        (size,) = _TEXT_HEADER.unpack_from(table, at)
        at += _TEXT_HEADER.size + size
        yield table[at - size : at]
