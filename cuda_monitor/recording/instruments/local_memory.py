"""The instrument that learns how much of each kernel's local memory is the driver's own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import chain

import numpy as np

from cuda_monitor.cupti import _driver
from cuda_monitor.recording.batches import spill
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.recording.instruments import Instrument
from cuda_monitor.tables import Rows
from cuda_monitor.tables.info import Reservation, merged_reservations

_NEEDED = {"start", "device_id", "correlation_id", "local_memory_total"}
_ALIGNMENT = 16
_FIRST_ROWS = 4096
_MOST_WAITING = 4096
"""A launch that a graph captures has an answer, but never a kernel."""

_resident_threads = cache(_driver.resident_threads)


@dataclass(eq=False)
class LocalMemoryInstrument(Instrument):
    """It subtracts the driver's answers from the totals in the same launches' records."""

    threads_of: Callable[[int], int] = _resident_threads
    """How many threads a device can hold at once, or 0."""
    _waiting: dict[int, int] = field(default_factory=dict)
    """The answers whose kernels have yet to come, by the low 32 bits of their correlation ids."""
    _found: dict[int, tuple[Reservation, ...]] = field(default_factory=dict)
    """By device."""

    def take(self, draft: Draft) -> None:
        kernels = draft.arrays.get("kernels")
        if kernels is None or not set(kernels.dtype.names or ()) >= _NEEDED:
            return
        self._waiting.update(draft.logged["stack_frames"].tolist())
        wanted = np.array(list(self._waiting), np.uint32)
        # Most functions are asked about only at their first launch, so the first rows often do.
        for chunk in chain([kernels[:_FIRST_ROWS]], spill.chunks(kernels)):
            if not self._waiting:
                break
            ids = chunk["correlation_id"].astype(np.uint32)
            early = np.flatnonzero(ids <= wanted.max())
            self._measure(chunk[early[np.isin(ids[early], wanted)]])
        self._waiting = dict(list(self._waiting.items())[-_MOST_WAITING:])
        draft.reservations = dict(self._found)

    def _measure(self, kernels: Rows) -> None:
        launches = kernels[["correlation_id", "device_id", "start", "local_memory_total"]]
        starts: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for correlation_id, device, start, total in launches.tolist():
            own = self._waiting.pop(correlation_id & 0xFFFFFFFF, None)
            threads = self.threads_of(device)
            if own is not None and threads and total % threads == 0 and total // threads >= own:
                starts[device, (total // threads - own) // _ALIGNMENT * _ALIGNMENT].append(start)
        for (device, size), times in starts.items():
            known, new = self._found.get(device, ()), Reservation(size, min(times), max(times))
            self._found[device] = merged_reservations([*known, new])
