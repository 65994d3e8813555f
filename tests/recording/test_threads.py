"""Monitors and launches on many threads at once. These also run under ThreadSanitizer."""

import ctypes
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor._native.decode.decoder import Decoder
from tests.recording.support import counts, in_threads, wait_until_stopping
from tests.standin import V2
from tests.standin.gpu import Gpu
from tests.standin.isolation import isolated


@contextmanager
def in_background(action, pause=0.001):
    """Repeat an action on another thread during the block."""
    done = threading.Event()

    def repeat():
        while not done.wait(pause):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@isolated()
def test_draining_while_threads_launch_loses_and_repeats_nothing(gpu):
    batches = []
    with cm.Monitor() as monitor, in_background(lambda: batches.append(monitor.drain())):
        in_threads(*(partial(gpu.launch, name, 5000) for name in "abcd"))
    whole = cm.concat([*batches, monitor.trace])
    assert counts(whole) == dict.fromkeys("abcd", 5000)
    for table in ("kernels", "api_calls"):
        assert np.array_equal(np.sort(whole[table].correlation_id), np.arange(1, 20_001))


@isolated()
def test_monitors_come_and_go_on_several_threads(gpu):
    def cycles(name, kinds):
        for cycle in range(5):
            with cm.Monitor(kinds) as monitor:
                gpu.launch(f"{name}{cycle}", 50)
            own = {key: n for key, n in counts(monitor.trace).items() if key.startswith(name)}
            assert own == {f"{name}{cycle}": 50}

    selections = {"a": "gpu", "b": "default", "c": {"kernels": "all"}, "d": ["gpu", "api_calls"]}
    in_threads(*(partial(cycles, *item) for item in selections.items()))
    assert (gpu.subscribers, gpu.enabled_kinds) == (0, set())


@isolated()
def test_stopping_while_another_thread_launches_is_safe(gpu):
    with in_background(lambda: gpu.launch(count=100)):
        for _ in range(10):
            with cm.Monitor() as monitor:
                gpu.launch("own")
            trace = monitor.trace
            assert counts(trace)["own"] == 1
            assert len(np.unique(trace.kernels.correlation_id)) == len(trace.kernels)


@isolated(V2)
def test_threads_that_stop_one_monitor_get_the_same_trace(gpu):
    monitor = cm.Monitor().start()
    gpu.spin(0.05)
    first, *others = in_threads(*[monitor.stop] * 4)
    assert all(trace is first for trace in others)
    assert counts(first) == {"spin": 1}


@isolated(V2)
def test_drain_does_not_wait_while_another_thread_stops(gpu):
    monitor = cm.Monitor().start()
    gpu.hang()

    def drain_then_release():
        wait_until_stopping(gpu, monitor)
        batch = monitor.drain()
        gpu.release()
        return batch

    assert counts(*in_threads(partial(monitor.stop, 5), drain_then_release)) == {"hang": 1}


def blocking_monitor():
    """A monitor whose fields make CUPTI's thread wait until each buffer is decoded."""
    monitor = cm.Monitor({"kernels": "all"}).start()
    decoder = monitor._recording.member.decoder.native
    assert decoder.follows_pointers
    return monitor, decoder


@isolated()
def test_buffers_are_decoded_while_the_program_holds_the_gil(gpu):
    holding, sleep = Gpu(holding_gil=True), ctypes.PyDLL(None).usleep
    monitor, decoder = blocking_monitor()
    sys.setswitchinterval(1000)
    holding.launch(count=20_000)
    while holding.cupti.standin_backlog():
        sleep(1000)
    rows, _, _ = decoder.take()[0][0]
    assert len(rows) > 2 << 20
    assert monitor.stop().health.ok


@pytest.mark.parametrize("step", ["take", "remove"])
@isolated(V2)
def test_no_native_lock_is_held_while_waiting_for_the_gil(gpu, step):
    """Or a program that launches with the GIL would wait for CUPTI, and CUPTI for that lock."""
    holding = Gpu(holding_gil=True)
    monitor, decoder = blocking_monitor()
    collector = monitor._recording.member.backend.queue
    stranger = Decoder(Budget(0), ())
    steps = {"take": decoder.take, "remove": partial(collector.remove, stranger)}
    with in_background(steps[step], pause=0):
        for _ in range(3):
            time.sleep(0.001)
            holding.launch(count=15_000)
    assert monitor.stop().health.ok
