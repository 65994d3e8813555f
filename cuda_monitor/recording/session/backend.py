"""`Backend`: one stream of CUPTI's buffers, shared by the members that it can serve."""

from __future__ import annotations

import logging
import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from cuda_monitor._errors import CuptiError, UnavailableError
from cuda_monitor._native.buffers.queue import BufferQueue
from cuda_monitor._native.decode.decoder import Decoder
from cuda_monitor._native.host import call_log, clock
from cuda_monitor._native.host.callback import SubscriberCallback
from cuda_monitor._native.workarounds import own_calls
from cuda_monitor._native.workarounds.entry import Workarounds
from cuda_monitor.cupti import Subscriber, _calls, _control, _driver, library
from cuda_monitor.cupti._enums import ActivityAttr, ActivityKind
from cuda_monitor.cupti._records import FAMILY_OF
from cuda_monitor.cupti._values import ignoring_cupti_errors
from cuda_monitor.cupti.quirks import Quirk
from cuda_monitor.recording.selection import Choice, Selection
from cuda_monitor.recording.session import fitting
from cuda_monitor.recording.session.callbacks import Callbacks
from cuda_monitor.recording.session.member import Member
from cuda_monitor.tables import Health

DUMPED = {ActivityKind.DEVICE, ActivityKind.CONTEXT, ActivityKind.STREAM}
"""Kinds that can report the objects that existed before recording began."""
GPU_WORK = {
    ActivityKind.CONCURRENT_KERNEL,
    ActivityKind.GRAPH_TRACE,
    ActivityKind.MEMCPY,
    ActivityKind.MEMCPY2,
    ActivityKind.MEMSET,
}

_PATIENCE = 0.25
_MARKER_PATIENCE = 1.0
_CLOCK_TOLERANCE_NS = 1_000_000
_MOST_HELD_BYTES = 8 << 20
_PREREQUISITES = {
    ActivityKind.MEMCPY2: [ActivityKind.MEMCPY],
    ActivityKind.CUDA_EVENT: [ActivityKind.SYNCHRONIZATION],
    ActivityKind.MARKER_DATA: [ActivityKind.MARKER],
    ActivityKind.EXTERNAL_CORRELATION: [ActivityKind.RUNTIME, ActivityKind.DRIVER],
}
_log = logging.getLogger(__name__)


