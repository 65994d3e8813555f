"""`cuda-monitor run` on programs that it reaches through the driver."""

import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import cuda_monitor as cm
from cuda_monitor.formats import find_traces
from tests.gpu import ptx
from tests.gpu.checks import by_scope, check_all, copies, counts, named, run_python, untimely_work

SOURCE = Path(__file__).with_name("native_program.cu")
SAXPY, SPIN = "void saxpy<float>(float, float*)", "spin(long long)"
MODULES = {name: ptx.module({name: ptx.SPIN}) for name in ("first", "other")}
DRIVER_PROGRAM = f"""
import ctypes, sys, threading
from ctypes import byref, c_uint64, c_void_p

if "threaded" in sys.argv:
    threading.Thread(target=threading.Event().wait, daemon=True).start()
cuda = (ctypes.PyDLL if "gil" in sys.argv else ctypes.CDLL)("libcuda.so.1")
context, module, function = c_void_p(), c_void_p(), c_void_p()
assert not cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
cuda.cuCtxSetCurrent(context)
values = c_uint64(0), c_uint64(1_000_000)
arguments = (c_void_p * 2)(*map(ctypes.addressof, values))
for name, text in {MODULES!r}.items():
    assert not cuda.cuModuleLoadData(byref(module), text)
    cuda.cuModuleGetFunction(byref(function), module, name.encode())
    for _ in range(7):
        cuda.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)
    cuda.cuCtxSynchronize()
    cuda.cuModuleUnload(module)
sys.exit(3)
"""


@pytest.fixture
def run(tmp_path):
    """Runs a command. Gives the finished process and its traces, which may be `joined`."""

    def run(*command, status=3, joined=False):
        job, began = tmp_path / f"job{time.time_ns()}", time.time_ns()
        done = run_python("-m", "cuda_monitor", "run", "-q", "-o", job, *command, status=status)
        assert job.exists(), done.stderr
        traces = [cm.load(path) for path in ([job] if joined else find_traces(job))]
        for trace in traces:
            assert not list(untimely_work(trace._tables, began, time.time_ns()))
        return done, traces

    return run


def compiled(path, *options):
    """nvcc links the runtime statically."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    subprocess.run(["nvcc", "-arch=native", "-g", *options, SOURCE, "-o", path], check=True)
    return path


@pytest.fixture
def program(tmp_path):
    return compiled(tmp_path / "program")


@pytest.fixture
def lone_extension(tmp_path):
    """Python that defines `call`, which takes the program's steps without giving up the GIL."""
    path = compiled(tmp_path / "extension.so", "-shared", "-Xcompiler=-fPIC")
    return f"""
import ctypes, threading
def call(*steps):
    words = (ctypes.c_char_p * (len(steps) + 1))(b"", *map(str.encode, steps))
    ctypes.PyDLL("{path}").main(len(words), words)
"""


@pytest.fixture
def extension(lone_extension):
    """The same beside another thread, so that no agent can start within its `cuInit`."""
    return f"{lone_extension}threading.Thread(target=threading.Event().wait, daemon=True).start()\n"


def assert_work(trace, times=1, *, is_finished=True):
    assert (trace.health.ok, trace.info.finished) == (True, is_finished), trace.health
    assert counts(trace) == {SAXPY: 100 * times, SPIN: times}
    assert copies(trace) == [("htod", 1024), ("dtoh", 512)] * times
    assert by_scope(trace.select(scope="work"))["inner"] == 100 * times
    spins = named(trace, SPIN)
    assert (spins["end"] - spins["start"]).min() > 4.9e6


