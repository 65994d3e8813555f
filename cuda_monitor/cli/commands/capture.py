"""`cuda-monitor capture`: record a job that is already running, and report on it."""

from __future__ import annotations

import argparse
import math
import shlex
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from cuda_monitor._errors import UnavailableError
from cuda_monitor.cli import EXIT_ERROR, destination, output
from cuda_monitor.cli.arguments import add_kind_options, chosen_kinds, count, positive
from cuda_monitor.cli.capturing import processes
from cuda_monitor.cli.capturing.caller import Caller, CaptureRequest, CommonStart
from cuda_monitor.cli.commands import report
from cuda_monitor.cli.terminal import progress, say

USUAL_SECONDS = 5.0
_POLL_SECONDS = 0.02
_SEARCH_SECONDS = 0.25


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("pids", type=count, nargs="+", metavar="PID", help="a process, with all its descendants")
    add("--duration", type=positive, metavar="S", help=f"seconds (default: {USUAL_SECONDS:g})")
    add("--steps", type=count, metavar="N", help="record this many steady steps")
    add("--anew", action="store_true", help="record from now on, even under a flight recorder")
    add_kind_options(parser)
    add("-o", "--output", type=Path, metavar="DIR", help="the job folder (default: a new one here)")
    add("--format", choices=["table", "json"], default="table", help="that of the report")
    add("-q", "--quiet", action="store_true", help="print no report")


def execute(args: argparse.Namespace) -> int:
    addresses = _addresses(args.pids)
    name = f"cuda-monitor-capture-{args.pids[0]}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder = destination.traces_folder(args.output or Path(name), append=False)
    destination.try_saving(folder, "Nothing was captured")
    request = CaptureRequest(
        chosen_kinds(args), args.duration, args.steps, args.anew, folder, CommonStart(addresses)
    )
    with progress("Capturing. Ctrl-C ends it early."):
        callers = _run_together(args.pids, addresses, request)
    code = EXIT_ERROR if any(caller.has_failed for caller in callers) else 0
    if not any(folder.glob("*/*/part-*.parquet")):
        if code:
            return code
        raise UnavailableError(
            "No GPU work was launched in that time. The job is idle, has yet to use CUDA, or is"
            " waiting for earlier work."
        )
    try:
        if not args.quiet:
            _report(folder, args.format)
    finally:
        say(f"saved. For more: cuda-monitor report {shlex.quote(str(folder))}")
    return code


def _addresses(pids: Sequence[int]) -> dict[int, Path]:
    """Of several processes, as `pgrep` lists them, some need not be armed."""
    found: dict[int, Path] = {}
    problems = []
    for pid in pids:
        try:
            found |= processes.armed_in(pid)
        except UnavailableError as error:
            problems.append(error)
    if not found:
        raise problems[0]
    for problem in problems:
        say(f"warning: {problem}")
    return found


def _run_together(
    pids: Sequence[int], addresses: Mapping[int, Path], request: CaptureRequest
) -> list[Caller]:
    """End them all when the time is up, or when those that have GPU work have their steps."""
    seconds = request.seconds or (math.inf if request.steps else USUAL_SECONDS)
    deadline, next_search = math.inf, time.monotonic() + _SEARCH_SECONDS
    runs: dict[Future[None], Caller] = {}
    with ThreadPoolExecutor(sys.maxsize) as pool, ExitStack() as cleanup:

        def call(caller: Caller) -> None:
            # After any error, the pool would wait for it for ever.
            cleanup.callback(caller.end, waiting=False)
            runs[pool.submit(caller.run)] = caller

        try:
            for pid, address in addresses.items():
                call(Caller(pid, address, request))
            while True:
                time.sleep(_POLL_SECONDS)
                now, running = time.monotonic(), [c for run, c in runs.items() if not run.done()]
                if request.start.time_ns is not None:
                    deadline = min(deadline, now + seconds)
                if now >= deadline or _is_over(pids, list(runs.values()), running, request):
                    break
                if now >= next_search and not request.steps:
                    for caller in _newcomers(pids, runs.values(), request):
                        call(caller)
                    next_search = time.monotonic() + _SEARCH_SECONDS
        except KeyboardInterrupt:
            say("ending the capture early. Press Ctrl-C again to do without its last records.")
        for caller in runs.values():
            caller.end()
        for run in runs:
            run.result()
    return list(runs.values())


def _is_over(
    pids: Sequence[int], callers: list[Caller], running: list[Caller], request: CaptureRequest
) -> bool:
    """A launcher whose workers have all ended may yet start others."""
    if request.steps:
        had_work = any(caller.has_work for caller in callers)
        return not running or (had_work and not any(caller.has_work for caller in running))
    is_settled = any(each.has_fetched for each in callers) or all(c.has_failed for c in callers)
    launchers = set(pids) - {caller.pid for caller in callers}
    return not running and (is_settled or not any(map(processes.is_alive, launchers)))


def _newcomers(
    pids: Sequence[int], callers: Iterable[Caller], request: CaptureRequest
) -> list[Caller]:
    """The processes that have been armed since. Any of them may have ended again by now."""
    known = {caller.pid for caller in callers}
    found: dict[int, Caller] = {}
    for root in pids:
        with suppress(UnavailableError, OSError):
            for pid, address in processes.armed_in(root).items():
                if pid not in known and pid not in found:
                    found[pid] = Caller(pid, address, replace(request, anew=True))
    return list(found.values())


def _report(folder: Path, form: str) -> None:
    with report.build(str(folder)) as (found, _):
        pass
    if form == "json":
        output.write_json(found, sys.stdout)
    else:
        output.write_table(found, sys.stdout, left_out=output.DETAILS)
