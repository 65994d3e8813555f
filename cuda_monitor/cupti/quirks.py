"""The one table of CUPTI's faults and gaps: which versions have each, and what we do about it.

Code asks `Quirk.X in library.load().quirks`, and never compares versions. `cuda-monitor doctor`
prints the rows that apply, and `python -m codegen.reference` writes docs/faults.md from them.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

# Versions are as `cuptiGetVersion` gives them: serial numbers up to 12.9, and from then on
# 130401 for 13.4 Update 1.
OLDEST, NEWEST = 0, 999_999


class QuirkFacts(NamedTuple):
    """The first and the last version that have a quirk, what it does, and our remedy."""

    first: int
    last: int
    symptom: str
    remedy: str


class Quirk(QuirkFacts, Enum):
    """A flag for each row."""

    NO_V2_RECORDS = (
        OLDEST,
        130299,
        "Records cannot be limited to the fields that were selected.",
        "Classic records are used, which give the same arrays.",
    )
    NO_PM_SAMPLING = (
        OLDEST,
        24,
        "PM sampling and the range profiler are missing, or in their first release.",
        "The `counters` kind is off, with a warning, and `bench` gives no hardware metrics.",
    )
    NO_AUTOMATIC_RANGES = (
        26,
        26,
        "The range profiler measures only kernels that are inside a named range, and reports no"
        " error for others.",
        "`bench` puts a range around each launch that it replays.",
    )
    CLOCK_SET_AGAIN = (
        OLDEST,
        130000,
        "If CUPTI is given a clock after it has run for several seconds, the next few records get"
        " no times, and others can be off by 0.2 ms. This was seen on 12.8.",
        "It is given ours again only if the wall clock has stepped, or another profiler has set"
        " its own. `health` then counts those records as incomplete.",
    )
    DISABLE_DEADLOCK = (
        OLDEST,
        130000,
        "Turning tracing off waits for the GPU, and deadlocks with another thread's graph launch"
        " or module load.",
        "`stop()` holds other threads until the GPU is idle, or else leaves tracing on.",
    )
    FORCED_FLUSH_CRASH = (
        OLDEST,
        28,
        "A forced flush while tracing is on can crash a thread that is in a driver call.",
        "Hang reports, and a `stop()` that has to leave tracing on, read the held buffers instead.",
    )
    GRAPH_BUFFER_REUSE = (
        27,
        130000,
        "Tracing graphs can destroy the CUDA context after 300,000 records or 3 forced flushes.",
        "A first monitor that starts before CUDA avoids the fault. A later one ends tracing in"
        " time, and says so. If it cannot have the subscription that this needs, it refuses to"
        " start.",
    )
    BODIES_WITHOUT_CORRELATION = (
        OLDEST,
        130199,
        "Kernels in the body of a conditional graph node have no correlation id, and so no scope.",
        "They get the id of their replay, which is told by a marker.",
    )
    OLD_DEVICE_GRAPH_FAULT = (
        OLDEST,
        130099,
        "A graph that launches another from the device destroys the CUDA context if it was"
        " instantiated before CUPTI was attached.",
        "No such graph can be told from outside, so start the first monitor before making them,"
        " as `cuda-monitor run` does.",
    )
    STALE_NAMES = (
        130000,
        130400,
        "A kernel can get the name of one whose module was unloaded.",
        "Outside graphs, the name is taken from the launch instead.",
    )
    LATENCY_DEADLOCK = (
        OLDEST,
        130400,
        "Filling the kernel fields `queued` and `submitted` can deadlock a launch.",
        '`"full"` and `"all"` leave them out, and naming one gives a warning.',
    )
    FLUSH_RACE = (
        130200,
        NEWEST,
        "A buffer can come back while a thread is still writing a record, which is then lost. From"
        " 13.5, that thread can crash.",
        "Launches pause during a flush, which first waits up to 0.25 s for any module load."
        " Decoding waits until other records are written.",
    )
    API_RECORD_CRASH = (
        130300,
        NEWEST,
        "A flush can crash a thread that is writing a v2 API record.",
        "Calls are logged by our callback instead. `external_correlation` needs those records, so"
        " naming it chooses classic ones.",
    )
    SUBMITTED_NEVER_COMPLETES = (
        130200,
        130499,
        "A kernel record with the field `submitted` never completes. In a classic record, `queued`"
        " brings that field along.",
        "Such a field is left out, or refused if it is named.",
    )
    WALL_CLOCK_STEPS = (
        130300,
        NEWEST,
        "A step of the wall clock ruins all later GPU times in v2 records, whatever clock is set.",
        "CUPTI's calls for the wall clock are redirected to one that never steps.",
    )
    STUCK_CORRELATION = (
        27,
        130499,
        "If a driver call's callback is turned off while a thread is in that call, all the thread's"
        " later calls can get one correlation id, and so one scope.",
        "Callbacks are turned off only a whole domain at a time.",
    )
    NESTED_CALL_CRASH = (
        130500,
        NEWEST,
        "A callback that calls the driver crashes its thread later, if any callback has been turned"
        " off since the outer call began.",
        "Ours makes no such call while this package changes callbacks. Another tool's shared"
        " subscriber is not guarded.",
    )
    GRAPH_MODE_STICKS = (
        130500,
        NEWEST,
        "Once graphs have been traced whole, no tool in the process gets their nodes again.",
        "Nodes are traced, at their usual cost, and folded into one `graph_trace` row a replay.",
    )
    OLD_GRAPHS = (
        OLDEST,
        130499,
        "While graphs are traced whole, one instantiated earlier crashes or has no record.",
        "Its launch ends that tracing. Later replays get a row a node, and `health` says so.",
    )
    HIDDEN_GRAPH_WORK = (
        OLDEST,
        NEWEST,
        "Graphs that are launched from the device have no records. Nor do most turns of a"
        " conditional node that was instantiated before CUPTI was attached.",
        "A marker tells when such a replay ended. The time that no record covers becomes"
        " `graph_trace` rows, and `health` says so.",
    )
    NO_STACK_FRAMES = (
        OLDEST,
        NEWEST,
        "The kernel field `local_memory_per_thread` leaves out the stack frame, where spills go.",
        "The driver is asked at a function's first launch, and `occupancy()` has the result.",
    )
    WHOLE_GRAPH_STALL = (
        26,
        28,
        "On a GPU that processes share, about one whole-graph record in 10,000 gets no times, and"
        " holds back all later ones.",
        'They come when `stop()` times out. Use CUPTI 13, or another preset than `"graph"`.',
    )
    UNLOAD_DURING_SWITCH = (
        130000,
        130499,
        "Unloading a module while another thread launches graphs can corrupt memory as tracing"
        " starts or stops. It took hundreds of starts, in a plain C client too.",
        "There is none. Use one long recording.",
    )
    FIRST_PEER_COPY = (
        130000,
        130499,
        "The first `cuMemcpyPeerAsync` between two contexts on one device gets no record.",
        "There is none. Make one such copy after the first `start()`.",
    )
    BUSY_PC_SAMPLING = (
        26,
        NEWEST,
        "Starting PC sampling while another process has the counters can leave CUPTI unusable"
        " until the process ends.",
        "`bench` first asks whether they are free, and this package's processes in one network"
        " namespace take turns. Any other that takes them just as sampling begins is not seen.",
    )
    LAUNCH_DURING_ENABLE = (
        OLDEST,
        NEWEST,
        "A launch that is under way while tracing is turned on can get a record that never"
        " completes, and that holds back all later ones.",
        "Launches pause for that moment, and any record that slips past is discarded.",
    )
    WORKER_DEADLOCK = (
        OLDEST,
        NEWEST,
        "Changing what is traced can deadlock with a module load and CUPTI's own thread together.",
        "That thread is kept asleep meanwhile.",
    )
    UNSUBSCRIBE_CRASH = (
        OLDEST,
        NEWEST,
        "Unsubscribing can crash a thread that is in the middle of a callback.",
        "`stop()` first waits until every thread has left.",
    )


_RELEASES_BEFORE_13 = {
    19: "12.0 or 12.1",
    20: "12.2",
    21: "12.3",
    22: "12.4",
    23: "12.5",
    24: "12.6",
    26: "12.8",
    27: "12.9",
    28: "12.9 Update 1",
}


def release_name(version: int) -> str:
    """A version as NVIDIA names the release, such as "12.8", "13.0" or "13.0 Update 1"."""
    if version < 130000:
        return _RELEASES_BEFORE_13.get(version, f"API version {version}")
    name, update = f"{version // 10_000}.{version // 100 % 100}", version % 100
    return f"{name} Update {update}" if update else name


def affected_releases(quirk: Quirk) -> str:
    """The releases that have a quirk, in words."""
    last = release_name(quirk.last).removesuffix(" Update 99")
    if quirk.last % 100 == 0:
        last += ".0"
    if quirk.first == OLDEST:
        return "all" if quirk.last == NEWEST else f"up to {last}"
    first = release_name(quirk.first)
    if first == last:
        return first
    return f"from {first}" if quirk.last == NEWEST else f"{first} to {last}"
