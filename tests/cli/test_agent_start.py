"""How a Python process under `run` gets its agent, whoever first calls the driver."""

import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

import cuda_monitor as cm
from cuda_monitor.cli import main
from cuda_monitor.cli.agent.recorder import EARLY_CONTEXT
from tests.cli.support import counts, write
from tests.standin import build

(LAUNCH, *_) = cm.cupti._calls.numbers(cm.cupti.ActivityKind.DRIVER, "cuLaunchKernel")


def test_a_python_is_recorded_once_and_by_its_agent_if_that_is_safe(run_shell, tmp_path):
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
    done, traces = run_shell(source)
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
def test_an_extension_is_recorded_before_an_imported_framework_uses_cuda(
    run_shell, with_torch, first
):
    with_torch(f"""
        from concurrent.futures import ThreadPoolExecutor

        def on_a_thread(*call):
            ThreadPoolExecutor().submit(*call).result()

        {first}
        launch()
    """)
    done, (trace,) = run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert (counts(trace), trace.api_calls.origin_id.all()) == ({"left": 1}, True)
    assert (done.stderr.count("\n"), trace.health.notes) == (1, ())


@pytest.mark.parametrize("then", ["pass", "torch.init()"])
def test_all_the_threads_that_ask_at_once_wait_for_the_start(run_shell, with_torch, then):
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
    _, (trace,) = run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert (counts(trace), trace.health.notes) == ({"left": 4}, ())


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    """A library that initialises CUDA and launches within one call, or with EAGER as it loads."""
    source = f"""
        #include <pthread.h>
        #include <stdlib.h>
        #include <unistd.h>
        static pthread_t worker;
        static int launches_left = 3000;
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
        static void *work_on(void *unused) {{
            for (;; usleep(1000)) {{
                standin_call({LAUNCH}, "busy", "busy", 0);
                if (!--launches_left) return NULL;
            }}
        }}
        void leave_a_thread_working(void) {{
            work(NULL);
            pthread_create(&worker, NULL, work_on, NULL);
            usleep(20000);
        }}
        void join(void) {{ pthread_join(worker, NULL); }}
        static void *leave(void *unused) {{ exit(3); }}
        void exit_on_own_thread(void) {{ pthread_create(&worker, NULL, leave, NULL); }}
        void exit_twice(void) {{
            exit_on_own_thread();
            while (access("saving", F_OK)) usleep(100);
            exit(4);
        }}
        __attribute__((constructor)) void load(void) {{ if (getenv("EAGER")) work(NULL); }}
    """
    path = tmp_path_factory.mktemp("extension") / "extension.so"
    libraries = [build.folder() / build.DRIVER, build.folder() / build.CUPTI, "-pthread"]
    command = ["cc", "-shared", "-fPIC", write(path.with_suffix(".c"), source), *libraries]
    subprocess.run([*command, "-o", path], check=True)
    return f'ctypes.PyDLL("{path}")'


@pytest.mark.parametrize("caller", ["torch.no_grad", "__import__('atexit').register"])
def test_an_extension_is_recorded_whoever_calls_its_caller(
    run_shell, with_torch, extension, caller
):
    with_torch(f"{caller}(lambda: {extension}.work())")
    _, (trace,) = run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert (counts(trace), trace.health.notes) == ({"right": 1}, ())


BESIDE_A_THREAD = "threading.Thread(target=threading.Event().wait, daemon=True).start()"


def by_start(traces):
    return sorted(traces, key=lambda trace: trace.kernels.start.min())


