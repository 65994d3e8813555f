"""The order of the measurements in one set of fresh processes."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .estimates import Rounds
from .plan import BURST_KERNELS, GRAPH_NODES, LONG_BURST_KERNELS, SCHEDULES
from .processes import Remote, call_all

_MIN_ROUNDS = 3


@dataclass
class Experiment:
    """Fills `data` with raw timings, which is all that a report needs."""

    remotes: list[Remote]
    data: dict[str, Any]
    effort: float
    program_folder: Path

    def time_workloads(self, workloads: list[str]) -> Iterator[str]:
        """Measure, yielding the name of each stage as it ends."""
        self._prepare(workloads)
        yield "start-up"
        timings = self.data["workloads"] = {name: {} for name in workloads}
        for name in workloads:
            remotes = self._taking_part(name)
            starts = {remote.name: remote.call("start", name) for remote in remotes}
            traced = self._rounds(name)
            timings[name] |= {"start": starts, "traced": traced, "rows": call_all(remotes, "stop")}
            yield name

    def time_sessions(self, *, long_ones: bool) -> Iterator[str]:
        """The same for whole sessions."""
        self._prepare(["tiny", "graph"])
        self._first_sessions()
        yield "first sessions"
        if long_ones:
            self._long_sessions()
            yield "long sessions and scopes"

    def _prepare(self, workloads: list[str]) -> None:
        for remote in self.remotes:
            tracer = remote.configuration.tracer
            names = [name for name in workloads if tracer in SCHEDULES[name].tracers]
            remote.send("prepare", names, self.program_folder)
        for remote in self.remotes:
            self.data.setdefault("machine", {}).update(remote.receive() or {})

    def _using(self, *tracers: str) -> list[Remote]:
        return [r for r in self.remotes if r.alive and r.configuration.tracer in tracers]

    def _taking_part(self, name: str) -> list[Remote]:
        return self._using(*SCHEDULES[name].tracers)

    def _rounds(self, name: str) -> Rounds:
        """Shuffled rounds of turns. Within a round, all turns are on the same core."""
        schedule = SCHEDULES[name]
        remotes = self._taking_part(name)
        cores = sorted(os.sched_getaffinity(0), reverse=True)
        rounds = []
        deadline = time.monotonic() + schedule.seconds * self.effort
        for index in range(max(_MIN_ROUNDS, round(schedule.rounds * self.effort))):
            if index >= _MIN_ROUNDS and time.monotonic() > deadline:
                break
            random.shuffle(remotes)
            core = cores[index % len(cores)]
            rounds.append({remote.name: remote.call("turn", name, core) for remote in remotes})
        alive = {remote.name for remote in remotes if remote.alive}
        return [{key: ns for key, ns in turns.items() if key in alive} for turns in rounds]

    def _first_sessions(self) -> None:
        """Each tracer's first session, which pays for whatever it sets up on first use."""
        kernels = self._scaled(BURST_KERNELS)
        self._bursts("eager", kernels, self.remotes, "tiny", kernels)

    def _long_sessions(self) -> None:
        replays = self._scaled(LONG_BURST_KERNELS // GRAPH_NODES)
        remotes = self._using("gpu", "default")
        self._bursts("replayed", replays * GRAPH_NODES, remotes, "graph", replays)
        for remote in self._using("default")[:1]:
            self.data["scope_recording"] = remote.call("scope_costs")

    def _scaled(self, size: int) -> int:
        """Sessions keep the size that the targets name, unless the effort is under a half."""
        return max(1, round(size * min(1, self.effort * 2)))

    def _bursts(
        self, kind: str, kernels: int, remotes: list[Remote], workload: str, units: int
    ) -> None:
        """Summaries need no GPU and torch.profiler's is long, so the next burst does not wait."""
        pending, bursts = {}, {}
        for remote in remotes:
            pending[remote] = remote.call("burst", workload, units)
            remote.send("summarize")
        for remote, burst in pending.items():
            summary = remote.receive()
            if burst:
                burst["to_summary_ns"] = summary and burst["stop_ns"] + summary
                bursts[remote.name] = burst
        self.data.setdefault("sessions", {})[kind] = {"kernels": kernels, "bursts": bursts}
