"""Records leave through `drain()` and `on_batch`, and past the memory bound they are counted."""

import threading
import time

import pytest

import cuda_monitor as cm
from tests.gpu.checks import assert_recorded, by_scope, counts, monitor_warnings
from tests.gpu.workloads import Gpu

pytestmark = pytest.mark.gpu(cupti12=True)


def test_drain_gives_each_record_once_and_never_waits():
    gpu = Gpu()
    with cm.Monitor() as monitor, cm.scope("whole"):
        gpu.launch(count=10)
        gpu.sync()
        batches = [monitor.drain(), monitor.drain()]
        with gpu.blocked(limit=10):
            gpu.launch(count=5)
            batches.append(monitor.drain())
    whole = cm.concat([*batches, monitor.trace])

    assert [counts(batch) for batch in batches] == [{"tiny": 10}, {}, {}]
    assert by_scope(batches[0]) == {"whole": 10}
    assert_recorded(whole, {"tiny": 15, "wait_for_host": 1})
    assert by_scope(whole) == {"whole": 16}


def test_an_exception_in_on_batch_is_reported_and_stops_nothing(capfd):
    gpu = Gpu()
    batches, threads = [], set()

    def on_batch(batch):
        batches.append(batch)
        threads.add(threading.current_thread())
        raise RuntimeError("a fault in the callback")

    with (
        monitor_warnings() as warned,
        cm.Monitor() as other,
        cm.Monitor(on_batch=on_batch, interval=0.02) as monitor,
    ):
        for launched in range(100, 1001, 100):
            gpu.launch(count=100)
            # A crowded host or GPU could otherwise put them all in one batch.
            while sum(len(batch.kernels) for batch in batches) < launched:
                time.sleep(0.01)

    assert "a fault in the callback" in "".join(warned) + capfd.readouterr().err
    assert sum(len(batch.kernels) > 0 for batch in batches) >= 10
    assert threads - {threading.main_thread()}
    assert counts(cm.concat(batches)) == {"tiny": 1000}
    assert len(monitor.trace.kernels) == 0
    assert_recorded(other.trace, {"tiny": 1000})


@pytest.mark.gpu(many_nodes=True)
@pytest.mark.parametrize("consumer", ["none", "stalled"])
def test_past_the_memory_bound_records_are_dropped_and_counted(consumer, monkeypatch):
    monkeypatch.setattr("cuda_monitor.recording.recording._spill_folder", lambda: "/proc")
    bound, launched = 8 << 20, 400_000
    gpu = Gpu()
    graph = gpu.graph(1000 * ["tiny"])
    batches, resume = [], threading.Event()

    def stall(batch):
        batches.append(batch)
        resume.wait(60)

    options = {"on_batch": stall, "interval": 0.01} if consumer == "stalled" else {}
    most = 0
    with monitor_warnings() as warned, cm.Monitor(["kernels"], max_memory=bound, **options) as m:
        for _ in range(launched // 20_000):
            graph.replay(20)
            gpu.sync()
            most = max(most, m._recording.budget.used)
        resume.set()
    health = m.trace.health
    delivered = sum(len(batch.kernels) for batch in [*batches, m.trace])
    print(f"{delivered:,} delivered, {health.dropped:,} dropped, at most {most >> 10} KiB")

    assert 0 < most <= bound
    assert 0 < delivered < launched
    assert delivered + health.dropped == launched, health
    assert len(warned) == 1, warned
