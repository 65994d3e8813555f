"""The ways a recording can end."""

import gc
import os
import signal
import threading

import pytest

import cuda_monitor as cm
from cuda_monitor.cupti import Result, Subscriber
from tests.recording.support import (
    counts,
    flush_only_on_request,
    names,
    wait_until,
    wait_until_stopping,
)
from tests.standin import V2
from tests.standin.isolation import isolated, run_script


@isolated()
def test_a_kernel_that_never_ends_times_out_honestly(gpu):
    monitor = cm.Monitor().start()
    gpu.launch(count=3)
    gpu.hang()
    with pytest.warns(cm.MonitorWarning, match="had not finished after waiting 0.02 s"):
        trace = monitor.stop(timeout=0.02)
    assert counts(trace) == {"tiny": 3}
    assert (trace.health.incomplete, names(trace, "incomplete_kernels")) == (1, ["hang"])
    with cm.Monitor() as later:
        gpu.launch()
    assert later.trace.health.ok


@isolated(V2)
def test_ctrl_c_interrupts_stop_and_keeps_the_trace(gpu):
    def interrupt():
        wait_until_stopping(gpu, monitor)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    monitor = cm.Monitor().start()
    gpu.launch()
    gpu.hang()
    threading.Thread(target=interrupt).start()
    with pytest.warns(cm.MonitorWarning, match="interrupted"), pytest.raises(KeyboardInterrupt):
        monitor.stop(timeout=None)
    assert (counts(monitor.trace), monitor.active, gpu.subscribers) == ({"tiny": 1}, False, 0)


@isolated(V2)
def test_a_sticky_cuda_error_ends_the_wait(gpu):
    monitor = cm.Monitor().start()
    gpu.launch()
    gpu.hang()
    gpu.fail_context()
    with pytest.warns(cm.MonitorWarning, match="CUDA_ERROR_LAUNCH_FAILED"):
        assert counts(monitor.stop(timeout=None)) == {"tiny": 1}


@isolated()
def test_when_cupti_fails_at_the_end_the_rest_is_kept_and_the_loss_reported(gpu):
    flush_only_on_request()
    monitor = cm.Monitor("gpu").start()
    gpu.launch("kept")
    cm.cupti.flush()
    gpu.launch("lost")
    for function in ("FlushAll", "Disable", "Disable_v2", "SetAttribute_v2"):
        gpu.fail(f"cuptiActivity{function}")
    if gpu.records == "v2":
        with pytest.warns(cm.MonitorWarning, match="missing"):
            assert counts(monitor.stop(timeout=0)) == {"kept": 1}
    else:  # Classic records are copied out of the buffer that CUPTI keeps.
        with pytest.warns(cm.MonitorWarning, match="had not finished"):
            assert counts(monitor.stop(timeout=0)) == {"kept": 1, "lost": 1}
    # CUPTI still has a buffer, and writes to it and returns it when it likes.
    gpu.fail("cuptiActivityFlushAll", Result.SUCCESS)
    gpu.launch(count=100)
    cm.cupti.flush()


@isolated(V2)
def test_a_forgotten_monitor_stops_and_delivers(gpu):
    batches = []
    monitor = cm.Monitor(on_batch=batches.append, interval=1000).start()
    monitor.cycle = monitor
    gpu.launch()
    del monitor
    with pytest.warns(cm.MonitorWarning, match="garbage-collected"):
        gc.collect()
        wait_until(lambda: counts(*batches) == {"tiny": 1} and not gpu.subscribers)


@pytest.mark.parametrize(("ending", "code"), [("raise SystemExit(7)", 7), ("1 / 0", 1)])
def test_exit_without_stopping_while_a_thread_launches(tmp_path, ending, code):
    source = f"""
        import threading, time
        gpu = Gpu()
        monitor = cm.Monitor(output="trace").start()
        gpu.spin(0.05)

        def launch():
            while True:
                gpu.launch("background")
                time.sleep(0.001)

        threading.Thread(target=launch, daemon=True).start()
        {ending}
    """
    result = run_script(source, cwd=tmp_path)
    assert result.returncode == code, result.stderr
    assert "cuda_monitor" not in result.stderr
    saved = cm.load(tmp_path / "trace")
    assert (counts(saved)["spin"], saved.info.finished) == (1, True)


