"""When the driver loaded or compiled code."""

from __future__ import annotations

from cuda_monitor.analysis.columns import is_any, where
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.name_patterns import LOADS_CODE, rows_named
from cuda_monitor.analysis.work import timed
from cuda_monitor.tables import Tables

_OVERHEADS = ("driver_compiler", "runtime_triggered_module_loading", "lazy_function_loading")


def code_loading(tables: Tables) -> Intervals:
    """The time in calls that load code, in lazy loading, and in the driver's compiler."""
    overhead, calls = timed(tables, "overhead"), timed(tables, "api_calls")
    return Intervals.of(
        where(overhead, is_any("overhead", overhead, "overhead_kind", *_OVERHEADS)),
        rows_named(tables.strings, calls, LOADS_CODE),
        timed(tables, "jit"),
    )
