"""Known work through the driver API comes back exactly."""

import os
import threading
import time

import numpy as np
import pytest

import cuda_monitor as cm
from tests.gpu.checks import assert_recorded, copies, counts, labels, named, shapes
from tests.gpu.workloads import Gpu

pytestmark = pytest.mark.gpu(cupti12=True)

CLOCK_SLACK_NS = 1_000_000


@pytest.mark.parametrize("attach", ["before_cuda", "after_cuda"])
def test_kernels_copies_and_memsets(attach, libcupti):
    gpu = Gpu() if attach == "after_cuda" else None
    began = time.time_ns()
    with cm.Monitor() as monitor:
        gpu = gpu or Gpu()
        gpu.launch("first", count=3, grid=(2, 3, 4), block=(8, 4, 2))
        gpu.launch("_ZN4demo5scaleIfEEvPT_i", count=1000, grid=700, block=32)
        gpu.copy("htod", 1001)
        gpu.copy("dtod", 1 << 20)
        gpu.copy("dtoh", 77, pinned=False)
        gpu.memset(4099)
    trace, ended = monitor.trace, time.time_ns()

    assert_recorded(trace, {"first": 3, "void demo::scale<float>(float*, int)": 1000})
    kernels = trace.kernels
    assert shapes(kernels) == 3 * [((2, 3, 4), (8, 4, 2))] + 1000 * [((700, 1, 1), (32, 1, 1))]
    assert copies(trace) == [("htod", 1001), ("dtod", 1 << 20), ("dtoh", 77)]
    assert labels(trace, "memcpys", "src_kind") == ["pinned", "device", "device"]
    assert labels(trace, "memcpys", "dst_kind") == ["device", "device", "pageable"]
    assert trace.memsets.bytes.tolist() == ([8, 4099] if attach == "before_cuda" else [4099])
    assert gpu.count() == 1003

    assert began - CLOCK_SLACK_NS < kernels.start[0] < kernels.end[-1] < ended + CLOCK_SLACK_NS
    assert (np.diff(kernels.start) >= 0).all()
    assert (kernels.end > kernels.start).all()
    assert set(kernels.device_id) == set(kernels.graph_id) == {0}
    assert len({*kernels.stream_id, *trace.memcpys.stream_id}) == 1

    launches = named(trace, "cuLaunchKernel", "api_calls")
    assert launches.correlation_id.tolist() == kernels.correlation_id.tolist()
    assert set(launches.thread_id) == {threading.get_native_id()}
    assert sorted(trace.summary()["count"].tolist()) == [3, 1000]

    info = trace.info
    assert (info.records, info.cupti_version) == (libcupti.records, libcupti.version)
    assert info.pid == os.getpid()
    assert info.devices[0].name
    assert info.devices[0].multiprocessors > 0


def test_a_copy_between_two_contexts():
    gpu, peer = Gpu(), Gpu(own_context=True)
    with cm.Monitor("gpu") as monitor:
        gpu.copy_from(peer, 1)  # CUPTI makes no record of the first.
        gpu.copy_from(peer, 4321)
    assert_recorded(monitor.trace, {})
    assert copies(monitor.trace)[-1:] == [("dtod", 4321)]


def test_durations_and_streams():
    gpu = Gpu()
    side = gpu.new_stream()
    gpu.load("on_side")
    with cm.Monitor("gpu") as monitor:
        began = time.perf_counter_ns()
        gpu.spin(0.05)
        gpu.launch("on_side", count=2, stream=side)
        gpu.sync()
        elapsed = time.perf_counter_ns() - began
    trace = monitor.trace

    assert_recorded(trace, {"spin": 1, "on_side": 2})
    (spin,) = named(trace, "spin")
    assert 49_900_000 < spin.end - spin.start < elapsed + CLOCK_SLACK_NS
    assert spin.stream_id not in named(trace, "on_side").stream_id


def test_a_graph_captured_before_start_gives_a_row_for_each_node():
    gpu = Gpu()
    graph = gpu.graph(["one", "two", "three"])
    for _ in range(2):  # a stop in between must not end the graph's records
        with cm.Monitor() as monitor:
            graph.replay(10)
        trace = monitor.trace
        kernels = trace.kernels

        assert_recorded(trace, {"one": 10, "two": 10, "three": 10})
        assert list(trace.names(kernels)) == 10 * ["one", "two", "three"]
        assert len(set(kernels.graph_id)) == 1
        assert kernels.graph_id.all()
        assert len(set(kernels.graph_node_id)) == 3
        replays = named(trace, "cuGraphLaunch", "api_calls")
        assert kernels.correlation_id.tolist() == replays.correlation_id.repeat(3).tolist()
    assert gpu.count() == 60


def test_a_graph_captured_while_recording_counts_only_when_it_runs():
    gpu = Gpu()
    with cm.Monitor() as monitor:
        with gpu.capture() as graph:
            gpu.copy("htod", 1 << 20)
            gpu.launch(grid=(5, 2), block=64)
            gpu.copy("dtoh", 1 << 19)
        graph.replay(4)
    trace = monitor.trace

    assert_recorded(trace, {"tiny": 4})
    assert shapes(trace.kernels) == 4 * [((5, 2, 1), (64, 1, 1))]
    assert copies(trace) == 4 * [("htod", 1 << 20), ("dtoh", 1 << 19)]
    assert set(trace.memcpys.graph_id) == set(trace.kernels.graph_id) != {0}


def test_each_kernel_keeps_its_name_when_modules_come_and_go():
    gpu = Gpu()
    names = [f"generation_{index:02}" for index in range(20)]
    with cm.Monitor() as monitor:
        for name in names:
            gpu.launch(name, count=2)
            gpu.unload()
    trace = monitor.trace

    assert trace.health.ok, trace.health
    assert list(trace.names(trace.kernels)) == np.repeat(names, 2).tolist()


def test_work_outside_the_window_is_left_out():
    gpu = Gpu()
    gpu.load("outside", "inside")
    for _ in range(2):
        gpu.launch("outside", count=5)
        gpu.sync()
        with cm.Monitor() as monitor:
            gpu.launch("inside", count=3)
        gpu.launch("outside", count=5)
        assert counts(monitor.trace) == {"inside": 3}


def test_names_stay_right_when_a_module_was_unloaded_between_two_monitors():
    gpu = Gpu()
    for index in range(8):
        with cm.Monitor("gpu") as monitor:
            gpu.launch(f"generation_{index}")
        gpu.unload()
        assert_recorded(monitor.trace, {f"generation_{index}": 1})
