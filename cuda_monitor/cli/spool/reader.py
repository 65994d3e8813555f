"""`SpoolReader`: turns one process's spool into batches, by the usual decoder and builder."""

from __future__ import annotations

import os
import sys
from array import array
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._native.decode.decoder import BUFFER_SLACK
from cuda_monitor.cli.spool import segments
from cuda_monitor.cli.spool.stacks import NativeStacks
from cuda_monitor.recording import process
from cuda_monitor.recording.batches.builder import BatchBuilder, SelectionDecoder
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.recording.instruments import Instrument
from cuda_monitor.recording.instruments.nvtx import NvtxInstrument
from cuda_monitor.recording.selection import Selection
from cuda_monitor.recording.session import session
from cuda_monitor.recording.session.classic import classic_layout
from cuda_monitor.recording.session.member import Member
from cuda_monitor.tables import Health, Info, Tables

_WORKER = "pt_autograd"
"""Such a thread of PyTorch works for another. Any other is taken to be the program's own."""
_CUT_OFF = "the process was still running when `cuda-monitor run` ended"
_NO_LINES = "calls have no lines, as no agent recorded this process: add --native-stacks"
_NO_LAUNCH = "kernels in the body of a conditional graph node have no scope or line in this CUPTI"


class SpoolReader:
    """Reads a spool once, from its segment `first` on."""

    def __init__(
        self, folder: Path, selection: Selection, *, has_stacks: bool, first: int = 0
    ) -> None:
        self.has_ended = False
        """Whether the process had saved everything by its latest segment."""
        self.refusal = ""
        """Why it was never traced, if something kept it from that."""
        self._segments = segments.SegmentQueue(folder, first)
        self._decoder = SelectionDecoder(selection, Budget(sys.maxsize))
        self._decoder.take_calls_from(call_log=True)
        owners = session.current(), Member(selection, self._decoder.budget, self._decoder), 0
        self._stacks = NativeStacks(*owners) if has_stacks else None
        instruments: list[Instrument | None] = [NvtxInstrument(*owners), self._stacks]
        self._builder = BatchBuilder(list(filter(None, instruments)))
        self._layout = self._call_layout = array("I")
        self._strings: dict[int, bytes] = {}
        self._variables: dict[str, str] = {}
        self._info = Info(records="classic", host=os.uname().nodename)
        self._health = Health()
        self._began = self._time = 0
        self._was_handed_over = False

    def has_more(self) -> bool:
        """Whether a segment is waiting."""
        return self._segments.has_more()

    def next_batch(self) -> Tables:
        """A batch of the segments that are waiting, or of the first of very many."""
        for name, content in self._segments.take_chunks():
            self._read(name, content)
        return self._build(self._decoder.take())

    def last_batches(self, *, is_cut_off: bool) -> Iterator[Tables]:
        """All that is left. If `is_cut_off`, the process is still running, and may write more."""
        for _ in self._segments.until_caught_up():
            yield self.next_batch()
        draft = self._decoder.take()
        draft.is_last = not self._was_handed_over  # Otherwise open ranges go on in the agent's.
        if is_cut_off and not self.has_ended:
            draft.note(_CUT_OFF)
        yield self._build(draft)

    def _read(self, name: str, content: bytes) -> None:
        match name:
            case "record_sizes":
                self._layout = classic_layout(array("I", content).__getitem__)
            case "call_layout":
                self._call_layout = array("I", content)
            case "strings":
                self._strings = segments.interned(content)
            case "records":
                self._decoder.replay(content, self._layout, self._strings)
            case "calls":
                self._decoder.native.replay(
                    content + bytes(BUFFER_SLACK), self._call_layout, {}, True
                )
            case "stacks" if self._stacks:
                self._stacks.add(content)
            case "module" if self._stacks:
                self._stacks.add_module(os.fsdecode(content))
            case _:
                self._read_fact(name, content.decode(errors="backslashreplace"))

    def _read_fact(self, name: str, text: str) -> None:
        match name:
            case "dropped":
                self._health += Health(dropped=int(text))
            case "unknown":
                self._health += Health(unknown=int(text))
            case "note":
                self._health += Health(notes=(text,))
                self.refusal = self.refusal or ("" if self._time else text)
            case "began":
                self._began = int(text)
            case "time" | "ending":
                self._time, self.has_ended = int(text), name == "ending"
            case "handed_over":
                self._was_handed_over = True
            case "pid":
                self._info = replace(self._info, pid=int(text))
            case "cupti_version":
                self._info = replace(self._info, cupti_version=int(text))
            case "cupti_path":
                self._info = replace(self._info, cupti_path=text)
            case "command":
                words = text.split("\0")
                script = next((word for word in words if word.endswith(".py")), words[0])
                self._info = replace(self._info, program=os.path.basename(script))
            case "variable":
                variable, _, self._variables[variable] = text.partition("=")
            case "device":
                device = segments.device(text)
                self._info = replace(self._info, devices=(*self._info.devices, device))

    def _build(self, draft: Draft) -> Tables:
        draft.now = self._time
        draft.health, self._health = draft.health + self._health, Health()
        if len(draft.arrays.get("api_calls", ())) and not self._stacks:
            draft.note_missing_detail(_NO_LINES)
        if not draft.arrays["kernels"]["correlation_id"].all():
            draft.note_missing_detail(_NO_LAUNCH)
        batch = self._builder.build(draft, [], range(0), [])
        pid = self._info.pid or 0
        threads = process.thread_ids(batch)
        names = {thread: name for thread in threads if (name := process.worker_name(thread, pid))}
        info = replace(
            self._info,
            start=self._began or None,
            end=self._time,
            rank=process.first_number(self._variables, process.RANK_VARIABLES),
            world_size=process.first_number(self._variables, process.SIZE_VARIABLES),
            thread_names=names,
            worker_threads=frozenset(t for t, name in names.items() if name.startswith(_WORKER)),
        )
        return self._builder.with_launchers(replace(batch, info=info), is_last=draft.is_last)