@pytest.mark.parametrize("has_framework", [True, False])
@pytest.mark.parametrize(
    "first",
    [
        "{beside}; {extension}.work()",
        "(thread := threading.Thread(target=lambda: {extension}.work())).start(); thread.join()",
        "{extension}.work_on_own_thread()",
        "os.environ['EAGER'] = '1'; {extension}",
    ],
    ids=["with the GIL", "aside", "on a native thread", "as it loads"],
)
def test_the_library_records_until_the_agent_can_start(
    run_shell, with_torch, extension, tmp_path, first, has_framework
):
    with_torch(f"{first.format(beside=BESIDE_A_THREAD, extension=extension)}; launch()")
    if not has_framework:
        write(tmp_path / "main.py", (tmp_path / "main.py").read_text().replace(", torch", ""))
    done, traces = run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    early, late = by_start(traces)
    assert (counts(early), counts(late)) == ({"right": 1}, {"left": 1})
    assert late.api_calls.origin_id.all()
    assert [(each.health.notes, each.info.finished) for each in traces] == [((), True)] * 2
    assert done.stderr.count("\n") == 1


def test_the_library_keeps_a_process_whose_threads_go_on_launching(
    run_shell, with_torch, extension
):
    with_torch(f"""
        {BESIDE_A_THREAD}
        {extension}.leave_a_thread_working()
        torch.init()
        launch()
        {extension}.join()
    """)
    done, (trace,) = run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert (counts(trace), trace.health.ok) == ({"right": 1, "busy": 3000, "left": 1}, True)
    assert done.stderr.count("gets no Python lines") == 1


def test_the_two_traces_of_a_process_are_read_as_one(run_shell, with_torch, extension, tmp_path):
    with_torch(f"{BESIDE_A_THREAD}; {extension}.work(); launch()")
    run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    job, archive = tmp_path / "job", tmp_path / "both.zip"
    assert main(["export", str(job), str(archive)]) == 0
    assert counts(cm.load(job)) == counts(cm.load(archive)) == {"right": 1, "left": 1}
    first = min(job.iterdir())
    shutil.copytree(first, f"{first}-3")
    with pytest.raises(cm.TraceFormatError, match="holds 3 traces"):
        cm.load(job)


def test_an_agent_that_took_over_saves_at_a_signal(run_shell, with_torch, extension):
    with_torch(f"{BESIDE_A_THREAD}; {extension}.work(); launch(); os.kill(os.getpid(), 15)")
    done, traces = run_shell("$PYTHON main.py; echo $?", STANDIN_NO_CONTEXT="1")
    assert [counts(trace) for trace in by_start(traces)] == [{"right": 1}, {"left": 1}]
    assert done.stdout == "143\n"


def test_the_library_stands_in_for_no_call_of_a_framework(run_shell, with_torch):
    with_torch(f"{BESIDE_A_THREAD}; torch.count_devices(); launch()")
    _, (trace,) = run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert (counts(trace), trace.info.records) == ({"left": 1}, "v2")


def test_a_process_whose_only_work_came_before_the_start_says_so(run_shell, with_torch, extension):
    with_torch(f"{BESIDE_A_THREAD}; {extension}.work()")
    done, traces = run_shell("$PYTHON main.py", "--preset=graph", STANDIN_NO_CONTEXT="1")
    assert not traces
    assert EARLY_CONTEXT in done.stderr


@pytest.mark.parametrize("first", ["torch.is_available()", "on_a_thread(torch.is_available)"])
@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
def test_an_exit_from_c_keeps_the_latest_records_and_its_status(
    run_shell, with_torch, first, library
):
    with_torch(f"""
        def on_a_thread(function):
            (thread := threading.Thread(target=function)).start()
            thread.join()

        {first}
        launch()
        ctypes.{library}(None).exit(3)
    """)
    done, (trace,) = run_shell("$PYTHON main.py; echo $?")
    assert (done.stdout, counts(trace), trace.info.finished) == ("3\n", {"left": 1}, True)


