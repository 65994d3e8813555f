"""What GPU tests share: counting a trace's rows, background work and whole programs."""

import inspect
import subprocess
import sys
import textwrap
import threading
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor.tables import schema

WALL_CLOCK_SLACK_NS = 2_000_000


def untimely_work(tables, since, until):
    """A sentence for each table with GPU work outside these two readings of the wall clock."""
    for table in schema.GPU_TABLES:
        rows = tables[table]
        if len(rows) and {"start", "end"} <= set(rows.dtype.names):
            # Rows are in order. Reading them all would spoil the tests that measure memory.
            early, late = since - rows["start"][0], rows["end"][-10_000:].max() - until
            if max(early, late) > WALL_CLOCK_SLACK_NS:
                yield f"{table} begin {early:,} ns too early, or end {late:,} ns too late"


def counts(trace, kind="kernels"):
    """`{name: number of rows}` for one table."""
    return dict(Counter(trace.names(trace[kind])))


def named(trace, name, kind="kernels"):
    """The rows of one table that have this name."""
    rows = trace[kind]
    return rows[np.asarray(trace.names(rows)) == name]


def shapes(kernels):
    """`(grid, block)` for each kernel."""
    grids = kernels[["grid_x", "grid_y", "grid_z"]].tolist()
    blocks = kernels[["block_x", "block_y", "block_z"]].tolist()
    return list(zip(grids, blocks, strict=True))


def labels(trace, kind, column):
    """An enum column's values, by name."""
    known = schema.labels(kind, column)
    return [known[value] for value in trace[kind][column].tolist()]


def copies(trace):
    """`(direction, bytes)` for each copy."""
    directions = labels(trace, "memcpys", "copy_kind")
    return list(zip(directions, trace.memcpys.bytes.tolist(), strict=True))


def by_scope(trace):
    """`{scope: number of kernels launched in it}`."""
    summary = trace.summary(by="scope")
    return dict(zip(summary["name"].tolist(), summary["count"].tolist(), strict=True))


def assert_recorded(trace, kernels):
    """The trace lost nothing, and holds exactly `{name: count}` kernels."""
    assert trace.health.ok, trace.health
    assert 1 not in getattr(trace.memsets, "bytes", ()), "a replay's marker is in the trace"
    found = counts(trace)
    assert found == kernels, f"recorded {found}, launched {kernels}"


def assert_recording_works(gpu):
    """A new monitor records a few launches exactly."""
    with cm.Monitor() as monitor:
        gpu.launch("afterwards", count=7)
    assert_recorded(monitor.trace, {"afterwards": 7})


def check_all(*checks):
    """Call each check, whatever became of the last: they share a process that is slow to start."""
    failures = []
    for check in checks:
        try:
            check()
        except (Exception, pytest.fail.Exception):
            failures.append(traceback.format_exc())
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


@contextmanager
def monitor_warnings():
    """Yields a list that holds, after the block, the text of each `MonitorWarning` given in it."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if each.category is cm.MonitorWarning]


def resident_bytes(field="VmRSS"):
    """The host memory that this process holds or, with "VmHWM", has held at most."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(f"{field}:"))


def in_thread(function, *arguments):
    """Call a function on a new thread, which has no CUDA context."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def repeating(*steps):
    """Call each step over and over, on a thread of its own, during the block.

    Yields a list that holds how often each has been called.
    """
    stop = threading.Event()
    calls = [0] * len(steps)

    def repeat(index):
        while not stop.is_set():
            steps[index]()
            calls[index] += 1

    with ThreadPoolExecutor(len(steps)) as pool:
        futures = [pool.submit(repeat, index) for index in range(len(steps))]
        try:
            yield calls
        finally:
            stop.set()
    for future in futures:
        future.result()


def run_python(*arguments, status=0, timeout=60):
    """Run Python with these arguments, and require this exit status."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
    return done


def run_program(function, *arguments, **options):
    """Run a self-contained function as a whole program, with arguments that survive `repr`."""
    source = textwrap.dedent(inspect.getsource(function))
    return run_python("-c", f"{source}\n{function.__name__}(*{arguments!r})", **options)
