from contextlib import ExitStack

import pytest

import cuda_monitor as cm
from tests.live.fakes import FakeMonitor


@pytest.fixture
def start_watch(monkeypatch):
    """Starts watches on fake monitors, and gives each with its monitor."""
    monkeypatch.setattr("cuda_monitor.recording.monitor.AlwaysOnMonitor", FakeMonitor)
    monkeypatch.setattr("cuda_monitor.live.watchdog._TICK_SECONDS", 0.01)
    monkeypatch.setattr("cuda_monitor.live.watchdog._STALL_POLL_SECONDS", 0)
    monkeypatch.setattr("cuda_monitor.live.flight.recorder.SETTLE_SECONDS", 0.05)
    with ExitStack() as stack:

        def start(**options):
            watch = stack.enter_context(cm.Watch(**options))
            return watch, watch._monitor

        yield start
