"""An agent's records outlast its process, even if Python never gets to save them."""

import re
import sys

import pytest

import cuda_monitor as cm
from cuda_monitor.cli import main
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
    assert not trace.info.finished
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


def test_a_graphs_nodes_keep_their_lines_and_its_markers_stay_out(run_shell, with_torch, extension):
    with_torch(f"""
        from tests.standin.gpu import Gpu
        gpu = Gpu()
        gpu.capture_node(900, 0)
        gpu.capture_node(900, 1)
        gpu.graph(nodes=2, count=3, handle=gpu.instantiate_captured(900, 2))
        gpu.graph("conditional", handle=gpu.instantiate(conditional=True))
        {extension}.work_until_killed(os.getpid())
    """)
    _, (trace,) = run_shell("$PYTHON main.py; true")
    functions = dict(trace.summary(by="line")[["function", "count"]].tolist())
    assert (functions["capture_node"], len(trace.memsets)) == (6, 0)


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
def test_a_batch_whose_saving_is_held_up_is_kept_once_and_its_scopes_go_on(
    run_shell, with_torch, extension, tmp_path, step
):
    with_torch(f"""
        import cuda_monitor as cm
        from cuda_monitor.formats.saved import streaming
        from tests.standin.gpu import Gpu
        is_saving, gpu = threading.Event(), Gpu()
        streaming.{step} = lambda *_: (is_saving.set(), time.sleep(60))
        with gpu.range("nvtx"), cm.scope("own", batch=7):
            launch()
            is_saving.wait()
            library = {extension}
            library.work()
            time.sleep(1.5)
            library.work_until_killed(os.getpid())
    """)
    run_shell("$PYTHON main.py; true")
    trace = cm.load(tmp_path / "job")
    for part in trace, trace.select(scope="nvtx"), trace.select(scope="own"):
        assert counts(part) == {"left": 1, "right": 2}
    assert sorted(trace.names(trace.ranges)) == ["nvtx", "own"]
    assert '{"batch": 7}' in trace._tables.strings


def test_a_write_that_is_stuck_at_the_end_loses_nothing(run_shell, with_torch, tmp_path):
    with_torch("""
        from cuda_monitor.formats.saved import streaming
        from cuda_monitor.recording import streamer
        from cuda_monitor.cli.agent import recorder
        streamer._LEAST_PATIENCE = recorder.EXIT_TIMEOUT = 0.1
        is_saving = threading.Event()
        streaming._write_together = lambda *_: (is_saving.set(), time.sleep(60))
        torch.is_available()
        launch()
        is_saving.wait()
        launch()
    """)
    run_shell("$PYTHON main.py")
    trace = cm.load(tmp_path / "job")
    assert (counts(trace), trace.info.finished) == ({"left": 2}, False)


def test_only_the_running_task_has_its_scope_around_the_last_call(run_shell, with_torch, extension):
    with_torch(f"""
        import asyncio, cuda_monitor as cm

        async def task(name, seconds):
            with cm.scope(name):
                await asyncio.sleep(seconds)
                {extension}.work_until_killed(os.getpid())

        async def both():
            await asyncio.gather(task("waiting", 60), task("running", 0))

        torch.is_available()
        asyncio.run(both())
    """)
    _, (trace,) = run_shell("$PYTHON main.py; true")
    assert list(trace.scopes(trace.kernels)) == ["running"]


def test_a_rank_that_was_killed_is_compared_with_the_others(run_shell, with_torch, extension, cli):
    with_torch(f"""{UNTIL_SAVED}
        torch.is_available()
        launch()
        wait_until_saved()
        while len(glob.glob("job/*/kernels")) < 2:
            time.sleep(0.01)
        library = {extension}
        library.work_until_killed(os.getpid()) if os.environ["RANK"] == "1" else library.work()
    """)
    _, traces = run_shell("RANK=0 $PYTHON main.py & RANK=1 $PYTHON main.py; wait")
    report = cli("report", "job").out
    assert (len(traces), "cycles" in report, report.count("is not whole")) == (3, False, 1), report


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
