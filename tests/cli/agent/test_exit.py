"""An agent saves when its process ends without running Python's exit handlers."""

import subprocess
import sys

import pytest

from tests.cli.support import counts, write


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


@pytest.mark.parametrize(
    "call", ["exit_and_join", "exit_and_sleep", "exit_and_spin", "exit_and_launch", "exit_twice"]
)
def test_an_exit_saves_while_a_native_call_keeps_the_gil(run_shell, with_torch, extension, call):
    with_torch(f"torch.is_available(); launch(); {extension}.{call}()")
    done, (trace,) = run_shell("$PYTHON main.py; echo $?")
    assert (done.stdout, counts(trace)["left"], trace.info.finished) == ("3\n", 1, True)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("library.end_abruptly()", 3),
        ("ctypes.CDLL(library._name).end_in_handler()", 3),
        ("__import__('posix')._exit(3)", 3),
        ("faulthandler.dump_traceback_later(0.01, exit=True); time.sleep(60)", 1),
        ("os.execlp('sh', 'sh', '-c', 'exit 3')", 3),
        ("os.execve(os.open('/bin/sh', os.O_RDONLY), ['sh', '-c', 'exit 3'], {})", 3),
        ("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD]); library.end_abruptly()", 3),
        ("threading.Thread(target=exit_during_save).start(); library.end_abruptly()", 3),
        ("library.replace_program()", 3),
        ("ctypes.CDLL(None)._exit(3)", 3),
        ("os.execve('/bin/sh', ['sh', '-c', 'exit 3'], {})", 3),
    ],
)
def test_an_abrupt_ending_keeps_the_latest_records(
    run_shell, with_torch, extension, ending, status
):
    with_torch(f"""
        import faulthandler, signal

        def exit_during_save():
            sys.modules["cuda_monitor.cli.agent.recorder"]._recorders[os.getpid()]._over.wait()
            os._exit(0)

        torch.is_available()
        launch()
        library = {extension}
        {ending}
    """)
    done, (trace,) = run_shell("$PYTHON main.py; echo $?")
    assert (done.stdout, counts(trace), trace.info.finished) == (f"{status}\n", {"left": 1}, True)


@pytest.mark.parametrize(
    ("attempt", "error"),
    [
        ("os.execlp('no-such-program', 'name')", "No such file or directory\n"),
        ("os.execv('text', ['text'])", "Exec format error\n"),
        ("library.fail_to_replace_program()", ""),
        ("ThreadPoolExecutor().submit(library.fail_to_replace_program).result()", ""),
    ],
)
def test_an_exec_that_fails_leaves_the_program_and_its_recording_as_they_would_be(
    run_shell, with_torch, extension, tmp_path, attempt, error
):
    write(tmp_path / "text", "no program").chmod(0o755)
    with_torch(f"""
        from concurrent.futures import ThreadPoolExecutor
        torch.is_available()
        library = {extension}
        for _ in range(2):
            launch()
            try:
                {attempt}
            except OSError as error:
                print(error.strerror, flush=True)
        launch()
        os.kill(os.getpid(), 15)
    """)
    done, (trace,) = run_shell("$PYTHON main.py; echo $?")
    assert (done.stdout, counts(trace)) == (f"{error * 2}143\n", {"left": 3})
    assert (trace.info.finished, trace.health.ok, done.stderr.count("cuda-monitor:")) == (
        True,
        True,
        1,
    )


def test_a_trace_is_not_left_finished_by_an_exec_that_failed(run_shell, with_torch, tmp_path):
    write(tmp_path / "text", "no program").chmod(0o755)
    with_torch("""
        torch.is_available()
        launch()
        try:
            os.execv("text", ["text"])
        finally:
            os.kill(os.getpid(), 9)
    """)
    _, (trace,) = run_shell("$PYTHON main.py; true")
    assert (counts(trace), trace.info.finished) == ({"left": 1}, False)


def test_a_scope_that_is_open_at_an_exec_keeps_its_work(run_shell, with_torch):
    with_torch("""
        import cuda_monitor as cm
        torch.is_available()
        with cm.scope("last"):
            launch()
            os.execlp("true", "true")
    """)
    _, (trace,) = run_shell("$PYTHON main.py")
    assert counts(trace.select(scope="last")) == {"left": 1}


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
