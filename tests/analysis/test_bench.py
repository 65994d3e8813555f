import itertools
import re
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pynvml
import pytest

import cuda_monitor as cm
from cuda_monitor.analysis.columns import rows_of, texts
from cuda_monitor.analysis.iterations import NO_FUNCTION, split
from cuda_monitor.recording import profiling
from cuda_monitor.recording.bench import hot_lines
from cuda_monitor.tables.info import Reservation
from tests.analysis.test_occupancy import H100, launch
from tests.synthetic import T0, Builder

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
    (calls,) = split(two_calls(), MARKER, [0, 0])
    assert calls.times_ns.tolist() == [20, 32]
    expected = [("a", 1, 20), ("b", 0.5, 7.5), ("memset", 0.5, 1)]
    assert calls.work[["name", "launches_per_call", "per_call_ns"]].tolist() == expected


def test_the_empty_kernels_tell_a_small_frame_from_the_drivers_part_and_are_not_timed():
    b = Builder(devices=(replace(H100, reservations=(Reservation(928, T0 + 30, T0 + 30),)),))
    launch(b, "warm-up", 1, 10, 20, local=-352)
    launch(b, "empty", 2, 30, 40)
    for start, name, local in ((100, "framed", 32), (200, "empty", 0)):
        b.memset(start, start + 10, bytes=MARKER)
        launch(b, name, start // 10, start + 20, start + 50, local=local)
    (calls,) = split(b.tables(), MARKER, [0, NO_FUNCTION])
    assert calls.times_ns.tolist() == [30]
    assert calls.launch_sizes[["name", "local_bytes"]].tolist() == [("framed", 32)]


def test_a_lost_marker_is_an_error():
    with pytest.raises(cm.UnavailableError, match="3 calls but could tell 2"):
        split(two_calls(), MARKER, [0, 0, 0])


def test_no_work_is_an_error():
    b = Builder()
    b.memset(0, 1, bytes=MARKER)
    with pytest.raises(cm.Error, match="no work on a GPU"):
        split(b.tables(), MARKER, [0])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"fn": fn}, "or a dict of functions") for fn in (3, {}, {"a": 3}, [print])),
        ({"warmup": -1}, "whole number"),
        *(({"repeat": count}, "whole number") for count in (0, 2.5)),
        ({"flops": "1e9"}, "flops must be a number"),
        ({"bytes": -1}, "bytes must be a number"),
        ({"precision": "bfloat"}, "Did you mean 'bfloat16'"),
        ({"metrics": "dram__bytes.sum"}, "or a list"),
        ({"quantiles": [50]}, "from 0 to 1"),
        ({"quantiles": [0.5], "metrics": True}, "only the times"),
    ],
)
def test_bench_checks_its_arguments_before_it_needs_a_gpu(options, words):
    with pytest.raises(cm.UsageError, match=words):
        cm.bench(**{"fn": print, **options})


class Machine:
    """Stands in for the driver, NVML and the monitor. Each piece of work follows the last."""

    L2_BYTES = 1000

    def __init__(self):
        self.builder, self.now = Builder(devices=(H100,)), 0
        self.clocks, self.throttles = itertools.repeat(1980), 0
        self.stack, self.calls, self.memsets = [], Counter(), []

    def __enter__(self):
        pass

    def __exit__(self, *_):
        self.trace = self.builder.trace()

    def run(self, add, time, *name, **columns):
        add(*name, self.now, self.now + time, **columns)
        self.now += time + 5

    def kernel(self, time, name="k", **resources):
        launch(self.builder, name, self.now, self.now, self.now + time, **resources)
        self.now += time + 5

    def call(self, function, *arguments):
        if function == "cuMemsetD8":
            assert self.stack == [42]
            self.memsets.append(arguments[2])
            self.run(self.builder.memset, 9, bytes=arguments[2])
        elif function == "cuLaunchKernel":
            self.kernel(1, "empty")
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
            "cuDeviceGetPCIBusId": b"0000:01:00.0\0\0",
        }
        return 0, answers.get(function, 0)

    def assert_clean(self):
        assert self.stack == []
        assert self.calls["nvmlInit"] == self.calls["nvmlShutdown"] > 0
        assert self.calls["cuMemAlloc"] == self.calls["cuMemFree"] > 0
        assert self.calls["cuDevicePrimaryCtxRetain"] == self.calls["cuDevicePrimaryCtxRelease"]


