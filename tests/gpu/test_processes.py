"""Programs that fork, spawn, forget their monitor or exit without stopping it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import cuda_monitor as cm
from tests.gpu.checks import assert_recorded, counts, run_program
from tests.gpu.workloads import Gpu

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("ending", "status"), [("return", 0), ("raise", 1), ("busy threads", 7)])
def test_exit_without_stopping_keeps_the_records_and_the_status(ending, status, tmp_path):
    def program(output, ending):
        import sys
        import threading
        import time

        import cuda_monitor as cm
        from tests.gpu.workloads import Gpu

        gpu = Gpu()
        monitors = [cm.Monitor(output=output).start(), cm.Monitor().start()]
        gpu.launch("kept", count=5)
        gpu.spin(0.1)
        if ending == "raise":
            raise RuntimeError(f"from the program, with {len(monitors)} monitors")
        if ending == "busy threads":
            for _ in range(3):
                threading.Thread(target=gpu.launch, args=("tiny", 10**9), daemon=True).start()
            time.sleep(0.2)
            sys.exit(7)

    done = run_program(program, str(tmp_path / "trace"), ending, status=status)
    trace = cm.load(tmp_path / "trace")

    assert done.stderr.count("Traceback") == (ending == "raise"), done.stderr
    assert (counts(trace).get("kept"), counts(trace).get("spin")) == (5, 1)
    assert trace.info.finished


def test_a_forgotten_monitor_keeps_what_it_recorded(tmp_path):
    def program(output):
        import gc

        import cuda_monitor as cm
        from tests.gpu.checks import assert_recording_works
        from tests.gpu.workloads import Gpu

        gpu = Gpu()
        monitors = [cm.Monitor(output=output).start(), cm.Monitor().start()]
        gpu.launch("kept", count=5)
        gpu.sync()
        monitors.clear()
        gc.collect()
        assert_recording_works(gpu)

    done = run_program(program, str(tmp_path / "trace"))
    trace = cm.load(tmp_path / "trace")

    assert "Traceback" not in done.stderr, done.stderr
    assert counts(trace).get("kept") == 5
    assert trace.info.finished


def test_forked_children_exit_cleanly_and_leave_the_parents_records_whole(tmp_path):
    def program(output):
        import os
        import sys

        import cuda_monitor as cm
        from tests.gpu.workloads import Gpu

        gpu = Gpu()
        with cm.Monitor(output=output, interval=0.01), cm.scope("parent"):
            for _ in range(10):
                gpu.launch(count=1000)
                if not (child := os.fork()):
                    with cm.scope("child"):
                        sys.exit(5)  # unwinds both blocks and runs the exit handlers
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5

    done = run_program(program, str(tmp_path / "trace"))
    trace = cm.load(tmp_path / "trace")

    assert "Traceback" not in done.stderr, done.stderr
    assert_recorded(trace, {"tiny": 10_000})
    assert counts(trace, "ranges") == {"parent": 1}


def record_in_this_process():
    gpu = Gpu()
    with cm.Monitor() as monitor:
        gpu.launch("in_child", count=4)
    return counts(monitor.trace)


def test_a_spawned_child_records_by_itself():
    gpu = Gpu()
    spawn = multiprocessing.get_context("spawn")
    with cm.Monitor() as monitor, ProcessPoolExecutor(1, spawn) as pool:
        gpu.launch(count=3)
        assert pool.submit(record_in_this_process).result() == {"in_child": 4}
        gpu.launch(count=3)
    assert_recorded(monitor.trace, {"tiny": 6})
