"""The process's one CUPTI session: which sources exist, and which monitors each of them serves."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cuda_monitor._errors import CuptiError, Error, UnavailableError, UsageError
from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._support import warn
from cuda_monitor.cupti import _control, _driver, _subscriber, library
from cuda_monitor.cupti._enums import ActivityKind, Result
from cuda_monitor.recording import torch_profiler
from cuda_monitor.recording.interrupts import Deadline, new_lock
from cuda_monitor.recording.pump import Pump
from cuda_monitor.recording.selection import Selection
from cuda_monitor.recording.session import other_profilers
from cuda_monitor.recording.session.backend import Source
from cuda_monitor.recording.session.callbacks import has_stale_names
from cuda_monitor.recording.session.classic import ClassicSource
from cuda_monitor.recording.session.v2 import V2Source
from cuda_monitor.recording.sink import Sink
from cuda_monitor.tables import Health

_HANDOVER_TIMEOUT = 30.0
_HANDOVER_PATIENCE = 5.0
_ERROR_CHECK_PERIOD = 0.25
_UNHURRIED_WAIT = 1.0
_OLD_GRAPH = (
    "a graph instantiated before the monitor started was replayed, which ended graph-level"
    " tracing: later replays have a row for each node instead"
)
_GRAPH_NODE_TABLES = {"kernels", "memcpys", "memsets"}


@dataclass(eq=False)
class Member:
    """One monitor's place in the session."""

    sink: Sink
    source: Source | None
    """None once it has left, and while another profiler has CUPTI."""
    records: str
    interrupted_by: str | None = None
    knows_of_old_graph: bool = False


