"""`Callbacks`: which of a source's subscriber callbacks are on.

They serve the call log, and `guards`, `gate` and `ration` in `_native` against faults of CUPTI.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cuda_monitor._errors import CuptiError
from cuda_monitor._native.buffers.queue import Collector
from cuda_monitor._native.workarounds import quiesce
from cuda_monitor.cupti import Subscriber, _calls, _driver, library
from cuda_monitor.cupti._enums import ActivityKind, CallbackDomain, ResourceCallback

_STALE_NAME_VERSIONS = range(130000, 130401)
_FIRST_THAT_DISABLES_SAFELY = 130001
_LAUNCH_PATIENCE = 0.25
_LEAVING_PATIENCE = 0.5
# If other threads launched during a stop, CUPTI can report drops to a monitor that starts at once.
_BUSY_LEAVING_SECONDS = 0.1


def has_stale_names() -> bool:
    """Whether this CUPTI can give a kernel the name of one whose module was unloaded."""
    return library.load().version in _STALE_NAME_VERSIONS


def needs_gate() -> bool:
    """Whether this CUPTI can deadlock if a kind is disabled while another thread is in CUDA."""
    return library.load().version < _FIRST_THAT_DISABLES_SAFELY


class Callbacks:
    """Keeps as few callbacks on as will do, since each costs every call that it is on for."""

    def __init__(self, subscriber: Subscriber, collector: Collector, *, is_v2: bool) -> None:
        self._subscriber = subscriber
        self._collector = collector
        self._logging = self._pausing = self._guarding_graphs = self._saw_calls = False
        self._on: dict[ActivityKind, set[int]] = {kind: set() for kind in _calls.DOMAINS}
        collector.set_guards(
            subscriber._handle(), is_v2, _calls.kernel_launches(), _calls.graph_launches()
        )
        self._gated = _calls.gated() if needs_gate() else frozenset()
        if self._gated:
            collector.use_gate()
        self._update_calls()

    def guard_names(self, *, missed_unloads: bool) -> None:
        """Note kernels' names once a module is unloaded, or now if that may have happened."""
        if has_stale_names():
            self._switch(CallbackDomain.RESOURCE, ResourceCallback.MODULE_UNLOAD_STARTING, True)
            if missed_unloads:
                self._collector.note_names()

    def guard_graphs(self) -> None:
        """Within `between_launches`, before enabling graph-level tracing: no graph is new yet."""
        quiesce.wait(_LAUNCH_PATIENCE)  # A launch that lost its core short of the lock would crash.
        self.wait_for_launches()
        self._guarding_graphs = True
        self._collector.guard_graphs()
        for call in _calls.graph_launches():  # Unlike the other callbacks, these must not fail.
            self._subscriber._switch(CallbackDomain.DRIVER_API, call, True)
            self._on[ActivityKind.DRIVER].add(call)
        self._saw_calls = True

    def note_new_graphs(self) -> None:
        """Call after enabling it."""
        self._switch(CallbackDomain.RESOURCE, ResourceCallback.GRAPHEXEC_CREATED, True)

    def forget_graphs(self) -> None:
        """Call after disabling it: whatever is instantiated from now on is old to the next."""
        self._switch(CallbackDomain.RESOURCE, ResourceCallback.GRAPHEXEC_CREATED, False)
        self._collector.forget_graphs()
        self._guarding_graphs = False
        self._update_calls()

    def log_calls(self, on: bool) -> None:
        """Log the essential API calls, or stop."""
        self._logging = on
        self._collector.log_calls(on)
        self._update_calls()

    @contextmanager
    def between_launches(self) -> Iterator[None]:
        """Run a short block while no other thread is giving the GPU work, if that can be had."""
        try:
            if not self._gated:
                self._pausing = True
                self._collector.use_gate()
                self._update_calls()
            self.wait_for_launches()
            yield
        finally:
            self._collector.resume_calls()
            if not self._gated:
                self._pausing = False
                self._collector.retire_gate()
                self._update_calls()

    def wait_for_launches(self) -> None:
        """Within `between_launches`: wait for those in progress, and hold new ones afresh."""
        _driver.wait_for_locks()  # The gate cannot see calls from before their callbacks.
        self._collector.pause_calls(_LAUNCH_PATIENCE)

    def _update_calls(self) -> None:
        was_noting_names = self._collector.is_noting_names
        wanted = {kind: set(_calls.logged(kind) if self._logging else ()) for kind in self._on}
        wanted[ActivityKind.DRIVER].update(
            self._gated,
            _calls.gpu_work() if self._pausing else (),
            _calls.graph_launches() if self._guarding_graphs else (),
            _calls.kernel_launches() if was_noting_names else (),
        )
        for kind, calls in wanted.items():
            for call in sorted(calls ^ self._on[kind]):
                self._switch(_calls.DOMAINS[kind], call, call in calls)
                self._on[kind] ^= {call}
                self._saw_calls = True
        if self._collector.is_noting_names and not was_noting_names:
            self._collector.note_names()  # A module was unloaded as its callbacks were turned off.

    def close(self) -> None:
        """Call before unsubscribing, which frees what CUPTI uses in the middle of a callback."""
        self._collector.retire_gate()
        for domain in (CallbackDomain.RESOURCE, *_calls.DOMAINS.values()):
            self._switch(domain, None, False)
        if self._collector.saw_launch:
            time.sleep(_BUSY_LEAVING_SECONDS)
        if self._saw_calls or self._collector.is_noting_names:
            quiesce.wait(_LEAVING_PATIENCE)

    def _switch(self, domain: CallbackDomain, callback: int | None, on: bool) -> None:
        with suppress(CuptiError):  # An older library lacks the newer callbacks.
            self._subscriber._switch(domain, callback, on)
