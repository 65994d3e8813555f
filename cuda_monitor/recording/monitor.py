"""`Monitor`: the user's handle on a recording."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Self

import numpy as np

from cuda_monitor._errors import UnavailableError, UsageError
from cuda_monitor.recording import selection
from cuda_monitor.recording.interrupts import Deadline
from cuda_monitor.recording.recorder import Recorder
from cuda_monitor.recording.recording import EXIT_TIMEOUT, Run
from cuda_monitor.recording.streamer import Delivery
from cuda_monitor.trace import Trace

_SMALLEST_MEMORY = 64 << 10
_TIMEOUT = 30.0
_NUMBERS = (int, float, np.integer, np.floating)


class Monitor:
    """Records what the GPU does between `start` and `stop`, or inside a `with` block.

    `kinds` is a preset ("gpu", "lean", "default", "graph" or "full"), a list of kinds and
    presets, or a dict from kinds to their fields. `max_memory` bounds the bytes in buffers and in
    rows that wait to be drained; past it, records are dropped and counted.

    With `output` (a folder) or `on_batch` (a function of a `Trace`), a background thread hands
    the rows over every `interval` seconds.
    """

    def __init__(
        self,
        kinds: selection.Kinds = "default",
        *,
        output: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        max_memory: int = 1 << 30,
        on_batch: Callable[[Trace], object] | None = None,
        interval: float = 1.0,
    ) -> None:
        if not isinstance(max_memory, _NUMBERS) or not _SMALLEST_MEMORY <= max_memory < 1 << 62:
            raise UsageError(
                f"max_memory is a number of bytes, at least {_SMALLEST_MEMORY}, not {max_memory!r}."
            )
        if not isinstance(interval, _NUMBERS) or not 0 < interval <= threading.TIMEOUT_MAX:
            raise UsageError(f"interval is a number of seconds above 0, not {interval!r}.")
        if not isinstance(output, str | os.PathLike | None) or "\0" in str(output):
            raise UsageError(f"output is the path of a folder, not {output!r}.")
        if inspect.iscoroutinefunction(on_batch) or not (on_batch is None or callable(on_batch)):
            raise UsageError(f"on_batch is a plain function that takes a Trace, not {on_batch!r}.")
        self._selection = selection.parse(kinds)
        self._label = repr(kinds) if isinstance(kinds, str) else ", ".join(self._selection.tables)
        self._output = output
        self._overwrite = overwrite
        self._max_memory = int(max_memory)
        self._on_batch = on_batch
        self._interval = interval
        self._run: Run | None = None
        self._starting = threading.Lock()

    def start(self) -> Self:
        """Begin recording. Raises `UnavailableError` if there is no GPU driver or CUPTI is busy."""
        with self._starting:
            if self.active:
                raise UsageError("This monitor is recording already. Stop it, or make another.")
            recorder = Recorder(self._selection, self._max_memory)
            try:
                self._run = Run(self, recorder, self._delivery(recorder))
            except BaseException:
                recorder.finish(Deadline(0))
                raise
        return self

    def drain(self) -> Trace:
        """What has finished since the last drain. Never waits for the GPU."""
        return Trace(self._started().drain())

    def stop(self, timeout: float | None = _TIMEOUT, *, detach: bool = False) -> Trace:
        """Wait for the launched work, and return all that was not drained or streamed away.

        After `timeout` seconds, unfinished work is counted in `trace.health` instead.

        `detach` also removes the small cost that CUPTI leaves on every launch. No other thread
        may be inside CUDA, or enter it, meanwhile. Where it is known to be unsafe, it warns and
        stops normally.
        """
        if timeout is not None and not (isinstance(timeout, _NUMBERS) and timeout >= 0):
            raise UsageError(f"timeout is a number of seconds, or None, not {timeout!r}.")
        run = self._started()
        was_active = run.active
        trace = run.stop(timeout, detach=detach)
        if was_active and (tool := run.recorder.member.interrupted_by):
            raise UnavailableError(
                f"{tool} took over CUPTI while this monitor was recording, so the GPU work of that"
                " time is missing. The rest is in monitor.trace. Run the two one after the other."
            )
        return trace

    @property
    def trace(self) -> Trace:
        """What `stop` returned."""
        if self._run is None or self._run.active:
            raise UsageError("There is no trace until the monitor has stopped. Try drain().")
        return self._run.stop(None)

    @property
    def active(self) -> bool:
        """Whether it is recording."""
        return self._run is not None and self._run.active

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.stop()
        else:  # The program's own exception must arrive unchanged.
            self._started().stop_quietly(_TIMEOUT if isinstance(error, Exception) else EXIT_TIMEOUT)

    def __repr__(self) -> str:
        state = "recording" if self.active else "stopped" if self._run else "not started"
        where = f", to {os.fspath(self._output)!r}" if self._output else ""
        return f"<Monitor {self._label}{where}: {state}>"

    def _started(self) -> Run:
        if self._run is None:
            raise UsageError("This monitor has not been started. Call start(), or use `with`.")
        return self._run

    def _delivery(self, recorder: Recorder) -> Delivery | None:
        writer = None
        if self._output is not None:
            from cuda_monitor.formats.saved.streaming import TraceWriter

            writer = TraceWriter(self._output, overwrite=self._overwrite)
        if writer is None and self._on_batch is None:
            return None
        return Delivery(recorder, writer, self._on_batch, self._interval)

    # The always-on layer's view.

    def _deliver(self) -> None:
        if self._run and self._run.active and self._run.delivery:
            self._run.delivery.deliver()

    def _stalled_for(self) -> float:
        return self._started().recorder.stalled_for() if self.active else 0.0

    def _force_flush(self) -> None:
        if self.active:
            self._started().recorder.force_flush()

    def _memory_used(self) -> int:
        return self._run.recorder.budget.used if self._run else 0
