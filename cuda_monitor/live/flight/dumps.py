"""The flight recorder's folder: saved traces, bounded in number and in bytes."""

from __future__ import annotations

import errno
import itertools
import logging
import os
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from cuda_monitor._errors import UsageError
from cuda_monitor.live.flight.ring import latest_rows
from cuda_monitor.tables import Tables

logger = logging.getLogger(__name__)

ROUTINE_REASONS = ("slow", "request", "signal")
"""The reasons whose dumps can be had again, least valuable first."""
FAULT_REASONS = ("exception", "hang")
"""The reasons whose dumps may be the only evidence of a failure, least valuable first."""
REPORT_FILE = "report.txt"
_USUAL_COMPRESSION = 4
_CUT_MARGIN = 0.8
"""A dump that is too large is cut to this share of the limit, as rows compress unevenly."""


class _KeptDump(NamedTuple):
    path: Path
    reason: str
    size: int


class DumpFolder:
    """Writes dumps, and deletes its least valuable to stay within the limits.

    It touches nothing else in the folder. The caller serialises the calls.
    """

    def __init__(self, path: Path, max_dumps: int, max_bytes: int) -> None:
        self.written = Counter(dict.fromkeys(ROUTINE_REASONS + FAULT_REASONS, 0))
        self._path = path
        self._max_dumps = max_dumps
        self._max_bytes = max_bytes
        self._kept: list[_KeptDump] = []
        """Oldest first."""

    def write(self, tables: Tables, reason: str, report: str) -> Path:
        """Save a trace with a report on why. The dump appears whole or not at all."""
        self._kept = [dump for dump in self._kept if dump.path.exists()]
        new = self._save_making_room(tables, reason, report)
        self._kept.append(new)
        self.written[reason] += 1
        while surplus := self._surplus():
            self._delete(surplus)
        return new.path

    def _save_making_room(self, tables: Tables, reason: str, report: str) -> _KeptDump:
        """On a full disk, the dump of a fault takes the room of routine ones."""
        while True:
            try:
                return self._save(tables, reason, report)
            except Exception as error:
                routine = [dump for dump in self._kept if dump.reason in ROUTINE_REASONS]
                if not (reason in FAULT_REASONS and routine and _means_full_disk(error)):
                    raise
                logger.debug("There is no room for a %s dump.", reason, exc_info=True)
                self._delete(routine[0])

    def _save(self, tables: Tables, reason: str, report: str) -> _KeptDump:
        """Of a trace that is larger than the limit by itself, save the end."""
        from cuda_monitor import formats
        from cuda_monitor.formats.disk import require_room

        require_room(self._path, min(tables.nbytes // _USUAL_COMPRESSION, self._max_bytes))
        self._path.mkdir(parents=True, exist_ok=True)
        while True:
            with tempfile.TemporaryDirectory(prefix=".dump-", dir=self._path) as scratch:
                draft = Path(scratch, "trace")
                formats.save(tables, draft)
                (draft / REPORT_FILE).write_text(report + "\n", "utf-8", "backslashreplace")
                size = sum(file.stat().st_size for file in draft.rglob("*") if file.is_file())
                if size <= self._max_bytes:
                    return _KeptDump(self._give_name(draft, reason), reason, size)
            share = _CUT_MARGIN * self._max_bytes / size
            note = "The dump was larger than max_dump_bytes, and its start was cut."
            tables = latest_rows(tables, int(tables.nbytes * share), note)
            if not any(map(len, tables.arrays.values())):
                raise UsageError(
                    f"No dump fits in max_dump_bytes={self._max_bytes:,}: the smallest that was"
                    f" tried takes {size:,} bytes. Raise that limit."
                )

    def _give_name(self, draft: Path, reason: str) -> Path:
        """Processes in other containers can have this one's id, and dump in the same second."""
        stem = f"dump-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.getpid()}"
        numbers = itertools.count(self.written.total() + 1)
        while True:
            try:
                return draft.rename(self._path / f"{stem}-{next(numbers):03}-{reason}")
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def _surplus(self) -> _KeptDump | None:
        """The next dump to delete. Never the newest, nor the latest of a kind of fault."""
        too_large = sum(dump.size for dump in self._kept) > self._max_bytes
        if not too_large and len(self._kept) <= self._max_dumps:
            return None

        def room_taken(dumps: list[_KeptDump]) -> int:
            return sum(dump.size for dump in dumps) if too_large else len(dumps)

        for reasons in (ROUTINE_REASONS, FAULT_REASONS):
            groups = [[dump for dump in self._kept if dump.reason == each] for each in reasons]
            if repeated := [dumps for dumps in groups if len(dumps) > 1]:
                oldest, *later = max(repeated, key=room_taken)
                # The first of a run of faults often shows the cause of the others.
                return later[0] if oldest.reason in FAULT_REASONS and len(later) > 1 else oldest
        return next((dump for dump in self._kept[:-1] if dump.reason in ROUTINE_REASONS), None)

    def _delete(self, dump: _KeptDump) -> None:
        self._kept.remove(dump)
        try:
            shutil.rmtree(dump.path)
        except OSError:
            logger.debug("The dump %s could not be deleted.", dump.path, exc_info=True)


def _means_full_disk(error: BaseException) -> bool:
    codes = {getattr(each, "errno", None) for each in (error, error.__cause__)}
    return bool(codes & {errno.ENOSPC, errno.EDQUOT})
