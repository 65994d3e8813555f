"""Long use leaves no threads, files or memory behind."""

import gc
import itertools
import os
from pathlib import Path

import cuda_monitor as cm
from tests.standin import V2
from tests.standin.isolation import isolated

MAX_MEMORY = 16 << 20
"""Keeps the buffer pool small. It follows the rate of launches, and so the machine's load."""


def usage():
    """Threads, open files, Python objects and resident bytes."""
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    threads, files = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return threads, files, len(gc.get_objects()), resident


def assert_flat(action, repeats):
    for _ in range(repeats // 4):
        action()
    before = usage()
    for _ in range(repeats):
        action()
    threads, files, objects, resident = (b - a for a, b in zip(before, usage(), strict=True))
    assert threads <= 0 and files <= 0
    assert objects < repeats // 2
    assert resident < 8 << 20


@isolated()
def test_start_and_stop_cycles(gpu):
    def cycle():
        with cm.Monitor(max_memory=MAX_MEMORY) as monitor, cm.scope("step"):
            gpu.launch(count=1000)
        assert len(monitor.trace.kernels) == len(monitor.trace.api_calls) == 1000

    assert_flat(cycle, 200)


@isolated(V2)
def test_draining_with_ever_new_names(gpu):
    steps = itertools.count()

    def step():
        with cm.scope("step", number=next(steps)), gpu.range("nvtx"):
            gpu.launch(count=5000)
        assert len(monitor.drain().kernels) == 5000

    with cm.Monitor(max_memory=MAX_MEMORY) as monitor:
        assert_flat(step, 200)
