"""`run` on processes that it reaches through the driver, here the stand-in's."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import dedent

import pytest

import cuda_monitor as cm
from codegen import headers
from codegen.options import Options
from cuda_monitor.cli import spool
from cuda_monitor.cli.agent.recorder import EARLY_CONTEXT
from cuda_monitor.cli.agent.settings import Settings
from cuda_monitor.cli.capturing import processes
from cuda_monitor.cli.spool import plan
from cuda_monitor.formats import find_traces
from tests.cli.support import COMMAND, execute, write
from tests.standin import CUPTI_12, V2, build

SOURCE = build.HERE / "program.c"
LEFT, RIGHT = {"left": 3}, {"right": 2}
(LAUNCH, *_) = cm.cupti._calls.numbers(cm.cupti.ActivityKind.DRIVER, "cuLaunchKernel")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path, folder = tmp_path_factory.mktemp("bin") / "program", build.folder()
    includes = [f"-isystem{each}" for each in headers.find(Options.from_environment()).include_dirs]
    libraries = [folder / build.DRIVER, folder / build.CUPTI, "-pthread", "-ldl"]
    subprocess.run(["cc", "-g", *includes, SOURCE, *libraries, "-o", path], check=True)
    return path


@pytest.fixture
def run(tmp_path, program):
    """Runs a shell script in which `$P` is the program. Gives the process, and traces by rank."""

    def run(source, *options, **variables):
        script = write(tmp_path / "job.sh", "#!/bin/sh\n" + source)
        script.chmod(0o755)
        variables = {**build.environment(), "P": program, "PYTHON": sys.executable, **variables}
        done = execute(
            *COMMAND, "run", "-qo", "job", *options, "job.sh", env=variables, cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
        job = tmp_path / "job"
        traces = [cm.load(path) for path in find_traces(job)] if job.exists() else []
        return done, sorted(traces, key=lambda trace: (trace.info.rank or 0, trace.info.start))

    return run


def counts(trace):
    return dict(Counter(trace.names(trace.kernels)))


def test_every_ending_keeps_the_records_and_the_exit_status(run):
    endings = ["", "_exit", "term", "fork miss", "exec"]
    source = "".join(
        f"RANK={rank} $P push init left pop left {ending}; echo $?\n"
        for rank, ending in enumerate(endings)
    )
    done, traces = run(source)
    assert done.stdout.split() == ["3", "3", "143", "3", "3"]
    assert [counts(trace) for trace in traces] == [{"left": 6}] * 5 + [RIGHT]
    assert all(trace.info.finished and trace.health.ok for trace in traces)
    for trace in traces[:5]:
        assert len(trace.select(scope="outer").kernels) == 3
    info = traces[0].info
    assert (info.program, info.devices[0].name) == ("program", "Stand-in GPU")
    assert info.start < traces[0].api_calls.start[0] <= traces[0].kernels.start[0] < info.end


def test_what_is_lost_or_wrong_is_put_right_or_told(run):
    source = """
        RANK=0 $P init hang left saved kill &
        RANK=1 $P init left hang term &
        RANK=2 $P init left saved rival &
        RANK=3 STANDIN_CUPTI_VERSION=130200 $P init threads unload stale &
        RANK=4 $P subscribe init left &
        (ulimit -f 0; $P init left; echo $?) &
        wait
    """
    done, (killed, hung, robbed, racing) = run(source)
    assert (counts(killed), killed.info.finished) == (LEFT, False)
    assert (counts(hung), hung.health.incomplete) == (LEFT, 1)
    assert "another profiler took CUPTI" in str(robbed.health)
    assert (counts(racing), racing.health.ok) == ({"many": 9000, "fresh": 1}, True)
    assert (done.stdout, "is not recorded: No space" in done.stderr) == ("3\n", True)
    assert "is not recorded: another tool is using CUPTI" in done.stderr


def test_a_process_that_is_killed_at_once_is_not_said_to_have_left_cuda_alone(run):
    done, traces = run("$P init kill; true")
    assert (traces, "was killed before any record was saved" in done.stderr) == ([], True)


@pytest.mark.skipif(not shutil.which("addr2line"), reason="needs binutils")
def test_launches_get_their_native_stacks(run):
    _, (trace,) = run("$P init left right left; true", "--native-stacks")
    lines = SOURCE.read_text().splitlines()
    for name, stack in zip(trace.names(trace.kernels), trace.stacks(trace.kernels), strict=True):
        own = [frame for frame in stack if frame.file == str(SOURCE)]
        assert [frame.function for frame in own] == ["main", name, "launch"]
        assert f'STEP("{name}")' in lines[own[0].line - 1]
    assert trace.summary(by="line")["name"].tolist() == [str(own[-1])]


def test_profiler_calls_bound_the_trace_with_and_without_an_agent(run, tmp_path):
    script = """
        from tests.standin.gpu import Gpu

        gpu = Gpu()
        for call, name in [("Start", "right"), ("Stop", "left")] * 2:
            gpu.call(f"cudaProfiler{call}")
            gpu.launch(name, 2)
    """
    write(tmp_path / "main.py", script)
    source = "$P init left stop start push right stop left pop start right & $PYTHON main.py; wait"
    _, traces = run(source, "--profiler-range")
    assert [counts(trace) for trace in traces] == [{"right": 4}] * 2


def test_a_python_is_recorded_once_and_by_its_agent_if_that_is_safe(run, tmp_path):
    script = """
        import ctypes, sys, threading

        if "threaded" in sys.argv:
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        (ctypes.PyDLL if "gil" in sys.argv else ctypes.CDLL)("libcuda.so.1").cuInit(0)
        ctypes.CDLL("libcupti.so.13").standin_call(int(sys.argv[1]), b"left", b"left", False)
    """
    write(tmp_path / "main.py", script)
    source = f"""
        RANK=0 $PYTHON main.py {LAUNCH} gil
        RANK=1 $PYTHON -S main.py {LAUNCH} threaded
        RANK=2 PYTHONPATH={Path(cm.__path__[0]).parent} $PYTHON main.py {LAUNCH} threaded
        RANK=3 $PYTHON main.py {LAUNCH} threaded gil
        mkdir -p old/cuda_monitor; touch old/cuda_monitor/__init__.py old/nvtx.py
        (echo import nvtx; cat main.py) > old/main.py
        RANK=4 $PYTHON old/main.py {LAUNCH}
    """
    done, traces = run(source)
    assert [counts(trace) for trace in traces] == [{"left": 1}] * 5
    assert [trace.info.records == "v2" for trace in traces] == [True, False, True, False, False]
    assert done.stderr.count("\n") == 1


FRAMEWORK = """
    import ctypes, sys
    cuda = _C = sys.modules[__name__]
    waiting = []
    _lazy_call = waiting.append
    def _cuda_getDeviceCount(): ctypes.PyDLL("libcuda.so.1").cuInit(0)
    def is_available(): _C._cuda_getDeviceCount()
    def count_devices(): ctypes.PyDLL("libcuda.so.1").cuInit(0)
    def no_grad(function): function()
    def backward(): ctypes.CDLL("libcuda.so.1").cuInit(0)
    def init(): [function() for function in waiting]
