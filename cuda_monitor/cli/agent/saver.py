"""Writes a process's batches to its own trace in the job folder, if it ever uses CUDA."""

from __future__ import annotations

import itertools
import re
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cuda_monitor.cli.agent.profiler_range import ProfilerRange
from cuda_monitor.formats import files
from cuda_monitor.formats.saved.streaming import Renames, TraceWriter, rename_all
from cuda_monitor.tables import Health, Info, Tables, schema
from cuda_monitor.tables.health import JOINED_LATE

if TYPE_CHECKING:
    from cuda_monitor.cli.agent.journal import Journal
    from cuda_monitor.trace import Trace

SIGNS_OF_USE = (*schema.GPU_TABLES, "incomplete_kernels", "api_calls")
_MAX_HELD_BYTES = 16 << 20


def _shows_use(batch: Tables) -> bool:
    """Whether it has a row that a process without CUDA would not have."""
    return any(len(batch[table]) for table in SIGNS_OF_USE)


def trace_name(info: Info) -> str:
    """That of a process's first trace. The names of any others add a number to it."""
    rank = "" if info.rank is None else f"rank{info.rank}-"
    return re.sub(r"[^\w.-]", "_", f"{rank}{info.host}-{info.pid}")


class BatchSaver:
    """Holds back batches that have only scopes, until one shows that CUDA is in use."""

    def __init__(
        self,
        folder: str,
        *,
        late: bool,
        on_failure: Callable[[Exception], None],
        bounded: bool = False,
    ) -> None:
        """If `bounded`, only what lies between the program's profiler calls is saved."""
        self._bounds = ProfilerRange() if bounded else None
        self._on_failure = on_failure
        self._folder = Path(folder)
        self._health = Health()
        self._notes = deque([JOINED_LATE] if late else [])
        self._held: deque[Tables] = deque()
        self._writer: TraceWriter | None = None
        self._failed = False
        self._writing = threading.Lock()
        self.journal: Journal | None = None
        """It is told of each batch that is saved, and ends with the trace."""

    @property
    def has_written(self) -> bool:
        """Whether any batch has shown that CUDA is in use."""
        return self._writer is not None

    def note(self, text: str) -> None:
        """Add a note to the health of the next batch that is saved."""
        self._notes.append(text)

    def write(self, batch: Trace) -> None:
        """Take one batch. After a failure, which is reported once, batches are thrown away."""
        with self._writing:
            if not self._failed:
                self._write(batch._tables)

    def mark(self, *, finished: bool) -> None:
        """Leave the trace as `close` would, though more batches may come."""
        if self._writer is not None:
            self._writer.mark(finished=finished)

    def close(self, *, finished: bool = True) -> None:
        """Close the trace, if there is one. While a write is stuck, it stays unfinished."""
        if self.journal is not None:
            self.journal.end(keeps_unsaved=not self._failed)
        if self._writer is not None and not self._writing.locked():
            self._writer.close(finished=finished)

    def _write(self, batch: Tables) -> None:
        tables = self._bounds.cut(batch) if self._bounds else batch
        if self._writer is None and not _shows_use(tables):
            self._hold(tables)
            self._publish(batch, ())
            return
        while self._notes:
            tables = replace(tables, health=tables.health + Health(notes=(self._notes.popleft(),)))
        try:
            if self._writer is None:
                first_info = replace(tables.info, end=tables.info.start)
                self._writer = TraceWriter(self._new_folder(tables.info), info=first_info)
                tables = replace(tables, health=tables.health + self._health)
            while self._held:
                self._writer.write(self._held.popleft())
            self._writer.write(tables, partial(self._publish, batch))
        except Exception as error:
            self._failed = True
            if self.journal is not None:
                self.journal.end(keeps_unsaved=False)
            self._on_failure(error)

    def _publish(self, batch: Tables, renames: Renames) -> None:
        if self.journal is None:
            rename_all(renames)
        else:
            is_in_range = bool(self._bounds and self._bounds.is_on)
            self.journal.commit(renames, batch, is_in_range=is_in_range)

    def _hold(self, tables: Tables) -> None:
        self._health += tables.health
        if any(map(len, tables.arrays.values())):
            self._held.append(replace(tables, health=Health()))
        while sum(held.nbytes for held in self._held) > _MAX_HELD_BYTES:
            self._health += Health(dropped=sum(map(len, self._held.popleft().arrays.values())))

    def _new_folder(self, info: Info) -> Path:
        name = trace_name(info)
        # The name can be taken: a process keeps its id across `exec`, containers repeat ids, and
        # `run` saves what was recorded before an agent could start.
        with files.creating(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(1):
                path = self._folder / (name if number == 1 else f"{name}-{number}")
                with suppress(FileExistsError):
                    path.mkdir()
                    break
        return path
