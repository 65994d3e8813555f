"""What many ranges that are open together cost each analysis, beside a trace with none.

    python benchmarks/open_ranges.py [--kernels N] [--only QUESTION ...]

Each figure is the CPU time and the added peak memory of a forked process. Needs no GPU.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import cuda_monitor as cm
from cuda_monitor.analysis.attribution import scope_spans
from cuda_monitor.display.report import of_trace
from cuda_monitor.display.report.page import page
from cuda_monitor.live.flight.slow import SlowScopes
from cuda_monitor.live.stats.statistics import Statistics
from cuda_monitor.tables import Strings, Tables, schema

START, PERIOD_NS = 1_700_000_000 * 10**9, 20_000
KERNELS_A_STEP, KERNELS_A_REQUEST = 10, 50
LEFT_OPEN, IN_FLIGHT = 1000, 256

QUESTIONS = {
    "watch": lambda trace: Statistics(200).add(trace._tables),
    "slow_scopes": lambda trace: SlowScopes(10, 200).check(trace._tables),
    "summary": lambda trace: trace.summary(by="scope"),
    "scope_spans": lambda trace: scope_spans(trace._tables),
    "paths": lambda trace: trace.scopes(trace.kernels),
    "select": lambda trace: trace.select(scope="step"),
    "diff": lambda trace: cm.diff(trace, trace, by="scope"),
    "advice": lambda trace: trace.advice(),
    "report": lambda trace: page(of_trace(trace._tables), trace._tables),
}


def nothing(count):
    return np.empty(0, int), np.empty(0, int)


def left_open(count):
    return np.arange(LEFT_OPEN) - LEFT_OPEN, np.full(LEFT_OPEN, count)


def in_flight(count):
    """Requests that last for random times, and so close out of order."""
    first = np.arange(0, count, KERNELS_A_REQUEST)
    longest = 2 * IN_FLIGHT * KERNELS_A_REQUEST
    return first, first + np.random.default_rng(1).integers(1, longest, len(first))


CASES = {
    "none": (nothing, False, 1),
    "1,000 open, one name": (left_open, False, 1),
    "1,000 open, own names": (left_open, True, 1),
    "256 in flight, one name": (in_flight, False, 1),
    "256 in flight, own names": (in_flight, True, 1),
    "the same on 8 threads": (in_flight, True, 8),
}
"""For each case: the extra ranges' first and last kernels, whether names differ, and threads."""


def make_trace(count, extra_ranges, own_names, threads):
    """Kernels at 50,000 a second in short steps, which the threads take in turn."""
    index = np.arange(count)
    calls = np.zeros(count, schema.dtype("api_calls"))
    calls["start"] = START + index * PERIOD_NS
    calls["end"], calls["correlation_id"] = calls["start"] + 3_000, index + 1
    calls["thread_id"], calls["name_id"] = 1 + index // KERNELS_A_STEP % threads, 1

    kernels = np.zeros(count, schema.dtype("kernels"))
    kernels["start"], kernels["name_id"] = calls["start"] + 5_000, 2
    kernels["end"] = kernels["start"] + np.random.default_rng(0).integers(1_000, 15_000, count)
    kernels["correlation_id"] = calls["correlation_id"]

    steps, (first, stop) = index[::KERNELS_A_STEP], extra_ranges(count)
    ranges = np.zeros(len(steps) + len(first), schema.dtype("ranges"))
    ranges["start"] = START + np.append(steps, first) * PERIOD_NS
    ranges["end"] = START + np.append(steps + KERNELS_A_STEP, stop) * PERIOD_NS
    ranges["id"] = np.arange(len(ranges))
    ranges["thread_id"] = 1 + ranges["id"] % threads
    extra_names = np.arange(len(first)) if own_names else np.zeros(len(first), int)
    ranges["name_id"] = np.append(np.full(len(steps), 3), 4 + extra_names)
    names = ["", "cuLaunchKernel", "kernel", "step", *(f"request {n}" for n in set(extra_names))]
    arrays = {"kernels": kernels, "api_calls": calls, "ranges": ranges}
    return cm.Trace(Tables.build(arrays, Strings(names)))


def measure(case, count, question):
    trace = make_trace(count, *CASES[case])
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of resident memory.
    peak = partial(resource.getrusage, resource.RUSAGE_SELF)
    kilobytes, began = peak().ru_maxrss, time.process_time()
    QUESTIONS[question](trace)
    return time.process_time() - began, (peak().ru_maxrss - kilobytes) / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kernels", type=int, default=1_000_000)
    parser.add_argument("--only", nargs="+", choices=QUESTIONS, default=list(QUESTIONS))
    options = parser.parse_args()
    print(f"{options.kernels:,} kernels".ljust(18), *(f"{case:>25}" for case in CASES))
    for question in options.only:
        cells = []
        for case in CASES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                seconds, megabytes = pool.submit(measure, case, options.kernels, question).result()
            cells.append(f"{seconds * 1000:,.0f} ms, {megabytes:,.0f} MB".rjust(25))
        print(question.ljust(18), *cells, flush=True)


if __name__ == "__main__":
    main()
