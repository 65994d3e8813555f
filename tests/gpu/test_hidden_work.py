"""Conditional nodes, and graphs that are launched from the device."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

import cuda_monitor as cm
from cuda_monitor.cupti.quirks import Quirk
from tests.gpu.checks import counts, monitor_warnings

pytestmark = pytest.mark.gpu(cupti12=True)

REPLAYS = 5


@pytest.fixture
def program(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    source, library = Path(__file__).with_name("hidden_work.cu"), tmp_path / "hidden_work.so"
    options = ["-arch=native", "-rdc=true", "-shared", "-Xcompiler", "-fPIC", "-lcudadevrt"]
    subprocess.run(["nvcc", source, *options, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def make(program, shape):
    function = getattr(program, shape)
    function.restype = ctypes.c_void_p
    graph = ctypes.c_void_p(function())
    assert graph
    return graph


@pytest.mark.parametrize("made", ["before CUPTI", "between monitors", "while recording"])
def test_all_work_is_recorded_or_covered_and_named(program, made, libcupti):
    shapes = ["loop_after_a_kernel", "loop_alone", "device_launch"]
    if made == "before CUPTI" and libcupti.has(Quirk.OLD_DEVICE_GRAPH_FAULT):
        shapes.remove("device_launch")
    if made == "between monitors":
        program.synchronize()
        cm.Monitor().start().stop()
    graphs = {shape: made == "while recording" or make(program, shape) for shape in shapes}
    for shape, graph in graphs.items():
        with monitor_warnings(), cm.Monitor() as monitor:
            graph = make(program, shape) if graph is True else graph
            with cm.scope("replays"):
                assert program.replay(graph, REPLAYS) == 0
        trace = monitor.trace.select(scope="replays")
        busy_ms, health = trace.utilization().busy_ns[0] / 1e6, monitor.trace.health
        print(f"{shape}: {counts(trace)}, busy for {busy_ms:.2f} ms; {str(health)[:40]}")
        assert program.synchronize() == 0
        assert len(trace.memsets) == 0
        assert busy_ms > 0.9 * 2 * REPLAYS
        if counts(trace).get("turn") != 20 * REPLAYS:
            assert "did not record some kernels" in str(health)
        else:
            assert health.ok, health
