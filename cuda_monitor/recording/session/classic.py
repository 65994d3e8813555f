"""The source of classic records."""

from __future__ import annotations

from array import array
from contextlib import suppress
from functools import cache

from cuda_monitor._errors import CuptiError
from cuda_monitor._support import warn
from cuda_monitor.cupti import Subscriber, _classic, _control, library
from cuda_monitor.cupti._enums import ActivityAttr, ActivityKind, Result, ThreadIdType
from cuda_monitor.cupti._values import check
from cuda_monitor.recording import attributes, graph_limit, layouts
from cuda_monitor.recording.selection import Selection
from cuda_monitor.recording.session import other_profilers
from cuda_monitor.recording.session.backend import DUMPED, GPU_WORK, Source
from cuda_monitor.recording.session.callbacks import needs_gate
from cuda_monitor.recording.sink import Sink


@cache
def _layout() -> array[int]:
    return layouts.classic_layout(_classic.record_size)


class ClassicSource(Source):
    """The process's one classic client. It works without a subscription if the holder is idle."""

    records = "classic"

    def __init__(self, refusal: CuptiError | None = None) -> None:
        """`refusal` is CUPTI's answer to a v2 subscription, which may name the holder."""
        super().__init__()
        self._before: dict[ActivityAttr, int] = {}
        try:
            self._subscribe(refusal)
            graph_limit.lift()
            self.collector.set_classic_layout(_layout())
            self._set(ActivityAttr.THREAD_ID_TYPE, ThreadIdType.SYSTEM)
            # A flush can crash a thread that is adding a record to a buffer of its own.
            with suppress(CuptiError):  # Before 12.3 there are no such buffers.
                self._set(ActivityAttr.PER_THREAD_ACTIVITY_BUFFER, False)
            self.collector.share_buffers()
            _classic.register_callbacks(*self.collector.callbacks["classic"])
            with suppress(CuptiError):
                # A launch that outlasted the last stop may have left a buffer open.
                _control.flush(forced=not graph_limit.applies())
            with suppress(CuptiError):
                self._dropped()  # Reading resets the count of whoever came before.
        except BaseException:
            self.close()
            raise

    def _subscribe(self, refusal: CuptiError | None) -> None:
        try:
            self.subscriber = Subscriber(_callback=self.collector.callbacks["calls"], _classic=True)
        except CuptiError as error:
            if error.code != Result.ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED:
                raise
            other_profilers.require_idle_holder(refusal or error)

    def fit(self, selection: Selection) -> Selection:
        selection = attributes.fit(selection, is_v2=False)
        return layouts.fit(selection, _layout(), library.load().release)

    def needed(self, selection: Selection) -> list[ActivityKind]:
        """Peer copies come with the other copies. Enabling them as well slows every graph node."""
        return [kind for kind in super().needed(selection) if kind != ActivityKind.MEMCPY2]

    def flush(self, *, forced: bool = False) -> None:
        if forced:
            self.collector.charge_forced_flush()
        super().flush(forced=forced)
        self._notice_spent_ration()

    def open_window(self, sink: Sink) -> None:
        if self.is_on:
            self.flush()  # What was dropped or cut short so far is not the new sink's loss.
        super().open_window(sink)

    def hasten(self, sink: Sink) -> None:
        if self.sinks == [sink] and self.is_on and not needs_gate():
            self.disable_all()

    def close(self, *, finalized: bool = False) -> None:
        if finalized:
            self.collector.renew_ration()
        super().close(finalized=finalized)

    def _notice_spent_ration(self) -> None:
        if not self.collector.take_ration_spent():
            return
        self.has_disabled = True
        if self.collector.is_rationing:  # It met a start, so some of the kinds are on again.
            for kind in sorted(self._enabled & GPU_WORK):
                self._enable_guarded(kind)
        else:
            self._note_off(self._enabled & GPU_WORK)
        for sink in set(self.sinks) - self._ended:
            if sink.selection.kinds & GPU_WORK:
                sink.note(f"tracing of GPU work ended early, as {graph_limit.REASON}")
                warn(f"GPU work is no longer traced, as {graph_limit.REASON}.")

    def _set(self, attribute: ActivityAttr, value: int) -> None:
        if attribute not in self._before:
            self._before[attribute] = _classic.swap_attribute(attribute, value)

    def _enable_work(self, kinds: list[ActivityKind], sink: Sink) -> None:
        """A launch that slipped past the hold may leave a record that blocks all later ones."""
        was_off = not self.is_on
        super()._enable_work(kinds, sink)
        if kinds and was_off and self._callbacks is not None:
            self._callbacks.wait_for_launches()
            if self.collector.pending():  # Those launches began before the start, and so can go.
                self.collector.open_window(sink.decoder)
                self.flush(forced=True)

    def _enable(self, kind: ActivityKind, selection: Selection) -> None:
        if kind == ActivityKind.GRAPH_TRACE or (kind in GPU_WORK and graph_limit.applies()):
            self._enable_guarded(kind)
            if kind == ActivityKind.CONCURRENT_KERNEL and self.subscriber is None:
                warn(f"No guard is on, as another tool has subscribed. {graph_limit.REASON}.")
        else:
            _classic.enable(kind, dump=kind in DUMPED)

    def _enable_guarded(self, kind: ActivityKind) -> None:
        result = self.collector.enable_guarded(kind, graph_limit.applies())
        check("cuptiActivityEnable", result, f"kind {kind.name}")

    def _disable(self, kind: ActivityKind) -> None:
        _classic.disable(kind)

    def _record_call(self, kind: ActivityKind, call: int, record: bool) -> None:
        _classic.record_call(kind, call, record)

    def _turn_on(self, attribute: ActivityAttr) -> None:
        self._set(attribute, True)

    def _dropped(self) -> int:
        return _classic.dropped_records()

    def _restore(self) -> None:
        for attribute, value in self._before.items():
            with suppress(CuptiError):
                _classic.swap_attribute(attribute, value)
