"""`on_batch` and `output`."""

import math
import resource
import signal
import threading
from unittest import mock

import pytest

import cuda_monitor as cm
from cuda_monitor.recording import streamer
from tests.recording.support import counts, launch_scopes, names, wait_until
from tests.standin import V2
from tests.standin.isolation import isolated


@isolated()
def test_batches_come_in_order_on_a_background_thread(gpu):
    batches, threads = [], set()

    def consume(batch):
        batches.append(batch)
        threads.add(threading.current_thread())

    monitor = cm.Monitor(on_batch=consume, interval=0.002).start()
    gpu.launch("early")
    wait_until(lambda: counts(*batches))
    gpu.spin(0.02, "late")
    trace = monitor.stop(timeout=math.inf)
    assert [name for batch in batches for name in names(batch)] == ["early", "late"]
    assert (trace.kinds, trace.info.start) == ((), batches[0].info.start)
    (thread,) = threads
    assert thread is not threading.current_thread() and not thread.is_alive()


@isolated(V2)
def test_what_on_batch_raises_is_reported_once_and_stops_nothing(gpu):
    batches = []

    def consume(batch):
        batches.append(batch)
        raise SystemExit("consumer")

    with (
        pytest.warns(cm.MonitorWarning, match="on_batch raised SystemExit") as caught,
        cm.Monitor(on_batch=consume, interval=0.002),
    ):
        wait_until(lambda: len(batches) > 2)
        gpu.launch()
    assert (len(caught), counts(*batches)) == (1, {"tiny": 1})


@isolated(V2)
def test_on_batch_may_stop_its_monitor(gpu):
    def consume(batch):
        gpu.launch("from the consumer")
        monitor.stop()

    monitor = cm.Monitor(on_batch=consume, interval=0.02)
    monitor.start()
    wait_until(lambda: not monitor.active)
    assert counts(monitor.trace) == {"from the consumer": 1}


@isolated(V2)
def test_on_batch_may_call_stop_on_the_last_batch_too(gpu):
    finished = []

    def consume(batch):
        monitor.stop()
        finished.append(batch)

    monitor = cm.Monitor(on_batch=consume, interval=1000).start()
    gpu.launch()
    monitor.stop(timeout=0)
    assert counts(*finished) == {"tiny": 1}


@isolated(V2)
def test_stop_returns_the_rows_that_a_stuck_consumer_never_got(gpu):
    mock.patch.object(streamer, "_LEAST_PATIENCE", 0.01).start()
    stuck, resume = threading.Event(), threading.Event()
    monitor = cm.Monitor(
        on_batch=lambda batch: (stuck.set(), resume.wait()), interval=0.001
    ).start()
    stuck.wait()
    gpu.launch()
    assert counts(monitor.stop(timeout=0.01)) == {"tiny": 1}
    resume.set()


@isolated()
def test_the_output_has_every_row_even_after_an_exception(gpu, tmp_path):
    error = RuntimeError("the program's own")
    with (
        pytest.raises(RuntimeError) as caught,
        cm.Monitor(output=tmp_path / "trace", interval=0.005) as monitor,
        cm.scope("job"),
    ):
        gpu.launch("drained", 5)
        monitor.drain()
        gpu.spin(0.02)
        raise error
    assert caught.value is error
    saved = cm.load(tmp_path / "trace")
    assert counts(saved) == {"drained": 5, "spin": 1}
    assert launch_scopes(saved) == {"drained": "job", "spin": "job"}
    assert (saved.info.finished, saved.health.ok, monitor.trace.kinds) == (True, True, ())


@isolated(V2)
def test_an_existing_output_is_replaced_only_when_asked(gpu, tmp_path):
    def record(name, **options):
        with cm.Monitor(output=tmp_path / "trace", **options):
            gpu.launch(name)

    record("old")
    with pytest.raises((cm.Error, FileExistsError), match="overwrite"):
        record("refused")
    assert (gpu.subscribers, names(cm.load(tmp_path / "trace"))) == (0, ["old"])
    record("new", overwrite=True)
    assert names(cm.load(tmp_path / "trace")) == ["new"]


@isolated(V2)
def test_when_writing_fails_the_rows_stay_in_memory(gpu, tmp_path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with (
        pytest.warns(cm.MonitorWarning, match="Writing the trace failed"),
        cm.Monitor(output=tmp_path / "trace", interval=0.005) as monitor,
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
        gpu.launch("first", 1000)
        wait_until(lambda: monitor._recording._streamer.problems.notes)
        gpu.launch("second")
    assert counts(monitor.trace) == {"first": 1000, "second": 1}
    assert "writing the output failed" in str(monitor.trace.health)
