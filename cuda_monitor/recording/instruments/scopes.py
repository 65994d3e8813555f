"""The instrument that puts the program's `cm.scope`s into the `ranges` and `task_runs` tables."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._native.host.scopes import ScopeLog
from cuda_monitor.recording import scopes  # noqa: F401 (importing it sets scopes up)
from cuda_monitor.recording.batches import spill
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.recording.instruments import Instrument
from cuda_monitor.tables import Health, Rows, schema
from cuda_monitor.tables.container import renumber


@dataclass(eq=False)
class ScopeInstrument(Instrument):
    """Logs each scope that closes, and shows the open ones to each batch."""

    log: ScopeLog | None = None

    def start(self) -> None:
        self.log = ScopeLog(self.member.budget, self.began)
        self.log.start()

    def take(self, draft: Draft) -> None:
        if self.log is None:
            return
        open_log = ScopeLog(Budget(sys.maxsize), self.began)
        if not draft.is_last:
            # These come first, so that a scope which closes in between is in both, not in neither.
            open_log.add_open()
        for table, rows in _rows(self.log, draft).items():
            if len(rows):
                draft.add(table, rows)
        for table, rows in _rows(open_log, draft).items():
            draft.still_open.setdefault(table, []).append(rows)

    def stop(self) -> None:
        if self.log is not None:
            self.log.stop()


def _rows(log: ScopeLog, draft: Draft) -> dict[str, Rows]:
    ranges, runs, texts, dropped = log.take()
    draft.health += Health(dropped)
    ids = draft.strings.add_all(texts)
    found = {}
    for table, memory in (("ranges", ranges), ("task_runs", runs)):
        found[table] = spill.as_rows(memory, schema.dtype(table))
        for chunk in spill.chunks(found[table]):
            renumber(table, chunk, ids)
    return found
