"""What a multiprocessor can hold, for each compute capability."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.columns import Column

WARP, REGISTER_FILE, MOST_REGISTERS = 32, 65_536, 255
_SCHEDULERS, _REGISTER_UNIT = 4, 256
"""Each scheduler has its own part of the register file, and gives a warp whole units of it."""


class MultiprocessorLimits(NamedTuple):
    """What one multiprocessor can hold."""

    warps: int
    blocks: int
    shared_kib: int
    shared_unit: int = 128
    reserved_shared: int = 1024
    """The shared memory that the driver adds to each block's."""


LIMITS = {
    "7.0": MultiprocessorLimits(64, 32, 96, 256, 0),
    "7.5": MultiprocessorLimits(32, 16, 64, 256, 0),
    "8.0": MultiprocessorLimits(64, 32, 164),
    "8.6": MultiprocessorLimits(48, 16, 100),
    "8.7": MultiprocessorLimits(48, 16, 164),
    "8.9": MultiprocessorLimits(48, 24, 100),
    "9.0": MultiprocessorLimits(64, 32, 228),
    "10.0": MultiprocessorLimits(64, 32, 228),
    "10.3": MultiprocessorLimits(64, 32, 228),
    "11.0": MultiprocessorLimits(48, 24, 228),
    "12.0": MultiprocessorLimits(48, 24, 100),
    "12.1": MultiprocessorLimits(48, 24, 100),
}
"""By compute capability."""


def blocks_that_fit(
    limits: MultiprocessorLimits, warps: Column, registers: Column, shared: Column
) -> Column:
    """How many blocks each of the four limits allows on a multiprocessor, a row for each limit."""
    of_warp = _rounded_up(registers * WARP, _REGISTER_UNIT)
    by_registers = REGISTER_FILE // _SCHEDULERS // of_warp * _SCHEDULERS // warps
    of_block = _rounded_up(shared + limits.reserved_shared, limits.shared_unit)
    by_shared = limits.shared_kib * 1024 // of_block.clip(1)
    return np.array(
        [limits.warps // warps, np.full(len(warps), limits.blocks), by_registers, by_shared]
    )


def _rounded_up(values: Column, unit: int) -> Column:
    rounded: Column = -(-values // unit) * unit
    return rounded


def has_no_registers_left(registers: Column, threads: Column | int) -> Column:
    """Which launches have as many registers a thread as their blocks can have."""
    most = np.minimum(MOST_REGISTERS, REGISTER_FILE // np.maximum(threads, 1))
    found: Column = registers > most - _REGISTER_UNIT // WARP
    return found