def test_forked_children_exit_cleanly_and_leave_the_parent_s_trace_whole(tmp_path):
    source = """
        import os, sys
        gpu = Gpu()
        with cm.Monitor(output="trace", interval=0.001) as monitor, cm.scope("parent"):
            for _ in range(5):
                gpu.launch(count=2000)
                if not (child := os.fork()):
                    with cm.scope("child"):
                        assert not monitor.active and not len(monitor.drain().kernels)
                    try:
                        cm.Monitor().start()
                    except cm.UnavailableError as error:
                        sys.exit(0 if "spawn" in str(error) else 1)
                    sys.exit(2)
                assert os.waitpid(child, 0)[1] == 0
    """
    result = run_script(source, cwd=tmp_path, options=["-Wignore::DeprecationWarning"])
    assert (result.returncode, result.stderr) == (0, "")
    saved = cm.load(tmp_path / "trace")
    assert (counts(saved), names(saved, "ranges")) == ({"tiny": 10_000}, ["parent"])
    assert saved.health.ok


@isolated()
def test_detach_flushes_then_finalizes_with_nothing_disabled_between(gpu):
    for _ in range(2):
        monitor = cm.Monitor().start()
        gpu.spin(0.01)
        gpu.journal()
        assert counts(monitor.stop(detach=True)) == {"spin": 1}
        journal = [name for name in gpu.journal() if "Dropped" not in name]
        assert journal[-2:] == ["cuptiActivityFlushAll", "cuptiFinalize"]
        assert not [name for name in journal if "Disable" in name or "Unsubscribe" in name]
        assert monitor.trace.info.records == gpu.records


@pytest.mark.parametrize(
    "obstacle", ["another monitor", "stopped earlier", "another tool", "not idle", "failed"]
)
@isolated(V2)
def test_detach_that_could_do_harm_warns_and_stops_normally(gpu, obstacle):
    other = cm.Monitor().start() if obstacle in ("another monitor", "stopped earlier") else None
    if obstacle == "stopped earlier":
        other.stop()
    monitor = cm.Monitor().start()
    gpu.launch()
    if obstacle == "another tool":
        Subscriber(shared=True)
    elif obstacle == "not idle":
        gpu.hang()
    elif obstacle == "failed":
        gpu.fail("cuptiFinalize")
    with pytest.warns(cm.MonitorWarning) as caught:
        assert counts(monitor.stop(timeout=0.01, detach=True)) == {"tiny": 1}
    assert "CUPTI stays attached" in str(caught[0].message) and obstacle in str(caught[0].message)
    assert ("cuptiFinalize" in gpu.journal()) == (obstacle == "failed")
    if obstacle == "another monitor":
        assert counts(other.stop()) == {"tiny": 1}


@isolated(V2)
def test_finalize_under_a_monitor_is_refused(gpu):
    with cm.Monitor() as monitor:
        gpu.launch()
        with pytest.raises(cm.Error, match="monitor"):
            cm.cupti.finalize()
    assert counts(monitor.trace) == {"tiny": 1}


@isolated()
def test_a_stall_is_seen_and_its_kernel_can_be_named(gpu):
    with cm.Monitor() as monitor:
        gpu.launch()
        assert monitor._recording.stalled_for() == monitor._recording.stalled_for() == 0
        gpu.hang("stuck")
        wait_until(lambda: monitor._recording.stalled_for() > 0.01)
        assert names(cm.Trace(monitor._recording.held_work()), "incomplete_kernels") == ["stuck"]
        gpu.release()
    assert (names(monitor.trace), monitor.trace.health.ok) == (["tiny", "stuck"], True)
