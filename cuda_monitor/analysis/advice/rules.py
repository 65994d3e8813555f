"""The rules. Each measures one kind of waste on one device, and bears the name that users see."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cuda_monitor.analysis.advice.scene import Scene
from cuda_monitor.analysis.columns import Column, column, extents, group, has, sums, where
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.names import short_name
from cuda_monitor.analysis.units import counted, duration, size
from cuda_monitor.analysis.work import is_communication
from cuda_monitor.tables import Rows
from cuda_monitor.tables.container import take

_REPEATS = 3
"""How often something must happen to count as part of a loop."""

# The shortest and the longest gap that is blamed on launching. Kernels that were already queued
# leave shorter gaps. A longer gap is other work on the host, which fewer launches would not remove.
_LAUNCH_GAP_NS = 2_500, 250_000
_UNQUEUED_NS = 50_000
"""Work that starts this soon after its launch call did not wait behind other work."""
_STRETCH_GAPS, _STRETCH_BREAK = 16, 8
"""A stretch has this many launch gaps, and ends at this many rows without one."""
_PAUSE_NS, _PAUSE_FRACTION = 1_000_000, 0.2
"""Every program does something between steps: only long pauses that add up are a fault."""
_SMALL_GRID_NS = 20_000
"""A shorter kernel is mostly fixed cost, which more blocks would not shorten."""


class Finding(NamedTuple):
    """The time that a fix could save at best, what shows that, and the fix."""

    at_stake: int
    evidence: str
    fix: str


def launch_bound(scene: Scene) -> Finding | None:
    """Stretches in which the GPU finished each kernel before the next was launched."""
    work, idle = scene.work, scene.idle_before
    starved = np.flatnonzero(_starved(scene))
    stretches = np.cumsum(np.diff(starved, prepend=starved[:1]) > _STRETCH_BREAK)
    lengths = np.bincount(stretches)
    starved = starved[lengths[stretches] >= _STRETCH_GAPS]
    if not len(starved):
        return None
    rows, waited = take(work, starved), idle[starved]
    return Finding(
        int(waited.sum()),
        f"The GPU waited for {len(rows):,} launches in"
        f" {counted(int((lengths >= _STRETCH_GAPS).sum()), 'stretch', 'stretches')}"
        f"{scene.main_scope(rows, waited)}. The median wait is {_median(waited)},"
        f" for work that runs {_median(rows['end'] - rows['start'])}.",
        "Launch fewer, larger kernels: replay a CUDA graph, fuse with torch.compile, or use a"
        " larger batch.",
    )


def _starved(scene: Scene) -> Column:
    """Which work followed a gap that only the cost of launching explains."""
    work, idle = scene.work, scene.idle_before
    shortest, longest = _LAUNCH_GAP_NS
    starved: Column = (idle > shortest) & (idle < longest) & (work["graph_id"] == 0)
    if len(scene.calls):
        calls = scene.work_launches
        starved &= (calls >= 0) & (work["start"] - scene.calls["end"][calls] < _UNQUEUED_NS)
        starved &= scene.stalls.within(work["start"] - idle, work["start"]) == 0
    return starved


def host_bound(scene: Scene) -> Finding | None:
    """Long pauses in which the host had launched nothing and was not waiting for CUDA."""
    long = (scene.idle_before >= _PAUSE_NS) & (scene.work_launches >= 0)
    following, launches = where(scene.work, long), scene.calls_at(scene.work_launches[long])
    start = following["start"] - scene.idle_before[long]
    end = np.clip(launches["start"], start, following["start"])
    paused = end - start - scene.stalls.within(start, end)
    long = paused >= _PAUSE_NS
    if long.sum() < _REPEATS or paused[long].sum() < _PAUSE_FRACTION * scene.span:
        return None
    return Finding(
        int(paused[long].sum()),
        f"The GPU had no work {long.sum():,} times while the host ran other code, for a median of"
        f" {_median(paused[long])}. idle_gaps() names the scopes.",
        "Overlap that code with the GPU's work: load and prepare data ahead in other threads or"
        " processes (DataLoader(num_workers=...)), and move logging off the launching thread.",
    )


def pageable_copy(scene: Scene) -> Finding | None:
    """Copies that the driver must stage through a pinned buffer."""
    return _copy_finding(
        scene,
        scene.pageable_copies,
        "used pageable host memory",
        "Pin the host memory (tensor.pin_memory(), DataLoader(pin_memory=True), cudaHostAlloc),"
        " or keep the data on the GPU.",
    )


def synchronous_copy(scene: Scene) -> Finding | None:
    """Copies of pinned memory that could have overlapped other work."""
    if len(scene.synchronous_copies) < _REPEATS:
        return None
    return _copy_finding(
        scene,
        scene.synchronous_copies,
        "blocked the host",
        "Copy asynchronously (non_blocking=True, cudaMemcpyAsync), on a stream of its own so that"
        " kernels run meanwhile.",
    )


def _copy_finding(scene: Scene, copies: Rows, fault: str, fix: str) -> Finding | None:
    if not len(copies):
        return None
    copying = Intervals.of(copies)
    exposed = copying.total - copying.overlap(scene.kernel_time)
    staging = scene.idle.overlap(Intervals.of(scene.calls_at(scene.launches(copies))))
    times, moved = copies["end"] - copies["start"], int(copies["bytes"].sum())
    return Finding(
        exposed + staging,
        f"{counted(len(copies), 'copy', 'copies')} of {size(moved)} in all {fault}, at"
        f" {size(moved * 1e9 / max(times.sum(), 1))}/s{scene.main_scope(copies, times)}.",
        fix,
    )


def blocking_sync(scene: Scene) -> Finding | None:
    """Waits that drain the queue. Without one, the host would be ahead by as long as it waited."""
    # Waits with no launch between them act as one. Those before or after all work cost nothing.
    position = scene.launches_before(scene.waits)
    waits = where(scene.waits, position > 0)
    stops, firsts = group(position[position > 0])
    if len(firsts) < _REPEATS:
        return None
    start, end = extents(stops, waits["start"], waits["end"], len(firsts))
    waited = Intervals.of(waits).within(start, end)
    lost = np.minimum(waited, scene.idle.within(start, np.append(start[1:], scene.idle.end[-1])))
    return Finding(
        int(lost.sum()),
        f"The host stopped {len(firsts):,} times to wait for the GPU, which then ran out of work"
        f" ({scene.tally(waits)}){scene.main_scope(take(waits, firsts), lost)}.",
        "Move .item(), .cpu(), printing of tensors and synchronize() out of the loop. Accumulate on"
        " the GPU, and read the result now and then.",
    )


def allocation_in_loop(scene: Scene) -> Finding | None:
    """Allocations between kernels, which go to the driver and can wait for the GPU."""
    calls = scene.allocations
    if len(np.unique(scene.launches_before(calls))) < _REPEATS:
        return None
    return Finding(
        scene.idle.overlap(Intervals.of(calls)),
        f"The GPU was idle during allocations between its kernels ({scene.tally(calls)})"
        f"{scene.main_scope(calls, calls['end'] - calls['start'])}.",
        "Allocate once and reuse, or use a caching allocator or cudaMallocAsync. In PyTorch, drop"
        " empty_cache(), keep shapes steady, and record after a warm-up step.",
    )


def lazy_loading(scene: Scene) -> Finding | None:
    """Code that was loaded or compiled on first use."""
    loading = scene.loading
    if not loading.total:
        return None
    return Finding(
        scene.idle.overlap(loading),
        f"The GPU was idle while the driver loaded or JIT-compiled code"
        f" ({counted(len(loading.start), 'time')}, the longest for"
        f" {duration((loading.end - loading.start).max())}).",
        "Run each kernel once before the part that matters, or set CUDA_MODULE_LOADING=EAGER."
        " Build for this GPU's architecture, so that no PTX is compiled at run time.",
    )


def small_grid(scene: Scene) -> Finding | None:
    """Long kernels that ran alone with too few blocks for half the multiprocessors."""
    sizes = {device.id: device.multiprocessors for device in scene.tables.info.devices}
    processors, kernels = sizes.get(scene.device, 0), scene.on_device("kernels")
    if not has(kernels, "grid_x", "grid_y", "grid_z"):
        return None
    blocks = kernels["grid_x"].astype(np.int64) * kernels["grid_y"] * kernels["grid_z"]
    small = (blocks > 0) & (2 * blocks < processors)
    small &= kernels["end"] - kernels["start"] >= _SMALL_GRID_NS
    small &= ~is_communication(scene.tables.strings)[column(kernels, "name_id")]
    reach = np.maximum.accumulate(kernels["end"])[:-1]
    overlaps = np.flatnonzero(kernels["start"][1:] < reach)
    later = take(kernels, overlaps + 1)
    shared = Intervals.union(later["start"], np.minimum(later["end"], reach[overlaps]))

    kernels, blocks = where(kernels, small), blocks[small]
    alone = kernels["end"] - kernels["start"] - shared.within(kernels["start"], kernels["end"])
    unused = (alone * (1 - blocks / processors)).astype(np.int64)
    if not unused.any():
        return None
    names = column(kernels, "name_id")
    worst = sums(names, unused, len(scene.strings)).argmax()
    return Finding(
        int(unused.sum()),
        f"{counted(len(kernels), 'kernel')} had blocks for under half of the {processors}"
        f" multiprocessors. The costliest is {short_name(scene.strings[worst])}, with"
        f" {counted(int(np.median(blocks[names == worst])), 'block')}.",
        "Give each launch more blocks (a larger batch, or smaller tiles), or run independent"
        " kernels side by side on several streams.",
    )


def _median(times: Column) -> str:
    return duration(float(np.median(times)))


RULES = (
    launch_bound,
    host_bound,
    pageable_copy,
    synchronous_copy,
    blocking_sync,
    allocation_in_loop,
    lazy_loading,
    small_grid,
)
