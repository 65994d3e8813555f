"""`Recording`: everything that happens between one start of a monitor and its stop."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._native.host import clock
from cuda_monitor._support import warn
from cuda_monitor.cupti import _driver, library
from cuda_monitor.recording import instruments, process
from cuda_monitor.recording.batches import held
from cuda_monitor.recording.batches.builder import BatchBuilder, SelectionDecoder
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.recording.instruments import nvtx
from cuda_monitor.recording.instruments.scopes import ScopeInstrument
from cuda_monitor.recording.interrupts import (
    INTERRUPTED_WAIT,
    Deadline,
    Errand,
    gets_signals,
    holds_a_lock,
    new_lock,
    run_uninterrupted,
)
from cuda_monitor.recording.selection import NOTHING, Selection
from cuda_monitor.recording.session import inherited, session
from cuda_monitor.recording.session.member import Member
from cuda_monitor.recording.session.window_ending import WindowEnding
from cuda_monitor.recording.streamer import Streamer
from cuda_monitor.tables import Health, Info, Tables, concat
from cuda_monitor.tables.health import SAMPLED
from cuda_monitor.tables.info import with_reservations
from cuda_monitor.trace import Trace

if TYPE_CHECKING:
    from cuda_monitor._native.host.scopes import ScopeLog
    from cuda_monitor.formats.saved.streaming import TraceWriter

EXIT_TIMEOUT = 5.0
_COLLECTION_WAIT = 0.5
_IN_CHILD = "this monitor belongs to the parent process"

_unfinished: dict[Recording, None] = {}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecordingOptions:
    """The arguments of `Monitor`, once they have been checked."""

    selection: Selection
    max_memory: int
    output: str | os.PathLike[str] | None
    overwrite: bool
    on_batch: Callable[[Trace], object] | None
    interval: float
    is_always_on: bool
    is_sampled: bool = False


class Recording:
    """Making one changes nothing in the process. Any thread may call it once it has started.

    Its threads refer to it, and not to the `Monitor`, so it outlives a forgotten monitor just long
    enough to end well.
    """

    def __init__(self, options: RecordingOptions) -> None:
        self._options = options
        self._pid = os.getpid()
        self._session = session.current()
        # A watch takes each batch into memory, and must not fill a disk over days.
        self.budget = Budget(options.max_memory, None if options.is_always_on else _spill_folder())
        selection = options.selection
        decoder = SelectionDecoder(NOTHING, self.budget)
        self.member = Member(
            selection, self.budget, decoder, options.is_always_on, options.is_sampled
        )
        self._began = self._batch_began = 0
        self._instruments: list[instruments.Instrument] = []
        self._builder: BatchBuilder | None = None
        self._streamer: Streamer | None = None
        self._finalizer: weakref.finalize[..., object] | None = None

        # The locks, in the order in which they are taken.
        self._ending = new_lock()
        self._claiming = new_lock()
        self._cutting = new_lock()
        self.has_started = self._is_stopping = self._has_left = False
        self._was_drained = False
        self._deadline = Deadline()
        self._first_buffer = 0  # The serial of the first that the next batch's calls may fill.
        self._progress: tuple[object, float] = (None, 0.0)
        self._unclaimed: list[Tables] = []  # Drained, but the caller was interrupted.
        self._trace: Trace | None = None

    @property
    def active(self) -> bool:
        return self.has_started and not self._is_stopping and self._pid == os.getpid()

    @property
    def interval(self) -> float:
        """The seconds between batches."""
        return self._options.interval

    @property
    def scope_log(self) -> ScopeLog:
        """That of a recording which has started."""
        (log,) = (each.log for each in self._instruments if isinstance(each, ScopeInstrument))
        assert log is not None
        return log

    # Starting

    def start(self, owner: object) -> None:
        """Record until `stop`, or until `owner` is collected. Call `abandon` if this raises."""
        _log.debug("Starting a recording.")
        if inherited.IS_POSSIBLE:
            inherited.wait_for_agent()
        run_uninterrupted(self._join)
        for instrument in self._instruments:
            if instrument.start is not None:
                instrument.start()
        self._finalizer = weakref.finalize(owner, self._stop_forgotten)
        self._finalizer.atexit = False
        _unfinished[self] = None
        _stop_at_exit()
        self.has_started = True
        if self._streamer is not None:
            self._streamer.start()

    def abandon(self) -> None:
        """Undo as much of `start` as has happened, or is still happening on another thread."""
        self._is_stopping = True
        Errand(self._undo_start).wait(0 if holds_a_lock() else INTERRUPTED_WAIT)

    def _join(self) -> None:
        options, selection = self._options, self._options.selection
        with self._ending:
            if self._is_stopping:
                return
            library.load()
            # The output comes first, so that a bad one is refused before CUPTI is attached.
            if options.output is not None or options.on_batch is not None:
                self._streamer = Streamer(
                    self._cut_batch, _open(options), options.on_batch, options.interval
                )
            if "marker" in selection.tables:
                nvtx.route_to_cupti()
            self._session.prepare_clock()
            self._began = self._batch_began = clock.now_ns()
            self._instruments = [
                instrument(self._session, self.member, self._began)
                for instrument in instruments.ALL
                if instrument.kind is None or instrument.kind in selection.instruments
            ]
            obstacles = (instrument.detach_obstacle for instrument in self._instruments)
            self.member.detach_obstacle = next(filter(None, obstacles), None)
            self._builder = BatchBuilder(self._instruments, self._began, options.max_memory)
            self._session.join(self.member)

    def _undo_start(self) -> None:
        _log.debug("Undoing a start.")
        with self._ending:
            if self._streamer is not None:
                self._streamer.abandon()
            self._deadline.shorten(0)
            self._leave(0, detach=False)
            self._forget()

    # While recording

    def drain(self) -> Tables:
        """The rows that have finished since the last drain."""
        if self._pid != os.getpid():
            return _without_rows(_IN_CHILD)
        if holds_a_lock():
            return Tables()
        self._was_drained = True
        if not gets_signals():
            return self._next_batch()
        Errand(self._drain_into_unclaimed).wait()
        return self._claim([])

    def deliver(self) -> None:
        """Send a batch to the consumers now, rather than at the next interval."""
        if self.active and self._streamer is not None:
            self._streamer.deliver()

    @contextmanager
    def delivered(self, timeout: float) -> Iterator[None]:
        """Deliver the work launched so far once it has ended, and no batch during the block."""
        assert self._streamer is not None
        WindowEnding(self._session, self.member, Deadline(timeout)).catch_up()
        with self._streamer.turn:
            self.deliver()
            yield

    def stalled_for(self) -> float:
        """For how many seconds the oldest unfinished work has made no progress."""
        with self._session.flushed(self.member) as backend:
            state: object = backend and backend.queue.fingerprint()
            if backend and state is None and self.member.has_skipped_work:
                # Work that was skipped has no record, but a call that waits for it is known.
                starts = [call["start"] for call in self.member.calls_under_way]
                state = min(starts, default=None)
            if state is None or (backend, state) != self._progress[0]:
                self._progress = (backend, state), time.monotonic()
                return 0.0
            return time.monotonic() - self._progress[1]

    def trace_work(self, on: bool, patience: float) -> bool:
        """Turn the tracing of GPU work on or off. False if CUDA stayed too busy for that."""
        with self._session.lock:
            backend = self.member.backend
            return not (self.active and backend) or backend.trace_work(self.member, on, patience)

    def held_work(self) -> Tables:
        """The GPU work that CUPTI held back at the last flush. It still comes in a later batch."""
        with self._session.lock:
            if self.member.backend is None:
                return Tables()
            return held.decode(self.member.decoder, *self.member.backend.copy_held())

    def untraced_ns(self) -> int:
        """For how long, in all, another profiler has had CUPTI."""
        with self._session.lock:
            present_gap = clock.now_ns() - self.member.gap_began if self.member.gap else 0
            return self.member.earlier_gaps_ns + present_gap

    def _next_batch(self) -> Tables:
        return self._streamer.cut_and_write() if self._streamer else self._cut_batch()

    def _drain_into_unclaimed(self) -> None:
        with self._claiming:
            self._unclaimed.append(self._next_batch())

    def _claim(self, later: list[Tables]) -> Tables:
        claimed, self._unclaimed = self._unclaimed, []
        parts = claimed + later
        if len(parts) > 1:
            return concat(parts)
        return parts[0] if parts else Tables()

    def _cut_batch(self) -> Tables:
        """The rows that have finished since the last call. It never waits for the GPU."""
        member, builder = self.member, self._builder
        assert builder is not None
        with self._cutting:
            with self._session.lock:
                backend = member.backend
                builder.note_held(backend.queue.held(member.decoder.native) if backend else [])
                first_buffer = self._first_buffer
                self._first_buffer = backend.queue.current_serial() if backend else first_buffer
            with self._session.flushed(member) as backend:
                now = clock.now_ns()
                still_held = backend.queue.held(member.decoder.native) if backend else []
                draft = member.decoder.take(now)
                # This is read after the rows: their calls may have filled any buffer up to here.
                buffers = range(first_buffer, backend.queue.next_serial() if backend else 0)
                draft.is_last = self._has_left
                draft.has_v2_records = member.records == "v2"
                if member.gap:
                    member.note(member.gap)
                if member.has_skipped_work:
                    member.note(SAMPLED, is_known=True)
                draft.health, member.problems = draft.health + member.problems, Health()
                batch = builder.build(draft, member.calls_under_way, buffers, still_held)
                known, member.total_health = member.total_health, member.total_health + batch.health
            if member.total_health != known and not batch.health.ok:
                member.warn_once(str(batch.health), has_dropped=bool(batch.health.dropped))
            info = self._info_of(batch, draft)
            self._batch_began = now
            return builder.with_launchers(replace(batch, info=info), is_last=draft.is_last)

    def info(self) -> Info:
        """What can be told of the next batch before it is cut."""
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
            world_size=process.world_size(),
            program=process.program(),
        )

    def _info_of(self, batch: Tables, draft: Draft) -> Info:
        info, (names, workers) = self.info(), process.threads(process.thread_ids(batch))
        info = with_reservations(info, draft.reservations)
        return replace(info, end=draft.now, thread_names=names, worker_threads=workers)

    # Stopping

    def stop(self, timeout: float | None, *, detach: bool = False) -> Trace:
        """End it, or wait for whoever is ending it. Every caller gets the same trace."""
        if self._pid != os.getpid():
            return Trace(_without_rows(_IN_CHILD))
        if self._trace is None:
            # An earlier stop waits for on_batch, so on_batch must not wait for it in turn.
            cannot_wait = holds_a_lock() or (self._is_stopping and self._is_consumer())
            errand = self._begin_stopping(timeout, detach)
            try:
                errand.wait(0 if cannot_wait else None)
            except BaseException:
                self._deadline.shorten(0, "stopping was interrupted")
                errand.wait(INTERRUPTED_WAIT)
                raise
        if self._trace is None:
            return Trace(_without_rows("the monitor is still stopping: see monitor.trace"))
        return self._trace

    def stop_quietly(self, timeout: float = EXIT_TIMEOUT) -> None:
        """Stop, with a warning in place of any error."""
        try:
            self.stop(timeout)
        except Exception as error:
            warn(f"The monitor did not stop cleanly: {error!r}")

    def _is_consumer(self) -> bool:
        return self._streamer is not None and self._streamer.is_caller()

    def _begin_stopping(self, timeout: float | None, detach: bool) -> Errand:
        self._deadline.shorten(timeout)
        context, by_consumer = _driver.current_context(), self._is_consumer()
        self._is_stopping = True
        return Errand(lambda: self._end(context, detach, by_consumer))

    def _end(self, context: int, detach: bool, by_consumer: bool) -> None:
        with self._ending:
            if self._trace is not None:
                return
            _log.debug("Stopping a recording.")
            try:
                self._leave(context, detach=detach)
            finally:
                if self._streamer is not None and not by_consumer:
                    self._streamer.send_last(self._deadline)
                with self._claiming:
                    self._trace = Trace(
                        self._claim([self._last_batch()]), is_part=self._was_drained
                    )
                self._forget()
                _log.debug("Stopped: %s.", self._trace.health)

    def _leave(self, context: int, *, detach: bool) -> None:
        with self._cutting:
            for instrument in self._instruments:
                if not instrument.follows_gpu:
                    instrument.stop()
        try:  # This is outside the lock, so that a drain does not wait for the GPU meanwhile.
            self._session.leave(self.member, self._deadline, context, detach=detach)
        finally:
            with self._cutting:
                self._has_left = True
                for instrument in self._instruments:
                    if instrument.follows_gpu:
                        instrument.stop()

    def _last_batch(self) -> Tables:
        """What no consumer got. After streaming, it has the health and the span of the whole."""
        if self._streamer is None:
            return self._cut_batch()
        rest = self._streamer.finish()
        health = self.member.total_health + self._streamer.problems
        return replace(rest, health=health, info=replace(rest.info, start=self._began))

    def _forget(self) -> None:
        if self._finalizer is not None:
            self._finalizer.detach()
        _unfinished.pop(self, None)

    def _stop_forgotten(self) -> None:
        if self.active:
            warn("A Monitor was garbage-collected while recording, and stops. Keep a reference.")
            with suppress(Exception):
                errand = self._begin_stopping(EXIT_TIMEOUT, False)
                errand.wait(0 if holds_a_lock() else _COLLECTION_WAIT)


def _open(options: RecordingOptions) -> TraceWriter | None:
    if options.output is None:
        return None
    from cuda_monitor.formats.saved.streaming import TraceWriter

    return TraceWriter(options.output, overwrite=options.overwrite)


def _spill_folder() -> str:
    """/var/tmp is on a disk, where /tmp is often in memory itself."""
    folders = filter(None, [os.environ.get("TMPDIR"), "/var/tmp", "/tmp"])
    return next((folder for folder in folders if os.access(folder, os.W_OK | os.X_OK)), os.curdir)


def _without_rows(note: str) -> Tables:
    return Tables(health=Health(notes=(note,)))


def _stop_all() -> None:
    recordings = list(_unfinished)
    for recording in recordings:
        recording._deadline.shorten(EXIT_TIMEOUT)
    for recording in recordings:
        recording.stop_quietly()


_finalizing_pid = 0


def _stop_at_exit() -> None:
    global _finalizing_pid
    # It is registered anew so as to run before the handlers of whatever has been imported since.
    atexit.unregister(_stop_all)
    atexit.register(_stop_all)
    # A forked multiprocessing worker runs its own finalizers in place of atexit's.
    util = sys.modules.get("multiprocessing.util")
    if util is not None and _finalizing_pid != os.getpid():
        _finalizing_pid = os.getpid()
        util.Finalize(None, _stop_all, exitpriority=0)
