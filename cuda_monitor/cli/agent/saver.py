"""Writes a process's batches to its own trace in the job folder, if it ever uses CUDA."""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cuda_monitor.cli.agent.profiler_range import ProfilerRange
from cuda_monitor.formats import files
from cuda_monitor.formats.saved.streaming import TraceWriter
from cuda_monitor.tables import Health, Info, Tables, schema
from cuda_monitor.tables.health import JOINED_LATE

if TYPE_CHECKING:
    from cuda_monitor.trace import Trace

_SIGNS_OF_USE = (*schema.GPU_TABLES, "incomplete_kernels", "api_calls")
_MAX_HELD_BYTES = 16 << 20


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

    @property
    def has_written(self) -> bool:
        """Whether any batch has shown that CUDA is in use."""
        return self._writer is not None

    def note(self, text: str) -> None:
        """Add a note to the health of the next batch that is saved."""
        self._notes.append(text)

    def write(self, batch: Trace) -> None:
        """Take one batch. After a failure, which is reported once, batches are thrown away."""
        if self._failed:
            return
        tables = self._bounds.cut(batch._tables) if self._bounds else batch._tables
        if self._writer is None and not any(len(tables[name]) for name in _SIGNS_OF_USE):
            self._hold(tables)
            return
        while self._notes:
            tables = replace(tables, health=tables.health + Health(notes=(self._notes.popleft(),)))
        try:
            if self._writer is None:
                self._writer = TraceWriter(self._new_folder(tables.info))
                tables = replace(tables, health=tables.health + self._health)
            while self._held:
                self._writer.write(self._held.popleft())
            self._writer.write(tables)
        except Exception as error:
            self._failed = True
            self._on_failure(error)

    def close(self, *, finished: bool = True) -> None:
        """Close the trace, if there is one."""
        if self._writer is not None:
            self._writer.close(finished=finished)

    def _hold(self, tables: Tables) -> None:
        self._health += tables.health
        if any(map(len, tables.arrays.values())):
            self._held.append(replace(tables, health=Health()))
        while sum(held.nbytes for held in self._held) > _MAX_HELD_BYTES:
            self._health += Health(dropped=sum(map(len, self._held.popleft().arrays.values())))

    def _new_folder(self, info: Info) -> Path:
        rank = "" if info.rank is None else f"rank{info.rank}-"
        name = re.sub(r"[^\w.-]", "_", f"{rank}{info.host}-{info.pid}")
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
