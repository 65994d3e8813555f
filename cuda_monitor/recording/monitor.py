"""`Monitor`: the user's handle on a recording."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from types import TracebackType
from typing import Self

from cuda_monitor import _checks
from cuda_monitor._errors import UsageError
from cuda_monitor.recording import selection
from cuda_monitor.recording.recording import EXIT_TIMEOUT, Recording, RecordingOptions
from cuda_monitor.tables import Tables, schema
from cuda_monitor.trace import Trace

_SMALLEST_MEMORY = 64 << 10
_TIMEOUT = 30.0


class Monitor:
    """Records what the GPU does between `start` and `stop`, or inside a `with` block.

    Args:
        kinds: A preset ("gpu", "lean", "default", "graph" or "full"), a list of kinds and presets,
            or a dict from kinds to their fields.
        output: A folder that the rows are streamed to, for `load`.
        overwrite: Whether `output` may replace an earlier trace.
        max_memory: The bytes that buffers and waiting rows may take. Past that, rows go to a
            temporary file.
        on_batch: A function that a background thread calls with each batch, as a `Trace`.
        interval: The seconds between batches, for `output` and `on_batch`.

    Example:
        with cm.Monitor() as monitor:
            model(batch)
        print(monitor.trace.summary())
    """

    _is_always_on = False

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
        _checks.byte_count("max_memory", max_memory, least=_SMALLEST_MEMORY)
        _checks.seconds("interval", interval)
        _checks.folder("output", output, optional=True)
        _checks.function("on_batch", on_batch, example="lambda trace: ...", optional=True)
        chosen = selection.parse(kinds)
        self._label = repr(kinds) if isinstance(kinds, str) else ", ".join(chosen.tables)
        self._options = RecordingOptions(
            chosen, int(max_memory), output, overwrite, on_batch, interval, self._is_always_on
        )
        self._recording: Recording | None = None
        self._starting = threading.Lock()

    def start(self) -> Self:
        """Begin recording, and return this monitor. A start that fails leaves nothing behind.

        Raises:
            UnavailableError: There is no GPU driver, or another tool is using CUPTI.

        Example:
            monitor = cm.Monitor().start()
        """
        with self._starting:
            if self.active:
                raise UsageError("This monitor is recording already. Stop it, or make another.")
            earlier, recording = self._recording, Recording(self._options)
            try:
                self._recording = recording  # First, as a batch can come before `start` returns.
                recording.start(self)
            except BaseException:
                self._recording = earlier
                recording.abandon()
                raise
        return self

    def drain(self) -> Trace:
        """What has finished since the last drain. It never waits for the GPU.

        Example:
            print(len(monitor.drain().kernels))
        """
        return Trace(self._started().drain(), is_part=True)

    def stop(self, timeout: float | None = _TIMEOUT, *, detach: bool = False) -> Trace:
        """Wait for the launched work, and return all that was not drained or streamed away.

        Args:
            timeout: The seconds to wait, or None for no limit. Work that is unfinished by then is
                counted in `trace.health`.
            detach: Also remove the small cost that CUPTI leaves on every launch. No other thread
                may be inside CUDA, or enter it, meanwhile. Where that is known to be unsafe, this
                warns and stops normally.

        Example:
            trace = monitor.stop(timeout=5)
        """
        _checks.timeout("timeout", timeout)
        return self._started().stop(timeout, detach=detach)

    @property
    def trace(self) -> Trace:
        """What `stop` returned."""
        if self._recording is None or self._recording.active or not self._recording.has_started:
            raise UsageError("There is no trace until the monitor has stopped. Try drain().")
        return self._recording.stop(None)

    @property
    def active(self) -> bool:
        """Whether it is recording."""
        return self._recording is not None and self._recording.active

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
        state = "recording" if self.active else "stopped" if self._recording else "not started"
        output = self._options.output
        where = f", to {os.fspath(output)!r}" if output else ""
        return f"<Monitor {self._label}{where}: {state}>"

    def _started(self) -> Recording:
        if self._recording is None or not self._recording.has_started:
            raise UsageError("This monitor has not been started. Call start(), or use `with`.")
        return self._recording


class AlwaysOnMonitor(Monitor):
    """The monitor under a `Watch`. If another tool has CUPTI, it waits rather than raises."""

    _is_always_on = True

    def prepare_sampling(self) -> None:
        """Call before a start, to be able to use `trace_work`."""
        tables = self._options.selection.tables
        is_scalable = all(
            table in tables and tables[table].columns >= set(schema.usual_columns(table))
            for table in ("kernels", "api_calls")
        )
        if not is_scalable or "graph_trace" in tables:
            raise UsageError("sample needs kernels and their launches: use 'default' or 'lean'.")
        if self._options.output is not None:
            raise UsageError("With sample, an output would lack most kernels. Leave one out.")
        self._options = replace(self._options, is_sampled=True)

    def trace_work(self, on: bool, patience: float) -> bool:
        """Turn the tracing of GPU work on or off. False if CUDA stayed too busy for that."""
        return self._started().trace_work(on, patience)

    def deliver(self) -> None:
        """Send a batch to `on_batch` now."""
        if self._recording is not None:
            self._recording.deliver()

    def stalled_for(self) -> float:
        """For how many seconds the oldest unfinished work has made no progress."""
        return self._started().stalled_for() if self.active else 0.0

    def held_work(self) -> Tables:
        """GPU work that is in no batch yet. What is unfinished is in the `incomplete_` tables."""
        return self._started().held_work() if self.active else Tables()

    def untraced_ns(self) -> int:
        """For how long since the start another profiler has had CUPTI."""
        return self._recording.untraced_ns() if self._recording else 0

    def memory_used(self) -> int:
        """The bytes in buffers and in rows that wait for a batch."""
        return self._recording.budget.used if self._recording else 0
