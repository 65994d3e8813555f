"""Beside torch.profiler: the same records, in either order, and a clear error for both at once."""

import json
import time
from collections import Counter
from contextlib import contextmanager

import pytest

import cuda_monitor as cm
from tests.gpu.checks import assert_recording_works, check_all, counts, shapes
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
        with cm.Monitor() as monitor:
            run()
            run()
        trace = monitor.trace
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
    monitor = cm.Monitor().start()
    gpu.launch("earlier", count=5)
    gpu.sync()
    with profiled() as kernels:
        gpu.launch(count=9)

    def it_gets_its_records():
        assert kernels == tiny(9)

    def we_say_so_and_keep_the_rest():
        with pytest.raises(cm.Error, match=r"torch\.profiler"):
            monitor.stop()
        assert not monitor.active
        assert counts(monitor.trace).get("earlier") == 5
        assert not monitor.trace.health.ok

    check_all(it_gets_its_records, we_say_so_and_keep_the_rest, lambda: assert_recording_works(gpu))
