"""`Pump`: the thread that flushes CUPTI while anything records.

CUPTI reads kernels' times from the GPU only when it is flushed or a buffer fills. Flushing often
keeps `stop()` short, and bounds what a fatal CUDA error takes with it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from cuda_monitor._support import warn

_PERIOD = 0.1
_LONGEST_PERIOD = 2.0


class Pump:
    """Calls `flush`, which returns how many buffers CUPTI still holds, with the lock held."""

    def __init__(self, lock: threading.RLock, flush: Callable[[], int]) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(lock, flush), name="cuda-monitor-flush", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        """End the thread. The caller may hold the lock."""
        self._stopping.set()
        self._thread.join()

    def _run(self, lock: threading.RLock, flush: Callable[[], int]) -> None:
        held = 0
        # Each flush strands a buffer behind unfinished work, so ease off as they pile up.
        while not self._stopping.wait(min(_PERIOD * (1 + held / 32), _LONGEST_PERIOD)):
            if lock.acquire(blocking=False):
                try:
                    held = flush()
                except Exception as error:
                    warn(f"A background flush failed: {error!r}. Recording goes on.")
                finally:
                    lock.release()
