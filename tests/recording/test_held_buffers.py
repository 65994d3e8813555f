"""Finished work reaches a monitor once, whether or not CUPTI gives its buffer back."""

import random
import time
from collections import Counter

import pytest

import cuda_monitor as cm
from tests.recording.support import counts
from tests.standin.isolation import isolated


def drained_until(monitor, wanted):
    found, deadline = Counter(), time.monotonic() + 20
    while not found >= wanted and time.monotonic() < deadline:
        time.sleep(0.02)
        found.update(counts(monitor.drain()))
    return found


def launch_mixed_work(gpu, name, chance):
    """Returns the counts of the kernels that will finish by themselves."""
    launched = Counter()
    for _ in range(200):
        gpu.launch(name, count=(count := chance.randint(1, 3)))
        if chance.random() < 0.9:
            gpu.spin(chance.uniform(0, 0.5), f"{name} spin")
            launched[f"{name} spin"] += 1
        launched[name] += count
        if count == 3:
            gpu.hang()
    return launched


@isolated()
def test_finished_work_comes_once_and_only_to_the_monitors_that_were_recording(gpu):
    chance, first = random.Random(1), cm.Monitor().start()
    before = launch_mixed_work(gpu, "before", chance)
    second = cm.Monitor().start()
    after = launch_mixed_work(gpu, "after", chance)
    assert drained_until(first, before + after) == before + after
    assert drained_until(second, after) == after
    gpu.release()
    for trace in first.stop(), second.stop():
        assert (set(counts(trace)), trace.health.ok) == ({"hang"}, True)
        assert set(trace.kernels.correlation_id) <= set(
            trace._tables.context["api_calls"]["correlation_id"]
        )


@isolated()
def test_a_stop_that_times_out_repeats_nothing(gpu):
    monitor = cm.Monitor().start()
    gpu.launch("done", count=5)
    gpu.hang()
    assert drained_until(monitor, Counter(done=5)) == {"done": 5}
    with pytest.warns(cm.MonitorWarning, match="1 incomplete"):
        trace = monitor.stop(timeout=0.1)
    assert (counts(trace), trace.health.incomplete) == ({}, 1)