@pytest.mark.gpu(cupti12=True)
def test_a_compiled_program_is_exact_however_it_ends(run, program, tmp_path):
    def with_lines():
        done, (trace,) = run("--native-stacks", program, "push", "work", "pop")
        assert_work(trace)
        assert done.stdout == ""
        assert len(trace.select(scope="main").kernels) == 101
        assert trace.info.devices[0].multiprocessors
        lines = dict(enumerate(SOURCE.read_text().splitlines(), 1))
        found = trace.summary(by="line")[["name", "count"]].tolist()
        named_lines = {lines[int(name.split(":")[-1])].split()[-1]: count for name, count in found}
        assert named_lines == {"saxpy.": 100, "spin.": 1}, found

    def in_a_script():
        script = tmp_path / "both.sh"
        script.write_text(f"#!/bin/sh\n{program} work fork reset & {program} work exec; wait\n")
        script.chmod(0o755)
        _, traces = run(script, status=0)
        assert len(traces) == 3
        for trace in traces:
            assert_work(trace)

    check_all(
        with_lines,
        in_a_script,
        lambda: assert_work(*run(program, "work", "_exit")[1]),
        lambda: assert_work(*run(program, "work", "term", status=-signal.SIGTERM)[1]),
        lambda: assert_work(
            *run("--profiler-range", program, *["work", "start", "work", "stop"] * 2, "work")[1], 2
        ),
    )


@pytest.mark.gpu(cupti12=True)
def test_threads_graphs_and_unawaited_work_lose_nothing(run, program):
    _, (trace,) = run(program, "work", "threads", "graph", "sync", "unawaited")
    assert trace.health.ok, trace.health
    assert counts(trace) == {SAXPY: 100 + 4 * 50_000 + 500 * 800, SPIN: 2}


@pytest.mark.gpu(cupti12=True, exclusive=True)
def test_a_killed_program_keeps_all_but_its_last_second(run, program):
    done, (trace,) = run(program, "never_idle", status=-signal.SIGKILL)
    print(f"kept {len(trace.kernels)} of {int(done.stdout)} finished kernels of 0.1 s")
    assert int(done.stdout) - 10 < len(trace.kernels) <= int(done.stdout)
    assert not trace.info.finished


@pytest.mark.gpu(cupti12=True)
@pytest.mark.parametrize(
    ("flags", "modes", "has_agent"),
    [("-IS", "", False), ("-s", "", True), ("-s", "threaded", True), ("-s", "threaded gil", True)],
)
def test_a_ctypes_program_is_recorded_once(run, flags, modes, has_agent):
    _, (trace,) = run("--", sys.executable, flags, "-c", DRIVER_PROGRAM, *modes.split())
    assert trace.health.ok, trace.health
    assert counts(trace) == {"first": 7, "other": 7}
    assert (trace.kernels.end - trace.kernels.start).min() > 0.9e6
    assert trace.api_calls.origin_id.any() == has_agent


@pytest.mark.gpu(cupti12=True)
def test_an_extension_that_keeps_the_gil_loses_nothing(run, extension):
    def handed_over(*steps):
        source = f"{extension}call(*{steps}); call('work', 'work'); exit(3)"
        _, traces = run("--", sys.executable, "-c", source)
        early, late = sorted(traces, key=lambda trace: trace.kernels.start.min())
        assert_work(early)
        assert_work(late, 2)
        assert early.info.start < late.info.start
        assert (early.api_calls.origin_id.any(), late.api_calls.origin_id.all()) == (False, True)

    def handed_over_meanwhile():
        source = f"{extension}call('sync', 'push', 'work', 'linger'); call('await', 'work', 'pop')"
        _, (trace,) = run("--", sys.executable, "-c", source, status=0, joined=True)
        assert len(trace.select(scope="main").kernels) == 2 * 101
        assert Counter(trace.names(trace.ranges)) == {"main": 1, "work": 32, "inner": 32}
        assert (trace.health.ok, counts(trace)) == (True, {SAXPY: 3200, SPIN: 32}), trace.health

    def handed_over_in_a_crowd():
        source = f"{extension}call('sync', 'work', 'crowd'); call('await'); exit(3)"
        _, (trace,) = run("--", sys.executable, "-c", source, joined=True)
        assert (trace.health.ok, counts(trace)) == (True, {SAXPY: 800_100, SPIN: 1}), trace.health
        assert np.isin(trace.kernels.correlation_id, trace.api_calls.correlation_id).all()

    check_all(
        lambda: handed_over("sync", "work"),
        # A clock that is set again after some seconds loses records: see `CLOCK_SET_AGAIN`.
        lambda: handed_over("sync", "work", *["sleep"] * 6),
        handed_over_meanwhile,
        handed_over_in_a_crowd,
    )


