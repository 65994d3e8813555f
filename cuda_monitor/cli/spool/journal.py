"""Makes a trace of each batch that an agent is late in saving, from its journal's segments.

The agent removes that trace as it saves the batch. So only a process that dies, or that cannot
finish saving at its exit, leaves one.
"""

from __future__ import annotations

import shutil
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

from cuda_monitor.cli.agent import journal
from cuda_monitor.cli.agent.settings import Settings
from cuda_monitor.cli.spool.journal_reader import JournalReader
from cuda_monitor.cli.terminal import describe, say
from cuda_monitor.formats.saved.streaming import TraceWriter

_INTERVAL = 0.25


class JournalConverter:
    """A thread follows the job's journals during its `with` block. They are deleted at the end."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = journal.folder_of(settings)
        self._conversions: dict[Path, _JournalConversion | None] = {}
        """None for one that has failed."""
        self._seen: set[Path] = set()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="cuda-monitor-journals")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_over.set()
        self._thread.join()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _follow(self) -> None:
        while not self._is_over.wait(_INTERVAL):
            self._take_turns(is_last=False)
        self._take_turns(is_last=True)

    def _take_turns(self, *, is_last: bool) -> None:
        found: set[Path] = set()
        with suppress(OSError):  # A folder can go while it is being listed.
            found.update(first.parent for first in self._folder.glob("[!.]*/0"))
        # Most late batches are saved a moment later, so a new one waits for a turn.
        for path in (found if is_last else found & self._seen) - self._conversions.keys():
            self._conversions[path] = _JournalConversion(path, self._settings)
        self._seen = found
        readers = [each.reader for each in self._conversions.values() if each]
        for path in sorted(self._conversions):  # A process's entries come in the order of time.
            try:
                if conversion := self._conversions[path]:
                    conversion.advance(readers, is_last=is_last)
            except Exception as error:
                self._conversions[path] = None
                if path.exists():
                    say(f"{path.name} may lack its last records: {describe(error)}")
            if not path.exists():  # The batch has been saved, perhaps as this trace was begun.
                del self._conversions[path]
                if conversion:
                    conversion.discard()


class _JournalConversion:
    """One batch's segments on their way to a trace."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self.reader = JournalReader(path, settings)
        self._trace = path.parents[1] / path.name
        self._writer: TraceWriter | None = None

    def advance(self, readers: list[JournalReader], *, is_last: bool) -> None:
        """Convert the segments that are waiting."""
        for batch in self.reader.batches(readers, is_last=is_last):
            # One without rows is saved too, or its time would count as unrecorded.
            if self._writer is None and batch.info.start is None:
                continue
            self._writer = self._writer or TraceWriter(self._trace, info=batch.info)
            self._writer.write(batch)
        if is_last and self._writer is not None:
            self._writer.close(finished=False)

    def discard(self) -> None:
        """Delete the trace, if the agent has not."""
        if self._writer is not None:
            self._writer.abandon()
            shutil.rmtree(self._trace, ignore_errors=True)
