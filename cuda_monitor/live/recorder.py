"""The flight recorder: a ring of batches, and when to write it out."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from pathlib import Path

from cuda_monitor._errors import UsageError
from cuda_monitor.live.dumps import DumpFolder
from cuda_monitor.live.ring import Ring, as_trace
from cuda_monitor.live.slow import SlowScope, SlowScopes
from cuda_monitor.tables import Tables

SETTLE_SECONDS = 1.0
"""How long a dump waits for the records of a slow scope's kernels, which come after the scope."""


class FlightRecorder:
    """Keeps recent batches, and dumps them if it has a folder. Safe from any thread."""

    def __init__(
        self,
        ring: Ring,
        folder: DumpFolder | None,
        slow_scopes: SlowScopes | None,
        quiet_seconds: float,
    ) -> None:
        self._ring = ring
        self._folder = folder
        self._slow_scopes = slow_scopes
        self._quiet_seconds = quiet_seconds
        self._quiet_until: dict[str, float] = {}
        self._slow: tuple[SlowScope, float] | None = None
        # Two locks, so that batches keep coming while a dump is written.
        self._lock = threading.RLock()
        self._writing = threading.RLock()

    @property
    def can_dump(self) -> bool:
        """Whether it has a folder."""
        return self._folder is not None

    @property
    def nbytes(self) -> int:
        """The size of the ring."""
        return self._ring.nbytes

    @property
    def dumps(self) -> Mapping[str, int]:
        """How many dumps were written for each reason. Empty without a folder."""
        return self._folder.written if self._folder else {}

    def add(self, batch: Tables) -> None:
        """Keep a batch, and look for a slow scope in it."""
        with self._lock:
            self._ring.add(batch)
            slow = self._slow_scopes.check(batch) if self._slow_scopes else None
            if slow and self._slow is None and self.may_repeat("slow"):
                self._slow = slow, time.monotonic() + SETTLE_SECONDS

    def batches(self) -> list[Tables]:
        """The ring's batches, oldest first."""
        with self._lock:
            return self._ring.batches()

    def may_repeat(self, reason: str) -> bool:
        """Whether a fault that can recur may have a dump now. If so, the next one has to wait."""
        with self._lock:
            now = time.monotonic()
            if now < self._quiet_until.get(reason, now):
                return False
            self._quiet_until[reason] = now + self._quiet_seconds
            return True

    def take_slow_scope(self, *, settled: bool) -> SlowScope | None:
        """The slow scope that awaits its dump; with `settled`, only once its records are in."""
        with self._lock:
            if self._slow is None or (settled and time.monotonic() < self._slow[1]):
                return None
            (slow, _), self._slow = self._slow, None
            return slow

    def dump(self, reason: str, report: str) -> Path:
        """Save the ring as a trace."""
        if self._folder is None:
            raise UsageError("There is nowhere to dump to: pass dump_dir to Watch.")
        with self._writing:
            return self._folder.write(as_trace(self.batches()), reason, report)
