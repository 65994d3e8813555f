"""Beside torch.profiler: the same records, in either order, and taking turns within a monitor."""

import json
import time
from collections import Counter
from contextlib import contextmanager

import pytest

import cuda_monitor as cm
from tests.gpu.checks import (
    assert_recording_works,
    by_scope,
    check_all,
    counts,
    monitor_warnings,
    repeating,
    shapes,
    untimely_work,
)
from tests.gpu.workloads import Gpu

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.zeros(1, device="cuda").item()
    return module


@pytest.fixture
def profiled(torch, tmp_path):
    """A block under torch.profiler. Yields a count of `(name, grid, block)`, filled at its end."""

    @contextmanager
    def profile():
        kernels = Counter()
        with torch.profiler.profile() as profiler:
            time.sleep(0.01)  # it discards records that seem to lie outside its window
            yield kernels
            torch.cuda.synchronize()
            time.sleep(0.01)
        path = tmp_path / "profile.json"
        profiler.export_chrome_trace(str(path))
        kernels.update(
            (event["name"], tuple(event["args"]["grid"]), tuple(event["args"]["block"]))
            for event in json.loads(path.read_text())["traceEvents"]
            if event.get("cat") == "kernel"
        )

    return profile


def tiny(count):
    return {("tiny", (1, 1, 1), (1, 1, 1)): count}


def test_a_model_gives_the_same_kernels_before_and_after_it(torch, profiled, libcupti):
    layer = torch.nn.TransformerEncoderLayer(128, 4, 256, dropout=0, batch_first=True)
    model = torch.nn.Sequential(layer, torch.nn.Linear(128, 10), torch.nn.LogSoftmax(-1)).cuda()
    batch = torch.randn(8, 32, 128, device="cuda")

    def step():
        model.zero_grad()
        model(batch).square().mean().backward()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    torch.cuda.set_stream(stream)
    step()
    step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    steps = {"eager": step, "graphed": graph.replay}

    def ours(run):
        torch.cuda.synchronize()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        with cm.Monitor() as monitor:
            events[0].record()
            run()
            run()
            events[1].record()
        events[1].synchronize()
        trace = monitor.trace
        span = trace.kernels.end.max() - trace.kernels.start[0]
        assert 0 < span <= 1e6 * events[0].elapsed_time(events[1]) * 1.001
        assert trace.health.ok, trace.health
        rows = zip(trace.names(trace.kernels), shapes(trace.kernels), strict=True)
        return Counter((name, *shape) for name, shape in rows), trace.info.records

    def theirs(run):
        with profiled() as kernels:
            run()
            run()
        return kernels

    before = {mode: ours(run) for mode, run in steps.items()}
    expected = {mode: theirs(run) for mode, run in steps.items()}
    after = {mode: ours(run) for mode, run in steps.items()}
    for mode, kernels in expected.items():
        assert kernels.total() > 50
        for when, (found, records) in {"before": before[mode], "after": after[mode]}.items():
            print(f"{mode}, {when}: {found.total()} kernels from {records} records")
            assert found == kernels, f"only ours: {found - kernels}\nonly its: {kernels - found}"
    assert before["eager"][1] == libcupti.records


def test_it_comes_first(profiled):
    gpu = Gpu()

    def still_running():
        with profiled() as kernels:
            gpu.launch(count=5)
            with pytest.raises(cm.Error, match=r"torch\.profiler"):
                cm.Monitor().start()
            gpu.launch(count=6)
        assert kernels == tiny(11)

    def taking_turns():
        for _ in range(2):
            assert_recording_works(gpu)
            with profiled() as kernels:
                gpu.launch(count=3)
            assert kernels == tiny(3)

    check_all(still_running, taking_turns)


def test_it_starts_while_we_record(profiled):
    gpu = Gpu()
    gpu.load("earlier", "later")
    with monitor_warnings() as warned, cm.Monitor() as monitor, cm.Watch() as watch:
        for _ in range(2):
            with cm.scope("ours"):
                gpu.launch("earlier", count=5)
            with profiled() as kernels:
                gpu.launch(count=9)
            assert kernels == tiny(9)
            with cm.scope("ours"):
                gpu.launch("later", count=3)
    assert counts(monitor.trace) == {"earlier": 10, "later": 6}
    assert by_scope(monitor.trace) == {"ours": 16}
    assert watch.stats()["count"].sum() == 16
    for trace in (monitor.trace, watch.trace):
        assert str(trace.health).startswith("torch.profiler had CUPTI"), warned
    assert_recording_works(gpu)


@pytest.mark.parametrize("first", ["torch.profiler", "monitor"])
def test_durations_equal_those_of_cuda_events_before_and_after_it(torch, first):
    x = torch.ones(4096, 4096, device="cuda")
    (x @ x).sum().item()

    def ours():
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        began = time.time_ns()
        with cm.Monitor() as monitor, cm.scope("work"):
            for index in range(20):
                x @ x
                if index in (4, 18):
                    events[index > 4].record()
        trace = monitor.trace
        # An event fires as the kernel before it ends. Spans also hold on a GPU that is shared.
        ratio = (trace.kernels.end[18] - trace.kernels.end[4]) / events[0].elapsed_time(events[1])
        print(f"ours take {ratio / 1e6:.4f} times as long as the events say")
        assert ratio / 1e6 == pytest.approx(1, abs=0.15)
        assert not list(untimely_work(trace._tables, began, time.time_ns()))
        assert by_scope(trace) == {"work": 20}

    def theirs():
        with torch.profiler.profile() as profiler:
            began = time.monotonic_ns()
            for _ in range(20):
                x @ x
            torch.cuda.synchronize()
            elapsed = time.monotonic_ns() - began
        durations = [e.device_time * 1e3 for e in profiler.events() if "gemm" in e.name.lower()]
        assert len(durations) >= 19
        assert min(durations) > 1e6
        assert sum(durations) < 1.01 * elapsed  # Unlike a fixed bound, this holds on a shared GPU.

    if first == "monitor":
        ours()
    for _ in range(2):
        theirs()
        ours()


@pytest.mark.parametrize("outermost", ["the tool", "the monitor"])
@pytest.mark.parametrize("tool", ["emit_nvtx", "cpu profile"])
def test_tools_that_need_no_cupti_leave_no_gap(torch, profiled, tool, outermost):
    x = torch.ones(8, device="cuda")
    x.add_(1)
    cpu = [torch.profiler.ProfilerActivity.CPU]
    if tool == "emit_nvtx":
        cm.Monitor().start().stop()  # NVTX reaches CUPTI only if a monitor came before its use.
    other = torch.autograd.profiler.emit_nvtx() if tool == "emit_nvtx" else None
    other = other or torch.profiler.profile(activities=cpu)
    monitor, gpu = cm.Monitor(), Gpu()
    if outermost == "the tool":
        with other, monitor:
            x.add_(1)
            launched = 0
    else:
        with monitor, repeating(gpu.launch) as calls, other:
            x.add_(1)
        launched = calls[0]
    trace = monitor.trace
    assert trace.health.ok, trace.health
    assert (len(trace.kernels), counts(trace).get("tiny", 0)) == (launched + 1, launched)
    if tool == "emit_nvtx":
        assert any("aten::add_" in path for path in trace.scopes(trace.kernels))
    else:
        assert "aten::add_" in {event.name for event in other.events()}
    with profiled() as kernels:
        gpu.launch(count=3)
    assert kernels == tiny(3)
