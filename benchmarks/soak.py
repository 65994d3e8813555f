"""Whether a long run under `Watch` gets slower or larger as it goes.

For each libcupti, one process runs under `Watch` and one under a bare C client, beside one without
tracing. All run at once, so that the machine's drift falls on all alike. Each launches tiny torch
kernels at a steady pace, and reports its CPU time a launch, on all threads, and its resident memory
for each fifth of the run. The target is that the last fifth is within 5% of the second.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from overhead_parts import floor
from overhead_parts.plan import Configuration

import cuda_monitor as cm
from cuda_monitor.cupti import library

STEP_LAUNCHES = 500
STEP_SECONDS = 0.0125


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def soak(tracer_name: str, libcupti: str, sink: Path, seconds: float) -> str:
    """Run one process's share, and return its lines of the report."""
    if libcupti != "default":
        os.environ["CUDA_MONITOR_LIBCUPTI"] = libcupti
    cupti = library.load()  # This must come before torch loads a copy of its own.
    import torch
    from overhead_parts import tracers

    records = "v2" if cupti.has_v2_records else "classic"
    tracer = tracers.create(Configuration(tracer_name, records), sink, sink.parent)
    tensor = torch.zeros(1, device="cuda").add_(1)
    step_end = torch.cuda.Event(blocking=True)  # The usual wait would spin, and count as CPU time.
    microseconds, megabytes, total = [], [], 0
    tracer.start()
    for _ in range(5):
        began, cpu_began, launches, resident = time.monotonic(), time.process_time(), 0, []
        while (now := time.monotonic()) < began + seconds / 5:
            with cm.scope("step"):
                for _ in range(STEP_LAUNCHES):
                    tensor.add_(1)
            step_end.record()
            launches += STEP_LAUNCHES
            resident.append(resident_mb())
            time.sleep(max(now + STEP_SECONDS - time.monotonic(), 0))
            step_end.synchronize()
        microseconds.append((time.process_time() - cpu_began) / launches * 1e6)
        megabytes.append(sum(resident) / len(resident))
        total += launches
    tracer.stop()
    title = f"{tracer_name}: {total:,} launched"
    if (recorded := tracer.collect()) is not None:
        title += f", {recorded:,} recorded with CUPTI {cupti.release}"
    return "\n".join([title, row("CPU us a launch", microseconds), row("resident MB", megabytes)])


def row(label: str, fifths: list[float]) -> str:
    figures = "".join(f"{figure:9.2f}" for figure in fifths)
    return f"  {label:16}{figures}   last against second: {fifths[4] / fifths[1] - 1:+.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libcupti", nargs="*", default=["default"], help="paths, or 'default'")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--sink", type=Path, help="the compiled bare client, built if missing")
    arguments = parser.parse_args()
    runs = [("none", "default")]
    runs += [(tracer, path) for path in arguments.libcupti for tracer in ("floor", "watch")]
    spawn = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as scratch, ProcessPoolExecutor(len(runs), spawn) as pool:
        sink = (arguments.sink or Path(scratch, "sink.so")).absolute()
        if not sink.exists():
            floor.build(sink)
        for result in [pool.submit(soak, *run, sink, arguments.seconds) for run in runs]:
            print(result.result(), flush=True)


if __name__ == "__main__":
    main()
