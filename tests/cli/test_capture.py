"""`capture` against programs on the stand-in."""

import json
import os
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor.analysis.steps import find_steps
from cuda_monitor.cli.capturing import caller, limits, processes, sources
from cuda_monitor.formats import find_traces
from cuda_monitor.live.capture.channel import CaptureChannel
from cuda_monitor.tables import Tables, concat
from tests.cli import support
from tests.cli.capture_jobs import running
from tests.standin import CLASSIC, V2, build
from tests.standin.isolation import run_script
from tests.synthetic import MS

ARM = "cm.arm()"
NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start another user's job")


@pytest.fixture
def job():
    with running(ARM) as job:
        yield job


@contextmanager
def meanwhile(job, action):
    """Do something once the job is being traced."""

    def wait_and_act():
        job.wait_until("is_traced()")
        action()

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(wait_and_act)
        yield
        done.result()


@contextmanager
def connected(job):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(processes.armed_in(job.pid)[job.pid]))
        yield CaptureChannel(connection, 60)


@contextmanager
def recording(job):
    with connected(job) as channel:
        channel.receive()
        channel.send(fetch=False, kinds=["default"])
        assert "batch" in channel.receive()
        yield channel


@pytest.mark.parametrize("version", [V2, CLASSIC])
def test_a_job_is_traced_only_during_each_capture(cli, version):
    with running(ARM, version=version) as job:
        for attempt in ("job", "job/attempt-2"):
            assert not job.ask("gpu.enabled_kinds")
            code, out, err = cli("capture", job.pid, "--steps", 10, "-o", "job", "--format=json")
            assert (code, err) == (
                0,
                f"cuda-monitor: saved. For more: cuda-monitor report {attempt}\n",
            )
            steps = json.loads(out)["steps"]["count"]
            assert 10 <= steps <= 30  # On a busy machine they vary, and a few more are kept.
            (path,) = Path(attempt).glob(f"*-{job.pid}")
            trace = cm.load(path)
            assert trace.health.ok
            assert trace.info.finished
            steady = trace.steady()
            counts = dict(steady.summary()[["name", "count"]].tolist())
            assert counts == {"gemm": 3 * steps, "relu": steps}
            assert steady.stacks(steady.kernels)[0][-1].function == "_submit"
        assert not job.ask("gpu.enabled_kinds")


def test_a_duration_is_kept_to(cli, job):
    code, out, _ = cli("capture", job.pid, "--duration", 0.6)
    assert (code, "gemm" in out) == (0, True)
    (trace,) = map(cm.load, find_traces(Path()))
    assert trace.info.end - trace.info.start >= 600 * MS
    ids = trace.api_calls["correlation_id"]
    assert len(set(np.diff(ids).tolist())) == 1  # No launch is lost or repeated between batches.


def test_files_that_have_taken_the_numbers_of_closed_descriptors_stay_open(tmp_path):
    source = """
        import os

        Gpu(), cm.arm()
        os.closerange(3, 1024)
        logs = [open(f"log{number}", "w") for number in range(8)]
        for log in logs:
            log.write("kept")
    """
    assert run_script(source, cwd=tmp_path).stderr == ""
    assert [log.read_text() for log in tmp_path.glob("log*")] == ["kept"] * 8


