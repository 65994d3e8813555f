"""Analysis speed, as ratios to numpy.argsort, to a tenth of the rows, and to torch.profiler.

    python benchmarks/analysis.py [--quick] [--json]

The comparison with `key_averages()` runs where PyTorch has a GPU. The exit code is 1 if a target
is missed at full size.
"""

import argparse
import json
import statistics
import sys
import time
from functools import partial

import numpy as np

import cuda_monitor as cm
from cuda_monitor.tables import Info, Strings, Tables, schema

MOST_ARGSORTS, MOST_GROWTH, LEAST_SPEEDUP = 3, 13, 1000
KERNEL_NAMES, STEP_KERNELS, PERIOD_NS = 300, 1000, 10_000
MAIN, AUTOGRAD = 1, 2

QUESTIONS = {
    "summary": lambda trace: trace.summary(),
    "attribution": lambda trace: trace.summary(by="scope"),
    "utilization": lambda trace: trace.utilization(),
}


def training_trace(count):
    """Steps of forward, backward and optimizer on 4 streams, with layer scopes and copies."""
    random = np.random.default_rng(0)
    index = np.arange(count)
    launched = 1_700_000_000 * 10**9 + index * PERIOD_NS
    position = index % STEP_KERNELS

    calls = np.zeros(count, schema.dtype("api_calls"))
    calls["start"], calls["end"] = launched, launched + 3_000
    calls["correlation_id"] = np.cumsum(random.integers(1, 12, count))
    calls["thread_id"] = np.where((position >= 300) & (position < 900), AUTOGRAD, MAIN)

    kernels = np.zeros(count, schema.dtype("kernels"))
    kernels["start"] = launched + random.integers(5_000, 200_000, count)
    kernels["end"] = kernels["start"] + random.lognormal(8.5, 1, count).astype(np.int64)
    kernels["correlation_id"] = calls["correlation_id"]
    kernels["stream_id"] = random.integers(0, 4, count)
    kernels["name_id"] = 5 + np.minimum(random.zipf(1.3, count), KERNEL_NAMES)

    copies = np.zeros(count // 100, schema.dtype("memcpys"))
    copies["start"] = launched[::100][: len(copies)]
    copies["end"] = copies["start"] + 50_000

    layers = [(5, first, first + 25) for first in range(0, 300, 25)]
    scopes = np.array([(1, 0, 1000), (2, 0, 300), (3, 300, 900), (4, 900, 1000), *layers])
    steps = launched[::STEP_KERNELS, None]
    ranges = np.zeros(len(steps) * len(scopes), schema.dtype("ranges"))
    ranges["start"], ranges["end"] = ((steps + scopes[:, n] * PERIOD_NS).ravel() for n in (1, 2))
    ranges["name_id"] = np.tile(scopes[:, 0], len(steps))
    ranges["id"], ranges["thread_id"] = np.arange(1, len(ranges) + 1), MAIN

    names = ["", "step", "forward", "backward", "optimizer", "layer"]
    names += [f"{'nccl' if n == 3 else 'kernel'}_{n}" for n in range(KERNEL_NAMES)]
    arrays = {"kernels": kernels, "api_calls": calls, "memcpys": copies, "ranges": ranges}
    info = Info(worker_threads=frozenset({AUTOGRAD}))
    return cm.Trace(Tables.build(arrays, Strings(names), info=info))


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def spread(values):
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def against_argsort(count, rounds):
    large, small = training_trace(count), training_trace(count // 10)
    keys = np.random.default_rng(1).integers(-(2**63), 2**63 - 1, count)
    assert large.summary(by="scope")[0].tolist()[:2] == ("step", count)
    results = {}
    for name, question in QUESTIONS.items():
        jobs = keys.argsort, partial(question, small), partial(question, large)
        floor, tenth, whole = np.array([[seconds(job) for job in jobs] for _ in range(rounds)]).T
        results[name] = {
            "seconds": spread(whole),
            "argsorts": spread(whole / floor),
            "growth": spread(whole / tenth),
        }
    return results


def plot_seconds(count):
    """From the trace to a rendered picture, or None without matplotlib."""
    try:
        from matplotlib import pyplot
    except ImportError:
        return None
    pyplot.switch_backend("agg")
    trace = training_trace(count)
    return seconds(lambda: trace.plot().figure.canvas.draw())


def against_key_averages(count):
    """Both tools record the same launches. None without PyTorch and a GPU."""
    try:
        import torch
    except ImportError:
        return None
    if not torch.cuda.is_available():
        return None
    x = torch.zeros(16, device="cuda").add_(1)

    def work():
        for _ in range(count):
            x.add_(1)
        torch.cuda.synchronize()

    with cm.Monitor() as monitor:
        work()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    assert monitor.trace.summary()["count"].sum() == count

    def wall(function):  # Some sandboxes count CPU time in ticks that are longer than a summary.
        start = time.perf_counter()
        return function(), time.perf_counter() - start

    ours = [wall(monitor.trace.summary)[1] for _ in range(5)]
    averages, theirs = wall(profile.key_averages)
    ours += [wall(monitor.trace.summary)[1] for _ in range(5)]
    assert any(row.count >= 0.99 * count and row.device_time_total for row in averages)
    return {"key_averages_seconds": theirs, "speedup": spread([theirs / own for own in ours])}


def show(values, digits=2):
    return "{median:,.{0}f} ({min:,.{0}f} to {max:,.{0}f})".format(digits, **values)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a twentieth of the size")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", choices=("argsort", "key_averages"))
    options = parser.parse_args()
    scale = 20 if options.quick else 1
    count = 10_000_000 // scale

    scaling, plotting, peer = {}, None, None
    if options.only != "key_averages":
        scaling, plotting = against_argsort(count, rounds=5), plot_seconds(count // 10)
    if options.only != "argsort":
        peer = against_key_averages(200_000 // scale)
    met = all(
        result["argsorts"]["median"] <= MOST_ARGSORTS and result["growth"]["median"] <= MOST_GROWTH
        for result in scaling.values()
    ) and (peer is None or peer["speedup"]["median"] >= LEAST_SPEEDUP)

    if options.json:
        report = {"kernels": count, **scaling, "plot_seconds": plotting, "key_averages": peer}
        print(json.dumps({**report, "targets_met": met}, indent=2))
    else:
        for name, result in scaling.items():
            print(
                f"{name} of {count:,} kernels: {show(result['seconds'], 3)} s;"
                f" {show(result['argsorts'])} argsorts (target {MOST_ARGSORTS});"
                f" {show(result['growth'], 1)} times a tenth of the rows (target {MOST_GROWTH})"
            )
        if plotting:
            print(f"plot of {count // 10:,} kernels: {plotting:.2f} s")
        if peer:
            print(f"{show(peer['speedup'], 0)} times key_averages() (target {LEAST_SPEEDUP:,})")
        else:
            print("key_averages(): not compared, which needs PyTorch and a GPU")
    return 0 if met or options.quick else 1


if __name__ == "__main__":
    sys.exit(main())
