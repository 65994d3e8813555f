"""The memory bound."""

import threading
from unittest import mock

import pytest

import cuda_monitor as cm
from cuda_monitor.recording.monitor import AlwaysOnMonitor
from tests.recording.support import counts, in_threads, wait_until
from tests.standin import V2
from tests.standin.gpu import NEVER
from tests.standin.isolation import isolated

BOUND = 256 << 10


def without_room_to_spill():
    mock.patch("cuda_monitor.recording.recording._spill_folder", return_value="/proc").start()


@pytest.mark.parametrize(("preset", "records_a_launch"), [("gpu", 1), ("default", 2)])
@isolated()
def test_what_does_not_fit_is_counted_exactly_and_warns_once(gpu, preset, records_a_launch):
    without_room_to_spill()

    def launch():
        for _ in range(10):
            gpu.launch(count=1000)
            # A reading taken while other threads allocate can include a refused request.
            assert monitor._recording.budget.used <= BOUND * 17 // 16

    with pytest.warns(cm.MonitorWarning, match="dropped.*Raise max_memory") as caught:
        monitor = cm.Monitor(preset, max_memory=BOUND).start()
        for _ in range(2):
            in_threads(launch, launch, launch)
            batch = monitor.drain()
            kept = len(batch.kernels) + len(batch.api_calls)
            assert kept + batch.health.dropped == 30_000 * records_a_launch
            assert BOUND // 8 < batch.kernels.nbytes + batch.api_calls.nbytes < BOUND
        gpu.launch("recovered", 10)
        assert counts(monitor.stop()) == {"recovered": 10}
    assert len(caught) == 1
    assert monitor._recording.budget.used == 0


@isolated()
def test_buffers_that_cupti_keeps_count_against_the_bound(gpu):
    with pytest.warns(cm.MonitorWarning), cm.Monitor("gpu", max_memory=BOUND) as monitor:
        for _ in range(100):
            gpu.launch("hang", 100, duration=NEVER, running=True)
            assert len(monitor.drain().kernels) == 0
        assert monitor._recording.budget.used <= BOUND
        gpu.release()
    assert 0 < monitor._recording.member.total_health.dropped == 10_000 - len(monitor.trace.kernels)


@isolated()
def test_a_full_monitor_does_not_starve_another(gpu):
    without_room_to_spill()
    with (
        cm.Monitor("gpu") as roomy,
        pytest.warns(cm.MonitorWarning),
        cm.Monitor("gpu", max_memory=BOUND) as tight,
    ):
        gpu.launch(count=20_000)
    assert len(roomy.trace.kernels) == 20_000
    assert 0 < tight.trace.health.dropped == 20_000 - len(tight.trace.kernels)


@isolated(V2)
def test_dropped_calls_are_no_loss_to_a_monitor_that_does_not_record_calls(gpu):
    with (
        pytest.warns(cm.MonitorWarning),
        cm.Monitor("gpu", max_memory=BOUND) as outer,
        cm.Monitor(max_memory=BOUND) as inner,
    ):
        for _ in range(100):
            gpu.hang()
            inner.drain()
        gpu.release()
    assert outer.trace.health.dropped == 100 - len(outer.trace.kernels)


@isolated(V2)
def test_a_stalled_consumer_of_a_watch_cannot_break_the_bound(gpu):
    batches, resume = [], threading.Event()

    def consume(batch):
        batches.append(batch)
        resume.wait()

    monitor = AlwaysOnMonitor("gpu", max_memory=BOUND, on_batch=consume, interval=0.001)
    with pytest.warns(cm.MonitorWarning), monitor:
        wait_until(lambda: batches)
        gpu.launch(count=50_000)
        assert monitor._recording.budget.used <= BOUND
        resume.set()
    assert 0 < monitor.trace.health.dropped == 50_000 - counts(*batches)["tiny"]


@isolated(V2)
def test_scopes_are_bounded_too(gpu):
    without_room_to_spill()
    with pytest.warns(cm.MonitorWarning), cm.Monitor("gpu", max_memory=BOUND) as monitor:
        for number in range(10_000):
            with cm.scope(f"step {number}"):
                pass
        assert monitor._recording.budget.used <= BOUND
    assert 0 < monitor.trace.health.dropped == 10_000 - len(monitor.trace.ranges)


@isolated()
def test_a_late_write_to_a_returned_buffer_harms_nothing(gpu):
    with cm.Monitor("gpu") as monitor:
        monitor.drain()  # The first one imports, which could outlast a returned buffer's rest.
        gpu.launch("first")
        monitor.drain()
        gpu.hang("second")
        gpu.launch("second", 10)
        gpu.cupti.standin_write_late()
        gpu.release()
    gpu.cupti.standin_write_late()
    assert (counts(monitor.trace), monitor.trace.health.ok) == ({"second": 11}, True)
