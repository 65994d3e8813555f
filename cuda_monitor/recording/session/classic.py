"""The backend for classic records, which have fixed fields and one client a process."""

from __future__ import annotations

import logging
from array import array
from collections.abc import Callable, Sequence
from functools import cache

from cuda_monitor._errors import CuptiError, UnavailableError
from cuda_monitor._native import abi
from cuda_monitor._native.decode.decoder import Decoder
from cuda_monitor._native.host import clock
from cuda_monitor._support import warn
from cuda_monitor.cupti import Subscriber, _classic, _control, _driver
from cuda_monitor.cupti._enums import ActivityAttr, ActivityKind, Result, ThreadIdType
from cuda_monitor.cupti._records import FAMILY_OF
from cuda_monitor.cupti._values import check, ignoring_cupti_errors, split_layout
from cuda_monitor.cupti.quirks import Quirk
from cuda_monitor.recording.selection import Selection
from cuda_monitor.recording.session import fitting, other_profilers
from cuda_monitor.recording.session.backend import DUMPED, GPU_WORK, Backend
from cuda_monitor.recording.session.member import Member

_GRAPH_DANGER = (
    "this CUPTI can destroy the CUDA context if it goes on tracing graphs. Start the first monitor"
    " before CUDA is initialised, or use CUPTI 12.8, or 13.0 Update 1 and newer"
)
_log = logging.getLogger(__name__)
_has_pinned_buffers = False
_given_clock: tuple[int, int] | None = None
"""The `_clock_state` when CUPTI was last given our clock."""


