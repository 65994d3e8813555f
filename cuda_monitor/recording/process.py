"""Facts about this process: its rank, threads and devices. Nothing here initialises CUDA."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from cuda_monitor.tables import Device

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def rank() -> int | None:
    """This process's rank in its job, if it is part of one."""
    distributed: Any = sys.modules.get("torch.distributed")
    with suppress(AttributeError, RuntimeError, ValueError):
        if distributed.is_initialized():
            return int(distributed.get_rank())
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)


def threads(ids: Iterable[int]) -> tuple[dict[int, str], frozenset[int]]:
    """The names of those threads that are alive, and which of them a framework owns."""
    python = {
        thread.native_id: thread.name
        for thread in threading.enumerate()
        if not isinstance(thread, threading._DummyThread)
    }
    names, workers = {}, set()
    for thread_id in ids:
        if thread_id in python:
            names[thread_id] = python[thread_id]
        # A Python thread that is just ending still has the process's name.
        elif (name := _native_name(thread_id)) and name != _native_name(os.getpid()):
            names[thread_id] = name
            workers.add(thread_id)
    return names, frozenset(workers)


def _native_name(thread_id: int) -> str:
    try:
        return Path(f"/proc/self/task/{thread_id}/comm").read_text(errors="replace").strip()
    except OSError:
        return ""


@cache
def driver() -> Any:
    """cuda-bindings' driver module, or None if it is missing or cannot find the driver."""
    try:
        from cuda.bindings import driver as module

        module.cuDriverGetVersion()
    except (ImportError, RuntimeError):
        return None
    return module


_devices: tuple[Device, ...] = ()


def devices() -> tuple[Device, ...]:
    """The visible devices. Empty until the program has initialised CUDA."""
    global _devices
    if not _devices and (cuda := driver()):
        with suppress(RuntimeError):
            failed, count = cuda.cuDeviceGetCount()
            _devices = () if failed else tuple(_describe(cuda, i) for i in range(count))
    return _devices


def _describe(cuda: Any, ordinal: int) -> Device:
    device = cuda.cuDeviceGet(ordinal)[1]

    def attribute(name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return cuda.cuDeviceGetAttribute(which, device)[1] or 0

    return Device(
        ordinal,
        (cuda.cuDeviceGetName(256, device)[1] or b"").partition(b"\0")[0].decode(errors="replace"),
        attribute("MULTIPROCESSOR_COUNT"),
        cuda.cuDeviceTotalMem(device)[1] or 0,
        f"{attribute('COMPUTE_CAPABILITY_MAJOR')}.{attribute('COMPUTE_CAPABILITY_MINOR')}",
    )


def current_context() -> int:
    """This thread's CUDA context, or 0."""
    with suppress(RuntimeError):
        if cuda := driver():
            return int(cuda.cuCtxGetCurrent()[1] or 0)
    return 0


def fatal_cuda_error(context: int = 0) -> str | None:
    """The sticky error of a context or of a live primary one, if there is any.

    The call that asks waits for nothing, and leaves any thread's graph capture intact.
    """
    cuda = driver()
    if cuda is None:
        return None
    with suppress(RuntimeError):
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        failed, mode = cuda.cuThreadExchangeStreamCaptureMode(relaxed)
        results = [_state(cuda, cuda.CUcontext(context))] if context else []
        for device in devices():
            if cuda.cuDevicePrimaryCtxGetState(device.id)[2]:
                refused, primary = cuda.cuDevicePrimaryCtxRetain(device.id)
                results.append(refused or _state(cuda, primary))
                if not refused:
                    cuda.cuDevicePrimaryCtxRelease(device.id)
        if not failed:
            cuda.cuThreadExchangeStreamCaptureMode(mode)
        return next((str(result.name) for result in results if result), None)
    return None


def _state(cuda: Any, context: Any) -> Any:
    if cuda.cuCtxPushCurrent(context)[0]:
        return None
    result = cuda.cuCtxGetLimit(cuda.CUlimit.CU_LIMIT_STACK_SIZE)[0]
    cuda.cuCtxPopCurrent()
    return result
