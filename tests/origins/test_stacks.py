"""Python stacks, as the launch callback reads them."""

import ctypes
import os
import re
import threading
import traceback
from importlib.util import find_spec

import pytest

import cuda_monitor as cm
from cuda_monitor._native.origins import stacks, tree
from cuda_monitor.recording.origins import tracking
from tests.origins import stack_programs
from tests.recording.support import in_threads
from tests.standin import V2
from tests.standin.gpu import Gpu, Work, call_number
from tests.standin.isolation import isolated, run_script


def launch_here(gpu, name="tiny"):
    """Returns the stack that the launch should have, down to this function."""
    return gpu.launch(name) or [(f.filename, f.lineno, f.name) for f in traceback.extract_stack()]


def recorded(trace, table="kernels"):
    """Each row's stack without the stand-in's own two frames."""
    return [list(map(tuple, stack[:-2])) for stack in trace.stacks(trace[table])]


@isolated(V2)
def test_stacks_equal_those_of_traceback():
    assert stack_programs.compare(150) > 5000


@pytest.mark.parametrize("kinds", ["default", "lean", "graph", "full", ["kernels", "origins"]])
@isolated()
def test_each_launch_has_its_stack(gpu, kinds):
    with cm.Monitor(kinds) as monitor:
        expected = [launch_here(gpu), (lambda: launch_here(gpu))()]
    assert recorded(monitor.trace) == expected
    assert str(monitor.trace.health) == "nothing lost"


@isolated()
def test_copies_waits_and_allocations_have_lines(gpu):
    with cm.Monitor() as monitor:
        first = traceback.extract_stack()[-1].lineno + 1
        gpu.copy(8)
        gpu.call("cudaStreamSynchronize")
        gpu.call("cudaMalloc")
    assert [stack[-1][1] - first for stack in recorded(monitor.trace, "api_calls")] == [0, 1, 2]


@isolated()
def test_work_that_ends_in_a_later_batch_keeps_its_stack(gpu):
    with cm.Monitor("full") as everything, cm.Monitor() as monitor:
        gpu.hang()
        expected = launch_here(gpu)
        assert not len(monitor.drain().kernels) + len(everything.drain().kernels)
        gpu.release()
    assert expected in recorded(monitor.trace)
    assert expected in recorded(everything.trace)


@isolated()
def test_threads_have_their_own_stacks(gpu):
    def work(depth):
        return work(depth - 1) if depth else [launch_here(gpu, threading.current_thread().name)]

    with cm.Monitor() as monitor:
        rounds = [lambda depth=depth: [work(depth) for _ in range(50)] for depth in range(4)]
        expected = [stack for thread in in_threads(*rounds) for (stack,) in thread]
    assert sorted(recorded(monitor.trace)) == sorted(expected)


@isolated(V2)
def test_a_thread_without_python_has_no_stack(gpu):
    name = gpu.keep("native")
    work = Work(kind=cm.cupti.ActivityKind.CONCURRENT_KERNEL, count=1, duration=100, name=name)
    work.recorded_name, work.driver_name = name, gpu.keep("cuLaunchKernel")
    work.driver = call_number("cuLaunchKernel")
    libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
    with cm.Monitor() as monitor:
        libc.pthread_create(
            ctypes.byref(thread), None, gpu.cupti.standin_submit, ctypes.byref(work)
        )
        libc.pthread_join(thread, None)
    assert monitor.trace.stacks(monitor.trace.kernels) == [()]


@isolated(V2)
def test_greenlets_have_their_own_stacks(gpu):
    greenlet = pytest.importorskip("greenlet")
    expected = []

    def take_turns():
        for _ in range(2):
            expected.append(launch_here(gpu))
            greenlet.getcurrent().parent.switch()

    with cm.Monitor() as monitor:
        other = greenlet.greenlet(take_turns)
        for _ in range(2):
            other.switch()
            expected.append(launch_here(gpu))
    assert recorded(monitor.trace) == expected


def test_a_program_with_green_threads_gets_its_lines_and_is_told_what_is_missing():
    if not (find_spec("gevent") and find_spec("torch")):
        pytest.skip("needs gevent and PyTorch")
    done = run_script("""
        from gevent import monkey

        monkey.patch_all()
        import time, torch
        from tests.origins.cpu_torch import Launching

        gpu, model, x = Gpu(), torch.nn.Linear(4, 4), torch.ones(2, 4)
        with cm.Monitor() as monitor, Launching(gpu):
            time.sleep(0.01)
            model(x)
        print(monitor.trace.summary(by="line").name, monitor.trace.health)
    """)
    assert re.match(r"\['<string>:\d+'\] modules.* gevent", done.stdout), done.stderr


@isolated(V2)
def test_a_forked_child_can_free_code_and_launch(gpu):
    with cm.Monitor() as monitor:
        function = eval("lambda: launch_here(gpu)", {"launch_here": launch_here, "gpu": gpu})
        expected = function()
        if not (child := os.fork()):
            del function
            os._exit(len(stack_programs.both_stacks()[1]) == 0)
        assert os.waitpid(child, 0)[1] == 0
    assert recorded(monitor.trace) == [expected]


def test_threads_may_go_on_launching_while_python_exits():
    done = run_script("""
        import threading
        gpu = Gpu()
        cm.listen()
        monitor = cm.Monitor().start()
        def launch():
            while True:
                gpu.launch(count=1000)
                gpu.capture_node(9, 0)
        for _ in range(3):
            threading.Thread(target=launch, daemon=True).start()
    """)
    assert (done.returncode, done.stderr) == (0, "")


@isolated(V2)
def test_endless_new_code_takes_bounded_memory_and_health_says_so(gpu):
    with cm.Monitor() as monitor:
        expected = launch_here(gpu)
        for number in range(40):
            code = compile("gpu.launch()", f"{number}" + "x" * (1 << 20), "eval")
            eval(code, {"gpu": gpu})
    trace = monitor.trace
    assert len(trace.kernels) == 41
    assert recorded(trace)[0] == expected
    assert 0 < tree.refused()[1] < 20
    assert trace.health.ok
    assert "some stacks are cut short" in str(trace.health)


@isolated(V2)
def test_stacks_are_off_if_the_self_test_fails(gpu):
    stacks.locate = lambda description, index: ("elsewhere.py", 1, "wrong")
    with cm.Monitor() as monitor:
        gpu.launch()
    assert not tracking.can_read_stacks()
    assert monitor.trace.stacks(monitor.trace.kernels) == [()]
    assert "frames could not be read" in str(monitor.trace.health)


@isolated(V2)
def test_a_launch_that_holds_the_gil_has_its_stack():
    gpu = Gpu(holding_gil=True)
    with cm.Monitor() as monitor:
        expected = launch_here(gpu)
    assert recorded(monitor.trace) == [expected]
