"""Busy time is up to date, though CUPTI holds the records of a GPU that never idles."""

import itertools
import time

import pytest

import cuda_monitor as cm
from cuda_monitor.live.stats.busy import BusyTime
from cuda_monitor.tables import Tables
from tests.live.fakes import SECOND, second
from tests.standin.isolation import isolated
from tests.standin.torch_profiler import Profile, import_torch
from tests.synthetic import T0

UNSET = {"start": -T0, "end": -T0}


def held(*finished, unfinished_id=None):
    builder = second()
    for start, end in finished:
        builder.kernel("done", start, end)
    if unfinished_id:
        builder.kernel("running", **UNSET, correlation_id=unfinished_id)
    return builder.tables()


def test_held_work_counts_once():
    busy, work = BusyTime(0, T0), (1, SECOND // 2 + 1)
    assert busy.add(second().tables(), held(work)) == SECOND // 2
    assert busy.add(held(work), Tables()) == 0


def test_running_work_counts_from_its_launch_and_any_excess_is_paid_back():
    busy, first = BusyTime(0, T0), second()
    launch = first.call("cuLaunchKernel", 3 * SECOND // 4, 3 * SECOND // 4 + 5)
    assert busy.add(first.tables(), held(unfinished_id=launch)) == SECOND // 4
    assert busy.add(second(1).tables(), held(unfinished_id=launch)) == SECOND
    # It turns out to have waited for the first second of that time.
    third = second(2)
    third.kernel("running", 7 * SECOND // 4, 3 * SECOND)
    assert busy.add(third.tables(), Tables()) == 0
    fourth = second(3)
    fourth.kernel("next", 3 * SECOND, 4 * SECOND)
    assert busy.add(fourth.tables(), Tables()) == SECOND


def test_work_whose_launch_is_unknown_counts_only_from_when_it_was_first_seen():
    busy = BusyTime(0, T0)
    assert busy.add(second().tables(), held(unfinished_id=7)) == 0
    assert busy.add(second(1).tables(), held(unfinished_id=7)) == SECOND


@isolated()
def test_a_gpu_that_never_idles_reads_as_busy_throughout(gpu):
    with cm.Watch(interval=60) as watch:
        gpu.hang()
        readings = []
        for _ in range(3):
            time.sleep(0.2)
            readings.append(watch.stats("device")[0])
        gpu.release()
    steps = [later.busy_ns - earlier.busy_ns for earlier, later in itertools.pairwise(readings)]
    assert min(steps) >= SECOND // 5
    assert watch.stats("device").busy_ns[0] == pytest.approx(watch.stats().total_ns[0], rel=0.05)


@isolated()
def test_memsets_count_by_default(gpu):
    with cm.Watch() as watch:
        gpu.memset(8, duration=5000)
    assert watch.stats("device").busy_ns.tolist() == [5000]


@isolated()
def test_another_profiler_s_turn_is_not_taken_for_idle_time(gpu, tmp_path):
    import_torch(tmp_path)
    with pytest.warns(cm.MonitorWarning), cm.Watch() as watch:
        gpu.spin(0.3)
        with Profile():
            time.sleep(2)
    assert watch.stats("device").busy_fraction[0] > 0.2
