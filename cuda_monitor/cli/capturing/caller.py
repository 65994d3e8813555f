"""One capture of one process, from connecting to the saved trace."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from cuda_monitor._errors import Error
from cuda_monitor.analysis.units import counted
from cuda_monitor.cli.agent.saver import BatchSaver
from cuda_monitor.cli.capturing import limits, processes
from cuda_monitor.cli.capturing.sources import SocketSource, SpoolSource
from cuda_monitor.cli.terminal import describe, say
from cuda_monitor.tables import Health, Tables, schema
from cuda_monitor.tables.health import JOINED_LATE
from cuda_monitor.trace import Trace

_BROKE_OFF = "The capture broke off, so its last moments are missing."
_STEP_PATIENCE = 60.0
"""With only a number of steps to go by, a capture ends after this long without a new one."""


class CommonStart:
    """When the last of the processes began to record. Ranks can be compared only from then on."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._pids = set(pids)
        self._times: dict[int, int] = {}

    def arrive(self, pid: int, time_ns: int) -> None:
        """Note a process's first time. One that will not record gives 0."""
        if pid in self._pids:
            self._times.setdefault(pid, time_ns)

    def awaits(self, pid: int) -> bool:
        """Whether a process is one of those that were there as the capture began."""
        return pid in self._pids

    @property
    def time_ns(self) -> int | None:
        """None until all have arrived."""
        return max(self._times.values()) if len(self._times) == len(self._pids) else None


@dataclass(frozen=True)
class CaptureRequest:
    """What the user asked for."""

    kinds: list[str]
    seconds: float | None
    steps: int | None
    anew: bool
    """Whether to record even if there is a flight recorder."""
    folder: Path
    start: CommonStart


class Caller:
    """`run` does the capture. Other threads may look at the attributes, and end it early."""

    def __init__(self, pid: int, address: Path, request: CaptureRequest) -> None:
        self.pid = pid
        self.has_work = self.has_failed = self.has_fetched = False
        self._request = request
        self._source = (SpoolSource if address.is_dir() else SocketSource)(address, self._say)
        self._saver = BatchSaver(str(request.folder), late=False, on_failure=self._fail)
        self._is_ending = False

    def run(self) -> None:
        """Save what the process sends. Any problem is told at once."""
        request, source = self._request, self._source
        try:
            with closing(source), closing(self._saver):
                fetches = source.connect() and not request.anew
                if fetches and isinstance(source, SocketSource):
                    self.has_fetched = True
                    self._save(self._latest(_in_mid_run(source.fetch())))
                    self._say("sent its flight recorder. To record from now on, add --anew.")
                elif not self._is_ending:
                    batches, steps = self._batches(), request.steps
                    for batch in self._until_steps(batches, steps) if steps else batches:
                        self._save(batch)
        except (EOFError, Error, OSError) as error:
            is_gone = isinstance(error, ConnectionError | EOFError | FileNotFoundError)
            if request.start.awaits(self.pid) or not is_gone:
                self._fail(error)
        finally:
            request.start.arrive(self.pid, 0)

    def end(self, *, waiting: bool = True) -> None:
        """Have the process stop tracing. With `waiting`, its last rows are still taken."""
        self._is_ending = True
        self._source.end(waiting=waiting)

    def _latest(self, trace: Tables) -> Tables:
        if self._request.seconds:
            trace = limits.last_seconds(trace, self._request.seconds)
        if self._request.steps:
            trace = limits.some_steps(trace, self._request.steps, last=True)
        return trace

    def _batches(self) -> Iterator[Tables]:
        """Up to the last one. If the process breaks off, a last one without rows tells of that."""
        info = None
        try:
            for batch in self._source.record(self._request.kinds):
                self.has_work |= any(len(batch[table]) for table in schema.GPU_TABLES)
                info = batch.info
                self._request.start.arrive(self.pid, info.end or 0)
                yield _in_mid_run(batch)
        except (EOFError, Error, OSError) as error:
            if info is None:
                raise
            if isinstance(error, ConnectionError | EOFError):
                self._say("broke off the capture, as when it is killed. The rest is kept.")
            else:
                self._fail(error)
            yield Tables(health=Health(notes=(_BROKE_OFF,)), info=replace(info, finished=False))

    def _until_steps(self, batches: Iterable[Tables], steps: int) -> Iterator[Tables]:
        limit, counted_at = limits.StepLimit(steps), time.monotonic()
        for batch in batches:
            before = limit.counted
            yield from limit.add(batch, self._request.start.time_ns)
            if limit.counted > before or self._request.seconds:
                counted_at = time.monotonic()
            if limit.is_reached or time.monotonic() > counted_at + _STEP_PATIENCE:
                self.end()
        yield from limit.finish()
        if self.has_work and limit.counted < steps:
            self._say(
                f"ran {counted(limit.counted, 'steady step', 'steady steps')}, not {steps:,}. To"
                ' wait longer, give --duration too. Marking a step with cm.scope("step") helps.'
            )

    def _save(self, batch: Tables) -> None:
        self._saver.write(Trace(batch, is_part=True))

    def _fail(self, error: Exception) -> None:
        self.has_failed = True
        self.end()
        say(f"error: the capture of process {self.pid} failed. {self._explain(error)}")

    def _explain(self, error: Exception) -> str:
        if isinstance(error, ConnectionError | EOFError):
            return "It has ended, or is no longer armed."
        if not isinstance(error, TimeoutError):
            return describe(error)
        if processes.state(self.pid).upper() == "T":
            return f"It is stopped, and cannot answer. Resume it: kill -CONT {self.pid}"
        return "It does not answer. Its GPU may be hung, or a long call may hold Python's GIL."

    def _say(self, text: str) -> None:
        say(f"process {self.pid} {text}")


def _in_mid_run(batch: Tables) -> Tables:
    return replace(batch, health=batch.health + Health(missing_details=(JOINED_LATE,)))
