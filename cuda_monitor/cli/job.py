"""Reducing each trace of a job to its profile, through any `concurrent.futures` executor."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    as_completed,
)
from contextlib import contextmanager
from pathlib import Path

from cuda_monitor import formats
from cuda_monitor._errors import Error, TraceFormatError, UnavailableError, UsageError
from cuda_monitor._support import import_optional
from cuda_monitor.analysis import ranks
from cuda_monitor.analysis.rank_profile import Profile, profile
from cuda_monitor.display import report
from cuda_monitor.tables import schema

_MOST_WORKERS = 16
_SCHEDULER_TIMEOUT = 10


def report_on(
    traces: Sequence[Path],
    executor: Executor,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> report.Report:
    """Compare several traces. One that cannot be read is named, and the rest go on."""
    paths = [trace.absolute() for trace in traces]
    folder = os.path.commonpath([path.parent for path in paths])
    futures = [executor.submit(_profile, path, _name(path, folder)) for path in paths]
    try:
        for done, _ in enumerate(as_completed(futures), 1):
            progress(done, len(futures))
        results = [future.result() for future in futures]
    except BrokenExecutor as error:
        raise UnavailableError(
            "A worker died, perhaps for lack of memory. Try fewer --workers."
        ) from error
    finally:
        for future in futures:
            future.cancel()
    profiles = [result for result in results if isinstance(result, Profile)]
    problems = [problem for result in results if (problem := _problem(result))]
    if not profiles:
        raise TraceFormatError(f"None of the {len(traces)} traces can be read. {problems[0]}")
    return report.of_job(ranks.compare(profiles), problems)


@contextmanager
def local_executor(workers: int | None, tasks: int) -> Iterator[Executor]:
    """Processes on this machine: by default one a core, but never more than there are tasks."""
    workers = min(workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS), tasks)
    if workers == 1:
        with ThreadPoolExecutor(1) as thread:
            yield thread
        return
    # Forking would copy the locks of pyarrow's threads. Ctrl-C is for the parent to handle.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(
        workers, context, signal.signal, (signal.SIGINT, signal.SIG_IGN)
    ) as pool:
        yield pool


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    """A Dask cluster, whose workers have this package and see the traces at the same paths."""
    distributed = import_optional("distributed", "distributed", "--scheduler")
    try:
        client = distributed.Client(address, timeout=_SCHEDULER_TIMEOUT, set_as_default=False)
    except ValueError as error:
        raise UsageError(f"{address} is not an address like tcp://HOST:8786: {error}") from error
    except OSError as error:
        raise UnavailableError(f"No Dask scheduler answers at {address}.") from error
    with client:
        try:
            yield client.get_executor(pure=False)
        except Error:
            raise
        except Exception as error:
            raise UnavailableError(
                f"The cluster at {address} failed with {error!r}. Its scheduler and workers need"
                " this version of cuda-monitor."
            ) from error


def _name(path: Path, folder: str) -> str:
    return str(path.relative_to(folder)).encode(errors="backslashreplace").decode()


def _profile(path: Path, name: str) -> Profile | str:
    """A trace's profile, or why there is none."""
    try:
        return profile(formats.load(path, kinds=schema.GPU_TABLES), name)
    except (Error, OSError) as error:
        return f"{name} is left out: {error}"


def _problem(result: Profile | str) -> str:
    if isinstance(result, str):
        return result
    if not result.health.ok:
        return f"{result.label} is not whole: {result.health}"
    return "" if result.finished else f"{result.label} is not whole: the recording was cut short"