"""
COMPILER = """
    import torch, unittest.mock
    torch.is_available()
    __getattr__ = unittest.mock.MagicMock()  # Hooking this module any sooner gives a warning.
"""


@pytest.fixture
def with_torch(tmp_path):
    """Writes main.py beside a stand-in for PyTorch. `launch()` in it is an extension's launch."""
    preamble = f"""
        import ctypes, os, sys, threading, time, torch
        def launch():
            os.environ.pop("STANDIN_NO_CONTEXT", None)
            ctypes.CDLL("libcupti.so.13").standin_call({LAUNCH}, b"left", b"left", False)
    """
    (tmp_path / "torch").mkdir()
    write(tmp_path / "torch/__init__.py", FRAMEWORK)
    write(tmp_path / "torch/_dynamo.py", COMPILER)
    return lambda script: write(tmp_path / "main.py", dedent(preamble) + dedent(script))


@pytest.mark.parametrize(
    "first",
    [
        "ctypes.CDLL('libcuda.so.1').cuInit(0)",
        "torch.is_available()",
        "threading.Timer(1, int).start(); torch.is_available()",
        "import torch._dynamo",
        "on_a_thread(torch.is_available)",
        "on_a_thread(torch.count_devices)",
        "on_a_thread(torch.backward)",
        "on_a_thread(__import__, 'torch._dynamo')",
        "torch.is_available = torch.backward; on_a_thread(__import__, 'torch._dynamo')",
    ],
)
def test_an_extension_is_recorded_before_an_imported_framework_uses_cuda(run, with_torch, first):
    with_torch(f"""
        from concurrent.futures import ThreadPoolExecutor

        def on_a_thread(*call):
            ThreadPoolExecutor().submit(*call).result()

        {first}
        launch()
    """)
    done, (trace,) = run("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert (counts(trace), trace.api_calls.origin_id.all()) == ({"left": 1}, True)
    assert (done.stderr.count("\n"), trace.health.notes) == (1, ())


@pytest.mark.parametrize("then", ["pass", "torch.init()"])
def test_all_the_threads_that_ask_at_once_wait_for_the_start(run, with_torch, then):
    with_torch(f"""
        def work():
            together.wait()
            torch.is_available()
            {then}
            launch()

        together = threading.Barrier(4)
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    """)
    _, (trace,) = run("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert (counts(trace), trace.health.notes) == ({"left": 4}, ())


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    """A library that initialises CUDA and launches within one call, or with EAGER as it loads."""
    source = f"""
        #include <pthread.h>
        #include <stdlib.h>
        int cuInit(int), standin_call(int, const char *, const char *, int);
        void *work(void *unused) {{
            cuInit(0);
            unsetenv("STANDIN_NO_CONTEXT");
            standin_call({LAUNCH}, "right", "right", 0);
            return NULL;
        }}
        void work_on_own_thread(void) {{
            pthread_t thread;
            pthread_create(&thread, NULL, work, NULL);
            pthread_join(thread, NULL);
        }}
        __attribute__((constructor)) void load(void) {{ if (getenv("EAGER")) work(NULL); }}
    """
    path = tmp_path_factory.mktemp("extension") / "extension.so"
    libraries = [build.folder() / build.DRIVER, build.folder() / build.CUPTI, "-pthread"]
    command = ["cc", "-shared", "-fPIC", write(path.with_suffix(".c"), source), *libraries]
    subprocess.run([*command, "-o", path], check=True)
    return f'ctypes.PyDLL("{path}")'


@pytest.mark.parametrize("caller", ["torch.no_grad", "__import__('atexit').register"])
def test_an_extension_is_recorded_whoever_calls_its_caller(run, with_torch, extension, caller):
    with_torch(f"{caller}(lambda: {extension}.work())")
    _, (trace,) = run("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert (counts(trace), trace.health.notes) == ({"right": 1}, ())


def test_a_process_whose_only_work_came_before_the_start_says_so(run, with_torch, extension):
    with_torch(f"threading.Timer(1, int).start(); {extension}.work()")
    done, traces = run("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert not traces
    assert EARLY_CONTEXT in done.stderr


def test_a_native_thread_is_recorded_while_its_caller_keeps_the_gil(run, extension):
    _, (trace,) = run(f"$PYTHON -c 'import ctypes; {extension}.work_on_own_thread()'")
    assert counts(trace) == {"right": 1}


@pytest.mark.parametrize("first", ["torch.is_available()", "torch.backward(); torch.init()"])
def test_a_program_with_green_threads_is_recorded_without_an_agent(run, with_torch, first):
    pytest.importorskip("gevent")
    with_torch(f"from gevent import monkey; monkey.patch_all(); {first}; launch()")
    done, (trace,) = run("$PYTHON main.py")
    assert counts(trace) == {"left": 1}
    assert done.stderr.count("gets no Python lines") == 1


@pytest.mark.parametrize(
    ("before", "after", "option"),
    [
        ("torch.is_available()", "torch.init()", "--dump-dir=dumps"),
        ("torch.is_available()", "time.sleep(3)", "--delay=2"),
        ("import cuda_monitor as cm", "torch.backward(); cm.Monitor().start().stop()", "-q"),
    ],
)
def test_green_threads_never_hang_or_break_a_program(run, with_torch, before, after, option):
    pytest.importorskip("gevent")
    with_torch(f"{before}; from gevent import monkey; monkey.patch_all(); {after}; print('done')")
    done, _ = run("$PYTHON main.py", option, STANDIN_NO_CONTEXT="1")
    assert done.stdout == "done\n"


@pytest.mark.parametrize("hook", ["trace", "profile"])
def test_a_thread_that_waits_for_the_start_keeps_its_debugger_or_profiler(run, with_torch, hook):
    with_torch(f"""
        def ask():
            sys.set{hook}(tool := lambda *_: None)
            torch.count_devices()
            launch()
            print([each is tool for each in (sys.gettrace(), sys.getprofile()) if each])

        (thread := threading.Thread(target=ask)).start()
        thread.join()
    """)
    done, (trace,) = run("$PYTHON main.py")
    assert (done.stdout, counts(trace)) == ("[True]\n", {"left": 1})


def test_a_thread_that_outran_the_start_is_told_of(run, with_torch):
    with_torch("""
        def make_context(event, arguments):
            if event == "import" and arguments[0] == "pyarrow":
                os.environ.pop("STANDIN_NO_CONTEXT", None)

        sys.addaudithook(make_context)
        torch.is_available()
        launch()
    """)
    _, (trace,) = run("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert trace.health.notes == (EARLY_CONTEXT,)


@pytest.mark.parametrize(
    ("asking", "interrupted"),
    [
        ("torch.is_available()", "pyarrow"),
        ("import torch._dynamo", "pyarrow"),
        ("ctypes.CDLL('libcuda.so.1').cuInit(0)", "numpy"),
        ("ctypes.PyDLL('libcuda.so.1').cuInit(0)", "pyarrow"),
        ("del sys.modules['threading']; ctypes.CDLL('libcuda.so.1').cuInit(0)", "threading"),
    ],
)
def test_a_signal_during_such_a_start_reaches_the_program(run, with_torch, asking, interrupted):
    with_torch(f"""
        import signal

        def interrupt_the_start(event, arguments):
            if event == "import" and arguments[0] in awaited:
                awaited.clear()
                os.kill(os.getpid(), signal.SIGUSR1)

        def time_out(*_):
            raise TimeoutError("of the program")

        awaited = [{interrupted!r}]
        signal.signal(signal.SIGUSR1, time_out)
        sys.addaudithook(interrupt_the_start)
        try:
            {asking}
            for _ in range(500):
                time.sleep(0.01)
        except TimeoutError as error:
            print(error, __import__("threading").main_thread().native_id == os.getpid())
        launch()
    """)
    done, (trace,) = run("$PYTHON main.py")
    assert (done.stdout, counts(trace)) == ("of the program True\n", {"left": 1})
    assert trace.api_calls.origin_id.all()


def test_an_isolated_python_that_is_importing_a_framework_gets_its_agent(run, with_torch):
    with_torch("import torch._dynamo; launch()")
    done, (trace,) = run("""$PYTHON -I -c 'import sys; sys.path.insert(0, "."); import main'""")
    assert (counts(trace), trace.api_calls.origin_id.all()) == ({"left": 1}, True)
    assert done.stderr.count("\n") == 1


def test_a_library_that_launches_as_it_loads_is_recorded_or_told_of(run, with_torch, extension):
    with_torch(f"{extension}; launch()")
    source = f"RANK=0 $PYTHON -c 'import ctypes; {extension}' & RANK=1 $PYTHON main.py; wait"
    _, traces = run(source, EAGER="1", STANDIN_NO_CONTEXT="1")
    assert [counts(trace) for trace in traces] == [{"right": 1}, {"left": 1}]
    assert [trace.health.notes for trace in traces] == [(), (EARLY_CONTEXT,)]


def test_a_fork_waits_for_a_start_that_another_thread_caused(run, with_torch):
    with_torch("""
        threading.Thread(target=torch.is_available).start()
        while "numpy" not in sys.modules:
            time.sleep(0.001)
        if not os.fork():
            import signal
            signal.alarm(10)
            import numpy, pyarrow
            os._exit(0)
        print(os.wait()[1])
    """)
    assert run("$PYTHON main.py")[0].stdout == "0\n"


def test_a_watch_that_an_extension_outran_says_so(run, with_torch):
    with_torch("""
        from cuda_monitor.cli.agent import recorder

        recorder._CONTEXT_CHECK_PERIOD = 60
        torch.is_available()
        launch()
    """)
    assert "ended too soon" in run("$PYTHON main.py", "--dump-dir=dumps")[0].stderr


def test_a_duration_does_not_run_while_a_program_has_only_asked_for_devices(run, with_torch):
    with_torch("torch.is_available(); time.sleep(2); torch.init(); launch()")
    _, (trace,) = run("$PYTHON main.py", "--duration=1", STANDIN_NO_CONTEXT="1")
    assert counts(trace) == {"left": 1}


def test_a_launcher_that_asks_for_devices_leaves_the_port_to_a_worker(run, with_torch):
    with_torch("""
        torch.is_available()
        if "worker" in sys.argv:
            del os.environ["STANDIN_NO_CONTEXT"]
            print(os.getpid())
            while not any(each.name == "cuda-monitor-flush" for each in threading.enumerate()):
                time.sleep(0.01)
            torch.init()
        else:
            os.system(f"{sys.executable} main.py worker")
    """)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    done, _ = run("$PYTHON main.py", f"--metrics-port={port}", STANDIN_NO_CONTEXT="1")
    assert re.findall(r"process (\d+) serves .*:(\d+)", done.stderr) == [
        (done.stdout.strip(), str(port))
    ]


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


def test_a_variable_that_is_taken_is_left_so(run):
    source = "echo $CUDA_INJECTION64_PATH; $P init left; true"
    done, traces = run(source, CUDA_INJECTION64_PATH="/opt/other.so")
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
