"""A process for each configuration, and requests to it.

The workers that share a libcupti fork from one process that has imported torch and has touched
neither CUDA nor CUPTI. So they start quickly, and differ less in where their code and data lie.
But a forked process has to fault its libraries' pages in again, which would count as memory that a
tracer added. So the workers for sessions start from nothing.
"""

from __future__ import annotations

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .plan import Configuration

_PATIENCE = 120
_PATIENCE_FOR_A_TURN = 20
"""Seconds to wait for an answer."""


class Remote:
    """A worker. Its first failure is reported and ends it; from then on every answer is None."""

    def __init__(
        self, configuration: Configuration, pipe: Connection, report: Callable[[str], None]
    ) -> None:
        self.configuration = configuration
        self.name = configuration.name
        self._pipe = pipe
        self._report = report
        self._request = "import"
        self._pid: int | None = None

    @property
    def alive(self) -> bool:
        """Whether the worker still takes requests."""
        return not self._pipe.closed

    def connect(self) -> None:
        """Wait until the process exists."""
        self._pid = self.receive()

    def send(self, request: str, *arguments: object) -> None:
        """Ask for a method of `Worker` to be called, without waiting."""
        self._request = request
        with suppress(OSError):  # `receive` finds out why
            self._pipe.send((request, arguments))

    def receive(self) -> Any:
        """The answer to the last request."""
        if not self.alive:
            return None
        patience = _PATIENCE_FOR_A_TURN if self._request == "turn" else _PATIENCE
        try:
            if self._pipe.poll(patience):
                error, answer = self._pipe.recv()
            else:
                error = f"no answer within {patience} s"
                self._show_stacks()
        except (EOFError, OSError):
            error, self._pid = "the process died", None
        if error is None:
            return answer
        self._report(f"{self.name} failed in {self._request}: {error}")
        self.close()
        return None

    def _show_stacks(self) -> None:
        if self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGABRT)
            self._pipe.poll(2)

    def call(self, request: str, *arguments: object) -> Any:
        """Send a request and wait for its answer."""
        self.send(request, *arguments)
        return self.receive()

    def close(self) -> None:
        """End the worker, whatever it is doing."""
        if self.alive and self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._pipe.close()


def call_all(remotes: list[Remote], request: str, *arguments: object) -> dict[str, Any]:
    """Have the workers serve a request side by side. The answers, by configuration."""
    for remote in remotes:
        remote.send(request, *arguments)
    return {remote.name: remote.receive() for remote in remotes}


@contextmanager
def workers(
    configurations: list[Configuration],
    libraries: dict[str, str | None],
    sink: Path,
    report: Callable[[str], None],
    *,
    forked: bool,
) -> Iterator[list[Remote]]:
    """Start the workers. `libraries` has a libcupti, or None for torch's, by kind of records."""
    context = multiprocessing.get_context("spawn")
    pipes = {configuration: context.Pipe() for configuration in configurations}
    remotes = [Remote(configuration, near, report) for configuration, (near, _) in pipes.items()]
    with TemporaryDirectory() as folder:
        parents = []
        for records, path in libraries.items():
            ends = {c: far for c, (_, far) in pipes.items() if c.records == records}
            for group in filter(None, [ends] if forked else [{c: ends[c]} for c in ends]):
                parents.append(context.Process(target=_run, args=(group, path, sink, Path(folder))))
                parents[-1].start()
        for _, far in pipes.values():
            far.close()
        try:
            for remote in remotes:
                remote.connect()
            yield remotes
        finally:
            for remote in remotes:
                remote.close()
            for parent in parents:
                parent.join()


def _run(
    pipes: dict[Configuration, Connection], libcupti: str | None, sink: Path, folder: Path
) -> None:
    os.dup2(2, 1)  # what the tools print must not mix with the results
    faulthandler.enable()
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ.pop("CUDA_MONITOR_LIBCUPTI", None)
    if libcupti:
        os.environ["CUDA_MONITOR_LIBCUPTI"] = libcupti
        ctypes.CDLL(libcupti, ctypes.RTLD_GLOBAL)  # before torch loads its own
    from .worker import Worker

    children, is_alone = [], len(pipes) == 1
    while pipes:
        configuration, pipe = pipes.popitem()
        children.append(0 if is_alone else os.fork())
        if not children[-1]:
            for other in pipes.values():
                other.close()
            try:
                pipe.send((None, os.getpid()))
                worker = Worker(configuration, sink, folder)
                while True:
                    request, arguments = pipe.recv()
                    pipe.send((None, getattr(worker, request)(*arguments)))
            except Exception:
                pipe.send((traceback.format_exc(-3), None))
            finally:
                os._exit(0)
        pipe.close()
    for child in children:
        os.waitpid(child, 0)
    os._exit(0)