@pytest.fixture
def machine(monkeypatch):
    from cuda.bindings import driver

    machine = Machine()

    monkeypatch.setattr("cuda_monitor.recording.bench.Monitor", lambda kinds: machine)
    monkeypatch.setattr("cuda_monitor.recording.bench.sm_clock._PERIOD_S", 0)
    for name, function in {
        "Init": partial(machine.call, "nvmlInit"),
        "Shutdown": partial(machine.call, "nvmlShutdown"),
        "DeviceGetHandleByPciBusId": {"0000:01:00.0": "handle"}.__getitem__,
        "DeviceGetClockInfo": lambda handle, kind: next(machine.clocks),
        "DeviceGetCurrentClocksThrottleReasons": lambda handle: machine.throttles,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    for function in filter(re.compile("cu(Init|Ctx|Device|Mem|Library|Launch)").match, dir(driver)):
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
    assert machine.memsets[-1] - machine.memsets[0] == pytest.approx(2 * Machine.L2_BYTES, rel=0.05)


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


def test_resources_are_those_of_the_costliest_size_with_a_verdict_in_words(machine):
    def call():
        machine.kernel(900_000, "<mine>", registers=255, local=2640)
        machine.kernel(1_000, "<mine>", registers=40)
        machine.kernel(50_000, "tail", blocks=132 * 8 + 132)
        machine.kernel(5_000, "short", registers=255, local=2640)
        machine.run(machine.builder.memset, 10, bytes=4)

    timing = cm.bench(call, repeat=2)
    mine, tail, short, memset = timing.kernels
    assert (mine.registers, mine.local_bytes, mine.limiter) == (255, 2640, "registers")
    assert "spills registers to local memory, with 255 registers and 2.64 kB" in mine.verdict
    assert "The last of its 2 waves is 12% full. A multiple of 1,056 blocks" in tail.verdict
    assert (short.verdict, memset.verdict, memset.registers) == ("", "", 0)
    assert "<mine>: It spills" in repr(timing)
    assert "<mine>" not in timing._repr_html_()


def test_the_local_memory_of_a_lone_kernel_is_exact(machine):
    timing = cm.bench(lambda: machine.kernel(9, local=400), repeat=1)
    assert timing.kernels[["name", "local_bytes"]].tolist() == [("k", 400)]


def test_another_monitor_sees_no_kernel_of_ours(machine, monkeypatch):
    monkeypatch.setattr("cuda_monitor.recording.session.session.Session.is_recording", True)
    cm.bench(lambda: machine.kernel(9), warmup=0, repeat=1)
    assert machine.trace.names(machine.trace.kernels).tolist() == ["k"]


def test_rates_and_their_shares_of_the_peaks(machine):
    options = {"flops": 989e6 / 2, "bytes": 4e6, "precision": "bfloat16", "repeat": 1}
    timing = cm.bench(lambda: machine.kernel(1_000), **options)
    assert (timing.flops_per_s, timing.bytes_per_s) == (989e12 / 2, 4e12)
    assert "TFLOP/s: 50.0% of the peak\n4.00 TB/s: above the peak" in repr(timing)


def test_variants_take_turns_so_that_a_drift_cancels_out(machine):
    order = []

    def variant(name, factor):
        machine.kernel(factor * (1_000 + 100 * (len(order) // 2)), name)
        order.append(name)

    variants = {"slow": partial(variant, "slow", 3), "fast": partial(variant, "fast", 1)}
    found = cm.bench(variants, repeat=20)
    assert set(zip(order[::2], order[1::2], strict=True)) == {("slow", "fast"), ("fast", "slow")}
    assert found.table[["name", "ratio", "ratio_iqr"]].tolist() == [("fast", 1, 0), ("slow", 3, 0)]
    assert (found.fastest, found["slow"].kernels.name.tolist()) == ("fast", ["slow"])
    assert "20 rounds, at an SM clock of 1,980 MHz" in repr(found)


def test_quantiles_are_milliseconds_even_inside_another_measurement(machine):
    found = []

    def tune_once():
        if not found:
            times = iter([2e6, 1e6, 3e6])
            timer = partial(cm.bench, warmup=0, repeat=3)
            found.extend(timer(lambda: machine.kernel(int(next(times))), quantiles=(0.5, 0, 1)))
        machine.kernel(7)

    assert cm.bench(tune_once, repeat=2).times_ns.tolist() == [7, 7]
    assert found == [2, 1, 3]


@pytest.mark.parametrize(
    ("clocks", "throttles", "words"),
    [
        ([1980, 1400], 0, "moved between 1,400 and 1,980 MHz"),
        ([1400, 1400], pynvml.nvmlClocksThrottleReasonSwPowerCap, "throttled by its power limit"),
    ],
)
def test_an_unsteady_clock_gives_a_warning(machine, clocks, throttles, words):
    machine.clocks, machine.throttles = iter(clocks), throttles
    with pytest.warns(cm.MonitorWarning, match=words):
        assert words in repr(cm.bench(lambda: machine.kernel(1), repeat=2))


def test_a_steady_or_unknown_clock_gives_none(machine, monkeypatch, recwarn):
    machine.clocks, machine.throttles = iter([1980, 1965]), pynvml.nvmlClocksThrottleReasonGpuIdle
    assert cm.bench(lambda: machine.kernel(1), repeat=2).clock == (1965, 1965, 1980, ())

    def refuse():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
    assert "clock" not in repr(cm.bench(lambda: machine.kernel(1), repeat=2))
    assert not recwarn


def test_metrics_join_their_kernels_and_leave_the_times_alone(machine, monkeypatch):
    def replay(call, context, metrics, seen, ignored):
        assert (context, machine.stack, seen["name"].tolist()) == (42, [42], ["a", "b"] * 2)
        call()
        values = {"duration_ns": 1, "compute_fraction": 0.9, "memory_fraction": 0.2}
        columns = {name: np.array([value]) for name, value in values.items()}
        return profiling.ReplayedKernels(rows_of(name=texts("b"), **columns), ("Only b.",))

    monkeypatch.setattr(profiling, "replay", replay)
    monkeypatch.setattr(hot_lines, "sample", lambda *_: hot_lines.NO_LINES)
    timing = cm.bench(
        lambda: [machine.kernel(9, "a"), machine.kernel(5, "b")], repeat=2, metrics=True
    )
    assert (timing.times_ns.tolist(), timing.notes) == ([14, 14], ("Only b.",))
    assert timing.kernels.bound.tolist() == ["", "compute"]
    assert timing.kernels.compute_fraction == pytest.approx([np.nan, 0.9], nan_ok=True)
    machine.assert_clean()


@pytest.mark.parametrize(("metrics", "column"), [(True, "bound"), (["a.sum"], "a.sum")])
def test_without_permission_the_rest_comes_with_one_line(machine, monkeypatch, metrics, column):
    def replay(*_):
        raise cm.UnavailableError("Ask for permission.")

    monkeypatch.setattr(profiling, "replay", replay)
    timing = cm.bench(lambda: machine.kernel(9), repeat=2, metrics=metrics)
    assert (timing.median_ns, timing.kernels.registers[0], len(timing.lines)) == (9, 32, 0)
    assert column in timing.kernels.dtype.names
    assert repr(timing).endswith("\nAsk for permission.")