def classic_layout(record_size: Callable[[int], int]) -> array[int]:
    """The layout of the library whose records have these sizes.

    No two versions of a struct have the same size, so the size tells the version. A record longer
    than the newest known struct is from a newer CUPTI, which only appends members.
    """
    versions: dict[int, dict[int, Sequence[int]]] = {}
    for kind, size, fields in split_layout(abi.classic_structs()):
        versions.setdefault(kind, {})[size] = fields
    words = array("I")
    for kind in ActivityKind:
        if size := record_size(kind):
            known = versions.get(FAMILY_OF[kind].kinds[0], {}) if kind in FAMILY_OF else {}
            is_newer = known and size > max(known)
            fields = next(reversed(known.values())) if is_newer else known.get(size, ())
            words.extend((kind, size, len(fields) // 4, *fields))
    return words


@cache
def _layout() -> array[int]:
    return classic_layout(_classic.record_size)


class ClassicBackend(Backend):
    """It works without a subscription if torch.profiler keeps that, and is idle."""

    records = "classic"

    def __init__(self, refusal: CuptiError | None = None) -> None:
        """`refusal` is CUPTI's answer to a v2 subscription, which may name the holder."""
        super().__init__()
        self._before: dict[ActivityAttr, int] = {}
        self._skipped_kinds: set[ActivityKind] = set()
        self._needs_budget = False
        try:
            self.queue.set_classic_layout(_layout())
            self.queue.share_buffers()
            self._set_up(refusal)
        except BaseException:
            self.close()
            raise

    def _set_up(self, refusal: CuptiError | None) -> None:
        self._subscribe(refusal)
        self._needs_budget = Quirk.GRAPH_BUFFER_REUSE in self.quirks and not _pin_buffers()
        if Quirk.GRAPH_BUFFER_REUSE in self.quirks:
            self.workarounds.count_records()
        self._set(ActivityAttr.THREAD_ID_TYPE, ThreadIdType.SYSTEM)
        # A flush can crash a thread that is adding a record to a buffer of its own.
        with ignoring_cupti_errors("there are no per-thread buffers before 12.3"):
            self._set(ActivityAttr.PER_THREAD_ACTIVITY_BUFFER, False)
        _classic.register_callbacks(*self.queue.callbacks["classic"])
        with ignoring_cupti_errors("there may be nothing to flush yet"):
            # A launch that outlasted the last stop may have left a buffer open.
            _control.flush(forced=not self._needs_budget)
        with ignoring_cupti_errors("nothing has been dropped yet"):
            self._dropped()  # Reading resets the count of whoever came before.
        # If another tool has replaced the clock since, `attach` finds that out.
        if Quirk.CLOCK_SET_AGAIN not in self.quirks or _given_clock != _clock_state():
            self.set_clock()

    def _subscribe(self, refusal: CuptiError | None) -> None:
        try:
            self.subscriber = Subscriber(_callback=self._callback.addresses, _classic=True)
        except CuptiError as error:
            if error.code != Result.ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED:
                raise
            other_profilers.require_idle_holder(refusal or error)
            _log.debug("torch.profiler keeps the subscription. Going on without one.")
        other_profilers.require_no_enabled_kinds()
        if self.subscriber is not None and other_profilers.daemon_is_yet_to_subscribe():
            _log.debug("Leaving the subscription to Kineto's daemon.")
            self.subscriber.unsubscribe()
            self.subscriber = None

    def fit(self, selection: Selection) -> Selection:
        if self._needs_budget and self.subscriber is None and selection.kinds & GPU_WORK:
            raise UnavailableError(
                "GPU work cannot be traced safely, since torch.profiler keeps the subscription"
                f" that our guard needs, and {_GRAPH_DANGER}."
            )
        return fitting.fit(selection, _layout())

    def set_clock(self) -> None:
        _classic.set_clock(clock.address())
        note_clock_given()

    def needed(self, selection: Selection) -> list[ActivityKind]:
        """Peer copies come with the other copies. Enabling them as well slows every graph node."""
        return [kind for kind in super().needed(selection) if kind != ActivityKind.MEMCPY2]

    def flush(self, *, forced: bool = False) -> None:
        if forced:
            self.workarounds.charge_forced_flush()
        super().flush(forced=forced)
        if self.workarounds.take_budget_enforced():
            self._note_budget_enforced()

    def open_window(self, decoder: Decoder) -> None:
        if self.is_on:
            self.flush()  # What was dropped or cut short so far is not the new member's loss.
        super().open_window(decoder)

    def hasten(self, member: Member) -> None:
        if self.members == [member] and self.is_on and Quirk.DISABLE_DEADLOCK not in self.quirks:
            self.disable_all()

    def trace_work(self, member: Member, on: bool, patience: float) -> bool:
        if Quirk.DISABLE_DEADLOCK in self.quirks:
            raise UnavailableError("this CUPTI can stop tracing only once the GPU is idle")
        if self.subscriber is None:
            raise UnavailableError("torch.profiler keeps the subscription that it needs")
        kinds = self._skipped_kinds - self._enabled if on else self._enabled & GPU_WORK
        if not kinds or member.has_window_ended or not (on or self.members == [member]):
            return True
        with self._switching():
            result = self.workarounds.switch_between_calls(sorted(kinds), on, patience)
        if result is None:
            return False
        self._skipped_kinds, member.has_skipped_work = kinds, True
        if on:
            self._enabled |= kinds
        else:
            self._note_off(kinds)
        check("cuptiActivityEnable" if on else "cuptiActivityDisable", result)
        return True

    def close(self, *, finalized: bool = False) -> None:
        if finalized:
            self.workarounds.renew_budget()
        super().close(finalized=finalized)

    def _note_budget_enforced(self) -> None:
        _log.debug("GRAPH_BUFFER_REUSE: a graph launch has ended the tracing of GPU work.")
        self.has_disabled = True
        if self.workarounds.is_budgeting:  # A start came in between, and enabled some kinds again.
            for kind in sorted(self._enabled & GPU_WORK):
                self._enable_guarded(kind)
        else:
            self._note_off(self._enabled & GPU_WORK)
        for member in self.members:
            if not member.has_window_ended and member.decoder.selection.kinds & GPU_WORK:
                member.note(f"tracing of GPU work ended early, as {_GRAPH_DANGER}")
                warn(f"GPU work is no longer traced, as {_GRAPH_DANGER}.")

    def _set(self, attribute: ActivityAttr, value: int) -> None:
        if attribute not in self._before:
            self._before[attribute] = _classic.swap_attribute(attribute, value)

    def _enable_work(self, kinds: list[ActivityKind], member: Member) -> None:
        """A launch that slipped past the pause may leave a record that blocks all later ones."""
        was_off = not self.is_on
        if was_off:
            with ignoring_cupti_errors("the count is only being reset"):
                # A launch that outlasted the last stop finds no buffer until a window is open.
                self._dropped()
        super()._enable_work(kinds, member)
        if kinds and was_off and self._callbacks is not None:
            self._callbacks.wait_for_launches()
            if self.queue.held():  # Those launches began before the start, and so can go.
                _log.debug("LAUNCH_DURING_ENABLE: discarding a launch that slipped past.")
                self.queue.open_window(member.decoder.native)
                self.flush(forced=True)

    def _enable(self, kind: ActivityKind, selection: Selection) -> None:
        if kind == ActivityKind.GRAPH_TRACE or (kind in GPU_WORK and self._needs_budget):
            self._enable_guarded(kind)
        else:
            _classic.enable(kind, dump=kind in DUMPED)

    def _enable_guarded(self, kind: ActivityKind) -> None:
        result = self.workarounds.enable_guarded(kind, self._needs_budget)
        check("cuptiActivityEnable", result, f"kind {kind.name}")

    def _timestamp(self) -> int:
        return _classic.timestamp()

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
            with ignoring_cupti_errors("the other attributes still need restoring"):
                _classic.swap_attribute(attribute, value)


def note_clock_given() -> None:
    """CUPTI has our clock now, and need not be given it again: see `Quirk.CLOCK_SET_AGAIN`."""
    global _given_clock
    _given_clock = _clock_state()


def _clock_state() -> tuple[int, int]:
    """CUPTI has to be given our clock again whenever this has changed."""
    return clock.offset_ns(), _control.finalize_count


def _pin_buffers() -> bool:
    """Have CUPTI keep its device buffers in pinned host memory, where reusing them is safe.

    False if it is too late: a context keeps the kind of buffer that it first had. The setting is
    never undone, for the sake of contexts that are made between monitors. But finalizing CUPTI may
    undo it, so each new backend calls this.
    """
    global _has_pinned_buffers
    had_pinned_buffers, _has_pinned_buffers = _has_pinned_buffers, False
    if had_pinned_buffers or not _driver.device_count():
        with ignoring_cupti_errors("confidential computing has no such memory"):
            was_set = _classic.swap_attribute(ActivityAttr.MEM_ALLOCATION_TYPE_HOST_PINNED, True)
            _has_pinned_buffers = (had_pinned_buffers and bool(was_set)) or not (
                _driver.device_count()
            )
    _log.debug("GRAPH_BUFFER_REUSE: buffers are pinned: %s.", _has_pinned_buffers)
    return _has_pinned_buffers
