"""`stop(detach=True)` finalizes CUPTI only where that cannot hurt the program."""

import time

import pytest

import cuda_monitor as cm
from tests.gpu.checks import assert_recorded, assert_recording_works, monitor_warnings
from tests.gpu.workloads import Gpu

pytestmark = pytest.mark.gpu(cupti12=True)


def detach(monitor):
    """Stop with `detach`, and return the warnings."""
    with monitor_warnings() as warned:
        monitor.stop(detach=True)
    return warned


def test_graphs_and_later_monitors_work_after_a_detach():
    gpu = Gpu()
    graph = gpu.graph(3 * ["node"])
    for _ in range(5):
        monitor = cm.Monitor().start()
        graph.replay(2)
        assert detach(monitor) == []
        assert_recorded(monitor.trace, {"node": 6})
        graph.replay()
        gpu.sync()
    assert gpu.count() == 45


def test_it_is_refused_after_an_ordinary_stop():
    gpu = Gpu()
    graph = gpu.graph(3 * ["node"])
    with cm.Monitor():
        graph.replay()
    graph.replay()  # finalizing after this would make the next replay fail
    gpu.sync()
    monitor = cm.Monitor().start()
    gpu.launch()

    (warning,) = detach(monitor)
    assert "detach" in warning.lower()
    assert len(monitor.trace.kernels) == 1
    graph.replay()
    assert gpu.count() == 10


def test_it_is_refused_while_another_monitor_records():
    gpu = Gpu()
    with cm.Monitor() as outer:
        inner = cm.Monitor().start()
        gpu.launch(count=2)
        (warning,) = detach(inner)
        gpu.launch(count=3)

    assert "detach" in warning.lower()
    assert len(inner.trace.kernels) == 2
    assert_recorded(outer.trace, {"tiny": 5})


@pytest.mark.gpu(exclusive=True, cupti12=False)
def test_the_cost_that_remains_after_stop():
    gpu = Gpu()

    def launch_ns():
        times = []
        for _ in range(40):
            began = time.perf_counter_ns()
            gpu.launch(count=500)
            times.append((time.perf_counter_ns() - began) / 500)
            gpu.sync()
        return min(times)

    untouched = launch_ns()
    monitor = cm.Monitor().start()
    recording = launch_ns()
    assert detach(monitor) == []
    assert_recorded(monitor.trace, {"tiny": 20_000})
    detached = launch_ns()
    assert_recording_works(gpu)
    print(
        f"ns a launch: {untouched:.0f} untouched, {recording:.0f} recording,"
        f" {detached:.0f} after a detach, {launch_ns():.0f} after an ordinary stop"
    )
