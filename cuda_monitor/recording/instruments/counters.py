"""Hardware counters over time, from cupti-python's PM sampling.

A process has one session, on one device, shared by every `CounterSampler`: a device allows one
session, and closing a second collector deinitialises CUPTI's profiler twice, which crashes.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from cuda_monitor._errors import UnavailableError
from cuda_monitor._support import import_optional, warn
from cuda_monitor.cupti import library
from cuda_monitor.cupti.quirks import Quirk
from cuda_monitor.recording.batches.draft import Draft
from cuda_monitor.recording.instruments import Instrument
from cuda_monitor.tables import Rows, schema
from cuda_monitor.tables.container import join

_METRICS = {
    "sm_activity": "sm__cycles_active",
    "tensor_activity": "sm__pipe_tensor_cycles_active_realtime",
    "dram_throughput": "dram__throughput",
}
_PERCENT_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
_SAMPLE_NS = 2_000_000
_POLL_SECONDS = 1.0
"""A decode takes about 10 ms of CPU however few its samples."""
_WAIT_SECONDS = 0.1
"""Between looks for a context, while the process has none."""
_DEVICE_BUFFER_BYTES = 32 << 20
_SPARE_SAMPLES = 256
"""Room for the samples that come while a decode waits for its turn."""
_MAX_DECODE = 4096
"""Samples decoded at once. Each takes 16 kB, and those that do not fit are lost."""
_MAX_POLLS_KEPT = 1024
"""About 17 minutes and 16 MB of samples can wait for `take`."""
_CLOCK_SLACK_NS = 1_000_000_000


@dataclass(eq=False)
class CounterInstrument(Instrument):
    """Fills the `counters` table. If it cannot, tracing goes on without it."""

    kind = "counters"
    detach_obstacle = "hardware counters were sampled"
    follows_gpu = True

    _sampler: CounterSampler | None = None

    def start(self) -> None:
        sampler = CounterSampler()
        try:
            sampler.start()
            self._sampler = sampler
        except UnavailableError as error:
            warn(f"Hardware counters are off, and tracing goes on. {error}")
            with self.session.lock:
                self.member.note(f"no hardware counters: {error}", is_known=True)

    def take(self, draft: Draft) -> None:
        if self._sampler is not None:
            draft.add("counters", self._sampler.take())

    def stop(self) -> None:
        if self._sampler is not None:
            self._sampler.stop()


class CounterSampler:
    """Samples the device that the process uses, from `start` to `stop`."""

    def __init__(self) -> None:
        self._waiting: deque[Rows] = deque(maxlen=_MAX_POLLS_KEPT)
        self._since = 0

    def start(self) -> None:
        """Begin, or raise `UnavailableError`.

        If the process has no CUDA context yet, sampling begins once it has, and a failure then
        is a warning.
        """
        self._since = time.time_ns()
        _sampling.join(self)

    def take(self) -> Rows:
        """The samples since the last call. After `stop`, the last ones."""
        parts = [np.empty(0, schema.dtype("counters"))]
        with suppress(IndexError):
            while True:
                parts.append(self._waiting.popleft())
        rows = join("counters", parts)
        return rows[rows["end"] > self._since]

    def stop(self) -> None:
        """End. Does nothing if sampling never began."""
        _sampling.leave(self)


class _DeviceSampling:
    """PM sampling, running on one device."""

    def __init__(self, api: ModuleType, device: int) -> None:
        self._device = device
        self._polled = self._newest = time.time_ns()
        self.handle = api.Collector(device)
        try:
            self.handle.enable()
            self.handle.configure(
                metrics=[metric + _PERCENT_OF_PEAK for metric in _METRICS.values()],
                hardware_buffer_size=_DEVICE_BUFFER_BYTES,
                sampling_interval=_SAMPLE_NS,
                hw_buffer_append_mode=api.HardwareBufferAppendMode.KEEP_LATEST,
            )
            self.handle.start()
        except Exception as error:
            with suppress(Exception):
                self.handle.disable()
            raise UnavailableError(_explain(error, device)) from error

    def read(self) -> Rows:
        """The samples that were not read before."""
        before, self._polled = self._polled, time.time_ns()
        expected = (self._polled - before) // _SAMPLE_NS
        samples = list(self.handle.decode(min(max(expected, 0) + _SPARE_SAMPLES, _MAX_DECODE)))
        rows = np.zeros(len(samples), schema.dtype("counters"))
        times = np.array([(s.start_timestamp, s.end_timestamp) for s in samples], np.uint64)
        rows["start"], rows["end"] = times.reshape(-1, 2).view(np.int64).T
        rows["device_id"] = self._device
        percents = np.array([s.metric_values for s in samples]).reshape(-1, len(_METRICS))
        for column, values in zip(_METRICS, percents.T, strict=True):
            rows[column] = np.clip(values / 100, 0, 1)
        # A session's first sample has no valid start, nor do those that an earlier decode lost.
        valid: Rows = rows[
            (rows["start"] >= self._newest)
            & (rows["end"] > rows["start"])
            & (rows["end"] < time.time_ns() + _CLOCK_SLACK_NS)
            & np.isfinite(percents).all(axis=1)
        ]
        self._newest = int(valid["end"].max(initial=self._newest))
        return valid

    def close(self) -> None:
        try:
            self.handle.stop()
        finally:
            self.handle.disable()


class _SharedSampling:
    """Runs the collector while there are samplers, and hands each of them every sample."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._samplers: list[CounterSampler] = []
        self._collector: _DeviceSampling | None = None
        self._ended = threading.Event()
        self._ended.set()

    def join(self, sampler: CounterSampler) -> None:
        with self._lock:
            if self._ended.is_set():
                api = _load_api()
                self._open(api)
                self._ended = threading.Event()
                threading.Thread(
                    target=self._run,
                    args=(api, self._ended),
                    name="cuda-monitor-counters",
                    daemon=True,
                ).start()
            self._samplers.append(sampler)

    def leave(self, sampler: CounterSampler) -> None:
        with self._lock:
            if sampler in self._samplers:
                self._poll()
                self._samplers.remove(sampler)
                if not self._samplers:
                    self._close()

    def _run(self, api: ModuleType, ended: threading.Event) -> None:
        while not ended.wait(_POLL_SECONDS if self._collector else _WAIT_SECONDS):
            with self._lock:
                if ended.is_set():
                    return
                if self._collector is not None:
                    self._poll()
                    continue
                try:
                    self._open(api)
                except UnavailableError as error:
                    warn(f"{error} Tracing goes on.")
                    ended.set()

    def _open(self, api: ModuleType) -> None:
        device = _device_in_use()
        if device is not None:
            self._collector = _DeviceSampling(api, device)
            # Registered last, so it runs before the collector's own exit handler frees it.
            atexit.register(self._finish)

    def _poll(self) -> None:
        if self._collector is None:
            return
        try:
            rows = self._collector.read()
        except Exception as error:
            warn(f"Hardware counters stopped, and tracing goes on: {error}")
            self._close()
            return
        for sampler in self._samplers:
            sampler._waiting.append(rows)

    def _finish(self) -> None:
        with self._lock:
            self._poll()
            self._close()

    def _close(self) -> None:
        self._ended.set()
        atexit.unregister(self._finish)
        collector, self._collector = self._collector, None
        if collector is not None:
            try:
                collector.close()
            except Exception as error:
                warn(f"Hardware counters did not stop cleanly: {error}")

    def abandon(self) -> None:
        """In a forked child: see that nothing here ever touches the parent's session."""
        atexit.unregister(self._finish)
        if self._collector is not None:
            for reference in weakref.getweakrefs(self._collector.handle):
                cleanup: Any = reference.__callback__
                if isinstance(cleanup, weakref.finalize):
                    cleanup.detach()


