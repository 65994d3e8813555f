"""Calls a function once for each pass of the range profiler, which measures its longest kernels.

CUPTI could replay each kernel by itself, within one call. But it then saves and restores the
device's memory, and so every pass would find the L2 cache full of that in place of its own data.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import numpy as np

from cuda_monitor._errors import CuptiError, UnavailableError
from cuda_monitor._native.host import replay_gate
from cuda_monitor._native.workarounds import quiesce
from cuda_monitor.analysis.columns import rows_of
from cuda_monitor.analysis.communication import kernel_operation
from cuda_monitor.analysis.names import printable, short_name
from cuda_monitor.cupti import Subscriber, _calls, _driver, library
from cuda_monitor.cupti._enums import ActivityKind, CallbackDomain
from cuda_monitor.cupti._values import check
from cuda_monitor.cupti.profiler import api
from cuda_monitor.cupti.profiler.host import (
    ChipMetrics,
    Image,
    available_counters,
    chip_name,
    count_passes,
)
from cuda_monitor.cupti.profiler.ranges import RangeProfiler
from cuda_monitor.cupti.quirks import Quirk
from cuda_monitor.recording.profiling import metrics as catalog
from cuda_monitor.recording.profiling.access import explain, sole_use
from cuda_monitor.recording.session.callbacks import LEAVING_PATIENCE, switch
from cuda_monitor.tables import Rows

MOST_LAUNCHES = 32
"""Each takes tens of milliseconds in every pass."""

Launch = tuple[str, int]
"""A kernel's name, and how often the same call has launched that kernel before."""


class ReplayedKernels(NamedTuple):
    """The replayed launches, with `name`, `duration_ns` and the metrics, and what was left out."""

    rows: Rows
    notes: tuple[str, ...]


def replay(
    call: Callable[[], object],
    context: int,
    metrics: bool | Sequence[str],
    seen: Rows,
    ignored: Iterable[str] = (),
) -> ReplayedKernels:
    """Run `call` several times, and collect metrics for its kernels in the current context.

    `seen` has the kernels of earlier calls, in order, with `name`, `graph_id`, `duration_ns` and
    `call`. `ignored` names any others that it launches. Raises `UnavailableError`, with one line
    for the user, if nothing can be measured.
    """
    require_safe(seen)
    durations = _launches(seen[seen["call"] == seen["call"][-1]])
    chosen = _longest(durations)
    profile = _GatedProfile(context, chosen)
    try:
        with sole_use(profile.recall):
            try:
                profile.begin(metrics, {*seen["name"], *ignored})
                while profile.begin_pass():
                    call()
                    profile.end_pass()
            finally:
                profile.end()
    except CuptiError as error:
        profile.failure = error
    if profile.failure:
        raise UnavailableError(explain(profile.failure)) from profile.failure
    if not profile.measured:
        raise UnavailableError(f"No kernel was profiled, since {profile.reason}.")

    notes = []
    if len(profile.measured) < len(chosen):
        notes.append(f"Some kernels were not profiled, since {profile.reason}.")
    elif len(chosen) < len(durations):
        notes.append(f"Metrics are from the {len(chosen)} longest of {len(durations):,} launches.")
    rows = rows_of(
        name=np.array([name for name, _ in profile.measured], object),
        duration_ns=np.array([durations[launch] for launch in profile.measured]),
        **(catalog.usual_columns(profile.values) if metrics is True else profile.values),
    )
    return ReplayedKernels(rows, tuple(notes))


def by_kernel(rows: Rows) -> dict[str, dict[str, float]]:
    """Each kernel's mean metrics over its launches. Sums count alike, and the rest by duration."""
    means: dict[str, dict[str, float]] = {}
    for name in dict.fromkeys(rows["name"]):
        launches, means[name] = rows[rows["name"] == name], {}
        for column in (rows.dtype.names or ())[2:]:
            known = launches[~np.isnan(launches[column])]
            is_amount = column.endswith((".sum", ".avg", ".min", ".max"))
            weights = None if is_amount else np.maximum(known["duration_ns"], 1)
            mean = np.average(known[column], weights=weights) if len(known) else np.nan
            means[name][column] = float(mean)
    return means


def require_safe(seen: Rows) -> None:
    """Raise `UnavailableError` if a function with these kernels must not be profiled."""
    if not len(seen):
        reason = "the function launches none"
    elif seen["graph_id"].any():
        reason = (
            "the function replays a CUDA graph, and profiling one destroys the CUDA context."
            " Measure the code that the graph was captured from"
        )
    elif name := next(filter(kernel_operation, dict.fromkeys(seen["name"])), None):
        reason = (
            f"the function communicates ({printable(short_name(name))}), and profiling that could"
            " hang the other ranks. Measure its computation alone"
        )
    else:
        return
    raise UnavailableError(f"No kernel was profiled, since {reason}.")


def _launches(call: Rows) -> dict[Launch, int]:
    """The duration of each launch of one call."""
    counts: Counter[str] = Counter()
    durations = {}
    for name, duration in zip(call["name"], call["duration_ns"].tolist(), strict=True):
        durations[name, counts[name]] = duration
        counts[name] += 1
    return durations


