"""Export speed, saved size, streaming rate and load speed.

With torch and a GPU, both tools record the same kernels. With torch alone, torch.profiler exports
CPU operators and cuda_monitor a synthetic trace. Without torch, the peer is a plain file write.
Targets: JSON export at 5 times torch.profiler's events a second; a saved trace of a twentieth of
its JSON; streaming of a million kernels a second in flat memory.
"""

import argparse
import importlib.util
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import cuda_monitor as cm
from cuda_monitor import formats
from cuda_monitor.formats.saved.streaming import TraceWriter
from cuda_monitor.tables import Strings, Tables, schema

NAMES = 200
STRINGS = Strings(
    ["", "cudaLaunchKernel", "step"]
    + [
        f"void at::native::elementwise_kernel<{n}, {'Functor<float>, ' * 9}>(int)"
        for n in range(NAMES)
    ]
)


def synthetic(count, batch=0):
    """What the default preset records of `count` kernels: steps of 500, with noisy times."""
    random = np.random.default_rng(batch)
    number = np.arange(batch * count, (batch + 1) * count)
    shape = np.random.default_rng(0).integers(NAMES, size=500)[number % 500]
    kernels, calls = (np.zeros(count, schema.dtype(table)) for table in ("kernels", "api_calls"))
    calls["start"] = 1_700_000_000 * 10**9 + 8000 * number + random.integers(1000, size=count)
    calls["end"] = calls["start"] + random.integers(3000, 5000, size=count)
    calls["thread_id"], calls["name_id"], calls["cbid"] = 4242, 1, 211
    calls["kind"] = schema.code("api_calls", "kind", "runtime")
    kernels["start"] = calls["start"] + random.integers(6000, 7000, size=count)
    kernels["end"] = kernels["start"] + 1000 + 20 * shape + random.integers(300, size=count)
    kernels["correlation_id"] = calls["correlation_id"] = 3 * number + 1
    for axis in ("grid_y", "grid_z", "block_y", "block_z"):
        kernels[axis] = 1
    kernels["name_id"], kernels["grid_x"] = 3 + shape, 1 + 7 * shape
    kernels["block_x"], kernels["stream_id"] = 128 << shape % 3, 7
    ranges = np.zeros(count // 500, schema.dtype("ranges"))
    ranges["start"] = calls["start"][::500][: len(ranges)] - 10
    ranges["end"] = calls["end"][499::500] + 10
    ranges["thread_id"], ranges["name_id"], ranges["id"] = 4242, 2, number[499::500]
    return Tables({"kernels": kernels, "api_calls": calls, "ranges": ranges}, STRINGS)


class Torch:
    """A loop of tiny operations, under either profiler."""

    def __init__(self, count):
        import torch

        self.torch, self.count, self.on_gpu = torch, count, torch.cuda.is_available()
        self.x = torch.zeros(1024, device="cuda" if self.on_gpu else "cpu")
        self.work(1000)

    def work(self, count):
        for _ in range(count // 2):
            self.x.add_(1).mul_(0.5)
        if self.on_gpu:
            self.torch.cuda.synchronize()

    def record(self):
        with cm.Monitor() as monitor:
            self.work(self.count)
        return monitor.trace._tables

    def export(self, path):
        """Seconds that torch.profiler takes to export a fresh profile."""
        kinds = self.torch.profiler.ProfilerActivity
        with self.torch.profiler.profile(
            activities=[kinds.CUDA if self.on_gpu else kinds.CPU]
        ) as p:
            self.work(self.count)
        return seconds(p.export_chrome_trace, str(path))


def seconds(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def spread(values):
    ends = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return {name: float(f"{value:.4g}") for name, value in ends.items()}


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20


def streaming(folder, count, batches):
    writer = TraceWriter(folder / "stream")
    rates, memory = [], []
    for batch in range(batches):
        rates.append(count / seconds(writer.write, synthetic(count, batch)))
        memory.append(resident_mb())
    closing = seconds(writer.close)
    return {
        "kernels": count * batches,
        "kernels_per_s (each with its API call)": spread(rates),
        "peak_mb_by_quarter": [int(part.max()) for part in np.array_split(np.array(memory), 4)],
        "close_s": round(closing, 3),
        "bytes_per_kernel": round(size(writer.path) / count / batches, 2),
        "parts": len(list(writer.path.rglob("*.parquet"))),
    }


def exports(folder, count, repeats, peer):
    recorded = peer is not None and peer.on_gpu
    tables = peer.record() if recorded else synthetic(count)
    formats.export(tables, folder / "warm-up.json")
    content = (folder / "warm-up.json").read_bytes()
    events = content.count(b'"ph"')
    ours, theirs = folder / "ours.json", folder / "theirs.json"
    samples = {}
    for _ in range(repeats):
        took = seconds(formats.export, tables, ours)
        found = {
            "json_events_per_s": events / took,
            "json_time_over_plain_write": took / seconds((folder / "plain").write_bytes, content),
            "pftrace_kernels_per_s": count / seconds(formats.export, tables, folder / "t.pftrace"),
            "save_kernels_per_s": count
            / seconds(formats.save, tables, folder / "t", overwrite=True),
            "load_kernels_per_s": count / seconds(formats.load, folder / "t"),
            "our_json_over_saved_size": len(content) / size(folder / "t"),
        }
        if importlib.util.find_spec("msgspec"):
            found["json_load_mb_per_s"] = len(content) / 1e6 / seconds(formats.load, ours)
        if peer is not None:
            their_time = peer.export(theirs)
            their_content = theirs.read_bytes()
            found["torch_events_per_s"] = their_content.count(b'"ph"') / their_time
            found["json_rate_over_torch"] = found["json_events_per_s"] / found["torch_events_per_s"]
            if recorded:
                found["torch_kernels"] = their_content.count(b'"kernel"')
                found["torch_json_over_saved_size"] = len(their_content) / size(folder / "t")
        for name, value in found.items():
            samples.setdefault(name, []).append(value)
        for file in [*folder.glob("*.*"), folder / "plain"]:
            file.unlink()
    return {
        "trace": "recorded" if recorded else "synthetic",
        "kernels": len(tables["kernels"]),
        **{name: spread(values) for name, values in samples.items()},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes")
    parser.add_argument("--synthetic", action="store_true", help="do not use torch")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--kernels", type=int, help="how many to export (default: 200,000)")
    args = parser.parse_args()
    count, repeats, stream = (10_000, 2, (50_000, 8)) if args.quick else (200_000, 3, (10**6, 40))
    count = args.kernels or count
    with tempfile.TemporaryDirectory() as scratch:
        results = {"streaming": streaming(Path(scratch), *stream)}
        use_torch = not args.synthetic and importlib.util.find_spec("torch")
        results["files"] = exports(
            Path(scratch), count, repeats, Torch(count) if use_torch else None
        )
    if args.json:
        print(json.dumps(results, indent=1))
        return
    for section, values in results.items():
        print(section)
        for name, value in values.items():
            if isinstance(value, dict):
                value = "{median:,} ({min:,} to {max:,})".format(**value)
            print(f"  {name:40} {value}")


if __name__ == "__main__":
    main()
