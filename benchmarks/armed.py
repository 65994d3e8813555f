"""What `cm.arm()` adds to a launch, against the floor. It needs a GPU, torch and a C compiler.

A process cannot be unarmed without a trace of CUPTI staying in it, so turns within one process
would have no true baseline. Several processes for each role take short turns on one core instead.
The figure is how much a role's distance from the untouched processes changes from before the
treatment to after it. One process's speed shifts by 1% by itself, which is the whole target, so the
interval, which holds 90% of resamplings, includes the differences between a role's processes.
"""

from __future__ import annotations

import argparse
import ctypes
import fcntl
import multiprocessing
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from overhead_parts import floor
from overhead_parts.estimates import Estimate, median, pooled
from overhead_parts.tracers import Floor

import cuda_monitor as cm
from cuda_monitor.cli import spool
from cuda_monitor.cli.agent.settings import Settings
from cuda_monitor.cli.spool import plan
from cuda_monitor.cupti import library

LAUNCHES = 100
TARGET = 0.05
COPIES = {
    **dict.fromkeys(("untouched", "armed", "library", "subscribed", "unsubscribed"), 8),
    "floor": 4,
    "captured once": 1,
}
"""How many processes have each role. The library is what arms a process that has no Python.

"subscribed" has none of our code: it subscribes to CUPTI, and enables no callback and no kind.
"unsubscribed" then ends that subscription.
"""
ROLES = [role for role, copies in COPIES.items() for _ in range(copies)]


@contextmanager
def library_plan(folder: Path) -> Iterator[None]:
    """What `run --armed` provides for the library."""
    path = plan.write(folder, Settings(["default"], None, armed=True), native_stacks=False)
    os.environ[plan.VARIABLE] = str(path)
    with path.open("rb") as file:
        fcntl.lockf(file, fcntl.LOCK_SH)
        yield


def subscribe(*, for_good: bool) -> None:
    cupti, handle = ctypes.CDLL(library.load().path), ctypes.c_void_p()
    never_called = ctypes.CDLL(None).abort
    if cupti.cuptiSubscribe(ctypes.byref(handle), never_called, None):
        sys.exit("CUPTI refused the subscription.")
    if not for_good and cupti.cuptiUnsubscribe(handle):
        sys.exit("CUPTI kept the subscription.")


def serve(orders: Connection, role: str, core: int, sink: Path) -> None:
    """Answer "turn" with the nanoseconds of a launch, and "treat" once the role is taken on."""
    add, cores, tracer = torch.zeros(8, device="cuda").add_, os.sched_getaffinity(0), None
    os.sched_setaffinity(0, [core])
    while order := orders.recv():
        if order == "treat":
            os.sched_setaffinity(0, cores)  # The threads that start now may use any core.
            if role == "floor":
                tracer = Floor(sink, library.load().has_v2_records, "")
                tracer.start()
            elif role == "library":
                ctypes.CDLL(str(spool.LIBRARY)).InitializeInjection()
            elif role.endswith("subscribed"):
                subscribe(for_good=role == "subscribed")
            elif role != "untouched":
                cm.arm()
            os.sched_setaffinity(0, [core])
        for _ in range(LAUNCHES // 5):
            add(1)
        began = time.perf_counter_ns()
        for _ in range(LAUNCHES):
            add(1)
        nanoseconds = (time.perf_counter_ns() - began) / LAUNCHES
        torch.cuda.synchronize()
        orders.send(nanoseconds)


def ask(worker: Connection, order: str) -> float:
    worker.send(order)
    return float(worker.recv())


def take_turns(workers: list[Connection], seconds: float) -> list[list[float]]:
    """Each worker's time in each round."""
    times: list[list[float]] = [[] for _ in workers]
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for index in random.sample(range(len(workers)), len(workers)):
            times[index].append(ask(workers[index], "turn"))
    return times


def capture(pid: int, worker: Connection, folder: str) -> None:
    command = [sys.executable, "-m", "cuda_monitor", "capture", str(pid), "-q", "--duration=0.3"]
    with subprocess.Popen([*command, "-o", folder], stderr=subprocess.DEVNULL) as caller:
        while caller.poll() is None:
            ask(worker, "turn")
    if caller.returncode:
        sys.exit("The capture failed.")


def change(before: list[list[float]], after: list[list[float]], role: str) -> Estimate:
    """By how many nanoseconds a role's launches grew, against those of the untouched processes."""
    is_untouched = np.equal(ROLES, "untouched")
    earlier, later = (
        np.median(times - np.median(times[is_untouched], axis=0), axis=1)
        for times in map(np.array, (before, after))
    )
    own, usual = (
        pooled([median([each]) for each in (later - earlier)[chosen]])
        for chosen in (np.equal(ROLES, role), is_untouched)
    )
    return Estimate(own.draws - usual.draws)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="of turns, before and after")
    seconds = parser.parse_args().seconds
    context, core = multiprocessing.get_context("fork"), max(os.sched_getaffinity(0))
    with TemporaryDirectory() as scratch, library_plan(Path(scratch)):
        floor.build(sink := Path(scratch, "sink.so"))
        workers, pids = [], []
        for role in ROLES:
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, role, core, sink), daemon=True)
            process.start()
            theirs.close()
            workers.append(ours)
            pids.append(process.pid or 0)
        take_turns(workers, 0.1)
        before = take_turns(workers, seconds)
        for worker in workers:
            worker.send("treat")
        for worker in workers:
            worker.recv()
        capture(pids[-1], workers[-1], f"{scratch}/job")
        after = take_turns(workers, seconds)
        if not any(Path(scratch).glob("*/wanted")):
            sys.exit("The library did not arm its process.")

    print(f"{len(after[0]):,} rounds. A launch takes {np.median(after[0]):,.0f} ns.")
    added = {role: change(before, after, role) for role in COPIES if role != "untouched"}
    for role, figure in added.items():
        ratio = figure / added["floor"]
        print(f"{role}: {figure.describe(0)} ns, or {ratio.describe(3)} times the floor")
    print(f"The target for the first two is at most {TARGET} times the floor.")


if __name__ == "__main__":
    main()
