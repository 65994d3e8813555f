"""With classic records all threads share one buffer, and windows cut through it."""

import threading
import time

import pytest

import cuda_monitor as cm
from cuda_monitor.recording.session import session
from tests.recording.support import counts, launch_scopes, names, wait_until
from tests.standin import CLASSIC, CUPTI_12, V2
from tests.standin.isolation import isolated


def buffers_held():
    [source] = session.current()._backends
    return len(source.queue.held())


@isolated(V2, CLASSIC, CUPTI_12)
def test_only_v2_records_get_a_buffer_for_each_thread(gpu):
    with cm.Monitor():
        gpu.hang()
        thread = threading.Thread(target=gpu.hang)
        thread.start()
        thread.join()
        held = buffers_held()
        gpu.release()
    assert held == (2 if gpu.records == "v2" else 1)


@isolated(CUPTI_12)
def test_a_library_with_no_attribute_for_per_thread_buffers_records_exactly(gpu):
    gpu.fail("cuptiActivitySetAttribute")
    with cm.Monitor() as outer:
        gpu.spin(0.05)
        with cm.Monitor() as inner:
            gpu.launch()
    assert counts(inner.trace) == {"tiny": 1}
    assert counts(outer.trace) == {"spin": 1, "tiny": 1}


@pytest.mark.parametrize("count", [1, 7, 3000])
@isolated()
def test_windows_within_a_busy_buffer_are_exact(gpu, count):
    def step(name):
        gpu.hang(name)
        gpu.launch(name, count=count)
        gpu.memset(4)

    outer = cm.Monitor().start()
    step("a")
    first = cm.Monitor().start()
    step("b")
    second = cm.Monitor().start()
    step("c")
    stopping = threading.Thread(target=first.stop)
    stopping.start()
    while not first._recording.member.has_window_ended:
        stopping.join(0.001)
    step("d")
    gpu.release()
    stopping.join()
    second.stop()
    outer.stop()
    for monitor, steps in ((outer, "abcd"), (first, "bc"), (second, "cd")):
        assert counts(monitor.trace) == dict.fromkeys(steps, count + 1)
        assert len(monitor.trace.memsets) == len(steps)
        assert monitor.trace.health.ok


@isolated()
def test_a_monitor_with_no_work_of_its_own_does_not_wait(gpu):
    with cm.Monitor() as outer:
        gpu.hang()
        inner = cm.Monitor().start().stop(timeout=0)
        gpu.release()
    assert (names(inner), inner.health.ok) == ([], True)
    assert names(outer.trace) == ["hang"]


@isolated(CLASSIC)
def test_rows_held_back_by_earlier_work_are_there_after_a_time_out(gpu):
    with cm.Monitor():
        gpu.hang()
        inner = cm.Monitor().start()
        gpu.launch()
        with pytest.warns(cm.MonitorWarning, match="had not finished"):
            assert names(inner.stop(timeout=0)) == ["tiny"]
        gpu.release()


@isolated(CLASSIC)
def test_slow_work_on_a_gpu_that_never_idles_still_arrives(gpu):
    with cm.Monitor("gpu") as monitor:
        for _ in range(150):
            gpu.spin(0.03)
            time.sleep(0.005)
        gpu.hang()
        arrived = len(monitor.drain().kernels)
        gpu.release()
    assert arrived > 0
    assert arrived + len(monitor.trace.kernels) == 151


@isolated(CLASSIC)
def test_a_burst_does_not_hold_back_slow_work_once_the_gpu_has_idled(gpu):
    with cm.Monitor("gpu") as monitor:
        gpu.launch(count=50_000)
        for _ in range(10):
            gpu.launch()
            monitor.drain()
        gpu.launch(count=100)
        gpu.hang()
        assert len(monitor.drain().kernels) > 0
        gpu.release()


@isolated()
def test_records_that_are_added_behind_a_hang_are_no_progress(gpu):
    def launch_and_look():
        gpu.launch()
        return monitor._recording.stalled_for()

    with cm.Monitor() as monitor:
        gpu.hang()
        assert [launch_and_look() > 0 for _ in range(6)][2:] == 4 * [True]
        gpu.release()


@isolated(CLASSIC)
def test_work_that_ends_in_an_open_buffer_is_progress(gpu):
    with cm.Monitor() as monitor:
        gpu.spin(0.5)
        gpu.hang()
        wait_until(lambda: monitor._recording.stalled_for() > 0)
        wait_until(lambda: monitor._recording.stalled_for() == 0)
        gpu.release()


@isolated()
def test_stop_does_not_wait_for_another_thread_to_fill_the_buffer(gpu):
    done = threading.Event()

    def keep_busy():
        while not done.wait(0.05):
            gpu.spin(0.5)

    monitor = cm.Monitor().start()
    gpu.launch(count=5000)
    gpu.spin(0.5)
    threading.Thread(target=keep_busy).start()
    trace = monitor.stop(timeout=10)
    done.set()
    assert (counts(trace)["tiny"], trace.health.ok) == (5000, True)


@isolated(CUPTI_12)
def test_what_an_idle_source_dropped_is_not_the_next_monitor_s_loss(gpu):
    first = cm.Monitor().start()
    gpu.hang()
    with pytest.warns(cm.MonitorWarning):
        first.stop(timeout=0)
    gpu.launch(count=5000)
    with cm.Monitor() as second:
        gpu.launch(count=3)
        gpu.release()
    assert (counts(second.trace), second.trace.health.ok) == ({"tiny": 3}, True)


@isolated(CLASSIC)
def test_work_that_joins_an_earlier_batch_s_buffer_keeps_its_scope(gpu):
    with cm.Monitor() as monitor:
        gpu.hang()
        monitor.drain()
        with cm.scope("later"):
            gpu.launch()
        for _ in range(3):
            assert names(monitor.drain()) == []
        gpu.release()
    assert launch_scopes(monitor.trace)["tiny"] == "later"
