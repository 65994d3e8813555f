"""What the always-on layer costs: CPU, memory over a long run, and the error of its quantiles.

It feeds the layer the batches of a job that launches 100,000 kernels a second, as the "default"
preset records them: a call for each kernel, in nested scopes, a third from an autograd thread.
Recording itself is not included. No GPU is needed.

    python benchmarks/live.py [--quick] [--json]
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest

from cuda_monitor.live.flight.recorder import FlightRecorder
from cuda_monitor.live.flight.ring import BatchRing
from cuda_monitor.live.flight.slow import SlowScopes
from cuda_monitor.live.metrics.endpoint import WatchStatus, publish
from cuda_monitor.live.stats.statistics import QUANTILES, Statistics
from cuda_monitor.tables import Info, Strings, Tables, schema

SECOND = 10**9
EPOCH = 1_700_000_000 * SECOND
KERNELS, KERNEL_NAMES, STEPS, LAYERS = 100_000, 300, 100, 20
MAIN, AUTOGRAD = 1, 2
SCRAPE_SECONDS = 15
MAX_SERIES = 200


class Job:
    """Makes one batch for each second. With `fresh_names`, no two layer scopes share a name."""

    def __init__(self, fresh_names=False):
        self.rng = np.random.default_rng(0)
        self.fresh_names = fresh_names
        self.seconds = 0
        self.kernel_names = [f"void kernel_{i}<{'float, ' * 30}>()" for i in range(KERNEL_NAMES)]

    def batch(self):
        start = EPOCH + self.seconds * SECOND
        first_layer = self.seconds * STEPS * LAYERS
        layers = range(first_layer, first_layer + STEPS * LAYERS)
        names = [f"layer {i}" for i in (layers if self.fresh_names else range(LAYERS))]
        strings = ["", *self.kernel_names, "cudaLaunchKernel", "step", "model", *names]
        calls = self._calls(start, strings.index("cudaLaunchKernel"))
        arrays = {
            "api_calls": calls,
            "kernels": self._kernels(calls),
            "ranges": self._ranges(start, strings.index("step"), len(names)),
        }
        self.seconds += 1
        info = Info(start=start, end=start + SECOND, worker_threads=frozenset([AUTOGRAD]))
        return Tables.build(arrays, Strings(strings), info=info)

    def _calls(self, start, name_id):
        index = np.arange(KERNELS)
        calls = np.zeros(KERNELS, schema.dtype("api_calls"))
        calls["start"] = start + 10 + index * (SECOND // KERNELS)
        calls["end"] = calls["start"] + 4000
        calls["correlation_id"] = 1 + self.seconds * KERNELS + index
        calls["thread_id"] = np.where(index % (KERNELS // STEPS) < 667, MAIN, AUTOGRAD)
        calls["name_id"] = name_id
        return calls

    def _kernels(self, calls):
        kernels = np.zeros(KERNELS, schema.dtype("kernels"))
        kernels["correlation_id"] = calls["correlation_id"]
        kernels["name_id"] = self.rng.integers(1, 1 + KERNEL_NAMES, KERNELS)
        kernels["stream_id"] = 7 + (kernels["name_id"] % 10 == 0)
        kernels["start"] = calls["end"] + self.rng.integers(0, 20_000, KERNELS)
        kernels["end"] = kernels["start"] + self.rng.lognormal(8, 1, KERNELS).astype(np.int64)
        return kernels

    def _ranges(self, start, step_id, layer_names):
        parts = []
        for depth, count in enumerate((STEPS, STEPS, STEPS * LAYERS)):
            rows = np.zeros(count, schema.dtype("ranges"))
            rows["start"] = start + np.arange(count) * (SECOND // count) + depth
            rows["end"] = rows["start"] + SECOND // count - 2 * depth - 1
            rows["name_id"] = (
                step_id + depth + (np.arange(count) % layer_names if depth == 2 else 0)
            )
            parts.append(rows)
        ranges = np.concatenate(parts).astype(schema.dtype("ranges"))
        ranges["thread_id"] = MAIN
        ranges["id"] = 1 + self.seconds * len(ranges) + np.arange(len(ranges))
        return ranges


class AlwaysOnLayer:
    """What `Watch` does with each batch when everything is on, at its default sizes."""

    def __init__(self):
        self.statistics = Statistics(MAX_SERIES)
        self.recorder = FlightRecorder(
            BatchRing(30, 128 << 20), None, SlowScopes(5, MAX_SERIES), 30
        )

    def add(self, batch):
        self.statistics.add(batch)
        self.recorder.add(batch)


def cpu_seconds(function, *arguments):
    before = time.process_time()
    function(*arguments)
    return time.process_time() - before


def spread(values):
    return dict(zip(("p10", "median", "p90"), np.percentile(values, [10, 50, 90]), strict=True))


def measure_cpu(seconds):
    """The share of a core, with a sort of as many numbers as kernels beside it for scale."""
    job, layer, registry = Job(), AlwaysOnLayer(), CollectorRegistry()
    numbers = job.rng.integers(0, 2**62, KERNELS)
    adds, scrapes, sorts = [], [], []
    with publish(layer.statistics, lambda: WatchStatus({}, 0, 0, {}), registry, "", None):
        for _ in range(seconds):
            adds.append(cpu_seconds(layer.add, job.batch()))
            scrapes.append(cpu_seconds(generate_latest, registry))
            sorts.append(cpu_seconds(np.argsort, numbers))
    percent = 100 * (np.array(adds) + np.array(scrapes) / SCRAPE_SECONDS)
    return {
        "case": "cpu",
        "percent_of_core": spread(percent),
        "ratio_to_argsort": spread(np.divide(adds, sorts)),
        "scrape_ms": spread(np.multiply(scrapes, 1e3)),
        "target": "under 5% of a core",
        "met": bool(percent.mean() < 5),
    }


def measure_metric_files(seconds):
    """The share of a core that keeping the files in PROMETHEUS_MULTIPROC_DIR up to date adds."""
    statistics = Statistics(MAX_SERIES)
    statistics.add(Job(fresh_names=True).batch())
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, PROMETHEUS_MULTIPROC_DIR=folder),
        publish(statistics, lambda: WatchStatus({}, 0, 0, {}), None, "", None),
    ):
        percent = 100 * cpu_seconds(time.sleep, seconds) / seconds
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
    return {
        "case": "metric files",
        "percent_of_core": percent,
        "megabytes": size / 1e6,
        "target": "under 3% of a core with every series in use",
        "met": percent < 3,
    }


def resident_megabytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * resource.getpagesize() / 1e6


def measure_memory(seconds):
    """Resident memory once the ring and the windows are full, and at the end."""
    job, layer = Job(fresh_names=True), AlwaysOnLayer()
    records, resident = 0, []
    for _ in range(seconds):
        batch = job.batch()
        layer.add(batch)
        records += sum(map(len, batch.arrays.values()))
        resident.append(resident_megabytes())
    scopes = layer.statistics.table("scope", recent=False)
    assert layer.statistics.table("name", recent=False)["count"].sum() == seconds * KERNELS
    assert scopes["count"].sum() == seconds * STEPS * (2 + LAYERS)
    _, early, *_, late = map(max, np.array_split(resident, 5))
    return {
        "case": "memory",
        "records": records,
        "distinct_scope_names": seconds * STEPS * LAYERS,
        "scope_series": len(scopes),
        "peak_mb_in_second_fifth": early,
        "peak_mb_in_last_fifth": late,
        "target": "flat: within 5%, as the allocator moves it by 2%",
        "met": bool(late <= 1.05 * early),
    }


def measure_quantiles(seconds):
    """The worst relative error of any quantile of any kernel."""
    job, statistics = Job(), Statistics(KERNEL_NAMES)
    batches = [job.batch() for _ in range(seconds)]
    for batch in batches:
        statistics.add(batch)
    kernels = np.concatenate([batch["kernels"] for batch in batches])
    durations, errors = kernels["end"] - kernels["start"], []
    for row in statistics.table("name", recent=False):
        own = durations[kernels["name_id"] == batches[0].strings.index(row["name"])]
        for name, fraction in QUANTILES.items():
            errors.append(abs(row[name] / np.quantile(own, fraction, method="inverted_cdf") - 1))
    return {
        "case": "quantiles",
        "compared": len(errors),
        "worst_error_percent": 100 * max(errors),
        "target": "within 2% of exact",
        "met": bool(max(errors) <= 0.02),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a few seconds; too short for memory")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = [
        measure_memory(80 if args.quick else 500),
        measure_cpu(10 if args.quick else 100),
        measure_metric_files(5 if args.quick else 30),
        measure_quantiles(2 if args.quick else 10),
    ]
    if args.json:
        print(json.dumps(results, indent=2))
        return
    for result in results:
        print(result.pop("case"))
        for name, value in result.items():
            if isinstance(value, dict):
                value = "{median:.2f} ({p10:.2f} to {p90:.2f})".format(**value)
            print(f"  {name}: {round(value, 2) if isinstance(value, float) else value}")


if __name__ == "__main__":
    main()
