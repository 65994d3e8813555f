"""`bench`: the GPU time of a function, free of launch overhead, and why it is not less."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict, TypeVar, Unpack, overload

import numpy as np

from cuda_monitor import _checks
from cuda_monitor._errors import UsageError
from cuda_monitor._support import unknown_name, warn
from cuda_monitor.analysis.iterations import NO_FUNCTION, split
from cuda_monitor.analysis.roofline.peaks import PRECISIONS, device_peaks
from cuda_monitor.recording.bench.kernels import kernel_table, profile
from cuda_monitor.recording.bench.results import Timing, VariantTimings
from cuda_monitor.recording.bench.separator import Separator
from cuda_monitor.recording.bench.sm_clock import ClockReadings
from cuda_monitor.recording.monitor import Monitor
from cuda_monitor.recording.profiling import check_metrics
from cuda_monitor.recording.selection import RESOURCE_COLUMNS
from cuda_monitor.recording.session import session

_SECONDS, _SECONDS_WITH_METRICS = 0.25, 0.1
_FEWEST_CALLS, _MOST_CALLS = 5, 1_000
_Function = Callable[[], object]
_Name = TypeVar("_Name")


class _BenchOptions(TypedDict, total=False):
    warmup: int
    repeat: int | None
    cold_l2: bool
    flops: float | None
    bytes: float | None
    precision: str | None
    metrics: bool | Sequence[str]


@overload
def bench(
    fn: _Function, *, quantiles: Sequence[float], **options: Unpack[_BenchOptions]
) -> list[float]: ...
@overload
def bench(fn: _Function, **options: Unpack[_BenchOptions]) -> Timing: ...
@overload
def bench(
    fn: Mapping[_Name, _Function], **options: Unpack[_BenchOptions]
) -> VariantTimings[_Name]: ...
def bench(
    fn: _Function | Mapping[Any, _Function],
    *,
    warmup: int = 3,
    repeat: int | None = None,
    cold_l2: bool = False,
    flops: float | None = None,
    bytes: float | None = None,
    precision: str | None = None,
    metrics: bool | Sequence[str] = False,
    quantiles: Sequence[float] | None = None,
) -> Timing | VariantTimings[Any] | list[float]:
    """Call a function repeatedly, and measure the time for which each call keeps a GPU busy.

    Args:
        fn: The function, or a dict of variants by name. Those take turns, and the result is a dict
            of their timings that prints as a comparison.
        warmup: How many calls come first, and are not measured.
        repeat: How many are measured. By default, as many as fit in a quarter of a second, or in a
            tenth with `metrics`, from 5 to 1,000.
        cold_l2: Whether to evict the L2 cache before each call.
        flops: The floating-point operations of a call, to get their rate.
        bytes: The bytes that a call has to move, to get their rate and its share of the peak.
        precision: The type of those operations, such as "bfloat16", to get their share of the peak.
        metrics: True for each kernel's hardware metrics, its bound and its hottest source lines,
            or a list of Nsight Compute's metric names. These come from further calls.
        quantiles: Return just these quantiles of the time, in milliseconds. Triton's autotuner
            passes this, so `do_bench=cm.bench` works there.

    Example:
        timing = cm.bench(lambda: a @ b, flops=2 * 4096**3, metrics=True)
        print(timing.median_ns, timing.kernels.bound)
    """
    variants = dict(fn) if isinstance(fn, Mapping) else {None: fn}
    for function in variants.values() or [fn]:
        _checks.function("fn", function, example="lambda: a @ b, or a dict of functions")
    _checks.whole_number("warmup", warmup, least=0)
    _checks.whole_number("repeat", repeat, optional=True)
    _checks.number("flops", flops, above=0, optional=True)
    _checks.number("bytes", bytes, above=0, optional=True)
    if precision is not None and precision not in PRECISIONS:
        raise unknown_name("precision", precision, PRECISIONS)
    check_metrics(metrics)
    if quantiles is not None:
        _check_quantiles(quantiles, is_plain=callable(fn) and not (metrics or flops or bytes))

    calls = [partial(_call_and_finish, function) for function in variants.values()]
    is_alone = not session.current().is_recording
    monitor = Monitor({"gpu": None, "kernels": RESOURCE_COLUMNS})
    # Warming up under the monitor also keeps CUPTI's first-launch work out of the measurement.
    with monitor:
        for call in calls * warmup:
            call()
        with Separator(cold_l2) as separator, ClockReadings(separator.bus_ids()) as clocks:
            turns, seconds = [], _SECONDS_WITH_METRICS if metrics else _SECONDS
            if is_alone:  # Another monitor's trace must get no kernels of ours.
                separator.launch_empty_kernels()
            for number in _turns(len(calls), repeat, seconds):
                separator.mark()
                calls[number]()
                clocks.read()
                turns.append(number)
            if is_alone:
                separator.mark()
                separator.launch_empty_kernels()
                turns.append(NO_FUNCTION)
    tables = monitor.trace._tables
    timed = split(tables, separator.size, turns)
    if quantiles is not None:
        return [float(each) / 1e6 for each in np.quantile(timed[0].times_ns, quantiles)]

    timings = {}
    for name, call, own in zip(variants, calls, timed, strict=True):
        profiled, peaks = profile(call, own, metrics, cold_l2), device_peaks(tables, own.device_id)
        timings[name] = Timing(
            times_ns=own.times_ns,
            kernels=kernel_table(own, profiled, metrics),
            lines=profiled.lines,
            clock=clocks.of(own.device_id),
            notes=profiled.notes,
            flops=flops,
            bytes=bytes,
            peak_flops_per_s=peaks.of(precision or ""),
            peak_bytes_per_s=peaks.bytes_per_s,
        )
    for warning in {timing.clock.warning for timing in timings.values()} - {""}:
        warn(warning)
    return VariantTimings(timings) if isinstance(fn, Mapping) else timings[None]


def _check_quantiles(quantiles: Any, *, is_plain: bool) -> None:
    is_list = isinstance(quantiles, list | tuple)
    if not (is_list and all(isinstance(q, int | float) and 0 <= q <= 1 for q in quantiles)):
        raise UsageError(f"quantiles must be a list of numbers from 0 to 1, not {quantiles!r}.")
    if not is_plain:
        raise UsageError(
            "With quantiles, bench() gives only the times of one function. Leave it out to compare"
            " variants, or to use flops, bytes or metrics."
        )


def _turns(variants: int, repeat: int | None, seconds_each: float) -> Iterator[int]:
    """Each round has every variant, shuffled so that none always inherits another's cache."""
    deadline = time.monotonic() + seconds_each * variants
    random = np.random.default_rng(0)
    for turn in range(repeat or _MOST_CALLS):
        if repeat is None and turn >= _FEWEST_CALLS and time.monotonic() > deadline:
            return
        yield from random.permutation(variants).tolist()


def _call_and_finish(fn: _Function) -> None:
    result = fn()
    _checks.finished("fn", result)
    _finish(result)


def _finish(result: object) -> None:
    """Wait for JAX arrays, whose work another thread may not have launched yet."""
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, list | tuple):
        for item in result:
            _finish(item)
    elif hasattr(type(result), "block_until_ready"):
        result.block_until_ready()  # type: ignore[attr-defined]
