"""Scopes and NVTX ranges get the kernels that were launched inside them."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuda_monitor as cm
from tests.gpu.checks import by_scope, counts, monitor_warnings, named
from tests.gpu.workloads import Gpu

pytestmark = pytest.mark.gpu


def paths(trace):
    return list(trace.scopes(trace.kernels))


@pytest.mark.gpu(cupti12=True)
def test_a_kernel_belongs_to_the_scope_that_launched_it_not_the_one_open_when_it_ran():
    gpu = Gpu()
    graph = gpu.graph(["tiny", "tiny"])
    with cm.Monitor() as monitor:
        gpu.spin(0.05)
        with cm.scope("outer"):
            gpu.launch()
            with cm.scope("inner", step=3):
                graph.replay()
        with cm.scope("waiting"):
            gpu.sync()
    trace = monitor.trace

    assert paths(trace) == ["", "outer", "outer/inner", "outer/inner"]
    assert counts(trace, "ranges") == {"outer": 1, "inner": 1, "waiting": 1}


def test_a_runtime_graph_launch_keeps_its_scope_in_later_monitors():
    import torch

    x = torch.zeros(8, device="cuda").add_(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1).add_(1)
    for kinds in 2 * ["default", ["kernels", "api_calls"]]:
        with cm.Monitor(kinds) as monitor:
            for name in "first", "second":
                with cm.scope(name):
                    graph.replay()
            x.add_(1)
        assert paths(monitor.trace) == ["first", "first", "second", "second", ""]


@pytest.mark.gpu(cupti12=True)
def test_scope_edges_are_sharp_between_back_to_back_launches():
    gpu = Gpu()
    names = [f"scope {index % 3}" for index in range(3000)]
    with cm.Monitor() as monitor:
        for name in names:
            with cm.scope(name):
                gpu.launch()
    assert paths(monitor.trace) == names


@pytest.mark.gpu(cupti12=True)
def test_each_thread_has_its_own_scopes():
    gpu = Gpu()
    launches = {f"thread_{index}": 200 + index for index in range(6)}
    gpu.load(*launches)
    together = threading.Barrier(len(launches))

    def work(name):
        with cm.scope(name):
            together.wait()
            gpu.launch(name, count=launches[name], stream=gpu.new_stream())
            together.wait()
        return threading.get_native_id()

    with cm.Monitor() as monitor, ThreadPoolExecutor(len(launches)) as pool:
        thread_ids = list(pool.map(work, launches))
    trace = monitor.trace

    assert by_scope(trace) == launches
    assert paths(trace) == list(trace.names(trace.kernels))
    assert [named(trace, name, "ranges").thread_id[0] for name in launches] == thread_ids


def test_each_asyncio_task_has_its_own_scopes():
    gpu = Gpu()
    gpu.load("first", "second")

    async def request(name):
        with cm.scope(name):
            for _ in range(5):
                gpu.launch(name)
                await asyncio.sleep(0)

    async def serve():
        await asyncio.gather(request("first"), request("second"))

    with cm.Monitor() as monitor:
        asyncio.run(serve())
    trace = monitor.trace

    assert paths(trace) == list(trace.names(trace.kernels)) == 5 * ["first", "second"]


def test_nvtx_ranges_are_scopes():
    nvtx = pytest.importorskip("torch").cuda.nvtx
    gpu = Gpu()
    for _ in range(2):
        with monitor_warnings() as warned, cm.Monitor() as monitor:
            with nvtx.range("pushed"), cm.scope("ours"), nvtx.range('a "name" é'):
                gpu.launch(count=2)
            started = nvtx.range_start("started")
            gpu.launch()
            nvtx.range_end(started)
            nvtx.mark("instant")
        trace = monitor.trace

        assert warned == []
        names = ["pushed", "ours", 'a "name" é', "started", "instant"]
        assert list(trace.names(trace.ranges)) == names
        assert set(trace.ranges.thread_id) == {threading.get_native_id()}
        assert paths(trace) == 2 * ['pushed/ours/a "name" é'] + [""]


@pytest.mark.gpu(once=True)
def test_nvtx_that_was_initialised_too_early_is_reported():
    nvtx = pytest.importorskip("torch").cuda.nvtx
    nvtx.mark("too early")
    gpu = Gpu()
    with monitor_warnings() as warned, cm.Monitor() as monitor, nvtx.range("unseen"):
        gpu.launch()

    assert sum("NVTX" in text for text in warned) == 1, warned
    assert counts(monitor.trace) == {"tiny": 1}
