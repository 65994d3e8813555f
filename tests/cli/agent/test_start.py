"""How a Python process under `run` gets its agent, whoever first calls the driver."""

import re
import socket
from pathlib import Path

import pytest

import cuda_monitor as cm
from cuda_monitor.cli.agent.recorder import EARLY_CONTEXT
from tests.cli.agent.conftest import LAUNCH
from tests.cli.support import counts, write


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
    assert [trace.api_calls.origin_id.all() for trace in traces] == [True, False, True, True, False]
    assert [trace.info.records for trace in traces] == ["v2", *["classic"] * 4]
    assert done.stderr.count("\n") == 1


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


@pytest.mark.parametrize("caller", ["torch.no_grad", "__import__('atexit').register"])
def test_an_extension_is_recorded_whoever_calls_its_caller(
    run_shell, with_torch, extension, caller
):
    with_torch(f"{caller}(lambda: {extension}.work())")
    _, (trace,) = run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert (counts(trace), trace.health.notes) == ({"right": 1}, ())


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


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
@pytest.mark.parametrize("moment", ["numpy", "pyarrow"])
def test_an_extension_on_another_thread_is_recorded_while_the_agent_starts(
    run_shell, with_torch, extension, library, moment
):
    with_torch(f"""
        def work():
            while {moment!r} not in sys.modules:
                time.sleep(0.001)
            {extension.replace("PyDLL", library)}.work()

        (thread := threading.Thread(target=work)).start()
        torch.is_available()
        thread.join()
        launch()
    """)
    _, traces = run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert (counts(trace := cm.concat(traces)), trace.health.notes) == ({"left": 1, "right": 1}, ())


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_a_threaded_process_without_devices_gets_no_agent(run_shell, with_torch, hidden):
    with_torch(
        "threading.Timer(1, int).start(); torch.is_available(); print('numpy' in sys.modules)"
    )
    done, _ = run_shell(f"STANDIN_NO_DEVICE=1 CUDA_VISIBLE_DEVICES={hidden} $PYTHON main.py")
    assert done.stdout == "False\n"


def test_a_thread_that_outran_a_start_without_a_stand_in_is_told_of(run_shell, with_torch):
    with_torch("""
        def make_context(event, arguments):
            if event == "import" and arguments[0] == "pyarrow":
                os.environ.pop("STANDIN_NO_CONTEXT", None)

        sys.addaudithook(make_context)
        torch.count_devices()
        launch()
    """)
    _, (trace,) = run_shell("$PYTHON main.py", "--preset=graph", STANDIN_NO_CONTEXT="1")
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
