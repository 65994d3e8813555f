"""The costs that involve no GPU: a `with` block and an import."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import perf_counter_ns

_IMPORTS = {
    "numpy": "import numpy",
    "cuda_monitor": "import cuda_monitor",
    "cuda_monitor, with Monitor": "from cuda_monitor import Monitor",
}


def block_costs(
    managers: dict[str, Callable[[str], AbstractContextManager[object]]],
) -> dict[str, list[float]]:
    """Nanoseconds for `with manager("name"): pass`, for each of many interleaved rounds."""
    blocks = 1000
    costs: dict[str, list[float]] = {name: [] for name in managers}
    for _ in range(41):
        for name, manager in managers.items():
            began = perf_counter_ns()
            for _ in range(blocks):
                with manager("name"):
                    pass
            costs[name].append((perf_counter_ns() - began) / blocks)
    return costs


def import_costs(rounds: int) -> dict[str, list[float]]:
    """Nanoseconds for each import in a new interpreter, for each of some interleaved rounds."""
    costs: dict[str, list[float]] = {name: [] for name in _IMPORTS}
    for _ in range(rounds):
        for name, statement in _IMPORTS.items():
            source = f"from time import perf_counter_ns as now; t = now(); {statement}"
            output = subprocess.check_output([sys.executable, "-c", f"{source}; print(now() - t)"])
            costs[name].append(float(output))
    return costs
