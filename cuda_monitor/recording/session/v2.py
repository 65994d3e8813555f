"""The backend for v2 records, which hold only the selected fields."""

from __future__ import annotations

import time
from array import array

from cuda_monitor._errors import CuptiError, UnavailableError
from cuda_monitor._native.decode.decoder import Decoder
from cuda_monitor._native.host import clock
from cuda_monitor.cupti import Subscriber
from cuda_monitor.cupti._enums import ActivityAttr, ActivityKind, Result, ThreadIdType
from cuda_monitor.cupti._records import FAMILY_OF
from cuda_monitor.cupti._values import ignoring_cupti_errors
from cuda_monitor.recording.selection import NOTHING, Selection
from cuda_monitor.recording.session import fitting
from cuda_monitor.recording.session.backend import DUMPED, Backend
from cuda_monitor.recording.session.fitting import NeedsClassicRecordsError

_BUFFER_TAKEUP_SECONDS = 0.1
_CLOSING_FLUSHES = 3
_TICKS_WITHOUT_LAYOUT = 2


class V2Backend(Backend):
    """A v2 subscription.

    A kind's fields cannot change without a gap in its records, so they are fixed for the life of
    the backend. A `wide` one asks for all of them, and so can serve nearly any later monitor.
    """

    records = "v2"
    subscriber: Subscriber

    def __init__(self, *, shared: bool, wide: bool) -> None:
        super().__init__()
        self._wide = wide
        self._ticks_before_asking = _TICKS_WITHOUT_LAYOUT
        self._fields: dict[ActivityKind, list[int]] = {}
        try:
            self.subscriber = Subscriber(shared=shared, _callback=self._callback.addresses)
            self.subscriber.set_user_defined_records(True)
            self.subscriber.set_attribute(ActivityAttr.THREAD_ID_TYPE, ThreadIdType.SYSTEM)
            self.subscriber.set_buffer_callbacks(*self.queue.callbacks["v2"])
            self.set_clock()
        except BaseException:
            self.close()
            raise

    def can_serve(self, selection: Selection) -> bool:
        selection = self.fit(selection)
        return all(
            set(selection.fields.get(kind, ())) <= set(self._fields[kind])
            for kind in self.needed(selection)
            if kind in self._fields
        )

    @staticmethod
    def fit(selection: Selection) -> Selection:
        return fitting.fit(selection, None)

    def set_clock(self) -> None:
        # Converting to another clock costs accuracy here, so CUPTI's own is kept if it agrees.
        if self.has_our_clock(tolerance_ns=0):
            return
        with ignoring_cupti_errors("CUPTI's own clock may agree with ours"):
            self.subscriber.set_timestamp_callback(clock.address())
        if not self.has_our_clock():
            raise NeedsClassicRecordsError("This CUPTI does not take our clock for v2 records.")

    def flush_if_stale(self) -> None:
        super().flush_if_stale()
        # Finished records cannot be taken from a held buffer without their layout.
        self._ticks_before_asking -= bool(self._ticks_before_asking >= 0 and self.queue.held())
        if not self._ticks_before_asking:
            self._ticks_before_asking = -1
            # If the answer found no buffer, it would count as a record that the program has lost.
            if any(16 * self.queue.pool_bytes() <= each.budget.limit for each in self.members):
                self._ask_for_layout()

    def copy_held(self) -> tuple[bytes, bytes, array[int]]:
        self._ask_for_layout()
        return super().copy_held()

    def _ask_for_layout(self) -> None:
        """It comes only with a returned buffer. A list of the streams makes one at once."""
        _, _, layout = self.queue.copy_held(0)
        if layout or not self.queue.held() or ActivityKind.STREAM in self._enabled:
            return
        with self._switching(), ignoring_cupti_errors("the records will come in the end"):
            self._enable(ActivityKind.STREAM, NOTHING)
            self._disable(ActivityKind.STREAM)
        self.flush()

    def open_window(self, decoder: Decoder) -> None:
        """Open a window, and close the buffers from before it, so that new records fall inside."""
        super().open_window(decoder)
        # A flush passes over a buffer that a thread is only just taking into use.
        deadline = time.monotonic() + _BUFFER_TAKEUP_SECONDS
        for _ in range(_CLOSING_FLUSHES if self._enabled else 0):
            while self.queue.lent_before(decoder)[0] and time.monotonic() < deadline:
                time.sleep(0.0001)
            self.flush()
            if not any(self.queue.lent_before(decoder)):
                break

    def _enable(self, kind: ActivityKind, selection: Selection) -> None:
        family = FAMILY_OF[kind]
        fields = self._fields.get(kind) or selection.fields.get(kind, [])
        if self._wide or not fields:
            fields = fields + [
                recipe.field
                for name, recipe in family.columns.items()
                if (family.table, name) not in fitting.COLUMN_ATTRIBUTES
            ]
        choice = selection.tables.get(family.table)
        named = choice.required_columns & family.columns.keys() if choice else set()
        newest_required = max((family.columns[name].field for name in named), default=0)
        accepted = fields
        while True:
            try:
                self.subscriber.enable(kind, accepted, dump=kind in DUMPED)
                break
            except CuptiError as error:
                is_kernels = kind == ActivityKind.CONCURRENT_KERNEL
                if is_kernels and error.code == Result.ERROR_NOT_COMPATIBLE:
                    raise NeedsClassicRecordsError(
                        f"Another tool has used CUPTI's classic API ({error})."
                    ) from error
                # A library older than the headers refuses the newest fields, or ignores them.
                newest = max(accepted, default=0)
                if error.code != Result.ERROR_INVALID_PARAMETER or not newest:
                    raise
                if newest <= newest_required:
                    raise UnavailableError(
                        f"This CUPTI refuses the {family.table} field"
                        f" {family.fields(newest).name.lower()} ({error}). Leave it out, or use a"
                        " newer CUPTI."
                    ) from error
                accepted = [field for field in accepted if field != newest]
        self._fields[kind] = fields

    def _timestamp(self) -> int:
        return self.subscriber.timestamp()

    def _disable(self, kind: ActivityKind) -> None:
        self.subscriber.disable(kind)

    def _record_call(self, kind: ActivityKind, call: int, record: bool) -> None:
        self.subscriber.record_call(kind, call, record)

    def _turn_on(self, attribute: ActivityAttr) -> None:
        if not self.subscriber.get_attribute(attribute):
            self.subscriber.set_attribute(attribute, True)

    def _dropped(self) -> int:
        return self.subscriber.dropped_records()

    def _restore(self) -> None:
        if self.subscriber is not None:
            self.subscriber.set_user_defined_records(False)
