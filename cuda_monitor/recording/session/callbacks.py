"""`Callbacks`: decides which of a subscriber's callbacks are on.

The call log needs some, and so do the workarounds in `_native/workarounds`.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from cuda_monitor._native.host.callback import NVTX_START_CALLBACKS, SubscriberCallback
from cuda_monitor._native.origins import autograd, captures, scope_history
from cuda_monitor._native.workarounds import own_calls, quiesce
from cuda_monitor._native.workarounds.entry import Workarounds
from cuda_monitor.cupti import Subscriber, _calls, _driver, library
from cuda_monitor.cupti._enums import ActivityKind, CallbackDomain, ResourceCallback
from cuda_monitor.cupti._values import ignoring_cupti_errors
from cuda_monitor.cupti.quirks import Quirk

_LAUNCH_PATIENCE = 0.25
LEAVING_PATIENCE = 0.5
# If other threads launched during a stop, CUPTI can report drops to a monitor that starts at once.
_BUSY_LEAVING_SECONDS = 0.1
_log = logging.getLogger(__name__)


class Callbacks:
    """Keeps as few callbacks on as will do, since each costs every call that it is on for."""

    def __init__(
        self,
        subscriber: Subscriber,
        callback: SubscriberCallback,
        workarounds: Workarounds,
        *,
        is_v2: bool,
        traced_before: bool,
    ) -> None:
        """`traced_before` says that a module may have been unloaded while nobody listened."""
        self._subscriber = subscriber
        self._switch = partial(switch, subscriber)
        self._callback = callback
        self._workarounds = workarounds
        self._quirks = library.load().quirks
        self._on: dict[ActivityKind, set[int]] = {kind: set() for kind in _calls.DOMAINS}
        self._logs_essential_calls = self._logs_all_calls = self._logs_nvtx_starts = False
        self._is_pausing = self._guards_graphs = self._follows_graphs = self._was_used = False
        self._follows_captures = self._asks_for_frames = False
        # These calls pass the barrier all the time. Launches pass it during a pause as well.
        self._barrier_calls: frozenset[int] = frozenset()
        if Quirk.DISABLE_DEADLOCK in self._quirks:
            self._barrier_calls = _calls.locking()
        elif Quirk.FLUSH_RACE in self._quirks:
            self._barrier_calls = _calls.gpu_work() | _calls.module_changes()
        workarounds.use_subscriber(
            subscriber._handle(),
            is_v2,
            _calls.kernel_launches(),
            _calls.graph_launches(),
            _calls.per_thread_graph_launches(),
            _calls.instantiations(),
        )
        workarounds.name_barrier_calls(self._barrier_calls or _calls.gpu_work())
        if Quirk.FLUSH_RACE in self._quirks:
            workarounds.guard_flushes(_calls.module_changes())
        if self._barrier_calls:
            _log.debug("%d driver calls will pass the barrier.", len(self._barrier_calls))
            workarounds.use_barrier()
        self._update_calls()
        if Quirk.STALE_NAMES in self._quirks:
            self._switch(CallbackDomain.RESOURCE, ResourceCallback.MODULE_UNLOAD_STARTING, True)
            if traced_before:
                _log.debug("STALE_NAMES: noting each kernel's name at its launch.")
                workarounds.note_names()

    def prepare_switching(self) -> None:
        """From now on, count each call that must not meet a change of the kinds of GPU work."""
        was_counting = bool(self._barrier_calls)
        self._barrier_calls |= _calls.gpu_work() | _calls.module_changes()
        self._workarounds.name_barrier_calls(self._barrier_calls)
        if not was_counting:
            self._workarounds.use_barrier()
        self._update_calls()

    def guard_old_graphs(self) -> None:
        """Call within `between_launches`, before enabling graph-level tracing."""
        # A launch that lost its core just before the driver's lock would miss the guard, and crash.
        quiesce.wait(_LAUNCH_PATIENCE)
        self.wait_for_launches()
        self._guards_graphs = self._was_used = True
        self._workarounds.guard_old_graphs(True)
        for call in _calls.graph_launches():  # Unlike the other callbacks, these must not fail.
            self._subscriber._switch(CallbackDomain.DRIVER_API, call, True)
            self._on[ActivityKind.DRIVER].add(call)

    def note_new_graphs(self) -> None:
        """Call after enabling graph-level tracing. Graphs that are made from now on are safe."""
        self._switch(CallbackDomain.RESOURCE, ResourceCallback.GRAPHEXEC_CREATED, True)

    def forget_graphs(self) -> None:
        """Call after disabling graph-level tracing. All graphs are old if it is enabled again."""
        self._switch(CallbackDomain.RESOURCE, ResourceCallback.GRAPHEXEC_CREATED, False)
        self._workarounds.guard_old_graphs(False)
        self._guards_graphs = False
        self._update_calls()

    def log(
        self, *, essential_calls: bool, all_calls: bool, nvtx_starts: bool, stack_frames: bool
    ) -> None:
        """Choose what goes into the call log."""
        if essential_calls and not self._logs_essential_calls:
            autograd.note_gap()
        self._logs_essential_calls, self._logs_all_calls = essential_calls, all_calls
        self._asks_for_frames = stack_frames
        self._workarounds.ask_for_frames(stack_frames)
        self._callback.log_calls(essential_calls or all_calls)
        self._update_calls()
        if nvtx_starts != self._logs_nvtx_starts:
            self._logs_nvtx_starts, self._was_used = nvtx_starts, True
            for call in NVTX_START_CALLBACKS:
                self._switch(CallbackDomain.NVTX, call, nvtx_starts)

    def mark_replays(self, on: bool) -> None:
        """Put a marker after each replay that may hold unrecorded work, or stop."""
        self._workarounds.mark_replays(on)
        if on and not self._follows_graphs:  # Graphs are followed from now on, marked or not.
            self._follows_graphs = True
            self._update_calls()

    def follow_captures(self) -> None:
        """From now on, note the origin of each graph node."""
        if not self._follows_captures:
            self._follows_captures = self._was_used = True
            hear_nodes_and_ranges(self._subscriber)
            self._update_calls()

    @contextmanager
    def between_launches(self) -> Iterator[None]:
        """Run a short block while no other thread is giving the GPU work, as far as possible."""
        _log.debug("LAUNCH_DURING_ENABLE: pausing launches.")
        try:
            if not self._barrier_calls:
                self._is_pausing = True
                self._workarounds.use_barrier()
                self._update_calls()
            self.wait_for_launches()
            yield
        finally:
            self._workarounds.resume_calls()
            if not self._barrier_calls:
                self._is_pausing = False
                self._workarounds.retire_barrier()
                self._update_calls()

    def wait_for_launches(self) -> None:
        """Within `between_launches`: wait for the launches in progress, and renew the pause."""
        _driver.wait_for_locks()  # The barrier cannot see calls from before their callbacks.
        self._workarounds.pause_calls(_LAUNCH_PATIENCE)

    def close(self) -> None:
        """Call before unsubscribing, which frees what CUPTI uses in the middle of a callback."""
        self._workarounds.retire_barrier()
        for domain in (CallbackDomain.RESOURCE, CallbackDomain.NVTX, *_calls.DOMAINS.values()):
            self._switch(domain, None, False)
        if self._workarounds.take_saw_launch():
            time.sleep(_BUSY_LEAVING_SECONDS)
        if self._was_used or self._workarounds.is_noting_names:
            _log.debug("UNSUBSCRIBE_CRASH: waiting for other threads to leave the callback.")
            quiesce.wait(LEAVING_PATIENCE)

    def _wanted_calls(self, kind: ActivityKind, is_noting_names: bool) -> set[int]:
        wanted: set[int] = set()
        if self._logs_essential_calls:
            wanted |= _calls.logged(kind)
        if self._logs_all_calls:
            wanted |= _calls.all_but_noisy(kind)
        if kind == ActivityKind.DRIVER:
            wanted |= self._barrier_calls
            if self._is_pausing:
                wanted |= _calls.gpu_work()
            if self._guards_graphs:
                wanted |= _calls.graph_launches()
            if self._follows_graphs:
                wanted |= _calls.graph_launches() | _calls.instantiations()
            if self._follows_captures:
                wanted.update(captures.DRIVER_CALLBACKS)
            if is_noting_names or self._asks_for_frames:
                wanted |= _calls.kernel_launches()
        return wanted

    def _update_calls(self) -> None:
        was_noting_names = self._workarounds.is_noting_names
        with own_calls.suspended():
            for kind in _calls.DOMAINS:
                self._set_calls(kind, self._wanted_calls(kind, was_noting_names))
        # A module that was unloaded just now turned on callbacks which we may have turned off.
        if self._workarounds.is_noting_names and not was_noting_names:
            self._workarounds.note_names()

    def _set_calls(self, kind: ActivityKind, wanted: set[int]) -> None:
        domain = _calls.DOMAINS[kind]
        if Quirk.STUCK_CORRELATION in self._quirks and self._on[kind] - wanted:
            is_logging = self._logs_essential_calls or self._logs_all_calls
            if is_logging or self._barrier_calls or self._guards_graphs:
                _log.debug("STUCK_CORRELATION: some callbacks stay on, as others allow no gap.")
                wanted |= self._on[kind]
            else:
                self._switch(domain, None, False)
                self._on[kind] = set()
        for call in sorted(wanted ^ self._on[kind]):
            self._switch(domain, call, call in wanted)
            self._was_used = True
        self._on[kind] = wanted


def hear_nodes_and_ranges(subscriber: Subscriber) -> None:
    """Turn on the callbacks for new graph nodes, and for the NVTX ranges that are around them."""
    scope_history.close_nvtx_ranges()
    for callback in captures.RESOURCE_CALLBACKS:
        switch(subscriber, CallbackDomain.RESOURCE, callback, True)
    for callback in scope_history.NVTX_CALLBACKS:
        switch(subscriber, CallbackDomain.NVTX, callback, True)


def switch(subscriber: Subscriber, domain: CallbackDomain, callback: int | None, on: bool) -> None:
    """Turn a callback on or off or, with None, all those of a domain."""
    with ignoring_cupti_errors("an older library lacks the newer callbacks"):
        subscriber._switch(domain, callback, on)
