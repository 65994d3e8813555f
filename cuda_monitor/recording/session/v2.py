"""The source of user-defined records."""

from __future__ import annotations

import time

from cuda_monitor._errors import CuptiError, UnavailableError
from cuda_monitor.cupti import Subscriber
from cuda_monitor.cupti._enums import ActivityAttr, ActivityKind, Result, ThreadIdType
from cuda_monitor.cupti._records import FAMILY_OF
from cuda_monitor.recording import attributes
from cuda_monitor.recording.selection import Selection
from cuda_monitor.recording.session.backend import DUMPED, Source
from cuda_monitor.recording.sink import Sink

_BUFFER_TAKEUP_SECONDS = 0.1
_CLOSING_FLUSHES = 3


class V2Source(Source):
    """A v2 subscription.

    A kind's fields cannot change without a gap in its records, so they are fixed for the life of
    the source. A `wide` source asks for all of them, and so can serve nearly any later monitor.
    """

    records = "v2"
    subscriber: Subscriber

    def __init__(self, *, shared: bool, wide: bool) -> None:
        super().__init__()
        self._wide = wide
        self._fields: dict[ActivityKind, list[int]] = {}
        try:
            self.subscriber = Subscriber(shared=shared, _callback=self.collector.callbacks["calls"])
            self.subscriber.set_user_defined_records(True)
            self.subscriber.set_attribute(ActivityAttr.THREAD_ID_TYPE, ThreadIdType.SYSTEM)
            self.subscriber.set_buffer_callbacks(*self.collector.callbacks["v2"])
        except BaseException:
            self.close()
            raise

    def can_serve(self, selection: Selection) -> bool:
        selection = self.fit(selection)
        return all(
            set(selection.fields(kind)) <= set(self._fields[kind])
            for kind in self.needed(selection)
            if kind in self._fields
        )

    def fit(self, selection: Selection) -> Selection:
        return attributes.fit(selection, is_v2=True)

    def open_window(self, sink: Sink) -> None:
        """Open a window, and close the buffers from before it, so that new records fall inside."""
        super().open_window(sink)
        # A flush passes over a buffer that a thread is only just taking into use.
        deadline = time.monotonic() + _BUFFER_TAKEUP_SECONDS
        for _ in range(_CLOSING_FLUSHES if self._enabled else 0):
            while self.collector.lent_before(sink.decoder)[0] and time.monotonic() < deadline:
                time.sleep(0.0001)
            self.flush()
            if not any(self.collector.lent_before(sink.decoder)):
                break

    def _enable(self, kind: ActivityKind, selection: Selection) -> None:
        family = FAMILY_OF[kind]
        fields = self._fields.get(kind) or selection.fields(kind)
        if self._wide or not fields:
            fields = fields + [
                recipe.field
                for name, recipe in family.columns.items()
                if (family.table, name) not in attributes.COLUMN_ATTRIBUTES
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
