"""`Journal`: keeps the rows that an agent is late in saving, in case its process is killed.

`_native/host/journal.pyx` does that without the GIL. Here it is told what the rows are.
"""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cuda_monitor._native.host import journal
from cuda_monitor.cli.agent import _termination
from cuda_monitor.cli.agent.saver import SIGNS_OF_USE, trace_name
from cuda_monitor.cli.agent.settings import Settings
from cuda_monitor.formats.files import TEMPORARY
from cuda_monitor.formats.saved.manifest import Manifest
from cuda_monitor.formats.saved.streaming import Renames
from cuda_monitor.recording.compiled import packing
from cuda_monitor.recording.compiled.listening import by_wrapper
from cuda_monitor.recording.instruments.collectives import group_members
from cuda_monitor.recording.origins import paths, torch_layout, tracking
from cuda_monitor.recording.recording import Recording
from cuda_monitor.tables import Health, Info, Tables, schema


class ProcessFacts(NamedTuple):
    """What the rows cannot be read without, and only their own process knows."""

    began: int
    """When its recording did."""
    type_names: dict[int, str]
    group_members: dict[int, str]
    failures: dict[str, str | None]
    framework_folders: list[str]


class OpenRange(NamedTuple):
    """An NVTX range that was open at the end of a batch. Its end is in a later one."""

    id: int
    start: int
    thread_id: int
    source: int
    name: str
    domain: str


def open_ranges(batch: Tables) -> list[OpenRange]:
    """Those of a batch."""
    if (rows := batch.context.get("ranges")) is None:
        return []
    is_nvtx = np.isin(rows["source"], (schema.SOURCE_NVTX, schema.SOURCE_NVTX_START_END))
    rows = rows[is_nvtx & (rows["end"] == batch.info.end)]
    columns = rows[["id", "start", "thread_id", "source", "name_id", "domain_id"]].tolist()
    return [OpenRange(*row[:4], *(batch.strings[text] for text in row[4:])) for row in columns]


def folder_of(settings: Settings) -> Path:
    """Where a job's journals go. It is in the job folder, which other hosts may share."""
    assert settings.folder is not None
    return Path(settings.folder, f"{TEMPORARY}{settings.run_id}")


class Journal:
    """It is kept from its creation until `end`."""

    def __init__(self, settings: Settings, recording: Recording) -> None:
        self._folder = folder_of(settings)
        decoder = recording.member.decoder
        tables = {
            table: [sorted(choice.kinds), sorted(choice.columns)]
            for table, choice in decoder.selection.tables.items()
        }
        self._tables = json.dumps(tables).encode()
        info = recording.info()
        assert info.start is not None
        self._began = info.start
        journal.begin(
            decoder.native,
            recording.scope_log,
            [table in SIGNS_OF_USE for table in decoder.published_tables],
            os.fsencode(self._folder),
            info.start,
            recording.interval,
            self._description(info, is_in_range=False),
        )
        _termination.fall_back_on(journal.WRITE_LAST_RECORDS)
        by_wrapper.on_add = _pass_on_compilations
        _pass_on_compilations()

    def commit(self, renames: Renames, batch: Tables, *, is_in_range: bool) -> None:
        """Put the files of a batch in place. `is_in_range` is for `--profiler-range`."""
        description = self._description(batch.info, is_in_range=is_in_range)
        opening = json.dumps(open_ranges(batch)).encode()
        if journal.commit(renames, batch.info.end or 0, description, opening):
            for saved in self._folder.glob(f".*-{os.getpid()}-*"):
                shutil.rmtree(saved, ignore_errors=True)
            with suppress(OSError):  # `run` would do this, but may have ended.
                self._folder.rmdir()

    def end(self, *, keeps_unsaved: bool) -> None:
        """Write no more. With `keeps_unsaved`, first write whatever no batch has saved."""
        by_wrapper.on_add = lambda: None
        journal.end(keeps_unsaved)

    def _description(self, info: Info, *, is_in_range: bool) -> tuple[bytes, bytes]:
        facts = ProcessFacts(
            self._began,
            torch_layout.type_names,
            group_members(),
            dict(tracking.failures),
            paths.framework_folders(),
        )
        chunks = {
            "manifest": Manifest(info, Health(), {}).encode(),
            "facts": json.dumps(facts).encode(),
            "tables": self._tables,
            "is_in_range": json.dumps(is_in_range).encode(),
        }
        header = b"".join(b"%s %d\n%s" % (n.encode(), len(c), c) for n, c in chunks.items())
        return os.fsencode(trace_name(info)), header


def _pass_on_compilations() -> None:
    journal.set_compilations(packing.pack())
