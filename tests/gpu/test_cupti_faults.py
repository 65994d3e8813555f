"""Work that makes CUPTI crash or hang unless the monitor takes care."""

import os
import time
from functools import partial

import pytest

import cuda_monitor as cm
from cuda_monitor.cupti import flush
from cuda_monitor.cupti.quirks import Quirk
from tests.gpu.checks import (
    assert_recorded,
    assert_recording_works,
    counts,
    monitor_warnings,
    repeating,
)
from tests.gpu.workloads import Gpu

pytestmark = pytest.mark.gpu(cupti12=True)


def test_tracing_many_graph_nodes_never_harms_the_context(libcupti):
    gpu = Gpu()
    graph = gpu.graph(100 * ["node"])
    launch = partial(gpu.launch, stream=gpu.new_stream())
    with monitor_warnings() as warned, cm.Monitor() as monitor, repeating(launch) as calls:
        graph.replay(7000)

    assert gpu.count() == 700_000 + calls[0]
    if libcupti.has_graph_limit:
        print(f"tracing ended after {counts(monitor.trace)['node']:,} nodes")
        assert 20_000 < counts(monitor.trace)["node"] < 250_000
        assert "ended early" in str(monitor.trace.health)
        assert "no longer traced" in warned[0]
    else:
        assert_recorded(monitor.trace, {"node": 700_000, "tiny": calls[0]})
    assert_recording_works(gpu)


def test_a_monitor_from_before_cuda_lifts_the_limit_on_graph_nodes():
    cm.Monitor().start().stop()
    gpu = Gpu()
    graph = gpu.graph(100 * ["node"])
    for _ in range(7):
        with cm.Monitor() as monitor:
            flush(forced=True)
            graph.replay(1500)
        assert_recorded(monitor.trace, {"node": 150_000})
    assert gpu.count() == 7 * 150_000


@pytest.mark.parametrize("first", ["before_cuda", "later"])
def test_detaching_monitors_trace_graphs_without_end(first):
    if first == "before_cuda":
        cm.Monitor().start().stop(detach=True)
    gpu = Gpu()
    for _ in range(6):
        monitor = cm.Monitor().start()
        graph = gpu.graph(100 * ["node"])
        graph.replay(600)
        assert_recorded(monitor.stop(detach=True), {"node": 60_000})

    with monitor_warnings(), cm.Monitor() as monitor:
        graph.replay(5000)
    print(f"then {counts(monitor.trace)['node']:,} of 500,000 nodes were traced")
    assert monitor.trace.health.incomplete == 0
    assert gpu.count() == 860_000


def test_many_monitors_that_trace_a_graph_are_exact():
    gpu = Gpu()
    graph, stream = gpu.graph(20 * ["node"]), gpu.new_stream()
    for _ in range(25):
        with cm.Monitor() as monitor:
            for _ in range(100):
                graph.replay()
                gpu.launch(stream=stream)
        assert_recorded(monitor.trace, {"node": 2000, "tiny": 100})
    assert gpu.count() == 25 * 2100


@pytest.mark.gpu(cupti12=False)  # There, some replays get no times.
def test_tracing_many_whole_graphs_never_harms_the_context(libcupti):
    gpu = Gpu()
    with monitor_warnings(), cm.Monitor("graph") as monitor:
        gpu.graph(["node", "node"]).replay(350_000)

    rows, health = len(monitor.trace["graph_trace"]), monitor.trace.health
    assert gpu.count() == 700_000
    if libcupti.has_graph_limit:
        print(f"tracing ended after {rows:,} replays")
        assert 100_000 < rows < 250_000
        assert "ended early" in str(health)
        assert health.incomplete == health.dropped == 0
    else:
        assert (rows, health.ok) == (350_000, True)


@pytest.mark.gpu(timeout=45)
def test_graph_level_tracing_starts_while_other_threads_replay_older_graphs(libcupti):
    gpu = Gpu()
    replays = [partial(gpu.graph(["node", "node"]).replay, stream=gpu.new_stream()) for _ in "ab"]
    with repeating(*replays) as calls, monitor_warnings():
        for _ in range(8):
            with cm.Monitor("graph") as monitor:
                before = sum(calls)
                while sum(calls) < before + 10:
                    time.sleep(0.001)
            if libcupti.has(Quirk.OLD_GRAPHS):
                assert "graph-level" in str(monitor.trace.health)
            else:
                assert len(monitor.trace["graph_trace"]) >= 8
    assert gpu.count() == 2 * sum(calls)
    assert_recording_works(gpu)


@pytest.mark.parametrize("kinds", ["default", ("kernels", "api_calls")], ids=["default", "calls"])
def test_flushes_that_interrupt_launching_threads(kinds):
    gpu = Gpu()
    launchers = [partial(gpu.launch, stream=gpu.new_stream()) for _ in range(3)]
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[os.getpid() % len(cores)]})
    deadline = time.monotonic() + 4
    with cm.Monitor(kinds) as monitor, repeating(*launchers) as calls:
        while time.monotonic() < deadline:
            flush()
            time.sleep(0.0002)

    assert_recorded(monitor.trace, {"tiny": sum(calls)})
    assert gpu.count() == sum(calls)
