"""A step of the wall clock moves neither kernels nor their scopes."""

import pytest

from tests.gpu.checks import run_program
from tests.wall_clock import steppable_wall_clock

pytestmark = pytest.mark.gpu(cupti12=True)


def record_across_steps():
    import time

    import cuda_monitor as cm
    from tests.gpu.checks import untimely_work
    from tests.gpu.workloads import Gpu
    from tests.wall_clock import step_wall_clock

    gpu = Gpu()
    for step in (3600, -7200, 0):
        began, steady = time.time_ns(), time.monotonic_ns()
        with cm.Monitor() as monitor, cm.scope("work"):
            gpu.spin(0.05)
            step_wall_clock(step)
            gpu.spin(0.05)
        trace, elapsed = monitor.trace, time.monotonic_ns() - steady
        assert not list(untimely_work(trace._tables, began, began + elapsed)), step
        assert trace.scopes(trace.kernels).tolist() == ["work", "work"]
        assert (trace.kernels.end - trace.kernels.start > 49_900_000).all()
        assert trace.health.ok, trace.health


def test_steps_of_the_wall_clock(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", steppable_wall_clock(tmp_path))
    run_program(record_across_steps)