class Session:
    """Starts and ends monitors' windows. A window is the run of buffers handed out during it."""

    def __init__(self, *, forked_while_attached: bool = False) -> None:
        self.lock = new_lock()
        self.attached = forked_while_attached
        self._forked_while_attached = forked_while_attached
        self._members: list[Member] = []
        self._sources: list[Source] = []
        self._pump: Pump | None = None
        self._stopped_before = False
        self._classic_only = False

    def join(self, selection: Selection, budget: Budget) -> Member:
        """Start recording a selection."""
        library.load()
        if self._forked_while_attached:
            raise UnavailableError(
                "This process was forked from one that had used CUPTI, which does not survive a"
                " fork. Use the 'spawn' start method, or start monitors only after forking."
            )
        with self.lock:
            other_profilers.require_no_profiler()
            torch_profiler.make_way(lambda: current().pause(), lambda: current().resume())
            self._require_one_graph_mode(selection)
            source, sink = self._attach(selection, budget)
            member = Member(sink, source, source.records)
            self._members.append(member)
            return member

    def leave(
        self, member: Member, deadline: Deadline, context: int = 0, *, detach: bool = False
    ) -> None:
        """Wait for the work launched so far, then stop recording. Does nothing the second time."""
        if member not in self._members:
            return
        source, finished = member.source, False
        try:
            finished = source is None or self._wait(member, source, deadline, context, detach)
        finally:
            with self.lock:
                self._members.remove(member)
                obstacle = detach and self._obstacle_to_detaching(member, finished)
                if obstacle:
                    warn(f"CUPTI stays attached, as detaching could harm the program: {obstacle}.")
                if detach and not obstacle:
                    self._finalize(member)
                else:
                    self._release(member)

    @contextmanager
    def flushed(self, member: Member, *, forced: bool = False) -> Iterator[Source | None]:
        """Hold the lock, with all that has finished decoded."""
        with self.lock:
            if member.source is not None:
                member.source.flush(forced=forced)
                is_news = member.source.collector.met_old_graph and not member.knows_of_old_graph
                if is_news and "graph_trace" in member.sink.selection.tables:
                    member.knows_of_old_graph = True
                    member.sink.note(_OLD_GRAPH)
            yield member.source

    def _attach(
        self, selection: Selection, budget: Budget, sink: Sink | None = None
    ) -> tuple[Source, Sink]:
        source = next((s for s in self._sources if s.can_serve(selection)), None)
        is_new, attached = source is None, None
        source = source or self._open_source(selection)
        try:
            if is_new:
                source.watch_callbacks(traced_before=self._stopped_before or len(self._sources) > 1)
            attached = sink or Sink(source.fit(selection), budget, noted_names=has_stale_names())
            source.attach(attached)
            self._update_pump()
        except BaseException as error:
            if not set(source.sinks) - {attached}:
                source.disable_all()
            if attached is not None:
                source.detach(attached)
            self._close_if_unused(source)
            # Once any tool has used the classic API, v2 kinds cannot be enabled.
            refused = isinstance(error, CuptiError) and error.code == Result.ERROR_NOT_COMPATIBLE
            kernels = ActivityKind.CONCURRENT_KERNEL.name in str(error)
            if refused and kernels and source.records == "v2" and not self._sources:
                self._classic_only = True
                return self._attach(selection, budget, sink)
            raise
        return source, attached

    def _open_source(self, selection: Selection) -> Source:
        source: Source | None = None
        refusal = None
        self.attached = True
        if library.load().has_v2_records and not self._classic_only:
            # Shared, so that a monitor that needs more fields can get a second subscriber. But
            # shared subscribers fix the process's graph mode for good.
            shared = ActivityKind.GRAPH_TRACE not in selection.kinds
            try:
                source = V2Source(shared=shared, wide=bool(self._sources))
            except CuptiError as error:
                if self._sources:
                    raise UsageError(
                        "This monitor needs fields that a running one does not record, and CUPTI"
                        f" allows no second subscriber now ({error.result}). Start it first."
                    ) from error
                refusal = error
        if source is None:
            source = ClassicSource(refusal)
            self._classic_only = True
        self._sources.append(source)
        return source

    def _flush_all(self) -> int:
        for source in self._sources:
            source.flush()
        return sum(source.collector.pending() for source in self._sources)

    def _require_one_graph_mode(self, selection: Selection) -> None:
        modes = {
            "graph_trace" in each.tables
            for each in (selection, *(member.sink.selection for member in self._members))
            if each.tables.keys() & {*_GRAPH_NODE_TABLES, "graph_trace"}
        }
        if len(modes) > 1:
            raise UsageError(
                "CUPTI traces graphs either whole or node by node, for the whole process, and a"
                " running monitor has chosen the other way. Stop it first."
            )
        # An old CUPTI may have been left tracing whole graphs, which would hide their nodes.
        if modes == {False} and not all(s.stop_tracing_whole_graphs() for s in self._sources):
            raise UnavailableError(
                "This CUPTI is still tracing whole graphs, and cannot change that while the GPU"
                " is in use. Start this monitor when it is idle."
            )

    def _wait(
        self,
        member: Member,
        source: Source,
        deadline: Deadline,
        context: int = 0,
        detach: bool = False,
    ) -> bool:
        """End the window, and flush until its buffers are back. False if some never come.

        CUPTI holds a buffer until its work has finished, on whatever device or context, so this
        needs no CUDA synchronisation: that could hang, create a context or break a capture.
        """
        with self.lock:
            if member.source is not source:
                return True
            source.end_window(member.sink)
        began = checked = time.monotonic()
        while True:
            with self.flushed(member) as current:
                if current is not source or not source.collector.pending(member.sink.decoder):
                    return True
                if not detach and time.monotonic() - began > _UNHURRIED_WAIT:
                    source.hasten(member.sink)
            now = time.monotonic()
            problem = None
            if deadline.has_passed:
                problem = deadline.reason
            elif now - checked >= _ERROR_CHECK_PERIOD:
                checked = now
                if error := _driver.fatal_error(context):
                    problem = f"the program's CUDA context failed with {error}"
            if problem:
                with self.lock:
                    member.sink.note(problem)
                return False
            # Each flush strands a buffer, so ease off. This adds an eighth to the wait at most.
            time.sleep(min(max((now - began) / 8, 0.0002), 0.05))

    def _release(self, member: Member) -> None:
        source, member.source = member.source, None
        if source is None:
            return
        if len(source.sinks) == 1:
            source.disable_all()
            source.flush()
            # A forced flush would cost any other client the times of its running work.
            alone = len(self._sources) == 1 and not _control.enabled_kind_count()
            # With tracing left on it can crash a launch, so risk that only for the window's sake.
            if alone and source.collector.pending(member.sink.decoder if source.is_on else None):
                source.flush(forced=True)
        if held := source.collector.pending(member.sink.decoder):
            note = f"{held} buffers with unfinished work are missing, each counted as one record"
            member.sink.problems += Health(incomplete=held, notes=(note,))
        source.collector.catch_up()
        source.detach(member.sink)
        self._close_if_unused(source)

    def _close_if_unused(self, source: Source) -> None:
        """One that could not be turned off waits for the next monitor."""
        if source.sinks or source.is_on:
            self._update_pump()
        else:
            self._close(source)

    def _close(self, source: Source, *, finalized: bool = False) -> None:
        self._sources.remove(source)
        self._stopped_before = not finalized
        source.close(finalized=finalized)
        self._update_pump()

    def _update_pump(self) -> None:
        if any(source.sinks for source in self._sources):
            self._pump = self._pump or Pump(self.lock, self._flush_all)
        elif self._pump is not None:
            pump, self._pump = self._pump, None
            pump.stop()

    def _obstacle_to_detaching(self, member: Member, finished: bool) -> str | None:
        source = member.source
        if self._members:
            return "another monitor is recording"
        if source is None or source.subscriber is None or _subscriber.has_other_users():
            return "another tool uses CUPTI"
        if member.sink.selection.counters:
            return "hardware counters were sampled"
        # A graph replayed since then would fail, for good, after finalizing.
        if self._stopped_before or source.has_disabled:
            return "tracing was stopped earlier in this process"
        source.flush()
        if not finished or source.collector.pending():
            return "the GPU is not idle"
        return None

    def _finalize(self, member: Member) -> None:
        """Flush, then finalize. Disabling anything in between would endanger graphs."""
        source, member.source = member.source, None
        assert source is not None
        source.flush(forced=True)
        try:
            _control.detach()
        except CuptiError as error:
            warn(f"CUPTI stays attached: {error}.")
            source.disable_all()
            source.detach(member.sink)
            self._close_if_unused(source)
        else:
            self._close(source, finalized=True)
            self.attached = self._classic_only = False

    def pause(self) -> None:
        """Give CUPTI up to torch.profiler."""
        with self.lock:
            for member in self._members:
                member.interrupted_by = "torch.profiler"
                if member.source is not None:
                    note = "torch.profiler had CUPTI for a while, and that GPU work is missing"
                    member.sink.note(note)
                    self._wait(member, member.source, Deadline(_HANDOVER_TIMEOUT))
                    self._release(member)
            for source in list(self._sources):
                source.disable_all(_HANDOVER_PATIENCE)
                # The subscription guards what is still on. Without one, the profiler takes over.
                if source.is_on and source.subscriber is not None:
                    raise UnavailableError("this CUPTI cannot stop tracing while the GPU is busy")
                self._close(source)

    def resume(self) -> None:
        """Take it back."""
        with self.lock:
            for member in self._members:
                if member.source is None:
                    sink = member.sink
                    try:
                        member.source, _ = self._attach(sink.selection, sink.decoder.budget, sink)
                        member.records = member.source.records
                    except Error as error:
                        sink.note(f"recording did not resume: {error}")


_session = Session()


def current() -> Session:
    """This process's session."""
    return _session


def _after_fork() -> None:
    global _session
    _session = Session(forked_while_attached=_session.attached)


os.register_at_fork(after_in_child=_after_fork)
