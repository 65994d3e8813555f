"""Rows past the memory bound go to disk, and come back whole."""

import mmap
import os
import resource
import signal
import tempfile
import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cuda_monitor as cm
from cuda_monitor.formats.saved import parts
from cuda_monitor.recording.batches import spill
from cuda_monitor.tables import schema
from tests.recording.support import counts, in_threads, wait_until
from tests.standin import V2
from tests.standin.isolation import isolated

BOUND = 16 << 20


def launch_at_a_gpu_s_pace(gpu, monitor, count, name="tiny"):
    """The stand-in makes records faster than a GPU, and than one core can decode and write."""
    for _ in range(count // 5000):
        gpu.launch(name, 5000)
        with monitor._recording._session.flushed(monitor._recording.member):
            assert monitor._recording.budget.used <= BOUND


@isolated()
def test_a_long_run_is_whole_within_the_bound(gpu, tmp_path):
    os.environ["TMPDIR"] = str(tmp_path)
    with cm.Monitor(max_memory=BOUND) as monitor:

        def work(name):
            with cm.scope(name):
                launch_at_a_gpu_s_pace(gpu, monitor, 200_000, name)

        in_threads(lambda: work("a"), lambda: work("b"))
        for _ in range(300_000):
            with cm.scope("empty"):
                pass
    trace = monitor.trace
    assert (counts(trace), trace.health.ok) == ({"a": 200_000, "b": 200_000}, True)
    assert (trace.scopes(trace.kernels) == trace.names(trace.kernels)).all()
    assert len(trace.ranges) == 300_002
    for rows in (trace.kernels, trace.api_calls, trace.ranges):
        assert spill.is_mapped(rows)
        assert (np.diff(rows.start) >= 0).all()
    assert not list(tmp_path.iterdir())
    trace.save(tmp_path / "saved")
    assert counts(cm.load(tmp_path / "saved")) == counts(trace)


@isolated(V2)
def test_a_drain_of_spilled_rows_leaves_the_monitor_ready_for_more(gpu):
    with cm.Monitor(max_memory=BOUND) as monitor:
        launch_at_a_gpu_s_pace(gpu, monitor, 200_000, "first")
        first = monitor.drain()
        launch_at_a_gpu_s_pace(gpu, monitor, 200_000, "second")
    assert (counts(first), counts(monitor.trace)) == ({"first": 200_000}, {"second": 200_000})
    assert first.health.ok and monitor.trace.health.ok


@isolated(V2)
def test_rows_that_wait_for_a_slow_consumer_reach_it_and_the_output(gpu, tmp_path):
    mock.patch.object(parts, "FULL_ROWS", 70_000).start()
    batches, resume = [], threading.Event()

    def consume(batch):
        batches.append(batch)
        resume.wait()

    options = {"output": tmp_path / "trace", "on_batch": consume, "interval": 0.05}
    with cm.Monitor(max_memory=BOUND, **options) as monitor:
        gpu.launch("before")
        wait_until(lambda: batches)
        launch_at_a_gpu_s_pace(gpu, monitor, 200_000)
        resume.set()
        wait_until(lambda: batches[1:])
        gpu.launch("after")
    saved = cm.load(tmp_path / "trace")
    assert counts(*batches) == counts(saved) == {"before": 1, "tiny": 200_000, "after": 1}
    assert saved.health.ok and spill.is_mapped(batches[1].kernels)


@pytest.mark.parametrize("cause", ["write fails", "reserve"])
@isolated(V2)
def test_when_the_disk_fails_rows_are_dropped_and_counted_with_a_warning_at_once(gpu, cause):
    if cause == "reserve":
        os.environ["CUDA_MONITOR_RESERVE_GB"] = "1e9"
    else:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (12 << 20, 12 << 20))
    with pytest.warns(cm.MonitorWarning, match="being dropped") as caught:
        monitor = cm.Monitor("gpu", max_memory=BOUND).start()
        launch_at_a_gpu_s_pace(gpu, monitor, 500_000)
        wait_until(lambda: len(caught))
    trace = monitor.stop()
    assert (trace.kernels.nbytes > BOUND) == (cause == "write fails")
    assert 0 < trace.health.dropped == 500_000 - len(trace.kernels)
    assert (np.diff(trace.kernels.correlation_id.astype(int)) > 0).all()


@given(st.lists(st.tuples(st.integers(-2, 30), st.integers(-1, 3)), min_size=1, max_size=60))
def test_tidying_in_place_is_a_stable_sort_of_the_valid_rows(spans):
    dtype = schema.dtype("ranges")
    with tempfile.TemporaryFile() as file:
        file.truncate(len(spans) * dtype.itemsize)
        rows = np.frombuffer(mmap.mmap(file.fileno(), 0), dtype)
    rows["start"], lengths = np.array(spans).T
    rows["end"], rows["id"] = rows["start"] + lengths, np.arange(len(spans))
    is_valid = [start > 0 and length >= 0 for start, length in spans]
    order = sorted(np.flatnonzero(is_valid), key=lambda index: spans[index][0])
    with mock.patch.object(spill, "_CHUNK_BYTES", 4 * dtype.itemsize):
        valid, invalid = spill.tidy_in_place("ranges", rows)
    assert valid["id"].tolist() == order
    assert invalid["id"].tolist() == np.flatnonzero(np.logical_not(is_valid)).tolist()