@pytest.mark.parametrize("before", ["pass", "time.sleep(2.5)"])
@pytest.mark.parametrize(
    "leaving",
    [
        "threading.Thread(target=ctypes.CDLL(None).exit, args=[3]).start()",
        "threading.Thread(target=ctypes.PyDLL(None).exit, args=[3]).start()",
        "{extension}.exit_on_own_thread()",
    ],
    ids=["without the GIL", "with the GIL", "native"],
)
def test_an_exit_on_another_thread_keeps_the_latest_records_and_holds_the_program(
    run_shell, with_torch, extension, before, leaving
):
    with_torch(f"""
        torch.is_available()
        launch()
        {before}
        launch()
        {leaving.format(extension=extension)}
        sys.modules["cuda_monitor.cli.agent.recorder"]._recorders[os.getpid()]._over.wait()
        print("ran on", flush=True)
    """)
    done, (trace,) = run_shell("$PYTHON main.py; echo $?")
    assert (done.stdout, counts(trace), trace.info.finished) == ("3\n", {"left": 2}, True)


def test_a_second_exit_waits_for_the_first(run_shell, with_torch, extension):
    with_torch(f"""
        torch.is_available()
        launch()
        recorder = sys.modules["cuda_monitor.cli.agent.recorder"]
        finish = recorder.finish
        recorder.finish = lambda: (os.mkdir("saving"), time.sleep(0.3), finish())
        {extension.replace("PyDLL", "CDLL")}.exit_twice()
    """)
    done, (trace,) = run_shell("$PYTHON main.py; echo $?")
    assert (done.stdout, counts(trace), trace.info.finished) == ("3\n", {"left": 1}, True)


def test_an_exit_that_cannot_get_the_gil_says_so(run_shell, with_torch, extension):
    with_torch(f"""
        torch.is_available()
        {extension}.exit_twice()
    """)
    done, _ = run_shell("$PYTHON main.py; echo $?")
    assert (done.stdout, done.stderr.count("loses its last records")) == ("3\n", 1)


def test_saving_does_not_wait_for_a_library_that_is_being_loaded(run_shell, with_torch, tmp_path):
    source = """
        void *PyEval_SaveThread(void), PyEval_RestoreThread(void *);
        unsigned sleep(unsigned);
        __attribute__((constructor)) void load(void) {
            void *own = PyEval_SaveThread();
            sleep(3);
            PyEval_RestoreThread(own);
        }
    """
    command = ["cc", "-shared", "-fPIC", write(tmp_path / "slow.c", source), "-o", "slow.so"]
    subprocess.run(command, check=True, cwd=tmp_path)
    with_torch("torch.is_available(); launch(); time.sleep(3); ctypes.CDLL('./slow.so'); launch()")
    done, (trace,) = run_shell("timeout -s KILL 30 $PYTHON main.py; echo $?")
    assert (done.stdout, counts(trace)) == ("0\n", {"left": 2})


def test_an_exit_from_c_keeps_its_status_beside_a_subinterpreter(run_shell, with_torch):
    name = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
    with_torch(f"""
        torch.is_available()
        launch()
        other = __import__({name!r}).create()
        ctypes.CDLL(None).exit(3)
    """)
    done, (trace,) = run_shell("$PYTHON main.py; echo $?")
    assert (done.stdout, counts(trace)) == ("3\n", {"left": 1})


def test_recording_outlasts_a_forked_thread_that_began_it(run_shell, with_torch):
    with_torch("""
        def go_on():
            time.sleep(1)
            launch()
            os._exit(0)

        def fork():
            if os.fork():
                os.wait()
            else:
                torch.is_available()
                launch()
                threading.Thread(target=go_on).start()

        (thread := threading.Thread(target=fork)).start()
        thread.join()
    """)
    _, (trace,) = run_shell("$PYTHON main.py")
    assert counts(trace) == {"left": 2}


def test_a_native_thread_is_recorded_while_its_caller_keeps_the_gil(run_shell, extension):
    _, (trace,) = run_shell(f"$PYTHON -c 'import ctypes; {extension}.work_on_own_thread()'")
    assert counts(trace) == {"right": 1}


