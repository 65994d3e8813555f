"""`Callbacks`: which of a source's subscriber callbacks are on.

They serve the call log, and the guards in `_native.guards` against two faults of CUPTI.
"""

from __future__ import annotations

from contextlib import suppress

from cuda_monitor._errors import CuptiError
from cuda_monitor._native.collector import Collector
from cuda_monitor.cupti import Subscriber, _calls, library
from cuda_monitor.cupti._enums import ActivityKind, CallbackDomain, ResourceCallback

_STALE_NAME_VERSIONS = range(130000, 130401)


def has_stale_names() -> bool:
    """Whether this CUPTI can give a kernel the name of one whose module was unloaded."""
    return library.load().version in _STALE_NAME_VERSIONS


class Callbacks:
    """Keeps as few callbacks on as will do, since each costs every call that it is on for."""

    def __init__(self, subscriber: Subscriber, collector: Collector, *, is_v2: bool) -> None:
        self._subscriber = subscriber
        self._collector = collector
        self._logging = self._guarding_graphs = False
        collector.set_guards(
            subscriber._handle(), is_v2, _calls.kernel_launches(), _calls.graph_launches()
        )

    def guard_names(self, *, missed_unloads: bool) -> None:
        """Note kernels' names once a module is unloaded, or now if that may have happened."""
        if has_stale_names():
            self._switch(CallbackDomain.RESOURCE, ResourceCallback.MODULE_UNLOAD_STARTING, True)
            if missed_unloads:
                self._collector.note_names()

    def guard_graphs(self) -> None:
        """Call before enabling graph-level tracing: no graph counts as new yet."""
        self._guarding_graphs = True
        self._collector.guard_graphs()
        for call in _calls.graph_launches():
            self._subscriber._switch(CallbackDomain.DRIVER_API, call, True)

    def note_new_graphs(self) -> None:
        """Call after enabling it."""
        self._switch(CallbackDomain.RESOURCE, ResourceCallback.GRAPHEXEC_CREATED, True)

    def forget_graphs(self) -> None:
        """Call after disabling it: whatever is instantiated from now on is old to the next."""
        self._switch(CallbackDomain.RESOURCE, ResourceCallback.GRAPHEXEC_CREATED, False)
        self._collector.forget_graphs()
        self._guarding_graphs = False

    def log_calls(self, on: bool) -> None:
        """Log the essential API calls, or stop."""
        if on == self._logging:
            return
        self._logging = on
        self._collector.log_calls(on)
        guarded = _calls.graph_launches() if self._guarding_graphs else frozenset()
        for kind, domain in _calls.DOMAINS.items():
            for call in _calls.essential(kind):
                self._switch(domain, call, on or (kind == ActivityKind.DRIVER and call in guarded))
        if self._collector.is_noting_names:
            self._collector.note_names()

    def _switch(self, domain: CallbackDomain, callback: int, on: bool) -> None:
        with suppress(CuptiError):  # An older library lacks the newer callbacks.
            self._subscriber._switch(domain, callback, on)