@pytest.mark.gpu(cupti12=True)
def test_an_extension_that_keeps_the_gil_loses_nothing_at_its_end(run, extension):
    def ended_by(ending, status=3):
        start = "ctypes.CDLL('libcuda.so.1').cuInit(0); call('work'); threading.Event().wait(2)"
        source = f"{extension}{start}; {ending}"
        _, (trace,) = run("--", sys.executable, "-c", source, status=status)
        assert_work(trace, 2)
        assert trace.api_calls.origin_id.all()

    check_all(
        lambda: ended_by("call('work', 'exit_aside')"),
        lambda: ended_by("call('work', '_exit')"),
        lambda: ended_by("call('miss', 'work'); ctypes.CDLL(None)._exit(3)"),
        lambda: ended_by("call('work', 'term', 'wait_for_gpu')", -signal.SIGTERM),
        lambda: ended_by("import os; call('work'); os.execlp('sh', 'sh', '-c', 'exit 3')"),
    )


@pytest.mark.gpu(cupti12=True)
def test_an_agent_keeps_its_records_though_python_never_runs_again(run, lone_extension):
    def ended_by(steps, status, first="call('work'); threading.Event().wait(2)", times=2):
        source = f"{lone_extension}{first}\ncall(*{steps.split()})"
        _, (trace,) = run("--", sys.executable, "-c", source, status=status, joined=True)
        assert_work(trace, times, is_finished=False)
        line = lone_extension.count("\n")
        assert trace.summary(by="line")[["name", "count"]].tolist() == [
            (f"<string>:{line}", 101 * times)
        ]

    def without_calls():
        source = f"{lone_extension}call('sync', 'work', 'sleep', 'sleep', 'kill')"
        command = "--preset=gpu", "--", sys.executable, "-c", source
        _, (trace,) = run(*command, status=-signal.SIGKILL, joined=True)
        assert (trace.health.ok, counts(trace)) == (True, {SAXPY: 100, SPIN: 1}), trace.health

    check_all(
        without_calls,
        lambda: ended_by("work _exit_in_handler", 3),
        lambda: ended_by("work sleep sleep kill", -signal.SIGKILL),
        lambda: ended_by("sync work sleep sleep kill", -signal.SIGKILL, "", 1),
    )


@pytest.mark.gpu(cupti12=True, exclusive=True)
@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
def test_a_killed_python_keeps_all_but_its_last_second(run, lone_extension, library):
    source = f"{lone_extension.replace('PyDLL', library)}call('never_idle')"
    done, (trace,) = run("--", sys.executable, "-c", source, status=-signal.SIGKILL, joined=True)
    print(f"kept {len(trace.kernels)} of {int(done.stdout)} finished kernels of 0.1 s")
    assert int(done.stdout) - 10 <= len(trace.kernels) <= int(done.stdout)


@pytest.mark.gpu(cupti12=True)
@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
def test_work_that_is_taken_from_held_buffers_is_exact(run, lone_extension, library):
    source = f"{lone_extension.replace('PyDLL', library)}call('sync', 'work', 'queue_up'); exit(3)"
    _, (trace,) = run("--", sys.executable, "-c", source)
    assert (trace.health.ok, counts(trace)) == (True, {SAXPY: 400, SPIN: 301}), trace.health
    assert len(set(trace.kernels.correlation_id)) == 701
    spins = named(trace, SPIN)[1:]
    assert (spins["end"] - spins["start"]).min() > 19.9e6
    for stream in set(spins["stream_id"]):
        own = trace.kernels[trace.kernels.stream_id == stream]
        assert (np.diff(own.correlation_id.astype(np.int64)) > 0).all()


@pytest.mark.gpu(once=True)
def test_torch_keeps_its_modules_and_operators_when_it_is_killed_with_the_gil_held(run):
    source = """
import ctypes, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).cuda()
x = torch.ones(4, 8, device="cuda")
model(x).sum().backward()
torch.cuda.synchronize()
x.erf()
ctypes.PyDLL(None).system(b"sleep 3; kill -9 $PPID")
"""
    _, (trace,) = run("--", sys.executable, "-c", source, status=-signal.SIGKILL, joined=True)
    assert trace.health.ok, trace.health
    assert {"aten::erf", "aten::tanh_backward"} <= set(trace.summary(by="operator")["name"])
    assert {"0", "1"} <= {name.split(".")[-1] for name in trace.summary(by="module")["name"]}