@pytest.mark.parametrize("first", ["torch.is_available()", "torch.backward(); torch.init()"])
def test_a_program_with_green_threads_is_recorded_without_an_agent(run_shell, with_torch, first):
    pytest.importorskip("gevent")
    with_torch(f"from gevent import monkey; monkey.patch_all(); {first}; launch()")
    done, (trace,) = run_shell("$PYTHON main.py")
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
def test_green_threads_never_hang_or_break_a_program(run_shell, with_torch, before, after, option):
    pytest.importorskip("gevent")
    with_torch(f"{before}; from gevent import monkey; monkey.patch_all(); {after}; print('done')")
    done, _ = run_shell("$PYTHON main.py", option, STANDIN_NO_CONTEXT="1")
    assert done.stdout == "done\n"


@pytest.mark.parametrize("hook", ["trace", "profile"])
def test_a_thread_that_waits_for_the_start_keeps_its_debugger_or_profiler(
    run_shell, with_torch, hook
):
    with_torch(f"""
        def ask():
            sys.set{hook}(tool := lambda *_: None)
            torch.count_devices()
            launch()
            print([each is tool for each in (sys.gettrace(), sys.getprofile()) if each])

        (thread := threading.Thread(target=ask)).start()
        thread.join()
    """)
    done, (trace,) = run_shell("$PYTHON main.py")
    assert (done.stdout, counts(trace)) == ("[True]\n", {"left": 1})


def test_a_thread_that_outran_the_start_is_told_of(run_shell, with_torch):
    with_torch("""
        def make_context(event, arguments):
            if event == "import" and arguments[0] == "pyarrow":
                os.environ.pop("STANDIN_NO_CONTEXT", None)

        sys.addaudithook(make_context)
        torch.is_available()
        launch()
    """)
    _, (trace,) = run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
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
def test_a_signal_during_such_a_start_reaches_the_program(
    run_shell, with_torch, asking, interrupted
):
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
    done, (trace,) = run_shell("$PYTHON main.py")
    assert (done.stdout, counts(trace)) == ("of the program True\n", {"left": 1})
    assert trace.api_calls.origin_id.all()


def test_an_isolated_python_that_is_importing_a_framework_gets_its_agent(run_shell, with_torch):
    with_torch("import torch._dynamo; launch()")
    done, (trace,) = run_shell(
        """$PYTHON -I -c 'import sys; sys.path.insert(0, "."); import main'"""
    )
    assert (counts(trace), trace.api_calls.origin_id.all()) == ({"left": 1}, True)
    assert done.stderr.count("\n") == 1


def test_a_fork_waits_for_a_start_that_another_thread_caused(run_shell, with_torch):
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
    assert run_shell("$PYTHON main.py")[0].stdout == "0\n"


def test_a_watch_that_an_extension_outran_says_so(run_shell, with_torch):
    with_torch("""
        from cuda_monitor.cli.agent import recorder

        recorder._CONTEXT_CHECK_PERIOD = 60
        torch.is_available()
        launch()
    """)
    assert "ended too soon" in run_shell("$PYTHON main.py", "--dump-dir=dumps")[0].stderr


def test_a_duration_does_not_run_while_a_program_has_only_asked_for_devices(run_shell, with_torch):
    with_torch("torch.is_available(); time.sleep(2); torch.init(); launch()")
    _, (trace,) = run_shell("$PYTHON main.py", "--duration=1", STANDIN_NO_CONTEXT="1")
    assert counts(trace) == {"left": 1}


def test_a_launcher_that_asks_for_devices_leaves_the_port_to_a_worker(run_shell, with_torch):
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
    done, _ = run_shell("$PYTHON main.py", f"--metrics-port={port}", STANDIN_NO_CONTEXT="1")
    assert re.findall(r"process (\d+) serves .*:(\d+)", done.stderr) == [
        (done.stdout.strip(), str(port))
    ]
