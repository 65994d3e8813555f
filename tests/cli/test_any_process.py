"""`run` on processes that it reaches through the driver, here the stand-in's."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor.cli import spool
from cuda_monitor.cli.agent.settings import Settings
from cuda_monitor.cli.capturing import processes
from cuda_monitor.cli.spool import plan, segments
from cuda_monitor.formats import find_traces
from tests.cli.agent.conftest import LAUNCH
from tests.cli.support import COMMAND, PROGRAM_SOURCE, counts, execute, write
from tests.standin import CUPTI_12, V2, build

LEFT, RIGHT = {"left": 3}, {"right": 2}


def test_every_ending_keeps_the_records_and_the_exit_status(run_shell):
    endings = ["", "_exit", "term", "fork miss", "exec"]
    source = "".join(
        f"RANK={rank} $P push init left pop left {ending}; echo $?\n"
        for rank, ending in enumerate(endings)
    )
    done, traces = run_shell(source)
    assert done.stdout.split() == ["3", "3", "143", "3", "3"]
    assert [counts(trace) for trace in traces] == [{"left": 6}] * 5 + [RIGHT]
    assert all(trace.info.finished and trace.health.ok for trace in traces)
    for trace in traces[:5]:
        assert len(trace.select(scope="outer").kernels) == 3
    info = traces[0].info
    assert (info.program, info.devices[0].name) == ("program", "Stand-in GPU")
    assert info.start < traces[0].api_calls.start[0] <= traces[0].kernels.start[0] < info.end


def test_what_is_lost_or_wrong_is_put_right_or_told(run_shell):
    source = """
        RANK=0 $P init hang left saved kill &
        RANK=1 $P init left hang term &
        RANK=2 $P init left saved rival &
        RANK=3 STANDIN_CUPTI_VERSION=130200 $P init threads unload stale &
        RANK=4 $P subscribe init left &
        (ulimit -f 0; $P init left; echo $?) &
        wait
    """
    done, (killed, hung, robbed, racing) = run_shell(source)
    assert (counts(killed), killed.info.finished) == (LEFT, False)
    assert (counts(hung), hung.health.incomplete) == (LEFT, 1)
    assert "another profiler took CUPTI" in str(robbed.health)
    assert (counts(racing), racing.health.ok) == ({"many": 9000, "fresh": 1}, True)
    assert (done.stdout, "is not recorded: No space" in done.stderr) == ("3\n", True)
    assert "is not recorded: another tool is using CUPTI" in done.stderr


def test_a_process_that_is_killed_at_once_is_not_said_to_have_left_cuda_alone(run_shell):
    done, traces = run_shell("$P init kill; true")
    assert (traces, "was killed before any record was saved" in done.stderr) == ([], True)


@pytest.mark.skipif(not shutil.which("addr2line"), reason="needs binutils")
def test_launches_get_their_native_stacks(run_shell):
    _, (trace,) = run_shell("$P init left right left; true", "--native-stacks")
    lines = PROGRAM_SOURCE.read_text().splitlines()
    for name, stack in zip(trace.names(trace.kernels), trace.stacks(trace.kernels), strict=True):
        own = [frame for frame in stack if frame.file == str(PROGRAM_SOURCE)]
        assert [frame.function for frame in own] == ["main", name, "launch"]
        assert f'STEP("{name}")' in lines[own[0].line - 1]
    assert trace.summary(by="line")["name"].tolist() == [str(own[-1])]


def test_profiler_calls_bound_the_trace_with_and_without_an_agent(run_shell, tmp_path):
    script = """
        from tests.standin.gpu import Gpu

        gpu = Gpu()
        for call, name in [("Start", "right"), ("Stop", "left")] * 2:
            gpu.call(f"cudaProfiler{call}")
            gpu.launch(name, 2)
    """
    write(tmp_path / "main.py", script)
    source = "$P init left stop start push right stop left pop start right & $PYTHON main.py; wait"
    _, traces = run_shell(source, "--profiler-range")
    assert [counts(trace) for trace in traces] == [{"right": 4}] * 2


def test_a_process_stops_tracing_once_run_has_been_killed(tmp_path, program):
    script = f"({program} init left saved orphan off; echo $?) & wait"
    variables = {**build.environment(), "TMPDIR": tmp_path}
    command = "sh", "-c", 'RUN=$$ exec "$@"', "sh", *COMMAND, "run", "-o", "job", "--", "sh", "-c"
    assert execute(*command, script, env=variables, cwd=tmp_path).stdout == "3\n"


@pytest.mark.parametrize(
    ("words", "advice"), [(["a.jl"], "name its interpreter"), (["program"], "chmod +x program")]
)
def test_a_file_that_cannot_be_run_gets_advice(cli, program, words, advice):
    shutil.copyfile(program, "program")
    cli("run", *words).assert_mistake(advice)


def test_a_variable_that_is_taken_is_left_so(run_shell):
    source = "echo $CUDA_INJECTION64_PATH; $P init left; true"
    done, traces = run_shell(source, CUDA_INJECTION64_PATH="/opt/other.so")
    assert (done.stdout, traces) == ("/opt/other.so\n", [])
    assert "CUDA_INJECTION64_PATH is taken by /opt/other.so" in done.stderr


@pytest.fixture
def convert(tmp_path, program, monkeypatch):
    """Runs the program under a converter in this process. Gives its stderr and its trace."""
    monkeypatch.delenv("CUDA_INJECTION64_PATH", raising=False)

    def convert(steps, prepare=lambda plan_file: None, **options):
        job = tmp_path / "job"
        settings = Settings(
            ["default"], str(job), known_problem="-", roster=str(tmp_path), **options
        )
        with spool.Converter(settings, native_stacks=False) as converter:
            prepare(Path(converter.environment[plan.VARIABLE]))
            variables = build.environment() | converter.environment
            done = execute(program, *steps.split(), env=variables, cwd=tmp_path)
        assert (done.returncode, done.stdout) == (3, "")
        return done.stderr, cm.load(job) if job.exists() else None

    return convert


def test_a_spool_that_is_full_drops_records_and_counts_them(convert, monkeypatch):
    monkeypatch.setattr(plan, "MOST_SPOOLED_BYTES", 100_000)
    _, trace = convert("init left saved threads")
    assert 0 < trace.health.dropped == 2 * 9003 - len(trace.kernels) - len(trace.api_calls)
    assert "fell behind" in str(trace.health)


def test_dropped_records_are_counted_even_in_a_spool_with_no_room(convert, monkeypatch, tmp_path):
    # Segments that are never deleted fill the spool, as they do when `run` falls behind.
    monkeypatch.setattr(Path, "unlink", lambda path, missing_ok=False: None)
    with mock.patch.object(segments, "chunks", wraps=segments.chunks) as reading:
        convert("init left saved")
    chunks = [chunk for call in reading.call_args_list for chunk in segments.chunks(*call.args)]
    monkeypatch.setattr(plan, "MOST_SPOOLED_BYTES", sum(len(data) for _, data in chunks) + 200)
    for name in ("job", "spools"):
        shutil.rmtree(tmp_path / name)
    _, trace = convert("init left saved" + " threads pause" * 8)
    assert (trace.health.dropped, trace.info.finished) == (8 * 2 * 9000, True)


def test_tracing_ends_after_the_duration(convert):
    _, trace = convert("init left off right", duration=1.0)
    assert (counts(trace), trace.info.finished, trace.health.ok) == (LEFT, True, True)


def test_a_plan_that_others_could_have_written_is_not_followed(convert):
    complaint, trace = convert("init left", lambda plan_file: os.chmod(plan_file, 0o666))
    assert ("is not recorded" in complaint, trace) == (True, None)


@contextmanager
def armed(program, *steps, version=V2):
    """The id of `run`, once its program is armed."""
    command = [*COMMAND, "run", "--armed", "--native-stacks", program, *steps]
    environment = os.environ | build.environment(version)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as job:
        try:
            while job.poll() is None:
                with suppress(cm.UnavailableError):
                    processes.armed_in(job.pid)
                    break
                time.sleep(0.05)
            yield job.pid
            Path("done").touch()
            assert (job.stdout.read(), job.wait(60)) == (b"", 3)
        finally:
            job.kill()


def test_an_armed_program_is_traced_only_during_each_capture(cli, program):
    steps = ["init", "off", "threads", "on", "off", "threads", "loop"]
    with armed(program, *steps) as pid:
        cli("capture", pid, "--duration", 0.01, "-q")
        for name in ("first", "second"):
            began = time.time_ns()
            assert cli("capture", pid, "--duration", 0.5, "-o", name).code == 0
        trace = cm.load("second")
    assert trace.health.ok
    assert trace.info.finished
    assert trace.info.devices[0].name == "Stand-in GPU"
    assert began < trace.api_calls.start[0]
    assert "".join(name[0] for name in trace.names(trace.kernels)) in "lllrr" * len(trace.kernels)
    assert {stack[-2].function for stack in trace.stacks(trace.kernels)} == {"left", "right"}


def test_an_armed_program_that_ends_during_a_capture_leaves_it_whole(cli, program):
    with armed(program, "init", "right", "on", "left") as pid:
        code, _, err = cli("capture", pid, "--duration", 1000, "-qo", "job")
    trace = cm.load("job")
    assert (code, counts(trace), trace.info.finished) == (0, LEFT, True), err


def test_workers_that_start_during_a_capture_join_it(cli, program):
    steps = f"{program} init on left; {program} init on right; exit 3"
    with armed(shutil.which("sh"), "-c", steps) as pid:
        code, _, err = cli("capture", pid, "--duration", 1000, "-qo", "job")
    found = sorted(map(cm.load, find_traces(Path("job"))), key=lambda trace: trace.info.start)
    assert (code, list(map(counts, found))) == (0, [LEFT, RIGHT]), err


def test_an_armed_program_declines_a_cupti_that_cannot_stop(cli, program):
    with armed(program, "init", "loop", version=CUPTI_12) as pid:
        for _ in range(2):
            cli("capture", pid).assert_mistake("cannot be traced", "13.0 Update 1")


def test_endings_are_heard_in_a_program_with_stubs_and_behind_a_wrapper(run_shell, tmp_path):
    program = """
        #include <signal.h>
        #include <unistd.h>
        int cuInit(int), standin_call(int, const char *, const char *, int);
        int main(int count, char **words) {
            signal(SIGALRM, _exit); /* Without PIE, this gives the function a stub here. */
            cuInit(0), standin_call(LAUNCH, "left", "left", 0);
            if (count > 1) execv("/bin/sh", (char *[]){"sh", "-c", "exit 4", NULL});
            _exit(3);
        }
    """
    wrapper = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        int execv(const char *path, char *const *words) {
            return ((__typeof__(&execv))dlsym(RTLD_NEXT, "execv"))(path, words);
        }
    """
    write(tmp_path / "plain.c", program), write(tmp_path / "wrapper.c", wrapper)
    libraries = [build.folder() / build.DRIVER, build.folder() / build.CUPTI]
    for options in (
        ["-fno-pie", "-no-pie", f"-DLAUNCH={LAUNCH}", "plain.c", *libraries, "-o", "plain"],
        ["-shared", "-fPIC", "-Wl,--hash-style=sysv", "wrapper.c", "-ldl", "-o", "wrapper.so"],
    ):
        subprocess.run(["cc", *options], check=True, cwd=tmp_path)
    done, traces = run_shell("./plain; echo $?; LD_PRELOAD=./wrapper.so ./plain exec; echo $?")
    assert done.stdout == "3\n4\n"
    assert [(counts(each), each.info.finished) for each in traces] == [({"left": 1}, True)] * 2


def test_run_keeps_no_rows_once_it_has_saved_them(program, tmp_path):
    script = f"""
        import numpy, tracemalloc
        from cuda_monitor.cli import main
        from cuda_monitor.cli.agent.saver import BatchSaver

        def write(_, batch):
            of_numpy = tracemalloc.DomainFilter(True, numpy.lib.tracemalloc_domain)
            arrays = tracemalloc.take_snapshot().filter_traces([of_numpy]).traces
            print(batch.api_calls.nbytes, sum(each.size for each in arrays))

        BatchSaver.write = write
        tracemalloc.start()
        main(["run", "-qo", "job", "{program}", "init", *["threads", "pause"] * 8, *["pause"] * 5])
    """
    done = execute(
        sys.executable, write(tmp_path / "main.py", script), env=build.environment(), cwd=tmp_path
    )
    saved, in_memory = np.loadtxt(done.stdout.splitlines()).T
    # The last batch lets everything go, so the one before it tells.
    assert in_memory[-2] - 4 * saved[-2] < saved.sum() / 4, done.stdout
