"""What is compared, on which work, and for how long."""

from __future__ import annotations

from dataclasses import dataclass

BURST_KERNELS = 200_000
LONG_BURST_KERNELS = 1_000_000
GRAPH_NODES = 1000
SAMPLE = 0.05
KERNELS_PER_UNIT = {"tiny": 1, "threads": 1, "graph": GRAPH_NODES}

PRESETS = ("gpu", "default", "graph", "full")
PEERS = ("torch.profiler", "torch.profiler+stacks", "proton", "proton+python")
RESIDUALS = ("stopped", "detached")
"""Nothing records, but a monitor has run and was stopped, with or without `detach`."""
WATCHES = ("watch", "watch+sample")

_COMPARED = ("none", "floor", *PRESETS, "torch.profiler", "proton", "proton+python")
_EAGER = (*_COMPARED, "floor+callback", "floor+launches", "floor+stopped", *RESIDUALS)
_WITH_SHAPES = ("operators", "torch.profiler+stacks")
TRACERS = (*_EAGER, *WATCHES, "floor+graphs", *_WITH_SHAPES)
_WATCHED = ("none", "floor+stopped", *WATCHES)
_GRAPHED = (*_COMPARED, "floor+graphs", *RESIDUALS)
SESSION_TRACERS = ("floor", "gpu", "default", "full", "torch.profiler", "proton")
SESSION_SETS = 3
"""In how many sets of processes a first session is timed. The slow peers are only in the first."""
BASELINE = "none"
TWIN = " again"

HEADLINE_TRACERS = (
    *("floor", "floor+stopped", "default", "stopped", *WATCHES),
    *("torch.profiler", "proton+python"),
)
HEADLINE_PARTS = ("tiny", "watched", "sustained", "decode.py", "sessions")


@dataclass(frozen=True)
class Configuration:
    """One worker process: a tracer, and the records that its libcupti gives."""

    tracer: str
    records: str = "classic"
    twin: bool = False
    """A second copy, which shows what difference the method reports where there is none."""

    @property
    def name(self) -> str:
        """As in reports: `gpu/v2`, `proton`, `none again`."""
        plain = self.tracer in ("none", *PEERS)
        return (self.tracer if plain else f"{self.tracer}/{self.records}") + TWIN * self.twin


def configurations(tracers: list[str], records: list[str]) -> list[Configuration]:
    """The baseline, its twin and the chosen tracers, ours on each kind of records."""
    chosen = [Configuration(peer) for peer in PEERS if peer in tracers]
    chosen += [Configuration("none"), Configuration("none", records[0], twin=True)]
    ours = [tracer for tracer in TRACERS if tracer in tracers and tracer not in ("none", *PEERS)]
    chosen += [Configuration(tracer, kind) for kind in records for tracer in ours]
    if "default" in tracers:
        chosen.append(Configuration("default", records[0], twin=True))
    return chosen


@dataclass(frozen=True)
class Schedule:
    """How a workload is timed. In a round, each configuration takes one turn."""

    title: str
    warm_units: int
    """Untimed at the start of each turn, while the caches and the GPU change hands."""
    units: int
    rounds: int
    seconds: float
    """No new round starts after this long."""
    tracers: tuple[str, ...] = _COMPARED
    process_sets: int = 1
    """In how many sets of fresh processes it is timed.

    Processes that do the same differ by about 1%, which is 5% of what tracing adds to a tiny
    kernel. That difference shifts as a process does other work, so it can only be averaged out.
    """


# torch.profiler stops recording at 128 MB, which bounds units times rounds. Graphs come last:
# a tool that finalizes CUPTI can leave them unusable.
SCHEDULES = {
    "tiny": Schedule("tiny torch kernels", 100, 600, 50, 5, _EAGER, process_sets=6),
    "threads": Schedule("8 launching threads", 160, 1200, 24, 9),
    "launch-bound": Schedule(
        "GPT-2 training step, 1 x 64 tokens", 1, 2, 26, 12, (*_COMPARED, *_WITH_SHAPES)
    ),
    "transformers": Schedule(
        "the same step with transformers' GPT-2", 1, 2, 20, 10, ("none", "default", *_WITH_SHAPES)
    ),
    "generation": Schedule("GPT-2 generation, a token at a time", 2, 8, 36, 9),
    "gpu-bound": Schedule("GPT-2 training step, 16 x 1024 tokens", 1, 2, 5, 13),
    # In the next two, a turn outlasts a watch's interval, so that its batches are paid for.
    "watched": Schedule("the launch-bound step, for a second a turn", 2, 60, 8, 28, _WATCHED),
    "sustained": Schedule(
        "the GPU-bound step, for a second a turn", 2, 26, 10, 38, ("none", "floor", "watch")
    ),
    "decode.py": Schedule("a token, by the program's own clock", 0, 1, 5, 22, _WATCHED),
    "llama.py": Schedule(
        "a step, by the program's own clock", 0, 1, 3, 60, (*_WATCHED, *PEERS, "operators")
    ),
    "graph": Schedule(f"replay of a graph of {GRAPH_NODES:,} kernels", 2, 20, 16, 12, _GRAPHED),
}
