"""What takes a whole process to see: a stuck main thread, a crash, an exit and a fork."""

import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import cuda_monitor as cm

PRELUDE = """
import ctypes, os, signal, socket, sys, threading
import cuda_monitor as cm
import cuda_monitor.recording.monitor
from tests.live.fakes import FakeMonitor, kernels, steps, wait_for
cuda_monitor.recording.monitor.Monitor = FakeMonitor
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
