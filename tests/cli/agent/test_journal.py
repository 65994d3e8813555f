"""An agent's records outlast its process, even if Python never gets to save them."""

import re
import sys

import pytest

import cuda_monitor as cm
from cuda_monitor.cli import main
from cuda_monitor.cli.spool.journal_reader import FROM_JOURNAL
from tests.cli.support import COMMAND, counts, execute
from tests.standin import build

UNTIL_SAVED = """
        import glob
        def wait_until_saved():
            while not glob.glob(f"job/*-{os.getpid()}/kernels/part-*"):
                time.sleep(0.01)
"""


def entries(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("before", ["pass", "wait_until_saved()"])
@pytest.mark.parametrize("first", ["torch.is_available()", "torch.count_devices()"])
def test_a_process_that_is_killed_in_a_call_that_keeps_the_gil_keeps_its_records(
    run_shell, with_torch, extension, tmp_path, capsys, first, before
):
    with_torch(f"""{UNTIL_SAVED}
        import cuda_monitor as cm
        {first}
        with cm.scope("outer", size=3):
            launch()
            {before}
            with cm.scope("closed"):
                launch()
            with cm.scope("open"):
                {extension}.work_until_killed(os.getpid())
    """)
    done, _ = run_shell("$PYTHON main.py; echo $?")
    trace = cm.load(job := tmp_path / "job")
    assert (done.stdout, counts(trace)) == ("137\n", {"left": 2, "right": 1})
    assert (trace.info.finished, trace.health.missing_details[-1]) == (False, FROM_JOURNAL)
    assert sorted(trace.api_calls.correlation_id) == sorted(trace.kernels.correlation_id)
    assert not [name for name in entries(job) if name.startswith(".")]
    source = (tmp_path / "main.py").read_text().splitlines()
    lines = trace.summary(by="line")[["name", "count"]].tolist()
    found = {"killed" in source[int(line.split(":")[-1]) - 1]: count for line, count in lines}
    assert found == {False: 2, True: 1}
    scopes = {name: counts(trace.select(scope=name)) for name in ("outer", "closed", "open")}
    assert scopes == {"outer": counts(trace), "closed": {"left": 1}, "open": {"right": 1}}
    assert main(["report", str(job), "--whole"]) == 0
    assert re.search(r"(?s)main.py:\d+.*right|right.*main.py:\d+", capsys.readouterr().out)


def test_the_records_are_kept_if_run_is_killed_too(with_torch, extension, tmp_path):
    with_torch(f"torch.is_available(); launch(); {extension}.work_until_killed(os.getppid())")
    command = *COMMAND, "run", "-qo", "job", "--", sys.executable, "main.py"
    assert execute(*command, env=build.environment(), cwd=tmp_path).returncode == -9
    assert counts(cm.load(tmp_path / "job")) == {"left": 1, "right": 1}


@pytest.mark.parametrize("ending", ["pass", "wait_until_saved(); os.kill(os.getpid(), 9)"])
def test_the_journals_trace_goes_once_the_agent_has_saved_its_rows(
    run_shell, with_torch, extension, tmp_path, ending
):
    with_torch(f"""{UNTIL_SAVED}
        torch.is_available()
        launch()
        {extension}.work_until_journaled()
        {ending}
    """)
    done, (trace,) = run_shell("$PYTHON main.py; true")
    assert (counts(trace), trace.api_calls.origin_id.all()) == ({"left": 1, "right": 1}, True)
    assert (len(entries(tmp_path / "job")), done.stderr.count("cuda-monitor:")) == (1, 1)


@pytest.mark.parametrize("step", ["_write_together", "_TableStream.append"])
def test_a_batch_whose_saving_is_held_up_is_kept_once(
    run_shell, with_torch, extension, tmp_path, step
):
    with_torch(f"""
        from cuda_monitor.formats.saved import streaming
        is_saving = threading.Event()
        streaming.{step} = lambda *_: (is_saving.set(), time.sleep(60))
        torch.is_available()
        launch()
        is_saving.wait()
        library = {extension}
        library.work()
        time.sleep(1.5)
        library.work_until_killed(os.getpid())
    """)
    run_shell("$PYTHON main.py; true")
    assert counts(cm.load(tmp_path / "job")) == {"left": 1, "right": 2}


@pytest.mark.parametrize("call", ["end_in_handler", "replace_and_spin"])
def test_an_ending_at_which_python_cannot_run_keeps_the_latest_records(
    run_shell, with_torch, extension, call
):
    with_torch(f"torch.is_available(); launch(); {extension}.{call}()")
    done, (trace,) = run_shell("$PYTHON main.py; echo $?")
    assert (done.stdout, counts(trace), trace.info.finished) == ("3\n", {"left": 1}, False)


@pytest.mark.parametrize("first", ["torch.is_available()", "torch.count_devices()"])
def test_finished_work_is_saved_though_its_buffer_never_comes_back(
    run_shell, with_torch, extension, first
):
    with_torch(f"""{UNTIL_SAVED}
        {first}
        launch()
        time.sleep(0.3)
        {extension}.work_and_hang()
        time.sleep(2)
        os.kill(os.getpid(), 9)
    """)
    _, (trace,) = run_shell("$PYTHON main.py; true")
    assert counts(trace) == {"left": 1, "right": 1}


def test_a_profiler_range_that_began_earlier_goes_on_in_the_journal(
    run_shell, with_torch, extension, tmp_path
):
    (start,) = cm.cupti._calls.numbers(cm.cupti.ActivityKind.DRIVER, "cuProfilerStart")
    with_torch(f"""{UNTIL_SAVED}
        torch.is_available()
        launch()
        ctypes.CDLL("libcupti.so.13").standin_call({start}, None, None, False)
        launch()
        wait_until_saved()
        {extension}.work_until_killed(os.getpid())
    """)
    run_shell("$PYTHON main.py; true", "--profiler-range")
    assert counts(cm.load(tmp_path / "job")) == {"left": 1, "right": 1}
