"""The instruments that give a journal's rows their scopes, also those that had opened earlier."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from cuda_monitor.cli.agent.journal import OpenRange
from cuda_monitor.cupti._enums import ActivityFlag
from cuda_monitor.recording.batches import carryover
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.recording.instruments import Instrument, nvtx
from cuda_monitor.tables import Rows, Strings, schema


@dataclass(eq=False)
class JournalScopes(Instrument):
    """The program's `cm.scope`s. Each has a row from when it opened, and one once it has closed."""

    texts: list[str] = field(default_factory=lambda: [""])
    rows: defaultdict[str, bytearray] = field(default_factory=lambda: defaultdict(bytearray))

    def take(self, draft: Draft) -> None:
        closed, runs = self._take("ranges", "ranges"), self._take("task_runs", "task_runs")
        still_open = self._take("open_scope", "ranges")
        # A task's scope is shown anew whenever it resumes, and has a run for each earlier time.
        ended_runs = set(runs[["range_id", "start"]].tolist())
        is_running = [key not in ended_runs for key in still_open[["id", "start"]].tolist()]
        still_open = still_open[
            np.array(is_running, bool) & ~np.isin(still_open["id"], closed["id"])
        ]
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


@dataclass(eq=False)
class EarlierRanges(Instrument):
    """Gives the NVTX instrument, which must come after it, the starts that an earlier batch had."""

    _known: set[int] = field(default_factory=set)
    _new: list[OpenRange] = field(default_factory=list)

    def add(self, ranges: Iterable[OpenRange]) -> bool:
        """False if none of them is new."""
        new = [each for each in ranges if each.id not in self._known]
        self._known.update(each.id for each in new)
        self._new += new
        return bool(new)

    def take(self, draft: Draft) -> None:
        ranges, self._new = self._new, []
        if not ranges:
            return
        starts = np.zeros(len(ranges), draft.arrays["marker"].dtype)
        starts["flags"] = ActivityFlag.MARKER_START
        starts["id"] = [each.id - int(nvtx.ID_OFFSET) for each in ranges]
        starts["timestamp"] = [each.start for each in ranges]
        starts["thread_id"] = [each.thread_id for each in ranges]
        starts["name_id"] = draft.strings.add_all(each.name for each in ranges)
        starts["domain_id"] = draft.strings.add_all(each.domain for each in ranges)
        draft.add("marker", starts)
        unpushed = starts["id"][[each.source == schema.SOURCE_NVTX_START_END for each in ranges]]
        logged = draft.logged["nvtx_starts"]
        draft.logged["nvtx_starts"] = np.append(logged, unpushed.astype(logged.dtype))
