"""What takes a whole process to see: a stuck main thread, a crash, an exit and a fork."""

import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import cuda_monitor as cm

PRELUDE = """
import ctypes, functools, os, signal, socket, sys, threading
import cuda_monitor as cm
from unittest import mock
from tests.live.fakes import FakeMonitor, kernels, steps, wait_for
mock.patch("cuda_monitor.recording.monitor.AlwaysOnMonitor", FakeMonitor).start()
folder = sys.argv[1]
"""


def run(program, folder, status=0):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program), str(folder)]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=root)
    assert done.returncode == status, done.stderr
    return done


def test_a_signal_and_a_hang_are_dumped_while_the_main_thread_is_in_native_code(tmp_path):
    program = """
        watch = cm.Watch(dump_dir=folder, dump_signal=signal.SIGUSR1, hang_timeout=1).start()
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)

        def stuck_in_a_sync():
            libc.pthread_mutex_lock(mutex)

        def operator():
            main = threading.main_thread().ident
            wait_for(lambda: sys._current_frames()[main].f_code.co_name == "stuck_in_a_sync")
            signal.pthread_kill(main, signal.SIGUSR1)
            watch._monitor.stalled = 2
            wait_for(lambda: sum(name.startswith("dump") for name in os.listdir(folder)) == 2)
            libc.pthread_mutex_unlock(mutex)

        libc.pthread_mutex_lock(mutex)
        threading.Thread(target=operator).start()
        stuck_in_a_sync()
        watch.stop()
        signal.raise_signal(signal.SIGUSR1)
    """
    run(program, tmp_path, status=-signal.SIGUSR1)  # The default action is back.
    for reason in ("signal", "hang"):
        (report,) = tmp_path.glob(f"dump-*-{reason}/report.txt")
        assert "in stuck_in_a_sync" in report.read_text()


def test_a_crash_keeps_its_traceback_and_exit_code(tmp_path):
    program = """
        cm.Watch(dump_dir=folder, metrics_port=0).start()._monitor.waiting.append(kernels("ab"))
        raise ValueError("planted")
    """
    assert "ValueError: planted" in run(program, tmp_path, status=1).stderr
    (dump,) = tmp_path.iterdir()
    assert len(cm.load(dump).kernels) == 2


@pytest.mark.parametrize("hook", ["lambda *_: None", "functools.partial(sys.excepthook)"])
def test_a_crash_is_dumped_once_under_a_hook_that_was_set_later(tmp_path, hook):
    program = f"""
        cm.Watch(dump_dir=folder).start()
        sys.excepthook = {hook}
        raise ValueError("planted")
    """
    run(program, tmp_path, status=1)
    (dump,) = tmp_path.iterdir()
    assert "ValueError: planted" in (dump / "report.txt").read_text()


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="its workers hide the exception")
def test_a_crash_of_a_worker_of_multiprocessing_is_dumped(tmp_path):
    program = """
        import multiprocessing
        def work(divisor):
            cm.Watch(dump_dir=folder).start()
            1 / divisor
        for divisor in (0, 1):
            worker = multiprocessing.get_context("fork").Process(target=work, args=[divisor])
            worker.start()
            worker.join()
    """
    run(program, tmp_path)
    (dump,) = tmp_path.iterdir()
    assert "ZeroDivisionError" in (dump / "report.txt").read_text()


def test_a_native_handler_that_was_set_later_and_chains_runs_once(tmp_path):
    program = """
        import faulthandler
        watch = cm.Watch(dump_dir=folder, dump_signal=signal.SIGUSR1, hang_timeout=0.1).start()
        faulthandler.register(signal.SIGUSR1, chain=True, all_threads=False)
        wait_for(lambda: watch._monitor.polls > 1)
        signal.raise_signal(signal.SIGUSR1)
    """
    assert run(program, tmp_path).stderr.count("most recent call first") == 1
    assert len(list(tmp_path.glob("dump-*-signal"))) == 1


def test_a_slow_step_just_before_an_exit_is_dumped(tmp_path):
    program = """
        watch = cm.Watch(dump_dir=folder, slow_factor=5).start()
        watch._monitor.waiting.append(steps([10**6] * 99 + [10**8]))
        sys.exit(7)
    """
    assert "'step' took 100 ms" in run(program, tmp_path, status=7).stderr
    assert len(list(tmp_path.glob("dump-*-slow"))) == 1


def test_a_forked_child_dumps_nothing_survives_the_signal_and_holds_no_port(tmp_path):
    program = """
        watch = cm.Watch(dump_dir=folder, dump_signal=signal.SIGUSR1, metrics_port=0).start()
        port = int(watch.metrics_url.split(":")[2].split("/")[0])
        ours, theirs = socket.socketpair()
        if not os.fork():
            signal.raise_signal(signal.SIGUSR1)
            theirs.send(b"x")
            theirs.recv(1)
            try:
                watch.dump()
            finally:
                watch.stop()
        ours.recv(1)
        watch.stop()
        try:
            socket.create_server(("127.0.0.1", port)).close()
        finally:
            ours.send(b"x")
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    done = run(program, tmp_path)
    assert done.stdout == "1\n"
    assert "belongs to the parent process" in done.stderr
    assert list(tmp_path.iterdir()) == []
