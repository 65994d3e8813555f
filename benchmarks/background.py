"""The CPU time that recording takes off the launching thread, while graphs replay without a pause.

Needs a GPU to itself and cuda-bindings. Each subject has a fresh process, which replays a graph of
1,000 tiny kernels, each replay in a scope. The floor is the C client of `overhead.py`, which only
counts records: its share is CUPTI's own. "sampled" is `Watch(sample=0.05)`. Times are scaled to a
million kernels a second, where 10 ns a kernel are 1% of a core.
"""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from overhead_parts import floor, plan

import cuda_monitor as cm
from cuda_monitor.cupti import library

sys.path.append(str(Path(__file__).parents[1]))
from tests.gpu.workloads import Gpu

SUBJECTS = ("floor", "Monitor", "Watch", "sampled")
NODES, NAMES, REPLAYS_A_SYNC = 1000, 32, 20
WARM_UP_SECONDS = 1.5
"""`Watch` has then had its first batch, and is halfway to the next."""
THREADS = {
    "cuda-monitor": "decoding",
    "cuda-monitor-flush": "flushing",
    "cuda-monitor-batches": "batches",
}
NOT_OURS = "NVIDIA's"
JOBS = (NOT_OURS, *THREADS.values())


def thread_times() -> Counter[str]:
    """The CPU nanoseconds so far of every thread but this one, by what it does."""
    names = {thread.native_id: thread.name for thread in threading.enumerate()}
    times: Counter[str] = Counter()
    for task in Path("/proc/self/task").iterdir():
        if (number := int(task.name)) != threading.get_native_id():
            name = names.get(number) or (task / "comm").read_text().strip()
            clock = ~number << 3 | 6  # Linux's id of a thread's CPU clock.
            times[THREADS.get(name, NOT_OURS)] += time.clock_gettime_ns(clock)
    return times


def start(subject: str, sink: Path) -> Callable[[], int]:
    """Begin recording. Returns a function that stops, and says how many kernels were recorded."""
    if subject == "Monitor":
        monitor = cm.Monitor().start()
        return lambda: len(monitor.stop().kernels)
    if subject in ("Watch", "sampled"):
        watch = cm.Watch(sample=plan.SAMPLE if subject == "sampled" else None).start()
        return lambda: 0 if watch.stop().health.dropped else int(watch.stats()["count"].sum())
    client, cupti, counted = ctypes.CDLL(str(sink)), library.load(), ctypes.c_long()

    def call(function: Any, *arguments: object) -> None:
        function.restype = ctypes.c_char_p
        if error := function(*arguments):
            raise RuntimeError(error.decode())

    def stop() -> int:
        call(client.sink_stop, ctypes.byref(counted))
        return counted.value

    call(client.sink_attach, str(cupti.path).encode(), cupti.has_v2_records)
    call(client.sink_start, False, False)
    return stop


def measure(subject: str, sink: Path, seconds: int) -> dict[str, Any]:
    """For each second, the kernels that ran and the CPU nanoseconds by thread."""
    gpu = Gpu()
    stop = start(subject, sink)
    graph = gpu.graph([f"kernel_{node % NAMES}" for node in range(NODES)])

    def replay_until(deadline: float) -> int:
        kernels = 0
        while time.monotonic() < deadline:
            for _ in range(REPLAYS_A_SYNC):
                with cm.scope("step"):
                    graph.replay()
            gpu.sync()
            kernels += REPLAYS_A_SYNC * NODES
        return kernels

    began = time.monotonic() + WARM_UP_SECONDS
    launched, turns = replay_until(began), []
    for second in range(seconds):
        before = thread_times()
        kernels = replay_until(began + second + 1)
        turns.append({"kernels": kernels, "cpu_ns": thread_times() - before})
        launched += kernels
    recorded = stop()  # A sampled count is an estimate.
    if abs(recorded - launched) > (launched / 2 if subject == "sampled" else 0):
        raise RuntimeError(f"{subject} recorded {recorded} of {launched} kernels.")
    return {"subject": subject, "cupti": library.load().version, "seconds": turns}


def describe(result: dict[str, Any]) -> str:
    """A row of the table."""
    turns = result["seconds"]
    kernels = sum(turn["kernels"] for turn in turns)
    shares = [sum(turn["cpu_ns"][job] for turn in turns) / kernels / 10 for job in JOBS]
    each = [turn["cpu_ns"].total() / turn["kernels"] / 10 for turn in turns]
    whole = f"{sum(shares):.1f} ({min(each):.1f} to {max(each):.1f})"
    cells = "".join(f"{share:10.1f}" for share in shares)
    return (
        f"{result['subject']:8}{result['cupti']:8}{kernels / len(turns):11,.0f}{whole:>24}{cells}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--libcupti", help="the copy to use (default: the one that a monitor finds)")
    add("--subjects", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    add("--seconds", type=int, default=5, help="for each subject (default: 5)")
    add("--sink", type=Path, help="the compiled floor; it is built there if it does not exist")
    arguments = parser.parse_args()
    if arguments.libcupti:
        os.environ["CUDA_MONITOR_LIBCUPTI"] = arguments.libcupti
    with TemporaryDirectory() as scratch:
        sink = (arguments.sink or Path(scratch, "sink.so")).absolute()
        if "floor" in arguments.subjects and not sink.exists():
            floor.build(sink)
        print("Percent of a core at a million kernels a second. The target is at most 10.")
        print("CUPTI also works on the flushing thread, inside each flush.")
        heads = "".join(f"{job:>10}" for job in JOBS)
        print(f"{'':8}{'CUPTI':>8}{'kernels/s':>11}{'all (range by second)':>24}{heads}")
        run = partial(measure, sink=sink, seconds=arguments.seconds)
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            for result in pool.imap(run, arguments.subjects):
                print(describe(result), flush=True)


if __name__ == "__main__":
    main()