class Backend(ABC):
    """A buffer queue, a subscription if one was to be had, and the kinds that its members need.

    The session's lock guards it.
    """

    records: str

    def __init__(self) -> None:
        self.quirks = library.load().quirks
        self.queue = BufferQueue()
        self.workarounds = Workarounds(self.queue)
        self.subscriber: Subscriber | None = None
        self.members: list[Member] = []
        self.has_disabled = False
        self.is_waiting = False
        """Whether the injected library still gets the records: see `inherited.py`."""
        self._callback = SubscriberCallback(self.queue)
        self._callbacks: Callbacks | None = None
        self._enabled: set[ActivityKind] = set()
        self._waiting_for_cuda: dict[ActivityKind, Selection] = {}
        self._returned_at_last_tick = 0
        if Quirk.WALL_CLOCK_STEPS in self.quirks:
            self.workarounds.steady_default_clock(os.fsencode(Path(library.load().path).name))

    def watch_callbacks(self, *, traced_before: bool) -> None:
        """Call once, before the first `attach`."""
        if self.subscriber is not None:
            self._callbacks = Callbacks(
                self.subscriber,
                self._callback,
                self.workarounds,
                is_v2=self.records == "v2",
                traced_before=traced_before,
            )

    def can_serve(self, selection: Selection) -> bool:
        """Whether this selection can join without disturbing the others."""
        return True

    def has_our_clock(self, tolerance_ns: int = _CLOCK_TOLERANCE_NS) -> bool:
        """Whether CUPTI's time is that of scopes and logged calls. Any tool can change it."""
        before, time, after = clock.now_ns(), self._timestamp(), clock.now_ns()
        return before - tolerance_ns <= time <= after + tolerance_ns

    def attach(self, member: Member) -> None:
        """From now on, give `member` the records that it selects."""
        selection = member.decoder.selection
        if not self.has_our_clock():
            _log.debug("Another tool has changed CUPTI's clock. Setting ours again.")
            self.set_clock()
        member.decoder.take_calls_from(call_log=self._logs_calls(selection))
        member.was_unsubscribed |= self.subscriber is None
        member.has_window_ended = False
        self.open_window(member.decoder.native)
        self.members.append(member)
        with self._switching():
            if member.is_sampled and self._callbacks is not None:
                self._callbacks.prepare_switching()
            fitting.turn_on_attributes(selection, self._turn_on)
            self._update_call_log()
            self._enable_all(member)
            self._filter_calls()

    def open_window(self, decoder: Decoder) -> None:
        """Give `decoder` the records that are made from now on."""
        self.queue.open_window(decoder)

    def end_window(self, member: Member) -> None:
        """Give `member` no later buffer, and charge it with no later drop."""
        self.queue.end_window(member.decoder.native)
        self.workarounds.take_saw_launch()  # Any launch from now on is another thread's.
        self.flush()
        member.has_window_ended = True

    def hasten(self, member: Member) -> None:  # noqa: B027 (optional)
        """If later records hold back an ended window's, and nobody needs them, make no more."""

    def trace_work(self, member: Member, on: bool, patience: float) -> bool:
        """Trace GPU work again, or stop unless others want it. False if CUDA stayed too busy."""
        raise UnavailableError("another monitor is already using CUPTI's v2 records")

    def detach(self, member: Member) -> None:
        """Give `member` nothing more. If others go on, stop recording what only it needed."""
        self.queue.remove(member.decoder.native)
        if member in self.members:
            self.members.remove(member)
        needed = {kind for other in self.members for kind in self.needed(other.decoder.selection)}
        self._waiting_for_cuda = {k: s for k, s in self._waiting_for_cuda.items() if k in needed}
        with self._switching():
            if self.members:
                # Turning an API kind off and on again is reported to end per-node graph records.
                self._turn_off(self._enabled - needed - _calls.DOMAINS.keys())
            self._update_call_log()
            self._filter_calls()

    def mark_replays(self, on: bool) -> None:
        """Put a marker after each replay that may hold unrecorded work, or stop."""
        if self._callbacks is not None:
            self._callbacks.mark_replays(on)

    def follow_captures(self) -> None:
        """From now on, note the origin of each graph node."""
        if self._callbacks is not None:
            self._callbacks.follow_captures()

    def flush(self, *, forced: bool = False) -> None:
        """Have CUPTI deliver its buffers, and wait until they are decoded."""
        with ignoring_cupti_errors("what has arrived still counts after a fatal CUDA error"):
            _control.flush(forced=forced)
        self.queue.take_finished()
        under_way = call_log.under_way()  # Any other call is logged by now, and so decoded next.
        dropped_calls, dropped = self.queue.catch_up(), 0
        with ignoring_cupti_errors("the next flush asks again"):
            dropped = self._dropped()
        for member in self.members:
            if not member.has_window_ended:
                member.calls_under_way = under_way
                if dropped:
                    member.problems += Health(dropped)
                if dropped_calls and self._logs_calls(member.decoder.selection):
                    member.problems += Health(dropped_calls)
        while self._waiting_for_cuda and _driver.device_count():
            with ignoring_cupti_errors("the monitor has started already"):
                self._try_to_enable(*self._waiting_for_cuda.popitem())

    def flush_if_stale(self) -> None:
        """Flush on a timer. Where that pauses launches, it is skipped while buffers keep coming."""
        are_coming = self.queue.returned_count() != self._returned_at_last_tick
        is_costly = Quirk.FLUSH_RACE in self.quirks and not self.workarounds.keeps_worker_resting
        if not (is_costly and are_coming):
            self.flush()
        self._returned_at_last_tick = self.queue.returned_count()

    def copy_held(self) -> tuple[bytes, bytes, array[int]]:
        """The oldest records that CUPTI holds: those finished, the others, and their layout."""
        return self.queue.copy_held(_MOST_HELD_BYTES)

    @property
    def is_on(self) -> bool:
        """Whether any kind is enabled. An old CUPTI stays on while it cannot safely be stopped."""
        return bool(self._enabled)

    def stop_tracing_whole_graphs(self) -> bool:
        """False if graph-level tracing has to stay on."""
        if ActivityKind.GRAPH_TRACE not in self._enabled:
            return True
        with self._switching():
            return self._turn_off([ActivityKind.GRAPH_TRACE])

    def disable_all(self, patience: float = _PATIENCE) -> None:
        """Make no more records, if that can be done. Those of work in flight still come."""
        self._waiting_for_cuda.clear()
        with self._switching():
            self._turn_off(list(self._enabled), patience)

    def prepare_to_close(self, patience: float = _MARKER_PATIENCE) -> bool:
        """False if a thread is waiting for the GPU in our callback, and closing would crash it."""
        self.mark_replays(False)
        with own_calls.suspended(patience) as has_all_left:
            if has_all_left:
                return True
        _log.debug("UNSUBSCRIBE_CRASH: a thread is still in our callback, so we stay subscribed.")
        return False

    def close(self, *, finalized: bool = False) -> None:
        """After `disable_all`: give CUPTI back, unless it is gone already, and free the pool."""
        _log.debug("Closing the %s backend.", self.records)
        if self.subscriber is not None and finalized:
            self.subscriber._forget()
        elif not finalized:
            if self._callbacks is not None:
                self._callbacks.close()
            if not self.is_on:
                with ignoring_cupti_errors("unsubscribing works all the same"):
                    self._restore()
            if self.subscriber is not None:
                with ignoring_cupti_errors("there is nothing left to try"):
                    self.subscriber.unsubscribe()
        self.members.clear()
        self._callback.log_torch_events(False)
        self.queue.close()
        self.workarounds.close()

    def needed(self, selection: Selection) -> list[ActivityKind]:
        """The kinds to enable for a selection, each after its prerequisites."""
        kinds = selection.kinds
        if self._logs_calls(selection):
            kinds = kinds.difference(_calls.DOMAINS)
        ordered = [k for kind in sorted(kinds) for k in (*_PREREQUISITES.get(kind, ()), kind)]
        return [kind for kind in dict.fromkeys(ordered) if kind in FAMILY_OF]

    def _logs_calls(self, selection: Selection) -> bool:
        """Whether API calls come from the call log. Unlike CUPTI's records, it has origins."""
        return "api_calls" in selection.tables and self.subscriber is not None

    @contextmanager
    def _switching(self) -> Iterator[None]:
        """Keep CUPTI's worker thread asleep while kinds change: see `Quirk.WORKER_DEADLOCK`."""
        # This is needed at a first start too, as enabling one kind wakes it before the next.
        self.workarounds.note_switching(True)
        try:
            if self.is_on:
                self.flush()
            with own_calls.suspended():
                yield
        finally:
            self.workarounds.note_switching(False)

    def _enable_all(self, member: Member) -> None:
        selection = member.decoder.selection
        needed = self.needed(selection)
        if dumped := DUMPED.intersection(needed, self._enabled):
            self._turn_off(dumped)  # Only enabling them lists the objects that exist.
        missing = [kind for kind in needed if kind not in self._enabled]
        work = [kind for kind in missing if kind in GPU_WORK]
        dumps = [kind for kind in missing if kind in DUMPED]
        # Dumped records are slow to fill in, and other threads' could push their buffer out.
        callbacks = self._callbacks if work or dumps else None
        with callbacks.between_launches() if callbacks else nullcontext():
            self._enable_work(work, member)
            for kind in dumps:
                self._try_to_enable(kind, selection)
        for kind in missing:
            if kind not in GPU_WORK | DUMPED:
                self._try_to_enable(kind, selection)

    def _enable_work(self, kinds: list[ActivityKind], member: Member) -> None:
        for kind in kinds:
            self._try_to_enable(kind, member.decoder.selection)

    def _try_to_enable(self, kind: ActivityKind, selection: Selection) -> None:
        if kind == ActivityKind.ENVIRONMENT and not _driver.device_count():
            self._waiting_for_cuda[kind] = selection  # CUPTI refuses it until CUDA is initialised.
            return
        if kind == ActivityKind.GRAPH_TRACE:
            if self._callbacks is None:
                raise UnavailableError(
                    "Graph-level tracing is not safe without CUPTI's subscription, which"
                    " torch.profiler keeps if it ran before any monitor. Use the 'default' preset."
                )
            self._callbacks.guard_old_graphs()
        try:
            self._enable(kind, selection)
        except CuptiError as error:
            if kind in selection.required_kinds:
                raise
            _log.debug("%s. Going on, since nobody named that kind.", error)
            return
        _log.debug("Enabled %s.", kind.name)
        self._enabled.add(kind)
        if kind == ActivityKind.GRAPH_TRACE and self._callbacks is not None:
            self._callbacks.note_new_graphs()

    def _turn_off(self, kinds: Collection[ActivityKind], patience: float = _PATIENCE) -> bool:
        if Quirk.DISABLE_DEADLOCK in self.quirks and not DUMPED.issuperset(kinds):
            _log.debug("DISABLE_DEADLOCK: holding other threads outside the driver.")
            _driver.wait_for_locks()  # The barrier cannot see calls from before the subscription.
            if not self.workarounds.disable_alone(kinds, patience):
                _log.debug("DISABLE_DEADLOCK: CUDA stayed busy, so tracing stays on.")
                return False
        else:
            for kind in kinds:
                with ignoring_cupti_errors("its records reach no monitor"):
                    self._disable(kind)
        self._note_off(kinds)
        return True

    def _note_off(self, kinds: Collection[ActivityKind]) -> None:
        if kinds:
            _log.debug("Disabled %s.", ", ".join(sorted(kind.name for kind in kinds)))
            self.has_disabled = True
        self._enabled.difference_update(kinds)
        if ActivityKind.GRAPH_TRACE in kinds and self._callbacks is not None:
            self._callbacks.forget_graphs()

    def _update_call_log(self) -> None:
        selections = [member.decoder.selection for member in self.members]
        logged = [selection for selection in selections if self._logs_calls(selection)]
        self._callback.log_torch_events(
            any(
                selection.instruments & {"operators", "tensors", "collectives"}
                for selection in selections
            )
        )
        if self._callbacks is not None:
            self._callbacks.log(
                essential_calls=bool(logged),
                all_calls=any(selection.all_calls for selection in logged),
                nvtx_starts=any("ranges" in selection.instruments for selection in selections),
                stack_frames=any(
                    "local_memory_total" in selection.tables.get("kernels", Choice()).columns
                    for selection in selections
                ),
            )

    def _filter_calls(self) -> None:
        """Have CUPTI make records of the calls that some member wants, and of no others.

        This is only a saving: each decoder filters too, for libraries that cannot.
        """
        selections = [member.decoder.selection for member in self.members]
        for kind in self._enabled & _calls.DOMAINS.keys():
            users = [selection for selection in selections if kind in self.needed(selection)]
            wanted = _calls.essential(kind) if users else frozenset()
            if any(user.all_calls or "api_calls" not in user.tables for user in users):
                wanted = _calls.all_but_noisy(kind)
            for call in _calls.names(kind):
                with ignoring_cupti_errors("the decoder filters calls too"):
                    self._record_call(kind, call, call in wanted)

    @abstractmethod
    def fit(self, selection: Selection) -> Selection:
        """The part of a selection that this backend can record."""

    @abstractmethod
    def set_clock(self) -> None:
        """Give CUPTI our clock. This also makes it relate the GPU's clock to the host's afresh."""

    @abstractmethod
    def _timestamp(self) -> int: ...

    @abstractmethod
    def _enable(self, kind: ActivityKind, selection: Selection) -> None: ...

    @abstractmethod
    def _disable(self, kind: ActivityKind) -> None: ...

    @abstractmethod
    def _record_call(self, kind: ActivityKind, call: int, record: bool) -> None: ...

    @abstractmethod
    def _turn_on(self, attribute: ActivityAttr) -> None: ...

    @abstractmethod
    def _dropped(self) -> int: ...

    @abstractmethod
    def _restore(self) -> None:
        """Leave CUPTI's settings as the next tool expects them."""
