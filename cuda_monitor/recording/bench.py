"""`bench`: the GPU time of a function, free of launch overhead.

The device is drained before and after each call, and a memset of a size that nothing else uses
runs in between. Those markers divide the GPU's own timeline, so it does not matter which thread,
stream or framework launches the work, nor how well the host's clock agrees with the GPU's.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuda_monitor import _checks
from cuda_monitor._errors import UnavailableError
from cuda_monitor._support import import_optional
from cuda_monitor.analysis.iterations import split
from cuda_monitor.analysis.units import counted, duration
from cuda_monitor.display import html
from cuda_monitor.display.table import Table
from cuda_monitor.recording.monitor import Monitor

_MARKER_BYTES = 16 * 1_709
_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 0.25, 5, 1_000


@dataclass(frozen=True, eq=False, repr=False)
class Timing:
    """How long a function kept the GPU busy."""

    times_ns: NDArray[np.int64]
    """The busy time of each call. Work that ran side by side counts once."""
    kernels: Table
    """The mean time that a call spent in each kernel, kind of copy, and memsets."""

    @property
    def median_ns(self) -> float:
        """The median over the calls."""
        return float(np.median(self.times_ns))

    @property
    def iqr_ns(self) -> float:
        """The spread: the width of the middle half of the calls' times."""
        low, high = np.percentile(self.times_ns, [25, 75])
        return float(high - low)

    @property
    def min_ns(self) -> int:
        """The fastest call."""
        return int(self.times_ns.min())

    @property
    def max_ns(self) -> int:
        """The slowest call."""
        return int(self.times_ns.max())

    def _headline(self) -> str:
        return (
            f"median {duration(self.median_ns)}, IQR {duration(self.iqr_ns)}, from"
            f" {duration(self.min_ns)} to {duration(self.max_ns)} over"
            f" {counted(len(self.times_ns), 'call')}"
        )

    def __repr__(self) -> str:
        return f"{self._headline()}\n{self.kernels}"

    def _repr_html_(self) -> str:
        return html.fragment(f"<p>{escape(self._headline())}</p>{html.table(self.kernels)}")


def bench(
    fn: Callable[[], object], *, warmup: int = 3, repeat: int | None = None, cold_l2: bool = False
) -> Timing:
    """Call `fn` repeatedly, and measure the time for which each call keeps a GPU busy.

    The first `warmup` calls are not measured. Then come `repeat` calls: by default, as many as fit
    in a quarter of a second, from 5 to 1,000. `cold_l2` evicts the L2 cache before each.

        timing = cm.bench(lambda: a @ b, cold_l2=True)
        print(timing.median_ns, timing.kernels)
    """
    _checks.function("fn", fn, example="lambda: a @ b")
    _checks.whole_number("warmup", warmup, least=0)
    _checks.whole_number("repeat", repeat, optional=True)

    # Warming up under the monitor also keeps CUPTI's first-launch work out of the measurement.
    with Monitor("gpu") as monitor:
        for _ in range(warmup):
            _call_and_finish(fn)
        with _Separator(cold_l2) as separator:
            calls = 0
            for _ in _turns(repeat):
                separator.mark()
                _call_and_finish(fn)
                calls += 1
    times, kernels = split(monitor.trace._tables, separator.size, calls)
    return Timing(times, kernels.view(Table))


def _turns(repeat: int | None) -> Iterator[int]:
    deadline = time.monotonic() + _SECONDS
    for turn in range(repeat or _MOST_CALLS):
        if repeat is None and turn >= _FEWEST_CALLS and time.monotonic() > deadline:
            return
        yield turn


def _call_and_finish(fn: Callable[[], object]) -> None:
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


class _Separator:
    """Drains the contexts in use, and runs the marker in the first of them."""

    def __init__(self, cold_l2: bool) -> None:
        self._driver = import_optional("cuda.bindings.driver", "cuda-bindings", "bench()")
        self._cold_l2 = cold_l2
        self.size = _MARKER_BYTES

    def __enter__(self) -> _Separator:
        with ExitStack() as cleanup:
            self._contexts = self._find_contexts(cleanup)
            with self._inside(self._contexts[0]):
                if self._cold_l2:
                    l2 = self._driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
                    device = self._call("cuCtxGetDevice")
                    self.size += 2 * self._call("cuDeviceGetAttribute", l2, device)
                self._memory = self._call("cuMemAlloc", self.size)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        # Statuses go unchecked: after a fault in `fn` they would hide its exception.
        with self._cleanup:
            self._driver.cuCtxPushCurrent(self._contexts[0])
            self._driver.cuMemFree(self._memory)
            self._driver.cuCtxPopCurrent()

    def mark(self) -> None:
        """Wait for all work so far, then run the marker to its end."""
        for context in self._contexts:
            with self._inside(context):
                self._call("cuCtxSynchronize")
        with self._inside(self._contexts[0]):
            self._call("cuMemsetD8", self._memory, 0, self.size)
            self._call("cuCtxSynchronize")

    def _find_contexts(self, cleanup: ExitStack) -> list[Any]:
        """The current context and every active primary one; failing those, device 0's."""
        self._call("cuInit", 0)
        current = self._call("cuCtxGetCurrent")
        contexts = {int(current): current} if int(current) else {}
        devices = [self._call("cuDeviceGet", n) for n in range(self._call("cuDeviceGetCount"))]
        active = [d for d in devices if self._call("cuDevicePrimaryCtxGetState", d)]
        for device in active if active or contexts else devices[:1]:
            context = self._call("cuDevicePrimaryCtxRetain", device)
            if active:  # A context made here stays, for `fn` may come to depend on it.
                cleanup.callback(self._driver.cuDevicePrimaryCtxRelease, device)
            contexts.setdefault(int(context), context)
        return list(contexts.values())

    @contextmanager
    def _inside(self, context: Any) -> Iterator[None]:
        self._call("cuCtxPushCurrent", context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def _call(self, function: str, *arguments: object) -> Any:
        """The last value that a driver function returns."""
        status, *values = getattr(self._driver, function)(*arguments)
        if int(status):
            raise UnavailableError(f"bench() cannot go on: {function} failed with {status.name}.")
        return values[-1] if values else None
