"""The flight recorder's folder: saved traces, bounded in number and in bytes."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

from cuda_monitor._errors import UsageError
from cuda_monitor.tables import Tables

REASONS = ("request", "signal", "exception", "slow", "hang")
REPORT_FILE = "report.txt"


class DumpFolder:
    """Writes dumps, and deletes its own oldest to stay within the limits. It touches nothing else.

    The caller serialises the calls.
    """

    def __init__(self, path: Path, max_dumps: int, max_bytes: int) -> None:
        self.written = Counter(dict.fromkeys(REASONS, 0))
        self._path = path
        self._max_dumps = max_dumps
        self._max_bytes = max_bytes
        self._sizes: dict[Path, int] = {}

    def write(self, tables: Tables, reason: str, report: str) -> Path:
        """Save a trace with a report on why. The dump appears whole or not at all."""
        from cuda_monitor import formats

        self._path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".dump-", dir=self._path) as scratch:
            draft = Path(scratch, "trace")
            formats.save(tables, draft)
            (draft / REPORT_FILE).write_text(report + "\n", "utf-8", "backslashreplace")
            size = sum(file.stat().st_size for file in draft.rglob("*") if file.is_file())
            if size > self._max_bytes:
                raise UsageError(
                    f"A dump takes {size:,} bytes, more than max_dump_bytes={self._max_bytes:,}."
                    " Raise that, or lower keep_seconds or keep_bytes."
                )
            dump = draft.rename(self._free_name(reason))
        self._sizes[dump] = size
        self.written[reason] += 1
        while len(self._sizes) > self._max_dumps or sum(self._sizes.values()) > self._max_bytes:
            oldest = next(iter(self._sizes))
            del self._sizes[oldest]
            shutil.rmtree(oldest, ignore_errors=True)
        return dump

    def _free_name(self, reason: str) -> Path:
        stem = f"dump-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.getpid()}"
        numbers = itertools.count(self.written.total() + 1)
        paths = (self._path / f"{stem}-{number:03}-{reason}" for number in numbers)
        return next(path for path in paths if not path.exists())
