"""`Streamer`: the background thread that hands batches to `on_batch` and to the output."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from cuda_monitor import _checks
from cuda_monitor._support import warn
from cuda_monitor.recording.interrupts import Deadline, new_lock
from cuda_monitor.tables import Health, Tables, concat
from cuda_monitor.trace import Trace

if TYPE_CHECKING:
    from cuda_monitor.formats.saved.streaming import TraceWriter

_LEAST_PATIENCE = 5.0


class Streamer:
    """Cuts a batch every `interval` seconds. No failure of a consumer stops recording."""

    def __init__(
        self,
        cut_batch: Callable[[], Tables],
        writer: TraceWriter | None,
        on_batch: Callable[[Trace], object] | None,
        interval: float,
    ) -> None:
        self.problems = Health()
        self._cut_batch = cut_batch
        self._writer = writer
        self._on_batch = on_batch
        self._interval = interval
        self.turn = threading.RLock()  # One batch at a time, in order.
        self._writing = new_lock()
        self._stopping = threading.Event()
        self._unwritten: list[Tables] = []
        self._reported: set[type[BaseException]] = set()
        self._thread = threading.Thread(target=self._run, name="cuda-monitor-batches", daemon=True)

    def start(self) -> None:
        """Begin to send batches."""
        self._thread.start()

    def abandon(self) -> None:
        """For a start that failed: send nothing, and leave the output as it was."""
        self._stopping.set()
        with self._writing:
            writer, self._writer, self._on_batch = self._writer, None, None
            if writer is not None:
                writer.abandon()

    def deliver(self) -> None:
        """Send a batch now. With no consumer left, rows stay in the monitor."""
        with self.turn:
            with self._writing:
                on_batch = self._on_batch
                if on_batch is None and self._writer is None:
                    return
                batch = self.cut_and_write(keep_if_unwritten=on_batch is None)
            try:
                if on_batch is not None:
                    _checks.finished("on_batch", on_batch(Trace(batch, is_part=True)))
            except BaseException as error:
                if type(error) not in self._reported:
                    self._reported.add(type(error))
                    warn(f"on_batch raised {error!r}. Recording and later batches go on.")

    def cut_and_write(self, *, keep_if_unwritten: bool = False) -> Tables:
        """Cut a batch, and write it to the output before returning it."""
        with self._writing:
            batch = self._cut_batch()
            if self._writer is not None:
                try:
                    self._writer.write(batch)
                except Exception as error:
                    self._stop_writing(error)
                    if keep_if_unwritten:
                        self._unwritten.append(batch)
            return batch

    def is_caller(self) -> bool:
        """Whether this call comes from the background thread."""
        return threading.current_thread() is self._thread

    def send_last(self, deadline: Deadline) -> None:
        """Have the thread send the last batch and end. A consumer that is stuck is left behind."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_LEAST_PATIENCE)
        while self._thread.is_alive() and not deadline.has_passed:
            self._thread.join(0.05)

    def finish(self) -> Tables:
        """Close the output, and return what no consumer got."""
        self._stopping.set()
        with self._writing:
            # The thread is still there if on_batch is stuck, or is what called stop().
            on_batch, self._on_batch = self._on_batch, None
            rest = self.cut_and_write()
            if self._writer is not None and on_batch is None:
                rest = replace(rest, arrays={k: rows[:0] for k, rows in rest.arrays.items()})
            if self._writer is not None:
                try:
                    self._writer.close()
                except Exception as error:
                    self._stop_writing(error)
                self._writer = None
            return concat([*self._unwritten, rest]) if self._unwritten else rest

    def _run(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stopping.wait(self._interval)
            try:
                self.deliver()
            except Exception as error:
                warn(f"A batch could not be delivered: {error!r}. Recording goes on.")

    def _stop_writing(self, error: Exception) -> None:
        writer, self._writer = self._writer, None
        warn(f"Writing the trace failed and has stopped; recording goes on in memory: {error}")
        self.problems += Health(notes=(f"writing the output failed: {error}",))
        with suppress(Exception):
            assert writer is not None
            writer.close()
