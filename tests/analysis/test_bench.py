import re
from collections import Counter
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

import cuda_monitor as cm
from cuda_monitor.analysis.iterations import split
from tests.synthetic import Builder

MARKER = 777


def two_calls():
    b = Builder()
    b.kernel("warm-up", 0, 50)
    for start in (100, 200):
        b.memset(start, start + 10, bytes=MARKER)
    b.kernel("a", 120, 130)
    b.kernel("b", 125, 140, stream_id=8)
    b.kernel("a", 220, 250)
    b.memset(280, 282)
    return b.tables()


def test_calls_hold_their_own_work_without_gaps_or_markers():
    times, kernels = split(two_calls(), MARKER, 2)
    assert times.tolist() == [20, 32]
    expected = [("a", 1, 20), ("b", 0.5, 7.5), ("memset", 0.5, 1)]
    assert kernels[["name", "launches_per_call", "per_call_ns"]].tolist() == expected


def test_a_lost_marker_is_an_error():
    with pytest.raises(cm.UnavailableError, match="3 calls but could tell 2"):
        split(two_calls(), MARKER, 3)


def test_no_work_is_an_error():
    b = Builder()
    b.memset(0, 1, bytes=MARKER)
    with pytest.raises(cm.Error, match="no work on a GPU"):
        split(b.tables(), MARKER, 1)


@pytest.mark.parametrize("options", [{"fn": 3}, {"warmup": -1}, {"repeat": 0}, {"repeat": 2.5}])
def test_bench_checks_its_arguments_before_it_needs_a_gpu(options):
    with pytest.raises(ValueError, match=r"takes a function|whole number"):
        cm.bench(**{"fn": print, **options})


class Machine:
    """Stands in for both the driver and the monitor. Each piece of work follows the last."""

    L2_BYTES = 1000

    def __init__(self):
        self.builder, self.now = Builder(), 0
        self.stack, self.calls, self.memsets = [], Counter(), []

    def run(self, add, time, *name, **columns):
        add(*name, self.now, self.now + time, **columns)
        self.now += time + 5

    def kernel(self, time):
        self.run(self.builder.kernel, time, "k")

    def call(self, function, *arguments):
        if function == "cuMemsetD8":
            assert self.stack == [42]
            self.memsets.append(arguments[2])
            self.run(self.builder.memset, 9, bytes=arguments[2])
        elif function == "cuCtxPushCurrent":
            self.stack.append(arguments[0])
        elif function == "cuCtxPopCurrent":
            self.stack.pop()
        self.calls[function] += 1
        answers = {
            "cuDeviceGetCount": 1,
            "cuDevicePrimaryCtxGetState": 1,
            "cuDevicePrimaryCtxRetain": 42,
            "cuDeviceGetAttribute": self.L2_BYTES,
        }
        return 0, answers.get(function, 0)

    def assert_clean(self):
        assert self.stack == []
        assert self.calls["cuMemAlloc"] == self.calls["cuMemFree"] > 0
        assert self.calls["cuDevicePrimaryCtxRetain"] == self.calls["cuDevicePrimaryCtxRelease"]


@pytest.fixture
def machine(monkeypatch):
    from cuda.bindings import driver

    machine = Machine()

    @contextmanager
    def monitor(kinds):
        result = SimpleNamespace()
        yield result
        result.trace = machine.builder.trace()

    monkeypatch.setattr("cuda_monitor.recording.bench.Monitor", monitor)
    for function in filter(re.compile("cu(Init|Ctx|Device|Mem)").match, dir(driver)):
        monkeypatch.setattr(driver, function, partial(machine.call, function))
    return machine


def test_warm_up_is_left_out(machine):
    times = iter([900, 900, 10, 20, 30, 40, 50])
    timing = cm.bench(lambda: machine.kernel(next(times)), warmup=2, repeat=5)
    assert (timing.min_ns, timing.median_ns, timing.max_ns, timing.iqr_ns) == (10, 30, 50, 20)
    assert "median 30 ns" in repr(timing)
    assert "median 30 ns" in timing._repr_html_()
    machine.assert_clean()


def test_a_cold_l2_is_overwritten_twice_over(machine):
    cm.bench(lambda: machine.kernel(1), repeat=1)
    cm.bench(lambda: machine.kernel(1), repeat=1, cold_l2=True)
    assert machine.memsets[1] - machine.memsets[0] == 2 * Machine.L2_BYTES


def test_lazy_results_are_waited_for(machine):
    class Lazy:
        def block_until_ready(self):
            machine.kernel(7)

    timing = cm.bench(lambda: {"out": (Lazy(), None)})
    assert 5 <= len(timing.times_ns) <= 1000
    assert timing.median_ns == 7


def test_an_exception_passes_through_and_leaks_nothing(machine):
    with pytest.raises(ZeroDivisionError):
        cm.bench(lambda: 1 / 0, warmup=0)
    machine.assert_clean()