def _longest(durations: dict[Launch, int]) -> list[Launch]:
    """The longest launch of each kernel, the costliest kernel first, then the longest others."""
    totals: Counter[str] = Counter()
    for (name, _), duration in durations.items():
        totals[name] += duration
    by_duration = sorted(durations, key=durations.__getitem__, reverse=True)
    longest_of = {launch[0]: launch for launch in reversed(by_duration)}
    first = [longest_of[name] for name, _ in totals.most_common()]
    return list(dict.fromkeys([*first, *by_duration]))[:MOST_LAUNCHES]


@cache
def _available_counters(context: int, device: int) -> Image:
    """Asking takes a tenth of a second."""
    return available_counters("cuptiProfilerGetCounterAvailability", ctx=context)


class _GatedProfile:
    """The range profiler behind its gate. Another thread may end it early."""

    def __init__(self, context: int, chosen: list[Launch]) -> None:
        self.measured: list[Launch] = []
        self.values: dict[str, catalog.Values] = {}
        self.reason = ""
        """Why some launches were not measured."""
        self.failure: CuptiError | None = None
        self._context, self._chosen = context, chosen
        self._wanted = {(name.encode(), count): n for n, (name, count) in enumerate(chosen)}
        """The launches that every pass has had so far, and their positions among the chosen."""
        self._passes = self._passes_done = 0
        self._has_ended = False
        self._lock = threading.RLock()
        self._cleanup = ExitStack()

    def begin(self, metrics: bool | Sequence[str], known: set[str]) -> None:
        with self._lock:
            if self._has_ended:
                return
            self._watch_launches(known)
            device = _driver.device_in_use() or 0
            chip = ChipMetrics(
                api.CUPTI_PROFILER_TYPE_RANGE_PROFILER,
                chip_name(device),
                _available_counters(self._context, device),
            )
            self._cleanup.callback(chip.close)
            if isinstance(metrics, bool):
                self._names = catalog.usual(chip)
            else:
                self._names = catalog.named(chip, metrics)
            config = chip.configure(self._names)
            self._profiler = RangeProfiler(self._context)
            self._cleanup.callback(self._profiler.close)
            self._cleanup.callback(replay_gate.close_gate)
            needs_ranges = Quirk.NO_AUTOMATIC_RANGES in library.load().quirks
            self._native = self._profiler.configure(
                chip, config, len(self._chosen), with_ranges=needs_ranges
            )
            self._passes = count_passes(config)

    def begin_pass(self) -> bool:
        """False if there is no more to do."""
        with self._lock:
            if self._has_ended or not self._wanted or self._passes_done == self._passes:
                return False
            settings = {
                launch: self._profiler.setting(position, self._passes_done)
                for launch, position in self._wanted.items()
            }
            replay_gate.begin_pass(self._context, settings, self._native)
            return True

    def end_pass(self) -> None:
        with self._lock:
            if self._has_ended:
                return
            replayed, unforeseen, result = replay_gate.end_pass()
            check("Profiling a kernel", result)
            if unforeseen:
                name = printable(short_name(unforeseen.decode(errors="replace")))
                self.reason = f"the process ran {name}, which the timed calls had not"
            elif len(replayed) < len(self._wanted):
                self.reason = "the function did not launch the same kernels in every call"
            self._wanted = {launch: self._wanted[launch] for launch in replayed}
            self._passes_done += 1
            if self._passes_done == self._passes:
                self._collect()
            elif unforeseen:
                self.end()

    def recall(self) -> None:
        with self._lock:
            self.reason = self.reason or "a monitor or another profiler started meanwhile"
            self.end()

    def end(self) -> None:
        with self._lock:
            self._has_ended = True
            try:
                self._cleanup.close()
            except CuptiError as error:
                self.failure = error

    def _watch_launches(self, known: set[str]) -> None:
        subscriber = self._cleanup.enter_context(
            Subscriber(_callback=(replay_gate.callback_address(), 0))
        )
        self._cleanup.callback(quiesce.wait, LEAVING_PATIENCE)
        self._cleanup.callback(switch, subscriber, CallbackDomain.DRIVER_API, None, False)
        self._cleanup.callback(replay_gate.close_gate)
        captures = _calls.numbers(ActivityKind.DRIVER, "cuStreamBeginCapture")
        captures += _calls.numbers(ActivityKind.DRIVER, "cuStreamBeginCaptureToGraph")
        graph_calls = _calls.graph_launches() | set(captures)
        names = [name.encode() for name in known]
        replay_gate.open_gate(_calls.kernel_launches(), graph_calls, names)
        for number in _calls.gpu_work() | graph_calls:
            switch(subscriber, CallbackDomain.DRIVER_API, number, True)

    def _collect(self) -> None:
        values = self._profiler.values()
        positions = [each for each in self._wanted.values() if not np.isnan(values[each]).all()]
        self.measured = [self._chosen[position] for position in positions]
        self.values = dict(zip(self._names, values[positions].T, strict=True))
        if len(positions) < len(self._wanted):
            self.reason = f"CUPTI measured only {len(positions)} of {len(self._wanted)} launches"
