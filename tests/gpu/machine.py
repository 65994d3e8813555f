"""What this machine offers to GPU tests: a device, and the copies of libcupti under test.

Each question is put to a throw-away process, so that pytest itself never initialises CUDA.
"""

import ctypes
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from cuda_monitor.cupti.quirks import Quirk

ROOT = Path(__file__).parents[2]
DEFAULT = "default"

_COUNT_DEVICES = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""
_CUPTI_VERSION = "from cuda_monitor.cupti import library; print(library.load().version)"


@dataclass(frozen=True)
class Libcupti:
    """A copy under test: its path, or `DEFAULT` for whichever the package picks."""

    path: str = DEFAULT
    version: int = 0
    """As `cuptiGetVersion` gives it: 130401 for 13.4 update 1, and under 100 for any 12.x."""

    @property
    def is_12(self):
        return 0 < self.version < 100

    @property
    def has_v2(self):
        return not self.has(Quirk.NO_V2_RECORDS)

    def has(self, quirk):
        return quirk.first <= self.version <= quirk.last

    @property
    def has_graph_limit(self):
        """12.9 and 13.0.0 cannot trace graphs for long, unless they were attached before CUDA."""
        return self.has(Quirk.GRAPH_BUFFER_REUSE)

    @property
    def records(self):
        """What `trace.info.records` says when no other tool is attached."""
        return "v2" if self.has_v2 else "classic"

    @property
    def label(self):
        """The copy's part of a test id: `cupti13.4`, `cupti12.api28` or `cupti13.0.default`."""
        major, minor = self.version // 10000, self.version // 100 % 100
        number = f"12.api{self.version}" if self.is_12 else f"{major}.{minor}"
        return f"cupti{number}.{DEFAULT}" if self.path == DEFAULT else f"cupti{number}"

    def environment(self):
        """The environment of a process that is to use this copy."""
        env = dict(os.environ, PYTHONFAULTHANDLER="1", PYTHONUNBUFFERED="1")
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
        env.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        env.setdefault("OMP_NUM_THREADS", "1")
        env.pop("CUDA_MONITOR_LIBCUPTI", None)
        if self.path != DEFAULT:
            env["CUDA_MONITOR_LIBCUPTI"] = self.path
        return env


class ProbeError(Exception):
    """A copy of libcupti that was asked for cannot be loaded."""


def probe():
    """`[path, version]` for each copy under test. Empty where there is no GPU."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    if not _ask(_COUNT_DEVICES, Libcupti()):
        return []
    wanted = os.environ.get("CUDA_MONITOR_TEST_LIBCUPTI") or DEFAULT
    paths = [p if p == DEFAULT else os.path.abspath(p) for p in wanted.split(":") if p]
    return [[path, _ask(_CUPTI_VERSION, Libcupti(path))] for path in paths]


def _ask(source, libcupti):
    done = subprocess.run(
        [sys.executable, "-c", source],
        env=libcupti.environment(),
        capture_output=True,
        text=True,
        timeout=120,
    )
    if done.returncode:
        raise ProbeError(f"Cannot test with libcupti {libcupti.path!r}:\n{done.stderr}")
    return int(done.stdout)
