"""Small traces, written out row by row. Times are nanoseconds after `T0`."""

import itertools
from collections import defaultdict

import numpy as np

from cuda_monitor.tables import Device, Info, StringsBuilder, Tables, schema
from cuda_monitor.trace import Trace

T0 = 1_700_000_000_000_000_000
US, MS = 1_000, 1_000_000
MAIN = 100
"""The thread of calls and scopes that name no other."""


class Builder:
    """Collects rows. Any column can be a keyword; enums take labels, and strings take text.

    `launch=t` on a kernel, copy or memset also adds the API call, at `t`, that launched it.
    """

    def __init__(self, **info):
        self.info = Info(**{"devices": (Device(0, "Test GPU", multiprocessors=100),), **info})
        self._strings = StringsBuilder()
        self._rows = defaultdict(list)
        self._ids = itertools.count(1)

    def add(self, table, **columns):
        """Add a row to any table."""
        known = schema.columns(table)
        for name, value in columns.items():
            if known[name].meaning == "time":
                columns[name] = T0 + value
            elif known[name].meaning == "string":
                columns[name] = self._strings.add(value)
            elif isinstance(value, str):
                columns[name] = schema.code(table, name, value)
        self._rows[table].append(columns)

    def call(self, name, start, end, thread=MAIN):
        """Add an API call, and return its correlation id."""
        correlation = next(self._ids)
        kind = "runtime" if name.startswith("cuda") else "driver"
        columns = {"thread_id": thread, "correlation_id": correlation, "kind": kind}
        self.add("api_calls", name_id=name, start=start, end=end, **columns)
        return correlation

    def scope(self, name, start, end, thread=MAIN, **columns):
        """Add a range, and return its id."""
        columns = {"id": next(self._ids), "thread_id": thread, **columns}
        self.add("ranges", name_id=name, start=start, end=end, **columns)
        return columns["id"]

    def kernel(self, name, start, end, **columns):
        shape = {f"{what}_{axis}": 1 for what in ("grid", "block") for axis in "xyz"}
        columns = {**shape, "grid_x": 1000, "name_id": name, **columns}
        self._work("kernels", "cudaLaunchKernel", start, end, **columns)

    def memcpy(self, start, end, **columns):
        usual = {"bytes": 1 << 20, "copy_kind": "htod", "src_kind": "pinned", "dst_kind": "device"}
        self._work("memcpys", "cudaMemcpyAsync", start, end, **{**usual, **columns})

    def memset(self, start, end, **columns):
        self._work("memsets", "cudaMemsetAsync", start, end, **{"bytes": 1024, **columns})

    def replay(self, start, end, **columns):
        self._work("graph_trace", "cudaGraphLaunch", start, end, **{"graph_id": 1, **columns})

    def _work(self, table, call, start, end, launch=None, thread=MAIN, **columns):
        if launch is not None:
            columns["correlation_id"] = self.call(call, launch, launch + 1, thread)
        self.add(table, start=start, end=end, **{"stream_id": 7, **columns})

    def tables(self):
        arrays = {}
        for table, rows in self._rows.items():
            names = set(schema.usual_columns(table)).union(*rows)
            arrays[table] = np.zeros(len(rows), schema.dtype(table, names))
            for name in set().union(*rows):
                arrays[table][name] = [row.get(name, 0) for row in rows]
        return Tables.build(arrays, self._strings.build(), info=self.info)

    def trace(self):
        return Trace(self.tables())