@pytest.mark.gpu(once=True, timeout=180)
def test_a_journal_tells_of_compiled_code_and_tensors_as_the_agent_does(run):
    source = """
import os, time, torch
from cuda_monitor.cli.agent.saver import BatchSaver
torch.manual_seed(0)
layers = torch.nn.Linear(64, 32), torch.nn.GELU(), torch.nn.Linear(32, 8), torch.nn.Tanh()
model = torch.compile(torch.nn.Sequential(*layers).cuda())
x = torch.ones(16, 64, device="cuda")
model(x).sum().backward()
time.sleep(2)
{}
with torch.cuda.nvtx.range("last"):
    large = torch.empty(1 << 30, device="cuda")
    model(x).sum().backward()
time.sleep(3)
os.kill(os.getpid(), 9)
"""

    def told(line):
        command = "--tensors", "--", sys.executable, "-c", source.format(line)
        _, (trace,) = run(*command, status=-signal.SIGKILL, joined=True)
        assert trace.health.ok, trace.health
        modules = trace.select(scope="last").summary(by="module")[["name", "count"]].tolist()
        return sorted(modules), trace.memory_peak()[["line", "module", "bytes"]].tolist()

    modules, peak = told("BatchSaver._write = lambda *_: time.sleep(60); time.sleep(1)")
    assert (modules, peak) == told("pass")
    assert {"0", "2"} <= {name.split(".")[-1] for name, _ in modules}
    assert (peak[0][2], len(peak) > 2) == (4 << 30, True)


@pytest.mark.gpu(cupti12=True)
def test_launches_past_the_memory_bound_are_kept_while_the_gil_is(run, lone_extension):
    def ended_by(ending, status):
        source = f"""{lone_extension}
import cuda_monitor as cm
cm.Monitor.__init__.__kwdefaults__["max_memory"] = 96 << 20
call("sync", "work", *["threads", "sync"] * 4, "sleep", "sleep", *{ending})"""
        _, (trace,) = run("--", sys.executable, "-c", source, status=status, joined=True)
        assert (trace.health.ok, counts(trace)) == (True, {SAXPY: 800_100, SPIN: 1}), trace.health
        assert trace.kernels.nbytes + trace.api_calls.nbytes > 96 << 20

    check_all(lambda: ended_by([], 0), lambda: ended_by(["kill"], -signal.SIGKILL))


@pytest.mark.gpu(once=True)
def test_torch_gets_its_lines_after_an_extension_came_first(run, extension):
    source = f"""import torch{extension}
call("sync", "work")
with torch.cuda.nvtx.range("step"):
    total = torch.ones(3, device="cuda").sum()
exit(int(total))
"""
    _, traces = run("--", sys.executable, "-c", source)
    early, late = sorted(traces, key=lambda trace: trace.kernels.start.min())
    assert_work(early)
    assert (late.health.ok, by_scope(late)) == (True, {"step": 2}), late.health
    assert late.api_calls.origin_id.all()


