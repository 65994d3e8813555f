"""The injected library records a Python until its agent can start."""

import shutil
from collections import Counter

import pytest

import cuda_monitor as cm
from cuda_monitor import formats
from cuda_monitor.cli import main
from cuda_monitor.cli.agent.recorder import EARLY_CONTEXT
from tests.cli.support import counts, write
from tests.synthetic import T0, Builder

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


def test_the_agent_takes_over_while_other_threads_go_on_launching(
    run_shell, with_torch, extension, tmp_path
):
    with_torch(f"""
        {BESIDE_A_THREAD}
        {extension}.leave_a_thread_working()
        torch.init()
        launch()
        {extension}.join()
    """)
    done, (_, late) = run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    both = cm.load(tmp_path / "job")
    assert (counts(both), both.health.ok) == ({"right": 1, "busy": 3000, "left": 1}, True)
    assert sorted(both.api_calls.correlation_id) == sorted(both.kernels.correlation_id)
    assert (counts(late)["left"], late.api_calls.origin_id.any()) == (1, True)
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("ending", "incomplete"), [("Gpu().release()", 0), ("os.kill(os.getpid(), 15)", 1)]
)
def test_work_that_is_unfinished_at_the_hand_over_holds_nothing_back(
    run_shell, with_torch, extension, tmp_path, ending, incomplete
):
    with_torch(f"""
        import cuda_monitor as cm
        from tests.standin.gpu import Gpu
        {BESIDE_A_THREAD}
        {extension}.work_and_hang()
        launch()
        monitor = cm.Monitor().start()
        launch()
        while not len(kernels := monitor.drain().kernels):
            time.sleep(0.01)
        print(len(kernels), flush=True)
        launch()
        {ending}
    """)
    done, _ = run_shell("$PYTHON main.py; true", STANDIN_NO_CONTEXT="1")
    both = cm.load(tmp_path / "job")
    assert Counter(counts(both)) == Counter(right=1, left=3, hang=1 - incomplete)
    assert (done.stdout, both.health.incomplete) == ("1\n", incomplete)


@pytest.mark.parametrize(
    ("ending", "status"), [("os.kill(os.getpid(), 15)", 143), ("ctypes.PyDLL(None).exit(3)", 3)]
)
@pytest.mark.parametrize("step", ["Streamer.start", "roster.join", "InheritedBackend.take_over"])
def test_an_ending_at_any_step_of_the_hand_over_loses_nothing(
    run_shell, with_torch, extension, tmp_path, step, ending, status
):
    with_torch(f"""
        from cuda_monitor.cli.agent import roster
        from cuda_monitor.recording.session.inherited import InheritedBackend
        from cuda_monitor.recording.streamer import Streamer
        original, is_there = {step}, threading.Event()
        {step} = lambda *arguments: (is_there.set(), time.sleep(1), original(*arguments))
        threading.Thread(target=lambda: (is_there.wait(), launch(), {ending})).start()
        {extension}.work()
        time.sleep(30)
    """)
    done, _ = run_shell("$PYTHON main.py; echo $?", STANDIN_NO_CONTEXT="1")
    assert (done.stdout, counts(cm.load(tmp_path / "job"))) == (
        f"{status}\n",
        {"right": 1, "left": 1},
    )


def test_a_kernel_that_is_handed_over_unfinished_keeps_its_noted_name(
    run_shell, with_torch, extension, tmp_path
):
    with_torch(f"""
        from tests.standin.gpu import Gpu
        {BESIDE_A_THREAD}
        {extension}.hang_with_a_stale_name()
        Gpu().release()
    """)
    run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1", STANDIN_CUPTI_VERSION=130001)
    assert counts(cm.load(tmp_path / "job")) == {"fresh": 1}


def test_an_nvtx_range_goes_on_across_the_hand_over(run_shell, with_torch, extension, tmp_path):
    with_torch(f"""
        from tests.standin.gpu import Gpu
        {BESIDE_A_THREAD}
        {extension}.work_in_ranges()
        launch()
        Gpu().range_end(1)
        launch()
    """)
    run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    trace = cm.load(tmp_path / "job")
    assert list(trace.scopes(trace.kernels)) == ["open/closed", "open", ""]
    assert list(trace.names(trace.ranges)) == ["open", "closed"]


@pytest.mark.parametrize("step_ns", [0, 500_000])
def test_calls_and_ranges_have_one_clock_after_the_hand_over(
    run_shell, with_torch, extension, step_ns
):
    """CUPTI times the ranges by the library's clock, even if the wall clock has stepped since."""
    with_torch(f"""
        from cuda_monitor._native.host import clock
        clock.follow_wall_clock = lambda: clock.set_offset(clock.offset_ns() + {step_ns})
        {BESIDE_A_THREAD}
        torch.is_available()
        {extension}.work_in_tight_ranges()
    """)
    _, (trace,) = run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert list(trace.scopes(trace.kernels)) == ["tight"] * 200


def test_a_process_that_learns_its_rank_late_is_read_as_one(cli, tmp_path):
    for rank in range(2):
        for name, known, start in ("host", None, 0), (f"rank{rank}-host", rank, 90):
            builder = Builder(
                host="host", pid=7 + rank, rank=known, start=T0 + start, end=T0 + start + 100
            )
            builder.kernel("work", start + 20, start + 21)
            formats.save(builder.tables(), tmp_path / f"job/{name}-{7 + rank}")
    assert "other process" not in cli("report", "job").out
    assert cli("export", "job", "one.zip", "--rank", 1).code == 0
    assert counts(cm.load("one.zip")) == {"work": 2}


