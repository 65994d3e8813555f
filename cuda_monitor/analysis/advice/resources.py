"""Rules on kernels that ask too much of a multiprocessor."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.advice.scene import Fault, Scene
from cuda_monitor.analysis.columns import Column, sums, where
from cuda_monitor.analysis.critical_path.dependencies import Delays
from cuda_monitor.analysis.multiprocessors import WARP, has_no_registers_left
from cuda_monitor.analysis.name_patterns import named
from cuda_monitor.analysis.names import short_name
from cuda_monitor.analysis.occupancy import has_resources, launch_groups
from cuda_monitor.analysis.units import counted, size
from cuda_monitor.analysis.work import COMMUNICATION, timed
from cuda_monitor.tables import Rows

_OF_LIBRARY = re.compile(
    r"at::native|at_cuda_detail|cub::|thrust::|cudnn|cublas|cusparse|cutlass|nvjet|xmma|fmha"
    r"|flash(?:infer)?::|^(?:volta|turing|ampere)_|gemv2[NT]|gemvx|gemmSN|_fft<|fft\dd|convolve"
    r"|winograd|grad\w*_engine"
)
"""Kernels that their users cannot change."""
_FIXED_NS = 10_000
"""The part of a kernel's time that no change of its resources is expected to shorten."""
_SMALL_FRAME, _LARGE_FRAME = 64, 256
"""Maths functions keep a few words on the stack. More is a spill if no registers are left, and
much more is slow whether it was spilled or is an array."""
_ENOUGH = 0.25
_TILES_BYTES, _FEWEST_WARPS = 16_384, 4
"""A kernel that stages tiles in shared memory hides latency by itself, with a warp a scheduler."""


def register_spill(scene: Scene) -> Fault | None:
    """Kernels whose threads keep much of their state in local memory."""
    return _fault(scene, _SPILLS)


def low_occupancy(scene: Scene) -> Fault | None:
    """Kernels with blocks to spare, of which too few fit at once to hide the memory's latency."""
    return _fault(scene, _FEW_WARPS)


def remarks(launch: Rows) -> list[str]:
    """What the two rules and the last wave say of one row of `occupancy`, with the fixes."""
    (row,), found = launch, []
    if row["total_ns"] <= _FIXED_NS * row["count"]:
        return []
    for flaw in () if _OF_LIBRARY.search(row["name"]) else (_SPILLS, _FEW_WARPS):
        if flaw.share(launch)[0]:
            resources, fix = flaw.describe(row)
            found.append(f"It {flaw.verbs[0]} {flaw.complement}, with {resources}. {fix}")
    if row["has_tail"]:
        found.append(
            f"The last of its {np.ceil(row['waves']):.0f} waves is {row['last_wave_fraction']:.0%}"
            f" full. A multiple of {row['blocks'] / row['waves']:,.0f} blocks would fill it."
        )
    return found


def _spilled_share(rows: Rows) -> Column:
    local, registers = rows["least_local_bytes"], rows["registers"]
    is_full = has_no_registers_left(registers, rows["threads"])
    is_spilled = local >= np.where(is_full, _SMALL_FRAME, _LARGE_FRAME)
    return np.where(is_spilled, local / (local + 4 * registers.clip(1)), 0)


def _describe_spill(row: np.void) -> tuple[str, str]:
    local = ("at least " if np.isnan(row["local_bytes"]) else "") + size(row["least_local_bytes"])
    return (
        f"{counted(row['registers'], 'register')} and {local} of local memory a thread",
        "Give each thread less to hold: smaller tiles, less unrolling, or more warps a block"
        " (num_warps in Triton). An array that is indexed by a variable is local memory too.",
    )


def _unoccupied_share(rows: Rows) -> Column:
    fraction = rows["occupancy_fraction"]
    is_low = (fraction < _ENOUGH) & (rows["waves"] > 1) & (rows["least_local_bytes"] < _SMALL_FRAME)
    has_few = rows["resident_blocks"] * np.ceil(rows["threads"] / WARP) < _FEWEST_WARPS
    is_low &= (rows["shared_bytes"] < _TILES_BYTES) | has_few
    return np.where(is_low, np.minimum(1 - fraction / _ENOUGH, 0.5), 0)


def _describe_occupancy(row: np.void) -> tuple[str, str]:
    occupancy = f"an occupancy of {row['occupancy_fraction']:.1%}"
    if row["limiter"] == "registers":
        return (
            f"{occupancy} from {row['registers']} registers a thread",
            "Use fewer registers: smaller tiles, less unrolling, or a cap (__launch_bounds__,"
            " or maxnreg in Triton).",
        )
    return (
        f"{occupancy} from {size(row['shared_bytes'])} of shared memory for"
        f" {counted(row['threads'], 'thread')}",
        "Give each block more threads (num_warps in Triton), or less shared memory.",
    )


class _ResourceFlaw(NamedTuple):
    share: Callable[[Rows], Column]
    """The part of each launch's time that is lost."""
    describe: Callable[[np.void], tuple[str, str]]
    """The resources that cause it, and the fix."""
    verbs: tuple[str, str]
    complement: str


_SPILLS = _ResourceFlaw(
    _spilled_share, _describe_spill, ("spills", "spill"), "registers to local memory"
)
_FEW_WARPS = _ResourceFlaw(
    _unoccupied_share, _describe_occupancy, ("fits", "fit"), "few warps on a multiprocessor"
)


def _fault(scene: Scene, flaw: _ResourceFlaw) -> Fault | None:
    kernels, rows = timed(scene.tables, "kernels"), scene.found.kernel_rows
    if not has_resources(kernels):
        return None
    is_judged = ~named(scene.found.strings, scene.work["name_id"][rows], _OF_LIBRARY)
    is_judged &= (scene.work["activity"][rows] != COMMUNICATION) & scene.judges_work[rows]
    is_judged &= scene.delays.duration[rows] > _FIXED_NS
    groups, launches = launch_groups(scene.tables, where(kernels, is_judged))
    rows = rows[is_judged]
    lost = (scene.delays.duration[rows] - _FIXED_NS) * flaw.share(launches)[groups]
    is_faulty = lost >= 1
    if not is_faulty.any():
        return None
    rows, saved = rows[is_faulty], lost[is_faulty].astype(np.int64)

    def remove(delays: Delays) -> None:
        delays.duration[rows] = np.minimum(
            delays.duration[rows], scene.delays.duration[rows] - saved
        )

    worst = launches[sums(groups[is_faulty], saved, len(launches)).argmax()]
    resources, fix = flaw.describe(worst)
    evidence = (
        f"{scene.say(len(rows), 'kernel', *flaw.verbs)} {flaw.complement}. The costliest is"
        f" {short_name(worst['name'])}, with {resources}."
    )
    return Fault(rows, saved, remove, evidence, fix)
