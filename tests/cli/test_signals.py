"""A job under `run` that a scheduler ends with a signal, and then runs again."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import pytest

import cuda_monitor as cm
from cuda_monitor.formats import find_traces
from tests.cli.support import COMMAND, execute, write
from tests.standin import build

PROGRAM = """
import ctypes, os, signal, sys, time
from tests.standin.gpu import Gpu

def handle(number, frame):
    os.write(1, b"handled\\n")
    {handler}

def deadlock(library):
    mutex = ctypes.create_string_buffer(64)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)

{before}
import warp
gpu = Gpu()
{after}
gpu.launch(count=5)
os.write(1, b"ready\\n")
{wait}
os.write(1, b"went on\\n")
"""
SET_HANDLER = "signal.signal(signal.SIGTERM, handle)"
TWO_RANKS = ["--", "sh", "-c", 'for r in 0 1; do RANK=$r "$0" "$1" & done; wait', sys.executable]


class Job:
    """`run` on PROGRAM, in a process group of its own. Recording starts as `warp` is imported."""

    def __init__(self, folder):
        self.folder = folder
        self.process = None

    def write(self, handler="", before="", after="", wait="time.sleep(100)"):
        write(self.folder / "warp.py", "")
        source = PROGRAM.format(handler=handler, before=before, after=after, wait=wait)
        write(self.folder / "main.py", source)

    def start(self, *launcher, ranks=1, **parts):
        self.write(**parts)
        self.process = subprocess.Popen(
            [*COMMAND, "run", "-o", "job", "--dump-dir", "dumps", *launcher, "main.py"],
            cwd=self.folder,
            env=os.environ | build.environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            process_group=0,
        )
        for _ in range(ranks):
            assert self.process.stdout.readline() == b"ready\n", self.process.stderr.read()
        return self.process.pid

    def end(self):
        """Wait for the command, and then kill what is left, as a scheduler does."""
        status = self.process.wait(60)
        self.kill()
        out, self.errors = (text.decode() for text in self.process.communicate())
        return status, out

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def kernels(self, folder):
        """The number of kernels in each trace of the folder, none of which may lack anything."""
        traces = [cm.load(path) for path in find_traces(self.folder / folder)]
        assert all(trace.health.ok and trace.info.finished for trace in traces), self.errors
        return [len(trace.kernels) for trace in traces]


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    if job.process is not None:
        job.kill()


def kill_each(group, number):
    """Signal the processes of a group one by one, children first, as Slurm does."""
    members = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError):
            if os.getpgid(int(entry.name)) == group:
                members.append(int(entry.name))
    for member in sorted(members, reverse=True):
        with suppress(ProcessLookupError):
            os.kill(member, number)


@pytest.mark.parametrize(
    ("send", "name", "wait"),
    [
        (os.kill, "SIGTERM", "time.sleep(100)"),
        (os.killpg, "SIGTERM", "while True: pass"),
        (kill_each, "SIGTERM", "deadlock(ctypes.CDLL(None))"),
        (os.killpg, "SIGHUP", "ctypes.CDLL(None).sleep(100)"),
        (os.kill, "SIGUSR2", "time.sleep(100)"),
        (os.kill, "SIGXCPU", "time.sleep(100)"),
    ],
)
def test_a_fatal_signal_loses_nothing_dumps_and_is_the_status(job, tmp_path, send, name, wait):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    send(job.start(before=no_core, wait=wait), signal.Signals[name])
    assert job.end() == (-signal.Signals[name], "")
    assert (job.kernels("job"), job.kernels("dumps")) == ([5], [5])
    assert name in next(tmp_path.glob("dumps/*/report.txt")).read_text()
    assert "5 kernels" in job.errors


@pytest.mark.parametrize("send", [os.killpg, kill_each])
def test_ranks_under_a_shell_that_dies_at_once_are_waited_for(job, send):
    send(job.start(*TWO_RANKS, ranks=2, after="gpu.spin(1.5)"), signal.SIGTERM)
    assert job.end() == (-signal.SIGTERM, "")
    assert (job.kernels("job"), job.kernels("dumps")) == ([6, 6], [6, 6])


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("handler", "status"),
    [
        ("sys.exit(3)", 3),
        ("os._exit(4)", 4),
        ("signal.signal(number, signal.SIG_DFL); os.kill(os.getpid(), number)", -signal.SIGTERM),
    ],
)
def test_the_programs_own_handler_runs_once_and_decides(job, when, handler, status):
    handler = f"gpu.launch(); {handler}; os.write(1, b'survived')"
    os.killpg(job.start(handler=handler, **{when: SET_HANDLER}), signal.SIGTERM)
    assert job.end() == (status, "handled\n")
    assert job.kernels("job") == [6]
    assert job.kernels("dumps") in ([5], [6])


def test_a_handler_that_lets_the_program_go_on_leaves_recording_on(job):
    wait = textwrap.dedent("""
        import glob
        while not glob.glob("dumps/dump-*"):
            time.sleep(0.01)
        gpu.launch(count=2)
    """)
    os.kill(job.start(after=SET_HANDLER, wait=wait), signal.SIGTERM)
    assert job.end() == (0, "handled\nwent on\n")
    assert (job.kernels("job"), job.kernels("dumps")) == ([7], [5])


def test_an_ignored_signal_stays_ignored_and_the_program_sees_no_handler(job, tmp_path):
    wait = textwrap.dedent("""
        os.kill(os.getpid(), signal.SIGHUP)
        assert signal.signal(signal.SIGTERM, handle) == signal.SIG_DFL
    """)
    job.start(before="signal.signal(signal.SIGHUP, signal.SIG_IGN)", wait=wait)
    assert job.end() == (0, "went on\n")
    assert not (tmp_path / "dumps").exists()


def test_a_forked_child_that_does_not_record_dies_at_once(job):
    wait = textwrap.dedent("""
        if not (child := os.fork()):
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        sys.exit(-os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    job.start(wait=wait)
    assert job.end() == (signal.SIGTERM, "")
    assert job.kernels("job") == [5]


def test_a_gpu_that_hangs_does_not_keep_the_process_alive(job, tmp_path):
    os.kill(job.start(after="gpu.hang()"), signal.SIGTERM)
    assert job.end() == (-signal.SIGTERM, "")
    trace = cm.load(tmp_path / "job")
    assert (len(trace.kernels), trace.health.incomplete, trace.info.finished) == (5, 1, True)


@pytest.mark.parametrize("call", ["deadlock(ctypes.PyDLL(None))", "ctypes.PyDLL(None).sleep(100)"])
def test_a_native_call_that_keeps_the_gil_lends_it_for_the_save(job, tmp_path, call):
    launcher = job.start(wait=f"gpu.launch(count=2); {call}")
    time.sleep(0.5)
    os.kill(launcher, signal.SIGTERM)
    assert job.end() == (-signal.SIGTERM, "")
    trace = cm.load(tmp_path / "job")
    assert (len(trace.kernels), trace.info.finished) == (7, True)


def test_a_gil_that_cannot_be_borrowed_does_not_keep_the_process_alive(job, tmp_path):
    wait = textwrap.dedent("""
        import glob
        while not glob.glob("job/*/kernels/part-*"):
            time.sleep(0.01)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
        ctypes.PyDLL(None).write(1, b"stuck\\n", 6)
        deadlock(ctypes.PyDLL(None))
    """)
    launcher = job.start(wait=wait)
    assert job.process.stdout.readline() == b"stuck\n"
    time.sleep(0.5)
    os.kill(launcher, signal.SIGTERM)
    assert job.end() == (-signal.SIGTERM, "")
    assert len(cm.load(tmp_path / "job").kernels) == 5


def test_a_requeued_job_runs_again_and_keeps_each_attempt(job, tmp_path, cli):
    os.kill(job.start(), signal.SIGTERM)
    job.end()
    (first,) = find_traces(tmp_path / "job")
    for count in (1, 2):
        job.start(wait=f"gpu.launch(count={count})")
        assert job.end() == (0, "went on\n")
        assert f"{5 + count} kernels" in job.errors
        assert job.errors.endswith(f"cuda-monitor report job/attempt-{count + 1}\n")
    assert len(cm.load(first).kernels) == 5
    for path, kernels in (("job/attempt-1", 5), ("job/attempt-2", 6), ("job", 7)):
        outcome = cli("report", path, "--format=json", "--whole")
        assert json.loads(outcome.out)["kernels"][0]["count"] == kernels
        assert ("attempt 3" in outcome.err) == (path == "job")


def test_append_joins_the_latest_attempt_and_a_log_is_no_attempt(job, tmp_path):
    job.write(wait="")
    write(tmp_path / "job/slurm.out", "a log")
    for options, folders in (([], "*"), ([], "attempt-2/*"), (["--append"], "attempt-2/*")):
        before = set(tmp_path.glob(f"job/{folders}/manifest.json"))
        command = [*COMMAND, "run", "-q", "-o", "job", *options, "main.py"]
        assert execute(*command, env=build.environment(), cwd=tmp_path).returncode == 0
        assert set(tmp_path.glob(f"job/{folders}/manifest.json")) > before
