"""`Recorder`: one run of a monitor, from joining the session to its last batch."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from cuda_monitor._errors import UnavailableError
from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._support import warn
from cuda_monitor.cupti import library
from cuda_monitor.recording import (
    process,
    scopes,  # noqa: F401 (sets up scopes)
)
from cuda_monitor.recording.batches.builder import Batcher
from cuda_monitor.recording.batches.carryover import IsSettled
from cuda_monitor.recording.instruments import nvtx
from cuda_monitor.recording.interrupts import Deadline, all_or_nothing, new_lock
from cuda_monitor.recording.selection import Selection
from cuda_monitor.recording.session import session
from cuda_monitor.recording.session.backend import Source
from cuda_monitor.tables import Health, Info, Tables
from cuda_monitor.tables.container import distinct, in_time_order

if TYPE_CHECKING:
    from cuda_monitor.recording.instruments.counters import CounterSampler


class Recorder:
    """Records from its creation until `finish`. Safe to call from any thread."""

    def __init__(self, selection: Selection, max_memory: int) -> None:
        self.budget = Budget(max_memory)
        self.total_health = Health()
        self._lock = new_lock()
        self._session = session.current()
        self._finished = False
        self._has_warned = False
        self._mark: tuple[Source | None, int] = (None, 0)  # The first buffer of the next batch.
        self._progress: tuple[object, float] = (None, 0.0)
        self._counters: CounterSampler | None = None
        library.load()
        if selection.nvtx or selection.keep_markers:
            nvtx.route_to_cupti()
        self.began = self._batch_began = time.time_ns()
        self.member = all_or_nothing(
            partial(self._session.join, selection, self.budget),
            partial(self._session.leave, deadline=Deadline(0)),
        )
        self._batcher = Batcher(self.member.sink, self.began)
        try:
            self._start_extras(selection)
        except BaseException:
            self.finish(Deadline(0))
            raise

    def _start_extras(self, selection: Selection) -> None:
        self._batcher.scopes.start()
        for owner in nvtx.unheard(self._session, self.member) if selection.nvtx else ():
            warn(
                f"NVTX ranges from {owner} will not be recorded: it made an NVTX call before any"
                " monitor had started. Start one earlier, or set NVTX_INJECTION64_PATH to"
                f" {library.load().path}."
            )
        if selection.counters:
            from cuda_monitor.recording.instruments.counters import CounterSampler

            sampler = CounterSampler()
            try:
                sampler.start()
                self._counters = sampler
            except UnavailableError as error:
                warn(f"Hardware counters are off, and tracing goes on. {error}")
                self.total_health += Health(notes=(note := f"no hardware counters: {error}",))
                with self._session.lock:
                    self.member.sink.note(note)

    def finish(self, deadline: Deadline, context: int = 0, *, detach: bool = False) -> None:
        """Wait for launched work and stop, once. What is left comes with the next `take`.

        `context` is the CUDA context of the thread that asked, to be watched for a fatal error.
        """
        with self._lock:
            self._batcher.scopes.stop()
        try:  # Without the lock, so that a drain on another thread does not wait for the GPU.
            self._session.leave(self.member, deadline, context, detach=detach)
        finally:
            with self._lock:
                self._finished = True
                if self._counters is not None:
                    self._counters.stop()

    def take(self) -> Tables:
        """The rows that have finished since the last call. Never waits for the GPU."""
        with self._lock:
            with self._session.lock:
                self._batcher.history.note_settled()
                source = self.member.source
                earlier, self._mark = (
                    self._mark,
                    (source, source.collector.current_serial() if source else 0),
                )
            with self._session.flushed(self.member) as source:
                now = time.time_ns()
                first = earlier[1] if earlier[0] is source else 0
                mark = None if self._finished else partial(self._settler, source, first)
                batch = self._batcher.take(now, mark)
            arrays = dict(batch.arrays)
            if self._counters is not None:
                arrays["counters"] = in_time_order(self._counters.take())
            self._account(batch.health)
            info = self._info(batch, now)
            self._batch_began = now
            return replace(batch, arrays=arrays, info=info)

    def force_flush(self) -> None:
        """Have unfinished work delivered, without its times."""
        with self._session.flushed(self.member, forced=True):
            pass

    def stalled_for(self) -> float:
        """For how many seconds the oldest unfinished work has made no progress."""
        with self._session.flushed(self.member) as source:
            state = source and source.collector.fingerprint()
            if state is None or (source, state) != self._progress[0]:
                self._progress = (source, state), time.monotonic()
                return 0.0
            return time.monotonic() - self._progress[1]

    def _settler(self, source: Source | None, first: int) -> IsSettled:
        """Tells, under the session's lock, whether the buffers from `first` to now are back."""
        if source is None:
            return lambda: True
        decoder, serial = self.member.sink.decoder, source.collector.next_serial()
        return lambda: not source.sinks or not source.collector.pending(decoder, first, serial)

    def _account(self, health: Health) -> None:
        total = self.total_health + health
        if total != self.total_health and not self._has_warned:
            self._has_warned = True
            advice = " Raise max_memory, or take the rows sooner." * bool(health.dropped)
            warn(f"The trace is not whole: {health}. See trace.health.{advice}")
        self.total_health = total

    def _info(self, batch: Tables, now: int) -> Info:
        thread_ids: set[int] = set()
        for rows in (*batch.arrays.values(), *batch.context.values()):
            if len(rows) and "thread_id" in (rows.dtype.names or ()):
                ids = rows["thread_id"]
                thread_ids.update(distinct(ids[1:][ids[1:] != ids[:-1]]).tolist(), [int(ids[0])])
        names, workers = process.threads(thread_ids)
        cupti = library.load()
        return Info(
            records=self.member.records,
            cupti_version=cupti.version,
            cupti_path=cupti.path,
            devices=process.devices(),
            host=os.uname().nodename,
            pid=os.getpid(),
            rank=process.rank(),
            start=self._batch_began,
            end=now,
            thread_names=names,
            worker_threads=workers,
        )
