"""The driver is asked how much local memory a launched function has."""

import ctypes
import time

import pytest

import cuda_monitor as cm
from tests.standin import CLASSIC, V2
from tests.standin.isolation import isolated

THREADS = 132 * 2048


def launch(gpu, name, frame, count=1, *, reserved=640, of_library=False):
    """The stand-in's handle of a function holds its local size."""
    handle = 1 << 20 | frame << 1 | of_library
    gpu.launch(name, count, graph=handle, local_total=(reserved + frame + -frame % 16) * THREADS)


def local_of(trace):
    return dict(trace.occupancy()[["name", "local_bytes"]].tolist())


def questions(gpu):
    return ctypes.c_uint64.in_dll(gpu.driver, "standin_function_questions").value


@pytest.mark.parametrize("of_library", [False, True])
@isolated(CLASSIC, V2)
def test_every_kernel_may_have_a_frame(gpu, of_library, tmp_path):
    for _ in range(2):
        with cm.Monitor() as monitor:
            launch(gpu, "spilling", 2640, 3, of_library=of_library)
            launch(gpu, "small", 24, 3, of_library=of_library)
        assert local_of(monitor.trace) == {"spilling": 2640, "small": 32}
    monitor.trace.save(tmp_path / "saved")
    assert local_of(cm.load(tmp_path / "saved").select(name="small")) == {"small": 32}


@isolated()
def test_a_later_batch_knows_a_frame_from_the_drivers_growth(gpu):
    with cm.Monitor() as monitor:
        launch(gpu, "small", 32)
        monitor.drain()
        time.sleep(0.002)
        launch(gpu, "small", 32, reserved=800)
        assert local_of(monitor.drain()) == {"small": 32}


@isolated()
def test_an_answer_waits_for_its_kernel(gpu):
    with cm.Monitor() as monitor:
        gpu.hang()
        launch(gpu, "small", 32)
        assert not len(monitor.drain().kernels)
        gpu.release()
    assert local_of(monitor.trace)["small"] == 32


@isolated()
def test_a_function_without_a_frame_is_asked_about_once_and_only_if_that_is_of_use(gpu):
    with cm.Monitor("lean"):
        launch(gpu, "plain", 0)
    assert questions(gpu) == 0
    with cm.Monitor() as monitor:
        launch(gpu, "plain", 0, 50)
        time.sleep(0.002)
        launch(gpu, "plain", 0, 50)
    assert (questions(gpu), local_of(monitor.trace)) == (1, {"plain": 0})


@isolated()
def test_traces_that_are_joined_keep_their_answers(gpu):
    traces = []
    for name, reserved in (("early", 576), ("late", 928)):
        with cm.Monitor() as monitor:
            launch(gpu, name, 352, reserved=reserved)
        traces.append(monitor.trace)
    assert local_of(cm.concat(traces)) == {"early": 352, "late": 352}