def _load_api() -> ModuleType:
    """cupti-python's PM sampling, on the libcupti that the monitor uses."""
    cupti = library.load()
    if Quirk.NO_PM_SAMPLING in cupti.quirks:
        raise UnavailableError(
            f"Hardware counters need CUPTI 13.2 or newer, and this process uses {cupti.path}."
            " Install cuda-monitor[counters], or set CUDA_MONITOR_LIBCUPTI to a newer libcupti."
        )
    api = import_optional("cupti.pm_sampling", "cupti-python", "Sampling hardware counters")
    # CUPTI opens these by name, and would miss them in a wheel or find another release's.
    for name in ("libnvperf_host.so", "libnvperf_target.so"):
        with suppress(OSError):
            ctypes.CDLL(str(Path(cupti.path).with_name(name)))
    return api


def _device_in_use() -> int | None:
    """The device of this thread's context, else the first with one. Never initialises CUDA."""
    from cuda.bindings import driver

    failed, device = driver.cuCtxGetDevice()
    if not int(failed):
        return int(device)
    failed, count = driver.cuDeviceGetCount()
    for index in range(0 if int(failed) else count):
        failed, _, active = driver.cuDevicePrimaryCtxGetState(index)
        if not int(failed) and active:
            return index
    return None


def _explain(error: Exception, device: int) -> str:
    if isinstance(error, PermissionError) or "PRIVILEGES" in str(error):
        return (
            "Hardware counters need permission: run with CAP_SYS_ADMIN, or load the NVIDIA driver"
            " with NVreg_RestrictProfilingToAdminUsers=0."
        )
    return (
        f"Hardware counters are not available on device {device} ({str(error).rstrip('.')})."
        " They need a GPU newer than the A100 that no other tool or process is sampling, and a"
        " CUPTI as new as cupti-python."
    )


def _after_fork() -> None:
    global _sampling
    _sampling.abandon()
    _sampling = _SharedSampling()


_sampling = _SharedSampling()
os.register_at_fork(after_in_child=_after_fork)
