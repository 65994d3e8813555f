"""`Session`: the process's one use of CUPTI. It knows the backends, and whom each one serves."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cuda_monitor._errors import CuptiBusyError, CuptiError, Error, UnavailableError, UsageError
from cuda_monitor._native.host import clock, kineto
from cuda_monitor._support import warn
from cuda_monitor.cupti import _control, _subscriber, library
from cuda_monitor.cupti._enums import ActivityKind, Result
from cuda_monitor.cupti._values import ignoring_cupti_errors
from cuda_monitor.cupti.quirks import Quirk
from cuda_monitor.recording.batches import held
from cuda_monitor.recording.batches.builder import SelectionDecoder
from cuda_monitor.recording.interrupts import Deadline, new_lock, run_uninterrupted
from cuda_monitor.recording.origins import tracking
from cuda_monitor.recording.selection import Selection
from cuda_monitor.recording.session import inherited, other_profilers
from cuda_monitor.recording.session.backend import Backend
from cuda_monitor.recording.session.classic import ClassicBackend
from cuda_monitor.recording.session.fitting import NeedsClassicRecordsError
from cuda_monitor.recording.session.listener import CaptureListener
from cuda_monitor.recording.session.member import Member
from cuda_monitor.recording.session.v2 import V2Backend
from cuda_monitor.recording.session.window_ending import WindowEnding
from cuda_monitor.tables import Health, schema

_FLUSH_PERIOD = 0.1
_LONGEST_FLUSH_PERIOD = 2.0
_HANDOVER_TIMEOUT = 30.0
_HANDOVER_PATIENCE = 5.0
_RESUME_RETRY_PERIOD = 5.0
_OLD_GRAPH = (
    "a graph instantiated before the monitor started was replayed, which ended graph-level"
    " tracing: later replays have a row for each node instead"
)
_NO_GPU_RESULTS = (Result.ERROR_UNKNOWN, Result.ERROR_NOT_INITIALIZED, Result.ERROR_INVALID_DEVICE)
_OTHER_CLOCK = "another tool changed CUPTI's clock, so later times are wrong"
_log = logging.getLogger(__name__)


class Session:
    """Opens and ends its members' windows. A window is the run of buffers handed out during it."""

    def __init__(self, *, forked_while_attached: bool = False) -> None:
        self.lock = new_lock()
        self.attached = forked_while_attached
        self._forked_while_attached = forked_while_attached
        self._members: list[Member] = []
        self._backends: list[Backend] = []
        self._listener: CaptureListener | None = None
        self._is_listening = False
        self._on_recall: Callable[[], object] | None = None
        self._flusher: tuple[threading.Thread, threading.Event] | None = None
        self._stopped_before = False
        self._classic_only = False
        self._next_resume = 0.0
        self._resume_wait = _FLUSH_PERIOD

    def prepare_clock(self) -> None:
        """Set our clock by the wall clock, unless that would make a running trace jump."""
        with self.lock:
            if not self._members and not self._backends:
                clock.follow_wall_clock()
                if inherited.IS_POSSIBLE:
                    inherited.adopt_clock()

    def listen(self, on: bool) -> None:
        """Whether to follow the capture of graphs even while nothing is recorded."""
        self._require_cupti()
        with self.lock:
            other_profilers.intercept_kineto()
            self._is_listening = on
            self._update()

    @property
    def is_recording(self) -> bool:
        """Whether any monitor is."""
        return bool(self._members)

    def lend(self, on_recall: Callable[[], object]) -> None:
        """Leave CUPTI to the caller until `take_back`. Who needs it sooner calls `on_recall`."""
        inherited.wait_for_agent()
        self._require_cupti()
        with self.lock:
            other_profilers.intercept_kineto()
            if self._members or self._backends:
                raise CuptiBusyError("a monitor")
            if self._on_recall:
                raise CuptiBusyError("another bench()")
            self._claim_from_other_profilers()
            self._on_recall, self.attached = on_recall, True
            self._update()

    def take_back(self, on_recall: Callable[[], object]) -> None:
        """End the loan that was made with this function, unless it was recalled."""
        with self.lock:
            if self._on_recall is on_recall:
                self._on_recall = None
                self._update()

    def join(self, member: Member) -> None:
        """Start recording what a member requests."""
        self._require_cupti()
        with self.lock:
            other_profilers.intercept_kineto()
            self._require_one_graph_mode(member.requested)
            self._members.append(member)
            try:
                self._update()
                self._attach(member)
            except BaseException as error:
                if not (isinstance(error, CuptiBusyError) and member.waits_for_cupti):
                    self._members.remove(member)
                    if isinstance(error, CuptiError) and error.code in _NO_GPU_RESULTS:
                        library.require_gpu()
                    raise
                self._begin_gap(member, error.tool)
                self._next_resume = 0.0
            finally:
                self._update()

    def leave(
        self, member: Member, deadline: Deadline, context: int = 0, *, detach: bool = False
    ) -> None:
        """Wait for the work launched so far, then stop recording. Does nothing the second time.

        `context` is the CUDA context of the thread that asked, to be watched for a fatal error.
        """
        if member not in self._members:
            return
        finished = False
        try:
            finished = WindowEnding(self, member, deadline, context).run(may_hasten=not detach)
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
                self._update()

    @contextmanager
    def flushed(self, member: Member) -> Iterator[Backend | None]:
        """Hold the lock, with all that has finished decoded."""
        with self.lock:
            if (backend := member.backend) is not None:
                backend.flush()
                is_news = backend.workarounds.met_old_graph and not member.knows_of_old_graph
                if is_news and "graph_trace" in member.requested.tables:
                    _log.debug("OLD_GRAPHS: a launch has ended graph-level tracing.")
                    member.knows_of_old_graph = True
                    member.note(_OLD_GRAPH)
            yield backend

    # Starting

    def _require_cupti(self) -> None:
        library.load()
        if self._forked_while_attached:
            raise UnavailableError(
                "This process was forked from one that had used CUPTI, which does not survive a"
                " fork. Use the 'spawn' start method, or start monitors only after forking."
            )

    def _claim_from_other_profilers(self) -> None:
        if tool := other_profilers.active_tool():
            raise CuptiBusyError(tool)
        if not kineto.claim(other_profilers.has_earlier_cpu_profile()):
            raise CuptiBusyError("torch.profiler")

    def _recall(self) -> None:
        on_recall, self._on_recall = self._on_recall, None
        if on_recall:
            on_recall()

    def _attach(self, member: Member) -> None:
        self._claim_from_other_profilers()
        self._recall()
        try:
            self._attach_to_a_backend(member)
        except NeedsClassicRecordsError as error:
            if self._backends:
                raise
            _log.debug("%s Using classic records.", error)
            self._classic_only = True
            self._attach_to_a_backend(member)

    def _attach_to_a_backend(self, member: Member) -> None:
        backend = next((b for b in self._backends if b.can_serve(member.requested)), None)
        is_new = backend is None
        self._mark_replays(False)  # This member may be unable to tell markers from memsets.
        backend = backend or self._open_backend(member)
        try:
            if is_new:
                traced_before = self._stopped_before or len(self._backends) > 1
                backend.watch_callbacks(traced_before=traced_before)
            selection = backend.fit(member.requested)
            if not member.has_recorded:
                noted = Quirk.STALE_NAMES in backend.quirks
                member.decoder = SelectionDecoder(selection, member.budget, noted_names=noted)
            backend.attach(member)
        except BaseException:
            if not set(backend.members) - {member}:
                backend.disable_all()
            backend.detach(member)
            self._close_if_unused(backend)
            raise
        member.backend, member.records, member.has_recorded = backend, backend.records, True
        _log.debug("Recording %s from %s records.", ", ".join(selection.tables), backend.records)

    def _open_backend(self, member: Member) -> Backend:
        backend: Backend | None = None
        refusal = None
        self._close_listener()
        self.attached = True
        if inherited.IS_POSSIBLE and (backend := inherited.open_backend()):
            self._classic_only = True
        # v2 kinds cannot be enabled once any tool has used the classic API, as Kineto does.
        needs_classic = kineto.has_traced() or other_profilers.daemon_is_yet_to_subscribe()
        needs_classic |= member.is_sampled and not self._backends
        if library.load().has_v2_records and not (self._classic_only or needs_classic):
            # A shared subscriber lets a monitor that needs more fields have a second one. But it
            # fixes the process's graph mode for good.
            shared = ActivityKind.GRAPH_TRACE not in V2Backend.fit(member.requested).kinds
            try:
                backend = V2Backend(shared=shared, wide=bool(self._backends))
            except CuptiError as error:
                if self._backends:
                    raise UsageError(
                        "This monitor needs fields that a running one does not record, and CUPTI"
                        f" allows no second subscriber now ({error.result}). Start it first."
                    ) from error
                _log.debug("%s. Trying classic records.", error)
                refusal = error
        if backend is None:
            backend = ClassicBackend(refusal)
            self._classic_only = True
        self._backends.append(backend)
        return backend

    def _require_one_graph_mode(self, selection: Selection) -> None:
        modes = {
            "graph_trace" in each.tables
            for each in (selection, *(member.requested for member in self._members))
            if each.tables.keys() & schema.GPU_TABLES
        }
        if len(modes) > 1:
            raise UsageError(
                "CUPTI traces graphs either whole or node by node, for the whole process, and a"
                " running monitor has chosen the other way. Stop it first."
            )
        # An old CUPTI may have been left tracing whole graphs, which would hide their nodes.
        if modes == {False} and not all(b.stop_tracing_whole_graphs() for b in self._backends):
            raise UnavailableError(
                "This CUPTI is still tracing whole graphs, and cannot change that while the GPU"
                " is in use. Start this monitor when it is idle."
            )

    def _update(self) -> None:
        """Bring all that depends on the members and backends into line with them."""
        kineto.set_listening(
            bool(self._members or self._backends or self._is_listening or self._on_recall)
        )
        kinds = {kind for member in self._members for kind in member.requested.instruments}
        tracking.update(kinds | {"origins", "collectives"} if self._is_listening else kinds)
        self._follow_captures(is_wanted=self._is_listening or "origins" in kinds)
        if not self._backends and self._listener is None and not self._on_recall:
            kineto.release()
        # Every member that gets memsets must be able to take the markers out again.
        selections = [member.decoder.selection for member in self._members]
        with_memsets = [selection for selection in selections if "memsets" in selection.tables]
        can_mark = with_memsets and all(each.has_usual_gpu_work for each in with_memsets)
        self._mark_replays(bool(can_mark) and len(self._backends) == 1)
        if self._members and self._flusher is None:
            stopping = threading.Event()
            thread = threading.Thread(
                target=self._keep_flushing, args=(stopping,), name="cuda-monitor-flush", daemon=True
            )
            thread.start()
            self._flusher = thread, stopping
        elif not self._members and self._flusher is not None:
            (thread, stopping), self._flusher = self._flusher, None
            stopping.set()
            if thread is not threading.current_thread():
                thread.join()

    def _follow_captures(self, *, is_wanted: bool) -> None:
        """Only one subscriber may do that: the oldest backend's, or else a listener's."""
        if self._backends:
            if is_wanted:
                self._backends[0].follow_captures()
        elif self._on_recall or not self._is_listening or not other_profilers.is_cupti_free():
            self._close_listener()
        elif self._listener is None and kineto.claim(other_profilers.has_earlier_cpu_profile()):
            with ignoring_cupti_errors("traces will show that the captures were not heard"):
                self._listener, self.attached = CaptureListener(), True

    def _close_listener(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()

    def _mark_replays(self, on: bool) -> None:
        for backend in self._backends:
            backend.mark_replays(on)

    # While recording

    def _keep_flushing(self, stopping: threading.Event) -> None:
        """CUPTI reads kernels' times from the GPU only when it is flushed or a buffer fills.

        Flushing often keeps `stop()` short, and bounds what a fatal CUDA error takes with it.
        """
        period = _FLUSH_PERIOD
        while not stopping.wait(period):
            # It must not wait for the lock: whoever stops this thread holds that while joining it.
            if self.lock.acquire(blocking=False):
                try:
                    self._tick()
                    # Each flush strands a buffer behind unfinished work: ease off as they pile up.
                    stranded = sum(len(backend.queue.held()) for backend in self._backends)
                    period = min(_FLUSH_PERIOD * (1 + stranded / 32), _LONGEST_FLUSH_PERIOD)
                except Exception as error:
                    warn(f"A background flush failed: {error!r}. Recording goes on.")
                finally:
                    self.lock.release()

    def _tick(self) -> None:
        for backend in self._backends:
            backend.flush_if_stale()
            with ignoring_cupti_errors("the next tick asks again"):
                if not backend.has_our_clock():
                    for member in backend.members:
                        member.note(_OTHER_CLOCK)
        for member in self._members[:]:
            if member.problems.dropped or member.decoder.native.has_dropped:
                member.warn_once("records are being dropped", has_dropped=True)
        if any(member.gap for member in self._members) and time.monotonic() >= self._next_resume:
            self.follow_other_profilers()

    def follow_other_profilers(self) -> None:
        """Give CUPTI up if another profiler wants it, and take it back if none does."""
        with self.lock:
            try:
                if tool := other_profilers.active_tool():
                    self._pause(tool)
                else:
                    self._resume()
            except Exception as error:  # This runs inside the other profiler's calls.
                self._next_resume = time.monotonic() + _RESUME_RETRY_PERIOD
                warn(f"Could not make way for another profiler, or go on after it: {error}")
            finally:
                self._update()

    def _pause(self, tool: str) -> None:
        self._recall()
        for member in self._members:
            if member.backend is not None:
                WindowEnding(self, member, Deadline(_HANDOVER_TIMEOUT)).run()
                self._release(member)
                self._begin_gap(member, tool)
        for backend in list(self._backends):
            backend.disable_all(_HANDOVER_PATIENCE)
            # The subscription guards what is still on. Without one, the profiler just takes over.
            is_guarding = backend.is_on and backend.subscriber is not None
            if is_guarding or not backend.prepare_to_close(_HANDOVER_PATIENCE):
                raise UnavailableError("this CUPTI cannot stop tracing while the GPU is busy")
            self._close(backend)

    def _begin_gap(self, member: Member, tool: str) -> None:
        _log.debug("%s has CUPTI. Recording waits for it.", tool)
        member.gap = f"{tool} had CUPTI for a while, and that GPU work is missing"
        member.gap_began = clock.now_ns()
        member.note(member.gap)

    def _resume(self) -> None:
        for member in self._members:
            if member.gap:
                member.note(member.gap)
                try:
                    self._attach(member)
                except Error as error:
                    _log.debug("Recording cannot go on yet: %s", error)
                    if not isinstance(error, CuptiBusyError):
                        member.note(f"recording did not resume: {error}")
                    # A tool that has just finished may need a moment more to let go of CUPTI.
                    self._resume_wait = min(2 * self._resume_wait, _RESUME_RETRY_PERIOD)
                    self._next_resume = time.monotonic() + self._resume_wait
                else:
                    self._resume_wait = _FLUSH_PERIOD
                    member.gap = None
                    member.earlier_gaps_ns += clock.now_ns() - member.gap_began

    # Stopping

    def _release(self, member: Member) -> None:
        backend, member.backend = member.backend, None
        if backend is None:
            return
        decoder = member.decoder.native
        if len(backend.members) == 1:
            backend.disable_all()
            backend.flush()
            # A forced flush would cost any other client the times of its running work.
            alone = len(self._backends) == 1 and not _control.enabled_kind_count()
            if alone and not backend.is_on and backend.queue.held():
                _log.debug("Forcing a flush of the work that has not finished.")
                backend.flush(forced=True)
        missing = len(backend.queue.held(decoder))
        if missing and backend.records == "classic":
            _log.debug("FORCED_FLUSH_CRASH: copying the records that CUPTI still holds.")
            copies = backend.queue.copy_held(backend.queue.pool_bytes(), decoder)
            held.decode_for_good(member.decoder, *copies)
        elif missing:
            note = f"{missing} buffers with unfinished work are missing, each counted as one record"
            member.problems += Health(incomplete=missing, notes=(note,))
        backend.queue.catch_up()
        backend.detach(member)
        self._close_if_unused(backend)

    def _close_if_unused(self, backend: Backend) -> None:
        """A backend that could not be turned off waits for the next monitor."""
        if not backend.members and not backend.is_on and backend.prepare_to_close():
            self._close(backend)

    def _close(self, backend: Backend, *, finalized: bool = False) -> None:
        self._backends.remove(backend)
        self._stopped_before = not finalized
        backend.close(finalized=finalized)

    def _obstacle_to_detaching(self, member: Member, finished: bool) -> str | None:
        backend = member.backend
        if self._members:
            return "another monitor is recording"
        if self._is_listening:
            return "cm.listen() needs it"
        has_other_users = _subscriber.has_other_users() or kineto.has_traced()
        if backend is None or backend.subscriber is None or has_other_users:
            return "another tool uses CUPTI"
        if member.detach_obstacle:
            return member.detach_obstacle
        # A graph replayed since then would fail, for good, after finalizing.
        if self._stopped_before or backend.has_disabled:
            return "tracing was stopped earlier in this process"
        backend.flush()
        if not finished or backend.queue.held():
            return "the GPU is not idle"
        return None

    def _finalize(self, member: Member) -> None:
        """Flush, then finalize. Disabling anything in between would endanger graphs."""
        backend, member.backend = member.backend, None
        assert backend is not None
        _log.debug("Detaching CUPTI.")
        backend.flush(forced=True)
        try:
            _control.detach()
        except CuptiError as error:
            warn(f"CUPTI stays attached: {error}.")
            backend.disable_all()
            backend.detach(member)
            self._close_if_unused(backend)
        else:
            self._close(backend, finalized=True)
            self.attached = self._classic_only = False


_session = Session()


def current() -> Session:
    """This process's session."""
    return _session


def _after_fork() -> None:
    global _session
    _session = Session(forked_while_attached=_session.attached)


os.register_at_fork(after_in_child=_after_fork)
other_profilers.listen(lambda: run_uninterrupted(current().follow_other_profilers))
