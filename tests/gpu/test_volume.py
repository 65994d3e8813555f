"""Tens of millions of records. These keep the GPU busy for minutes."""

import time
from pathlib import Path

import numpy as np
import pytest

import cuda_monitor as cm
from tests.gpu.checks import resident_bytes
from tests.gpu.workloads import Gpu

NODES = 4000
STEP = 500_000
"""Kernels between two drains."""


def fastest_graph(gpu):
    """Branches run side by side but cost more to launch, so try a few shapes under tracing."""

    def seconds(graph):
        for replays in 1, 10:
            began = time.perf_counter()
            graph.replay(replays)
            gpu.sync()
        return time.perf_counter() - began

    graphs = [gpu.graph(NODES * ["tiny"], branches) for branches in (1, 4, 16)]
    with cm.Monitor(["kernels"]):
        return min(graphs, key=seconds)


def stream_through_drain(kinds, total):
    gpu = Gpu()
    graph = fastest_graph(gpu)
    already = gpu.count()
    memory, received = [], 0
    began = time.time_ns()

    def accept(batch):
        kernels = batch.kernels
        assert batch.health.ok, f"after {received:,} records: {batch.health}"
        assert ((kernels.start > began) & (kernels.end < time.time_ns() + 10**9)).all()
        assert (kernels.end - kernels.start < 10**9).all()
        return len(kernels)

    with cm.Monitor(kinds) as monitor:
        for _ in range(total // STEP):
            graph.replay(STEP // NODES)
            received += accept(monitor.drain())
            memory.append((resident_bytes(), gpu.used_memory()))
    received += accept(monitor.trace)

    seconds = (time.time_ns() - began) / 1e9
    _, early, *_, late = np.array_split(np.array(memory), 5)
    host, device = (late.max(axis=0) - early.max(axis=0)) / 2**20
    print(
        f"{received:,} in {seconds:.0f} s; grew {host:.1f} MiB on the host, {device:.1f} on the GPU"
    )
    assert received == total == gpu.count() - already
    assert host < 100  # room for a few batches
    assert device < 16


@pytest.mark.gpu(exclusive=True, many_nodes=True, timeout=180)
def test_30_million_graph_kernels_with_only_the_kernel_kind():
    stream_through_drain(["kernels"], 30_000_000)


@pytest.mark.gpu(exclusive=True, many_nodes=True, once=True, timeout=400)
def test_100_million_records_with_the_default_preset():
    stream_through_drain("default", 100_000_000)


@pytest.mark.gpu(exclusive=True, many_nodes=True, timeout=180)
def test_14_million_kernels_under_a_default_monitor_are_all_there():
    """They are on four streams, and so come out of order, and take more than the memory bound."""
    gpu = Gpu()
    graph = gpu.graph(NODES * ["tiny"], branches=4)
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    with cm.Monitor() as monitor, cm.scope("all"):
        graph.replay(14_000_000 // NODES)
    peak = resident_bytes("VmHWM") - before
    kernels = monitor.trace.kernels
    print(f"{kernels.nbytes >> 20} MiB of rows; the process grew by {peak >> 20} MiB at most")
    assert monitor.trace.health.ok, monitor.trace.health
    assert len(kernels) == gpu.count() == 14_000_000
    assert peak < 1 << 30 < kernels.nbytes
    assert (kernels.start[1:] >= kernels.start[:-1]).all()
    assert set(monitor.trace.scopes(kernels[::100_000])) == {"all"}
