"""Starting, stopping and draining while signals, exit and other monitors cut in."""

import gc
import os
import signal
import threading
import weakref
from unittest import mock

import pytest

import cuda_monitor as cm
from cuda_monitor._native.buffers.memory import Budget
from cuda_monitor.recording.batches.builder import SelectionDecoder
from cuda_monitor.recording.recording import Recording
from cuda_monitor.recording.selection import parse
from cuda_monitor.recording.session.classic import ClassicBackend
from cuda_monitor.recording.session.session import Session
from cuda_monitor.recording.session.v2 import V2Backend
from tests.recording.support import counts, names, wait_until_stopping
from tests.standin import CLASSIC, V2
from tests.standin.isolation import isolated, run_script


def signal_after_next(owner, method, number):
    """Signal the main thread as a method returns, with the monitor's locks held."""
    original = getattr(owner, method)

    def interrupt(*arguments):
        patch.stop()
        result = original(*arguments)
        signal.pthread_kill(threading.main_thread().ident, number)
        threading.Event().wait(0.05)
        return result

    patch = mock.patch.object(owner, method, interrupt)
    patch.start()


@pytest.mark.parametrize("step", ["subscribing", "enabling"])
@isolated(V2, CLASSIC)
def test_a_start_that_is_interrupted_gives_cupti_back(gpu, step):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if step == "subscribing":
        signal_after_next(Session, "_open_backend", signal.SIGINT)
    else:
        source = V2Backend if gpu.records == "v2" else ClassicBackend
        signal_after_next(source, "_enable", signal.SIGINT)
    monitor = cm.Monitor()
    with pytest.raises(KeyboardInterrupt):
        monitor.start()
    assert (monitor.active, gpu.subscribers, gpu.enabled_kinds) == (False, 0, set())

    with monitor:
        gpu.launch()
    assert counts(monitor.trace) == {"tiny": 1}


@isolated(CLASSIC)
def test_a_warning_from_a_start_names_the_program_s_line(gpu):
    with pytest.warns(cm.MonitorWarning, match="deadlock") as caught:
        cm.Monitor({"kernels": ["start", "end", "queued"]}).start().stop()
    assert [warning.filename for warning in caught] == [__file__]


@isolated(V2)
def test_a_drain_that_is_interrupted_leaves_its_rows_for_the_next(gpu):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    monitor = cm.Monitor().start()
    gpu.launch(count=3)
    signal_after_next(Recording, "_info_of", signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        monitor.drain()
    assert counts(monitor.stop()) == {"tiny": 3}


@isolated(V2)
def test_a_signal_handler_can_stop_a_monitor_that_is_draining(gpu, tmp_path):
    monitor = cm.Monitor(output=tmp_path / "trace", interval=60).start()
    signal.signal(signal.SIGTERM, lambda *_: monitor.stop(timeout=None))
    gpu.launch(count=3)
    signal_after_next(Recording, "_info_of", signal.SIGTERM)
    drained = monitor.drain()
    assert len(drained.kernels) + len(monitor.trace.kernels) == 3
    assert counts(cm.load(tmp_path / "trace")) == {"tiny": 3}


@isolated(V2)
def test_a_signal_handler_can_stop_a_monitor_that_is_stopping(gpu):
    def interrupt():
        wait_until_stopping(gpu, monitor)
        os.kill(os.getpid(), signal.SIGTERM)

    traces = []
    signal.signal(signal.SIGTERM, lambda *_: (gpu.release(), traces.append(monitor.stop())))
    monitor = cm.Monitor().start()
    gpu.hang()
    threading.Thread(target=interrupt).start()
    assert [monitor.stop(timeout=None)] == traces
    assert counts(traces[0]) == {"hang": 1}


@isolated()
def test_stopping_leaves_no_thread_listed(gpu):
    before = threading.enumerate()
    with cm.Monitor(on_batch=lambda batch: None):
        gpu.launch()
    assert threading.enumerate() == before


@isolated()
def test_detaching_after_a_drain(gpu):
    monitor = cm.Monitor().start()
    gpu.launch("first")
    assert counts(monitor.drain()) == {"first": 1}
    gpu.launch("second")
    assert counts(monitor.stop(detach=True)) == {"second": 1}


@isolated(V2)
def test_frequent_drains_behind_a_busy_gpu_lose_nothing(gpu):
    with cm.Monitor("gpu") as monitor:
        for _ in range(800):
            gpu.hang()
            assert not len(monitor.drain().kernels)
        gpu.release()
    assert counts(monitor.trace) == {"hang": 800}


@isolated(V2)
def test_an_nvtx_range_that_is_open_at_the_end_is_saved_once(gpu, tmp_path):
    with cm.Monitor(output=tmp_path / "trace"):
        gpu.range_start("epoch")
    assert names(cm.load(tmp_path / "trace"), "ranges") == ["epoch"]


@isolated(CLASSIC)
def test_a_graph_made_between_two_graph_monitors_is_old_to_the_second(gpu):
    with cm.Monitor("ranges"):
        cm.Monitor("graph").start().stop()
        between = gpu.instantiate()
        with pytest.warns(cm.MonitorWarning, match="instantiated"), cm.Monitor("graph") as monitor:
            gpu.graph("old", nodes=3, handle=between)
    assert counts(monitor.trace) == {"old": 3}


def test_a_forked_worker_that_never_stops_its_monitor_keeps_its_records(tmp_path):
    done = run_script(f"""
        import multiprocessing

        def work():
            global monitor
            gpu = Gpu()
            monitor = cm.Monitor(output={str(tmp_path / "trace")!r}).start()
            gpu.launch(count=10)

        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
    """)
    assert (done.returncode, done.stderr) == (0, "")
    assert counts(cm.load(tmp_path / "trace")) == {"tiny": 10}


def test_exit_does_not_wait_for_ever_on_another_thread_s_stop():
    done = run_script("""
        import threading, time
        from unittest import mock
        from cuda_monitor.recording import recording

        mock.patch.object(recording, "EXIT_TIMEOUT", 0.1).start()
        gpu = Gpu()
        monitor = cm.Monitor().start()
        gpu.hang()
        threading.Thread(target=monitor.stop, args=(None,), daemon=True).start()
        while monitor.active:
            time.sleep(0.01)
    """)
    assert done.returncode == 0
    assert "had not finished after waiting 0.1 s" in done.stderr


def test_a_decorated_generator_does_not_keep_its_last_item_alive():
    class Batch:
        pass

    @cm.scope("load")
    def batches():
        while True:
            yield Batch()

    generator = batches()
    batch = weakref.ref(next(generator))
    assert batch() is None


@isolated(V2)
def test_no_garbage_is_collected_while_the_decoder_is_locked(gpu):
    """A finalizer could call CUDA, and so wait for CUPTI, which may be waiting for the decoder."""
    decoder = SelectionDecoder(parse("full"), Budget(1 << 20)).native
    taken = []
    gc.callbacks.append(lambda phase, info: taken.append(decoder.take()))
    gc.set_threshold(1)
    for _ in range(20):
        decoder.take()
    gc.collect()
    gc.callbacks.pop()
    assert taken
    assert gc.isenabled()
