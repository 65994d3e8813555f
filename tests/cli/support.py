"""Running the command, and simulated jobs for it to read."""

import os
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from cuda_monitor import formats
from tests.standin import build
from tests.synthetic import MS, US, Builder

COMMAND = [sys.executable, "-m", "cuda_monitor"]
PROGRAM_SOURCE = build.HERE / "program.c"
HOSTILE_NAMES = [
    "</script><script>window.hacked = 1</script>",
    '"><img src=x onerror="window.hacked = 1">',
    "<!-- $script ${body} &amp; \u2028",
    "[bold red]markup[/] \x1b[31mescape\x1b]0;title\x07",
    "=1+1",
    'quote " backslash \\ newline \n \udcff',
    "long" * 16_384,
]


def execute(*command, env=None, **options):
    """Run a whole program, with more environment variables if given."""
    environment = {**os.environ, **{key: str(value) for key, value in (env or {}).items()}}
    return subprocess.run(
        list(map(str, command)),
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )


def write(path, source):
    """Write an indented block of source to a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def real_trace(name):
    folder = os.environ.get("CUDA_MONITOR_TEST_TRACES")
    if not folder:
        pytest.skip("CUDA_MONITOR_TEST_TRACES does not name a folder of torch.profiler traces")
    return Path(folder, f"{name}.json.gz")


def steps(names=("gemm", "relu"), length=MS, count=10, **info):
    """A trace whose steps launch each name once, back to back."""
    builder = Builder(**info)
    for step in range(count):
        begin = step * length * len(names)
        builder.scope("step", begin, begin + length * len(names) - 1)
        for index, name in enumerate(names):
            start = begin + index * length
            builder.kernel(name, start + 2, start + length, launch=start + 1)
    return builder.tables()


def simulate(size, *, nccl, gpu=None, host=None, count=30, clocks=None, seed=0):
    """The builders of a data-parallel job. A step is 10 ms of work, a collective and an update.

    `gpu` and `host` give some ranks more nanoseconds a step on the GPU, or on the host before their
    launches. `clocks` puts each rank on a host of its own, whose clock is off by that much.
    """
    random = np.random.default_rng(seed)
    ranks = [Builder(rank=r, host=f"node{r if clocks else 0}") for r in range(size)]

    def kernel(rank, name, start, end):
        error = clocks[rank] if clocks else 0
        ranks[rank].kernel(name, int(start + error), int(end + error))

    now = 1000 * MS
    for _ in range(count):
        arrivals = []
        for rank in range(size):
            start = now + (host or {}).get(rank, 0) + random.uniform(0, 100 * US)
            middle = start + 4 * MS * random.uniform(0.98, 1.02)
            arrivals.append(middle + 6 * MS + (gpu or {}).get(rank, 0))
            kernel(rank, "forward", start, middle)
            kernel(rank, "backward", middle, arrivals[-1])
        now = max(arrivals) + 2 * MS
        for rank, arrival in enumerate(arrivals):
            if nccl:
                kernel(rank, "ncclDevKernel_AllReduce_Sum_f32_RING_LL", arrival, now)
            kernel(rank, "update", now + 10 * US, now + 500 * US)
        now += 500 * US
    return ranks


def save_job(folder, builders):
    for rank, builder in enumerate(builders):
        formats.save(builder.tables(), folder / f"rank{rank}")
    return folder


def counts(trace):
    return dict(Counter(trace.names(trace.kernels)))
