"""Monitors that nest and overlap share one subscription, and each gets its own window."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import cuda_monitor as cm
from tests.gpu.checks import (
    assert_recorded,
    check_all,
    copies,
    counts,
    in_thread,
    monitor_warnings,
    named,
    repeating,
)
from tests.gpu.workloads import Gpu

pytestmark = pytest.mark.gpu(cupti12=True)

TIMES_AND_NAME = ["start", "end", "name_id"]


def test_overlapping_monitors_have_their_own_windows_and_fields():
    gpu = Gpu()
    gpu.load("a", "b", "c", "d", "e")

    def work(name):
        gpu.launch(name, count=3, shared=512)
        gpu.copy("htod", 100)
        gpu.sync()

    first = cm.Monitor({"kernels": TIMES_AND_NAME}).start()
    work("a")
    second = in_thread(cm.Monitor({"kernels": [*TIMES_AND_NAME, "dynamic_shared_memory"]}).start)
    work("b")
    with cm.Monitor() as third:
        work("c")
    work("d")
    in_thread(first.stop)
    work("e")
    second.stop()

    assert_recorded(first.trace, dict.fromkeys("abcd", 3))
    assert_recorded(second.trace, dict.fromkeys("bcde", 3))
    assert_recorded(third.trace, {"c": 3})
    assert set(first.trace.kernels.dtype.names) == set(TIMES_AND_NAME)
    assert second.trace.kernels.dynamic_shared_memory.tolist() == 12 * [512]
    assert copies(third.trace) == [("htod", 100)]
    assert len(first.trace.memcpys) == len(second.trace.api_calls) == 0
    starts = [named(monitor.trace, "c").start for monitor in (first, second, third)]
    assert np.ptp(starts, axis=0).max() < 10_000


@pytest.mark.parametrize("inner_kinds", ["default", "full"])
def test_inner_monitors_lose_nothing_for_the_outer_while_threads_launch(inner_kinds):
    gpu = Gpu()
    graph = gpu.graph(["replayed"])
    gpu.load("launched")
    side = gpu.new_stream()

    def finish(launch):
        launch()
        gpu.sync()

    steps = {"launched": partial(gpu.launch, "launched", stream=side), "replayed": graph.replay}
    with (
        cm.Monitor("gpu") as outer,
        repeating(*(partial(finish, step) for step in steps.values())) as calls,
    ):
        for _ in range(8):
            before_start = list(calls)
            with cm.Monitor(inner_kinds) as inner:
                after_start = list(calls)
                time.sleep(0.03)
                before_stop = list(calls)
            found = counts(inner.trace)
            assert inner.trace.health.dropped == inner.trace.health.unknown == 0
            assert len(inner.trace.memsets) == 0
            for i, name in enumerate(steps):
                least, most = before_stop[i] - after_start[i] - 1, calls[i] - before_start[i] + 1
                assert least <= found.get(name, 0) <= most, name
    assert_recorded(outer.trace, dict(zip(steps, calls, strict=True)))


def test_a_kernel_that_runs_across_a_change_of_fields_keeps_its_times():
    gpu = Gpu()
    with cm.Monitor({"kernels": TIMES_AND_NAME}) as outer:
        gpu.spin(0.2)
        with cm.Monitor({"kernels": [*TIMES_AND_NAME, "registers_per_thread"]}) as inner:
            gpu.launch(count=2)

    assert_recorded(outer.trace, {"spin": 1, "tiny": 2})
    assert (named(inner.trace, "tiny").registers_per_thread > 0).tolist() == [True, True]


def test_inner_monitors_do_not_end_the_records_of_a_graphs_nodes():
    gpu = Gpu()
    graph = gpu.graph(3 * ["node"])
    with cm.Monitor("gpu") as outer:
        for _ in range(3):
            graph.replay()
            gpu.sync()
            with cm.Monitor("default") as inner:  # turns API records on, then off
                graph.replay()
            assert_recorded(inner.trace, {"node": 3})
        graph.replay()
    assert_recorded(outer.trace, {"node": 21})


@pytest.mark.parametrize("waiting_in", ["a synchronisation", "a launch"])
def test_a_thread_that_is_in_the_driver_while_monitors_change_keeps_its_scopes(waiting_in):
    gpu = Gpu()
    gpu.load("a", "b")

    def wait_in_the_driver():
        if waiting_in == "a launch":
            gpu.launch(count=3000)  # This is more than the queue holds.
        gpu.sync()

    def launch_in_scopes():
        for name in "abab":
            with cm.scope(name):
                gpu.launch(name)

    def check(outer, inner, change):
        print(f"{change} {inner} within {outer}", flush=True)
        with ThreadPoolExecutor(1) as worker, monitor_warnings():
            with cm.Monitor(outer) if outer else nullcontext():
                monitor = cm.Monitor(inner)
                if change == "stop":
                    monitor.start()
                with gpu.blocked(limit=1):  # Attaching CUPTI waits for a synchronisation.
                    waiting = worker.submit(wait_in_the_driver)
                    time.sleep(0.03)
                    monitor.stop(0) if change == "stop" else monitor.start()
                waiting.result()
                monitor.stop()
            with cm.Monitor() as later:
                worker.submit(launch_in_scopes).result()
        kernels = later.trace.kernels
        assert len(set(kernels.correlation_id)) == 4, (outer, inner, change)
        assert later.trace.scopes(kernels).tolist() == list("abab")

    cases = [(None, "gpu", "start"), (None, "full", "start"), (None, "default", "stop")]
    cases += [(None, "full", "stop"), ("gpu", "default", "stop"), ("gpu", "full", "stop")]
    check_all(*(partial(check, *case) for case in cases))