@pytest.mark.gpu(timeout=180)
def test_an_armed_program_is_captured_again_and_again(tmp_path, program):
    done = tmp_path / "done"
    command = [sys.executable, "-m", "cuda_monitor", "run", "--armed", program, f"until={done}"]
    with subprocess.Popen([*command, "sync"], stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline() == b"up\n"
            for number in range(3):
                folder, began = tmp_path / str(number), time.time_ns()
                run_python("-m", "cuda_monitor", "capture", job.pid, "--steps=10", "-o", folder)
                trace = cm.load(folder)
                assert trace.health.ok, trace.health
                assert not list(untimely_work(trace._tables, began, time.time_ns()))
                # On a busy GPU, steps vary so much that a few more have to be kept.
                steps = trace.steps()["steady"].sum()
                assert 10 <= steps <= 22
                assert counts(trace.steady()) == {SAXPY: 100 * steps, SPIN: steps}
                assert by_scope(trace.steady())["inner"] == 100 * steps
        finally:
            done.touch()
        assert (job.stdout.read(), job.wait()) == (b"", 3)


ON_A_THREAD = "import concurrent.futures as futures; futures.ThreadPoolExecutor().submit"


@pytest.mark.gpu(once=True)
@pytest.mark.parametrize(
    "first",
    [
        "",
        "torch.cuda.is_available()",
        "import threading; threading.Timer(3, int).start(); torch.nn.PReLU().weight.backward()",
        "import torch._inductor.compile_fx; torch.cuda.is_available()",
        f"{ON_A_THREAD}(torch.cuda.is_available).result()",
        f"{ON_A_THREAD}(torch.nn.PReLU().weight.backward).result()",
    ],
    ids=["nothing", "asking", "backward", "compiler", "asking aside", "backward aside"],
)
def test_ctypes_is_recorded_before_an_imported_torch_uses_cuda(run, first):
    source = DRIVER_PROGRAM.replace("sys.exit(3)", "sys.exit(int(torch.ones(3).cuda().sum()))")
    done, (trace,) = run("--", sys.executable, "-c", f"import torch\n{first}\n{source}")
    assert trace.health.ok, trace.health
    assert (counts(trace)["first"], len(trace.kernels)) == (7, 15)
    assert "before recording has begun" not in done.stderr


@pytest.mark.gpu(cupti12=True)
@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
def test_a_python_that_exits_from_c_keeps_its_last_work(run, library):
    source = DRIVER_PROGRAM.replace("sys.exit(3)", f"ctypes.{library}(None).exit(3)")
    _, (trace,) = run("--", sys.executable, "-c", source)
    assert (trace.info.finished, trace.health.ok, counts(trace)["first"]) == (True, True, 7)
    assert trace.api_calls.origin_id.any()
    assert (trace.kernels.end > trace.kernels.start).all()


@pytest.mark.gpu(once=True)
@pytest.mark.parametrize(
    "first",
    [
        "torch.cuda.init()",
        "torch.ones(1).pin_memory()",
        "torch.cuda.mem_get_info()",
        "list(ThreadPoolExecutor(4).map(lambda _: torch.cuda.is_available(), range(4)))",
    ],
    ids=["init", "pinning", "memory", "asking at once"],
)
def test_a_context_that_torch_makes_is_not_taken_for_lost_work(run, first):
    source = f"""
import sys, threading, torch
from concurrent.futures import ThreadPoolExecutor
threading.Timer(3, int).start()
{first}
sys.exit(int(torch.ones(3, device="cuda").sum()))
"""
    _, (trace,) = run("--", sys.executable, "-c", source)
    assert (trace.health.ok, len(trace.kernels)) == (True, 2), trace.health


TORCH_PROGRAM = """
import sys, torch

x = torch.ones(8, device="cuda")
torch.cuda.profiler.start()
with torch.cuda.nvtx.range("step"):
    for _ in range(7):
        x.erf()
torch.cuda.profiler.stop()
torch.cuda.synchronize()
if "profile" in sys.argv:
    with torch.profiler.profile():
        x.sin().cpu()
sys.exit(int(x[:3].cos().ceil().sum()))
"""


@pytest.mark.gpu(once=True)
@pytest.mark.parametrize("flags", ["-I", "-s"])
def test_torch_is_bounded_by_its_profiler_calls(run, flags):
    _, (trace,) = run("--profiler-range", "--", sys.executable, flags, "-c", TORCH_PROGRAM)
    assert (trace.health.ok, len(trace.kernels), by_scope(trace)) == (True, 7, {"step": 7})


@pytest.mark.gpu(once=True)
def test_torch_profiler_in_an_isolated_python_does_no_unreported_harm(run):
    _, (trace,) = run("--", sys.executable, "-I", "-c", TORCH_PROGRAM, "profile")
    print(trace.health, counts(trace))
    assert any("cos" in name for name in counts(trace)) or not trace.health.ok
