"""What each kernel asks of a multiprocessor, and how many of its blocks therefore fit on one."""

from __future__ import annotations

import numpy as np

from cuda_monitor._errors import UsageError
from cuda_monitor.analysis.columns import (
    Column,
    column,
    group,
    has,
    largest_first,
    rows_of,
    sums,
    texts,
)
from cuda_monitor.analysis.local_memory import local_bytes
from cuda_monitor.analysis.multiprocessors import LIMITS, WARP, blocks_that_fit
from cuda_monitor.analysis.work import timed
from cuda_monitor.tables import Rows, Tables
from cuda_monitor.tables.container import take

_LIMITERS = "threads", "blocks", "registers", "shared memory"
"""Of limits that are equally tight, the first is named."""
_FEW_WAVES, _MOSTLY_EMPTY = 5, 0.5
_SIZES = [f"{of}_{axis}" for of in ("grid", "block") for axis in "xyz"]
_NEEDED = (*_SIZES, "registers_per_thread", "static_shared_memory", "dynamic_shared_memory")


def has_resources(kernels: Rows) -> bool:
    """Whether the kernels' registers and shared memory were recorded."""
    return has(kernels, *_NEEDED) and bool(kernels["registers_per_thread"].any())


def occupancy(tables: Tables) -> Rows:
    """A row for each kernel, device and size of launch, by its time."""
    kernels = timed(tables, "kernels")
    if len(kernels) and not has_resources(kernels):
        raise UsageError(
            "This trace lacks the registers and shared memory of its kernels. Record it with the"
            " 'default' preset, or add the kernels' fields registers_per_thread,"
            " static_shared_memory, dynamic_shared_memory and local_memory_total."
        )
    _, rows = launch_groups(tables, kernels)
    return largest_first(rows, rows["total_ns"])


def launch_groups(tables: Tables, kernels: Rows) -> tuple[Column, Rows]:
    """The rows of `occupancy` in no order, and for each kernel the index of its row."""
    keys, local = ("name_id", "device_id", *_NEEDED), local_bytes(tables, kernels)
    groups, firsts = group(*(column(kernels, name) for name in keys), *local)
    each = take(kernels, firsts)

    def numbers(name: str) -> Column:
        return column(each, name).astype(np.int64).clip(0)

    blocks, threads = (
        numbers(f"{of}_x") * numbers(f"{of}_y") * numbers(f"{of}_z") for of in ("grid", "block")
    )
    registers = numbers("registers_per_thread")
    shared = numbers("static_shared_memory") + numbers("dynamic_shared_memory")
    warps = -(-threads // WARP)
    resident, fraction, waves = np.full((3, len(each)), np.nan)
    limiters = texts([""] * len(each))
    for device in tables.info.devices:
        own = (numbers("device_id") == device.id) & (threads > 0) & (registers > 0)
        limits = LIMITS.get(device.compute_capability)
        if limits is None or not own.any():
            continue
        fits = blocks_that_fit(limits, warps[own], registers[own], shared[own])
        resident[own] = np.where(fits.min(axis=0) > 0, fits.min(axis=0), np.nan)
        limiters[own] = texts(_LIMITERS)[fits.argmin(axis=0)]
        fraction[own] = resident[own] * warps[own] / limits.warps
        if device.multiprocessors:
            waves[own] = blocks[own] / (resident[own] * device.multiprocessors)
    exact, least = (each[firsts] for each in local)
    last_wave = waves - np.ceil(waves) + 1
    return groups, rows_of(
        name=texts(tables.strings[name] for name in numbers("name_id").tolist()),
        device_id=column(each, "device_id"),
        count=np.bincount(groups, minlength=len(each)),
        total_ns=sums(groups, kernels["end"] - kernels["start"], len(each)),
        blocks=blocks,
        threads=threads,
        registers=registers,
        shared_bytes=shared,
        local_bytes=np.where(exact < 0, np.nan, exact),
        least_local_bytes=least.clip(0),
        resident_blocks=np.nan_to_num(resident).astype(np.int64),
        occupancy_fraction=fraction,
        limiter=limiters,
        waves=waves,
        last_wave_fraction=last_wave,
        has_tail=(waves > 1) & (waves < _FEW_WAVES) & (last_wave < _MOSTLY_EMPTY),
    )
