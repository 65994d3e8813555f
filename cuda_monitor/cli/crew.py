"""The workers that read the pieces of large traces."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, contextmanager, suppress

from cuda_monitor._errors import UnavailableError
from cuda_monitor.analysis.pieces import Pieces
from cuda_monitor.cli.terminal import progress
from cuda_monitor.formats import headroom

_OWN_BYTES, _WORKER_BYTES = 400 << 20, 300 << 20
"""About how much memory the command itself takes, and each of its workers."""
_M_ARENA_MAX = -8
_KEPT_MEMORY = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 64 << 20),
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20),
}
"""glibc's settings by their variables, each with its number for `mallopt` and our value.

By default it returns a piece's memory to the system, and every page faults again for the next.
"""
_WORKER_VARIABLES = {
    # With an allocator of its own, Arrow keeps tens of megabytes that numpy cannot use.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    # Each worker has one core, and OpenBLAS's idle threads would spin on the others.
    "OPENBLAS_NUM_THREADS": "1",
}
_MOST_WORKERS = 16
"""The command merges the answers by itself, and cannot keep up with more."""


@contextmanager
def crew_for(
    traces: Sequence[Pieces], workers: int | None, scheduler: str | None, label: str = "Reading"
) -> Iterator[Callable[[int, int], None]]:
    """Within the block, workers read those of the traces that are in pieces. It moves a bar."""
    with ExitStack() as stack:
        advance = stack.enter_context(progress(label))
        if not any(trace.cuts for trace in traces):
            yield advance
            return
        from cuda_monitor.cli.job.executors import executor_for
        from cuda_monitor.formats.saved.pieces import Crew, SavedPieces

        stack.enter_context(_tuned_processes())
        size, executor = _MOST_WORKERS if scheduler else workers or _default_workers(), None
        if size > 1:
            executor = stack.enter_context(executor_for(size, scheduler, size))
        for trace in traces:
            if isinstance(trace, SavedPieces):
                trace.crew = Crew(executor, size, advance)
        try:
            yield advance
        except BrokenExecutor as error:
            raise UnavailableError(
                "A worker died, perhaps for lack of memory. Try fewer --workers."
            ) from error


@contextmanager
def _tuned_processes() -> Iterator[None]:
    """Set up glibc's allocator in this process, and the workers that start within the block."""
    unset = {name: setting for name, setting in _KEPT_MEMORY.items() if name not in os.environ}
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        # glibc would reserve 64 MB for each of the pool's threads, which `ulimit -v` counts.
        mallopt(_M_ARENA_MAX, 1)
        for number, value in unset.values():
            mallopt(number, value)
    variables = {name: str(value) for name, (_, value) in unset.items()}
    variables |= {name: _WORKER_VARIABLES[name] for name in _WORKER_VARIABLES.keys() - os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)


def _default_workers() -> int:
    """One a core, as far as the memory goes."""
    cores, free = min(len(os.sched_getaffinity(0)), _MOST_WORKERS), headroom.shared_bytes()
    return cores if free is None else min(cores, max((free - _OWN_BYTES) // _WORKER_BYTES, 1))