def test_not_listening_starts_no_agent(run_shell, with_torch):
    with_torch("import cuda_monitor as cm; cm.listen(False); print('pyarrow' in sys.modules)")
    assert run_shell("$PYTHON main.py")[0].stdout == "False\n"


def test_the_time_that_the_library_recorded_counts_against_a_duration(
    run_shell, with_torch, extension
):
    with_torch(f"{BESIDE_A_THREAD}; {extension}.work_and_sleep(2); launch()")
    _, (trace,) = run_shell("$PYTHON main.py", "--duration=1.5", STANDIN_NO_CONTEXT="1")
    assert counts(trace) == {"right": 1}


@pytest.mark.parametrize("own", ["monitor = cm.Monitor().start()", "cm.listen()"])
def test_a_program_that_takes_cupti_first_is_recorded_too(run_shell, with_torch, extension, own):
    with_torch(f"import cuda_monitor as cm; {BESIDE_A_THREAD}; {own}; {extension}.work()")
    _, (trace,) = run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert (counts(trace), trace.health.ok) == ({"right": 1}, True)


@pytest.mark.parametrize(
    "first", ["torch.is_available()", "torch.count_devices()", "import numba.cuda"]
)
@pytest.mark.parametrize("outrunner", ["Python", "native"])
@pytest.mark.parametrize("step", ["Session.join", "Backend.attach"])
def test_no_thread_outruns_a_start(
    run_shell, with_torch, extension, tmp_path, first, outrunner, step
):
    """The start is held up at one step, until the other thread has launched or had time to."""
    write(tmp_path / "numba/cuda.py", "")
    with_torch(f"""
        from cuda_monitor.recording.session.session import Backend, Session
        library, original = {extension}, {step}

        def held_up(*arguments):
            os.mkdir("go")
            time.sleep(0.3)
            return original(*arguments)

        def work():
            while not os.path.exists("go"):
                time.sleep(0.001)
            library.work()

        {step} = held_up
        if {outrunner == "Python"}:
            threading.Thread(target=work).start()
        else:
            library.leave_a_thread_waiting()
        {first}
        launch()
        time.sleep(0.5)
    """)
    run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    trace = cm.load(tmp_path / "job")
    assert (counts(trace), trace.health.notes) == ({"left": 1, "right": 1}, ())


def test_a_monitor_of_the_program_waits_for_the_agent(run_shell, with_torch):
    with_torch("""
        import cuda_monitor as cm

        def monitor():
            while not os.path.exists("go"):
                time.sleep(0.001)
            with cm.Monitor() as own:
                launch()
            print(len(own.trace.kernels))

        (thread := threading.Thread(target=monitor)).start()
        open("torch/late.py", "w").write(
            "import os, sys, torch; torch.count_devices(); os.mkdir('go')\\n"
            "sys.modules['__main__'].thread.join()"
        )
        import torch.late
    """)
    done, (trace,) = run_shell("$PYTHON main.py")
    assert (done.stdout, counts(trace)) == ("1\n", {"left": 1})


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


def test_a_first_trace_with_only_calls_is_joined_too(cli, tmp_path):
    early, late = (
        Builder(host="host", pid=7, start=T0 + start, end=T0 + start + 100) for start in (0, 200)
    )
    early.call("cudaMalloc", 10, 20)
    late.kernel("work", 220, 230, launch=210)
    formats.save(early.tables(), tmp_path / "job/host-7-2")
    formats.save(late.tables(), tmp_path / "job/host-7")
    assert cli("export", "job", "both.zip").code == 0
    both = cm.load("both.zip")
    assert (counts(both), len(both.api_calls)) == ({"work": 1}, 2)
    assert cli("diff", "job", "job").code == cli("report", "job").code == 0


def test_an_agent_that_took_over_saves_at_a_signal(run_shell, with_torch, extension):
    with_torch(f"{BESIDE_A_THREAD}; {extension}.work(); launch(); os.kill(os.getpid(), 15)")
    done, traces = run_shell("$PYTHON main.py; echo $?", STANDIN_NO_CONTEXT="1")
    assert [counts(trace) for trace in by_start(traces)] == [{"right": 1}, {"left": 1}]
    assert done.stdout == "143\n"


@pytest.mark.parametrize(
    ("first", "records"),
    [
        ("torch.is_available()", "v2"),
        ("torch.count_devices()", "classic"),
        (f"{BESIDE_A_THREAD}; torch.is_available()", "classic"),
    ],
)
def test_the_library_stands_in_only_where_a_start_could_be_outrun(
    run_shell, with_torch, first, records
):
    with_torch(f"{first}; launch()")
    _, (trace,) = run_shell("$PYTHON main.py", STANDIN_NO_CONTEXT="1")
    assert (counts(trace), trace.info.records) == ({"left": 1}, records)


def test_a_process_whose_only_work_came_before_the_start_says_so(run_shell, with_torch, extension):
    with_torch(f"{BESIDE_A_THREAD}; {extension}.work()")
    done, traces = run_shell("$PYTHON main.py", "--preset=graph", STANDIN_NO_CONTEXT="1")
    assert not traces
    assert EARLY_CONTEXT in done.stderr