def test_a_whole_job_under_run(cli, tmp_path):
    source = """
        import os, subprocess, sys, time
        from tests.standin.gpu import Gpu

        if "RANK" not in os.environ:
            command = [sys.executable, __file__]
            ranks = [subprocess.Popen(command, env=os.environ | {"RANK": r}) for r in "01"]
            sys.exit(3 + sum(rank.wait() for rank in ranks))
        gpu = Gpu()
        os.write(1, b"up\\n")
        while not os.path.exists("done"):
            gpu.launch("gemm")
            gpu.launch("relu")
            time.sleep(0.002)
    """
    script = support.write(tmp_path / "main.py", source)
    with subprocess.Popen(
        [*support.COMMAND, "run", "--armed", "--eager", script],
        env=os.environ | build.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as run:
        try:
            assert run.stdout.read(6) == b"up\nup\n"
            code, out, _ = cli("capture", run.pid, "--steps", 5, "-o", "job")
        finally:
            Path("done").touch()
        hint = f"cuda-monitor: armed. To record the job: cuda-monitor capture {run.pid}\n"
        assert run.communicate() == (b"", hint.encode())
    assert (run.returncode, code, "2 ranks" in out) == (3, 0, True), out
    assert [cm.load(path).info.rank for path in find_traces(Path("job"))] == [0, 1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["done", "job", "main.py"]


@pytest.mark.parametrize("version", [V2, CLASSIC])
def test_a_watch_gives_its_flight_recorder_unless_asked_to_record_anew(cli, tmp_path, version):
    watch = f"state.update(watch=cm.Watch(dump_dir={str(tmp_path / 'dumps')!r}).start())"
    with running(watch, "gpu.launch('earlier')", version=version) as job:
        job.wait_until("len(state['watch'].recent().kernels) > 100")
        assert "flight recorder" in cli("capture", job.pid, "-o", "all", "-q").err
        assert "earlier" in cm.load("all").summary()["name"]
        assert cli("capture", job.pid, "--steps", 4, "-o", "last", "-q").code == 0
        assert cm.load("last").steps()["steady"].sum() == 4
        began = time.time_ns()
        assert cli("capture", job.pid, "--steps", 4, "--anew", "-o", "new", "-q").code == 0
        assert cm.load("last").info.end < began < cm.load("new").info.start
        job.ask("state.update(steps=False) or gpu.hang('stuck')")
        cli("capture", job.pid, "-o", "hung", "-q")
        assert len(cm.load("hung")["incomplete_kernels"]) == 1
        job.ask("gpu.release() or state['watch'].stop() and None")
        cli("capture", job.pid).assert_mistake("is not armed")
    assert not (tmp_path / "dumps").exists()


def test_tracing_stops_when_the_caller_goes_and_only_one_records_at_a_time(cli, job):
    job.ask(f"setattr(__import__('sys').modules[{CaptureChannel.__module__!r}], 'TURN_WAIT', 0)")
    with recording(job):
        cli("capture", job.pid).assert_mistake("Another capture")
        assert job.ask("is_traced()")
    job.wait_until("not gpu.enabled_kinds")


def test_ctrl_c_ends_the_capture_and_still_reports(cli, job):
    main = threading.get_ident()

    def interrupt():
        job.ask("gpu.launch('seen')")
        job.wait_until(f"__import__('glob').glob({os.path.abspath('job/*/kernels')!r})")
        signal.pthread_kill(main, signal.SIGINT)

    with meanwhile(job, interrupt):
        code, out, err = cli("capture", job.pid, "--duration", 1000, "-o", "job")
    assert (code, "gemm" in out, "early" in err) == (0, True, True)
    assert cm.load("job").info.finished
    assert not job.ask("gpu.enabled_kinds")


@pytest.mark.parametrize(
    ("ending", "is_whole"),
    [
        ("__import__('sys').exit(0)", True),
        ("cm.arm(False)", True),
        ("os.kill(os.getpid(), 15)", False),
        ("os.execvp('sleep', ['sleep', '60'])", False),
        # The child must not keep the connection open.
        ("os.kill(os.getpid(), 9) if os.fork() else os._exit(time.sleep(2) or 0)", False),
    ],
)
def test_a_job_that_ends_during_a_capture_leaves_what_was_recorded(cli, job, ending, is_whole):
    def end():
        job.wait_until(f"__import__('glob').glob({os.path.abspath('job/*/kernels')!r})")
        job.tell(f"gpu.launch('last') or {ending}")

    with meanwhile(job, end):
        code, _, err = cli("capture", job.pid, "--duration", 1000, "-o", "job", "-q")
    trace = cm.load("job")
    assert (code, trace.info.finished, trace.health.ok) == (0, is_whole, is_whole), err
    assert ("last" if is_whole else "gemm") in trace.summary()["name"]
    assert ("during the capture" if is_whole else "broke off") in err


def test_a_process_that_cannot_answer_is_not_traced_when_it_wakes(cli, job, monkeypatch):
    monkeypatch.setattr(sources, "_GREETING_PATIENCE", 1)
    job.ask("gpu.journal()")
    os.kill(job.pid, signal.SIGSTOP)
    cli("capture", job.pid).assert_mistake("is stopped", f"kill -CONT {job.pid}")
    os.kill(job.pid, signal.SIGCONT)
    job.wait_until("__import__('threading').active_count() == 2")
    assert job.ask("gpu.journal()") == []
    libc = "ctypes.PyDLL(None)"
    job.tell(f"{libc}.mkdir({os.path.abspath(b'in')!r}, 0) + {libc}.sleep(60)")
    while not os.path.exists("in"):
        time.sleep(0.01)
    cli("capture", job.pid).assert_mistake("does not answer", "GIL")


def test_each_reason_for_having_no_capture_is_named(cli):
    with running() as job:
        cli("capture", job.pid).assert_mistake("is not armed", "cm.arm()")
        job.ask("cm.arm() or state.update(steps=False)")
        cli("capture", job.pid, "--duration", 0.01).assert_mistake("No GPU work")
        job.ask("state.update(monitor=cm.Monitor('graph').start())")
        cli("capture", job.pid).assert_mistake("running monitor")
    cli("capture", job.pid).assert_mistake("There is no process")
    settings = {"CUDA_MONITOR_RUN": json.dumps({"armed": True})}
    with subprocess.Popen(["cat"], env=settings, stdin=-1, stdout=-1, bufsize=0) as waiting:
        waiting.stdout.read(waiting.stdin.write(b"x"))
        cli("capture", waiting.pid).assert_mistake("--armed", "CUDA")
    cli("run", "--armed", "--duration", 1, "--", "true").assert_mistake("--armed records nothing")
    assert not os.listdir()


def test_a_forked_child_is_not_armed_and_no_file_is_left(job):
    (address,) = processes.armed_in(job.pid).values()
    assert not os.path.lexists(os.readlink(address).removesuffix(" (deleted)"))
    look = "[n for n in range(99) if 'capture' in os.path.realpath(f'/proc/self/fd/{n}')[-45:]]"
    assert job.ask(f"os.waitpid(os.fork() or os._exit(len({look})), 0)[1]") == 0
    assert job.ask(f"len({look})") == 1


@pytest.mark.parametrize(
    "request_", [{}, {"kinds": ["os.system"]}, {"kinds": 1.5}, {"x": "x" * 5000}]
)
def test_a_bad_request_gets_an_error(job, request_):
    with connected(job) as channel:
        channel.receive()
        channel.send(fetch=False, **request_)
        assert "error" in channel.receive()
    assert not job.ask("gpu.enabled_kinds")


@needs_root
def test_another_users_job_is_refused_at_both_ends(cli):
    with running(ARM, f"os.setresuid({NOBODY}, {NOBODY}, {NOBODY}), cm.arm(False), {ARM}") as job:
        cli("capture", job.pid).assert_mistake("another user", f"#{NOBODY}")
        with connected(job) as channel:
            assert channel.receive() == {"error": "It belongs to another user."}


@needs_root
def test_another_user_cannot_reach_a_job(cli, job):
    # This also imports all that is needed, from folders that the other user may be unable to read.
    assert cli("capture", job.pid, "--steps", 1, "-q").code == 0
    os.seteuid(NOBODY)
    try:
        outcome = cli("capture", job.pid)
    finally:
        os.seteuid(0)
    outcome.assert_mistake("another user", "#0")


def test_steps_that_take_too_much_memory_are_passed_on_whole(monkeypatch):
    whole = support.steps(count=200)
    first = int(whole["ranges"]["start"][0])
    batches = [
        cm.Trace(whole).select(start=start, end=start + 20 * MS)._tables
        for start in range(first, first + 400 * MS, 20 * MS)
    ]
    monkeypatch.setattr(limits, "_MAX_HELD_BYTES", 3 * batches[0]["kernels"].nbytes)
    limit, saved = limits.StepLimit(100), []
    while not limit.is_reached:
        saved += limit.add(batches.pop(0), 0)
    assert saved
    assert 100 <= find_steps(concat(saved + limit.finish())).count <= 140


def test_the_first_step_of_a_capture_is_not_steady():
    whole = support.steps()
    late = caller._in_mid_run(whole)
    assert find_steps(late).rows["steady"].tolist() == [False] + [True] * 9
    assert find_steps(whole).count == 10


def test_steps_count_from_when_the_last_process_began():
    whole = caller._in_mid_run(support.steps(count=50))
    start = caller.CommonStart([1, 2, 3])
    start.arrive(1, int(whole["ranges"]["start"][0]))
    start.arrive(2, 0)
    limit = limits.StepLimit(5)
    assert (limit.add(whole, start.time_ns), limit.is_reached) == ([], False)
    start.arrive(3, int(whole["ranges"]["start"][20]))
    limit.add(Tables(info=whole.info), start.time_ns)
    assert limit.is_reached
    (kept,) = limit.finish()
    assert kept["ranges"]["start"].tolist() == whole["ranges"]["start"][20:26].tolist()
