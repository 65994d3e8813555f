"""`Source`: one stream of CUPTI buffers, shared by the monitors that it can serve."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress

from cuda_monitor._errors import CuptiError, UnavailableError
from cuda_monitor._native.buffers.queue import Collector
from cuda_monitor._native.host import callback
from cuda_monitor.cupti import Subscriber, _calls, _control, _driver
from cuda_monitor.cupti._enums import ActivityAttr, ActivityKind
from cuda_monitor.cupti._records import FAMILY_OF
from cuda_monitor.recording import attributes, process
from cuda_monitor.recording.selection import Selection
from cuda_monitor.recording.session.callbacks import Callbacks, needs_gate
from cuda_monitor.recording.sink import Sink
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
_PREREQUISITES = {
    ActivityKind.MEMCPY2: [ActivityKind.MEMCPY],
    ActivityKind.CUDA_EVENT: [ActivityKind.SYNCHRONIZATION],
    ActivityKind.MARKER_DATA: [ActivityKind.MARKER],
    ActivityKind.EXTERNAL_CORRELATION: [ActivityKind.RUNTIME, ActivityKind.DRIVER],
}


class Source(ABC):
    """A collector, a subscription if one was to be had, and the kinds enabled for their sinks.

    The session's lock guards it.
    """

    records: str

    def __init__(self) -> None:
        self.collector = Collector()
        self.subscriber: Subscriber | None = None
        self.sinks: list[Sink] = []
        self.has_disabled = False
        self._ended: set[Sink] = set()
        self._enabled: set[ActivityKind] = set()
        self._callbacks: Callbacks | None = None
        self._waiting_for_cuda: dict[ActivityKind, Selection] = {}

    def watch_callbacks(self, *, traced_before: bool) -> None:
        """Call once, before the first `attach`. Between tracings, no unloading is seen."""
        if self.subscriber is not None:
            self._callbacks = Callbacks(self.subscriber, self.collector, is_v2=self.records == "v2")
            self._callbacks.guard_names(missed_unloads=traced_before)

    def can_serve(self, selection: Selection) -> bool:
        """Whether this selection can join without disturbing the others."""
        return True

    def attach(self, sink: Sink) -> None:
        """From now on, give `sink` the records that it selects."""
        sink.decoder.use_call_log(_calls.DOMAINS, self._logs_calls(sink.selection))
        self.open_window(sink)
        self.sinks.append(sink)
        with self._switching():
            attributes.turn_on(sink.selection, self._turn_on)
            self._update_call_log()
            self._enable_all(sink)
            self._filter_calls()

    def open_window(self, sink: Sink) -> None:
        """Give `sink` the records that are made from now on."""
        self.collector.open_window(sink.decoder)

    def end_window(self, sink: Sink) -> None:
        """Give `sink` no later buffer, and charge it with no later drop."""
        self.collector.end_window(sink.decoder)
        self.collector.forget_launches()  # Any from now on is another thread's.
        self.flush()
        self._ended.add(sink)

    def hasten(self, sink: Sink) -> None:  # noqa: B027 (optional)
        """If later records hold back an ended window's, and nobody needs them, make no more."""

    def detach(self, sink: Sink) -> None:
        """Give `sink` nothing more. If others go on, stop recording what only it needed."""
        self.collector.remove(sink.decoder)
        self._ended.discard(sink)
        if sink in self.sinks:
            self.sinks.remove(sink)
        # Turning an API kind off and on again is reported to end per-node graph records.
        needed = {k for other in self.sinks for k in self.needed(other.selection)}
        self._waiting_for_cuda = {k: s for k, s in self._waiting_for_cuda.items() if k in needed}
        with self._switching():
            if self.sinks:
                self._turn_off(self._enabled - needed - _calls.DOMAINS.keys())
            self._update_call_log()
            self._filter_calls()

    def flush(self, *, forced: bool = False) -> None:
        """Have CUPTI deliver its buffers, and wait until they are decoded."""
        with suppress(CuptiError):  # After a fatal CUDA error, keep what has arrived.
            _control.flush(forced=forced)
        under_way = callback.under_way()  # Any other is logged by now, and so decoded next.
        dropped_calls, dropped = self.collector.catch_up(), 0
        with suppress(CuptiError):
            dropped = self._dropped()
        for sink in set(self.sinks) - self._ended:
            sink.calls_under_way = under_way
            sink.problems += Health(dropped + dropped_calls * self._logs_calls(sink.selection))
        while self._waiting_for_cuda and process.devices():
            with suppress(CuptiError):
                self._try_to_enable(*self._waiting_for_cuda.popitem())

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

    def close(self, *, finalized: bool = False) -> None:
        """After `disable_all`: give CUPTI back, unless it is gone already, and free the pool."""
        if self.subscriber is not None and finalized:
            self.subscriber._forget()
        elif not finalized:
            if self._callbacks is not None:
                self._callbacks.close()
            if not self.is_on:
                with suppress(CuptiError):
                    self._restore()
            if self.subscriber is not None:
                with suppress(CuptiError):
                    self.subscriber.unsubscribe()
        self.sinks.clear()
        self.collector.close()

    def needed(self, selection: Selection) -> list[ActivityKind]:
        """The kinds to enable for a selection, each after its prerequisites."""
        kinds = selection.kinds
        if self._logs_calls(selection):
            kinds -= _calls.DOMAINS.keys()
        ordered = [k for kind in sorted(kinds) for k in (*_PREREQUISITES.get(kind, ()), kind)]
        return [kind for kind in dict.fromkeys(ordered) if kind in FAMILY_OF]

    def _logs_calls(self, selection: Selection) -> bool:
        """Whether API calls come from the subscriber callback, which is cheaper than records."""
        wanted = "api_calls" in selection.tables and not selection.all_calls
        return wanted and self.subscriber is not None

    @contextmanager
    def _switching(self) -> Iterator[None]:
        """For changing kinds. CUPTI's worker thread and a module load can deadlock with that."""
        with suppress(CuptiError):  # Even if all is off: the first kind would wake it for the next.
            _control.rest_worker(True)
        try:
            if self.is_on:
                self.flush()
            yield
        finally:
            with suppress(CuptiError):
                _control.rest_worker(False)

    def _enable_all(self, sink: Sink) -> None:
        needed = self.needed(sink.selection)
        if dumped := DUMPED.intersection(needed, self._enabled):
            self._turn_off(dumped)
        missing = [kind for kind in needed if kind not in self._enabled]
        work, dumps = ([kind for kind in missing if kind in group] for group in (GPU_WORK, DUMPED))
        # Dumped records are slow to fill in, and other threads' could push their buffer out.
        callbacks = self._callbacks if work or dumps else None
        with callbacks.between_launches() if callbacks else nullcontext():
            self._enable_work(work, sink)
            for kind in dumps:
                self._try_to_enable(kind, sink.selection)
        for kind in missing:
            if kind not in GPU_WORK | DUMPED:
                self._try_to_enable(kind, sink.selection)

    def _enable_work(self, kinds: list[ActivityKind], sink: Sink) -> None:
        for kind in kinds:
            self._try_to_enable(kind, sink.selection)

    def _try_to_enable(self, kind: ActivityKind, selection: Selection) -> None:
        if kind == ActivityKind.ENVIRONMENT and not process.devices():
            self._waiting_for_cuda[kind] = selection  # CUPTI refuses it until CUDA is initialised.
            return
        if kind == ActivityKind.GRAPH_TRACE:
            if self._callbacks is None:
                raise UnavailableError(
                    "Graph-level tracing is not safe without CUPTI's subscription, which another"
                    " tool keeps (torch.profiler does, once it has run). Use the 'default' preset."
                )
            self._callbacks.guard_graphs()
        try:
            self._enable(kind, selection)
        except CuptiError:
            if selection.is_required(kind):
                raise
            return
        self._enabled.add(kind)
        if kind == ActivityKind.GRAPH_TRACE and self._callbacks is not None:
            self._callbacks.note_new_graphs()

    def _turn_off(self, kinds: Collection[ActivityKind], patience: float = _PATIENCE) -> bool:
        if needs_gate() and not DUMPED.issuperset(kinds):
            _driver.wait_for_locks()  # The gate cannot see calls from before the subscription.
            if not self.collector.disable_alone(kinds, patience):
                return False
        else:
            for kind in kinds:
                with suppress(CuptiError):
                    self._disable(kind)
        self._note_off(kinds)
        return True

    def _note_off(self, kinds: Collection[ActivityKind]) -> None:
        self._enabled.difference_update(kinds)
        self.has_disabled |= bool(kinds)
        if ActivityKind.GRAPH_TRACE in kinds and self._callbacks is not None:
            self._callbacks.forget_graphs()

    def _update_call_log(self) -> None:
        if self._callbacks is not None:
            self._callbacks.log_calls(any(self._logs_calls(s.selection) for s in self.sinks))

    def _filter_calls(self) -> None:
        """Have CUPTI make records of the calls that some sink wants, and of no others."""
        for kind in self._enabled & _calls.DOMAINS.keys():
            self._filter(
                kind, [s.selection for s in self.sinks if kind in self.needed(s.selection)]
            )

    def _filter(self, kind: ActivityKind, users: list[Selection]) -> None:
        # Only a saving: each decoder filters too, for libraries that cannot.
        everything = _calls.names(kind).keys()
        wanted = _calls.essential(kind) if users else frozenset()
        if any(user.all_calls or "api_calls" not in user.tables for user in users):
            wanted = frozenset(everything - _calls.noisy(kind))
        for call in everything:
            with suppress(CuptiError):
                self._record_call(kind, call, call in wanted)

    @abstractmethod
    def fit(self, selection: Selection) -> Selection:
        """The part of a selection that this source can record."""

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
