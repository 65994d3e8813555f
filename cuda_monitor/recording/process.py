"""Facts about this process: its rank, threads and devices. Nothing here initialises CUDA."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cuda_monitor.cupti import _driver
from cuda_monitor.recording.batches import spill
from cuda_monitor.tables import Device, Tables
from cuda_monitor.tables.container import distinct

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def rank() -> int | None:
    """This process's rank in its job, if it is part of one."""
    distributed: Any = sys.modules.get("torch.distributed")
    with suppress(AttributeError, RuntimeError, ValueError):
        if distributed.is_initialized():
            return int(distributed.get_rank())
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)


def thread_ids(batch: Tables) -> set[int]:
    """The threads that appear in a batch."""
    found: set[int] = set()
    for rows in (*batch.arrays.values(), *batch.context.values()):
        if "thread_id" in (rows.dtype.names or ()):
            for ids in (chunk["thread_id"] for chunk in spill.chunks(rows)):
                # Rows come in long runs of one thread, so only the changes need sorting.
                found.update(distinct(ids[1:][ids[1:] != ids[:-1]]).tolist(), [int(ids[0])])
    return found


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


_devices: tuple[Device, ...] = ()


def devices() -> tuple[Device, ...]:
    """The visible devices. Empty until the program has initialised CUDA."""
    global _devices
    if not _devices:
        _devices = tuple(Device(i, *_driver.describe(i)) for i in range(_driver.device_count()))
    return _devices
