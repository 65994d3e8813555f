"""One device's work beside the host's calls: what every rule looks at."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cuda_monitor.analysis import attribution
from cuda_monitor.analysis.columns import Column, column, has, is_any, rows_of, sums, where
from cuda_monitor.analysis.gaps import idle_before
from cuda_monitor.analysis.intervals import Intervals
from cuda_monitor.analysis.units import counted
from cuda_monitor.analysis.work import COPY, Work, gpu_work, timed
from cuda_monitor.tables import Rows, Tables, schema
from cuda_monitor.tables.container import take

_SYNCHRONIZES = re.compile(r"Synchronize")
_SYNCHRONIZES_STREAM = re.compile(r"StreamSynchronize")
_COPIES_AND_WAITS = re.compile(r"Memcpy(?!.*Async)")
_ALLOCATES = re.compile(
    r"^cu(da)?(Malloc|Free|Host(Alloc|Register|Unregister)"
    r"|Mem(Alloc|Free|Host(Alloc|Register|Unregister)|Create|Release|Map|Unmap|SetAccess))"
    r"(?!.*(Async|FromPool))"
)
_LOADS_CODE = re.compile(r"^cu(da)?(ModuleLoad|LibraryLoad|Link|FuncLoad)")
_LOADING_OVERHEADS = (
    "driver_compiler",
    "runtime_triggered_module_loading",
    "lazy_function_loading",
)
_LARGE_COPY_BYTES = 1 << 16
_AT_ONCE_NS = 50_000


def scenes(tables: Tables) -> Iterator[Scene]:
    """A scene for each device that did work."""
    work, strings = gpu_work(tables)
    if not len(work):
        return
    calls = tables.with_context("api_calls")
    if not (attribution.can_attribute(tables) and has(calls, "end", "name_id")):
        calls = np.empty(0, schema.dtype("api_calls"))
    # The span begins at the first call, so that it includes the loading of the first kernel.
    host = [timed(tables, "api_calls")["start"][:1], timed(tables, "jit")["start"][:1]]
    start = int(np.concatenate([work["start"][:1], *host]).min())
    span = int(work["end"].max()) - start
    for device in np.unique(work["device_id"]).tolist():
        own = Work(where(work, work["device_id"] == device), strings)
        yield Scene(tables, device, own, calls, start, span)


class Scene:
    """A device, from the start of the trace to the end of its work. `calls` may be empty."""

    def __init__(
        self, tables: Tables, device: int, work: Work, calls: Rows, start: int, span: int
    ) -> None:
        self.tables, self.device, self.calls, self.span = tables, device, calls, span
        self.work, self.strings = work
        busy = Intervals.of(self.work)
        self.idle = Intervals(np.append(start, busy.end[:-1]), busy.start)
        self.idle_before = idle_before(self.work)
        self.kernel_time = Intervals.of(where(self.work, self.work["activity"] != COPY))

    def on_device(self, table: str) -> Rows:
        """This device's rows of a table."""
        rows = timed(self.tables, table)
        return where(rows, column(rows, "device_id") == self.device)

    def launches(self, rows: Rows) -> Column:
        """For each row, the index of its call, or -1."""
        if not (len(self.calls) and len(rows)):
            return np.full(len(rows), -1)
        return attribution.launch_calls(self.tables, rows)

    @cached_property
    def work_launches(self) -> Column:
        """`launches` of all the work."""
        return self.launches(self.work)

    def launches_before(self, calls: Rows) -> Column:
        """How many kernels were launched before each call, or 0 if none was launched after it."""
        position = np.searchsorted(self._launch_times, calls["start"])
        return np.where(position < len(self._launch_times), position, 0)

    @cached_property
    def _launch_times(self) -> Column:
        calls = self.work_launches[(self.work["activity"] != COPY) & (self.work_launches >= 0)]
        return np.sort(self.calls["start"][calls], kind="stable")

    def calls_at(self, indices: Column) -> Rows:
        """The calls at these indices, without the -1s."""
        return take(self.calls, indices[indices >= 0])

    def _calls_matching(self, pattern: re.Pattern[str]) -> NDArray[np.bool_]:
        """Which calls have such a name, with False added at the end for the index -1 (no call)."""
        matches = np.array([pattern.search(text) is not None for text in self.tables.strings])
        return np.append(matches[self.calls["name_id"]], False)

    @cached_property
    def host_copies(self) -> Rows:
        """Copies between the host and this device."""
        copies = self.on_device("memcpys")
        return where(copies, is_any("memcpys", copies, "copy_kind", "htod", "dtoh"))

    @cached_property
    def _copy_launches(self) -> Column:
        return self.launches(self.host_copies)

    @cached_property
    def _pageable(self) -> NDArray[np.bool_]:
        source, target = (
            is_any("memcpys", self.host_copies, end, "pageable") for end in ("src_kind", "dst_kind")
        )
        return source | target

    @cached_property
    def _large(self) -> NDArray[np.bool_]:
        return column(self.host_copies, "bytes", np.uint64) >= _LARGE_COPY_BYTES

    @cached_property
    def _closing_syncs(self) -> Column:
        """For each host copy, the index of a stream sync that its thread made at once, or -1."""
        syncs = self._calls_matching(_SYNCHRONIZES_STREAM)
        notable = syncs.copy()
        notable[self.work_launches] = True
        order = np.flatnonzero(notable[:-1])
        start, end, threads = (self.calls[name] for name in ("start", "end", "thread_id"))
        order = order[np.argsort(threads[order], kind="stable")]
        call, after = order[:-1], order[1:]
        closes = syncs[after] & (threads[after] == threads[call])
        closes &= start[after] - end[call] < _AT_ONCE_NS
        closing = np.full(len(self.calls) + 1, -1)
        closing[call[closes]] = after[closes]
        return closing[self._copy_launches]

    @cached_property
    def _waited_for(self) -> NDArray[np.bool_]:
        """Which host copies were made by a blocking call, or followed at once by a stream sync."""
        blocking = self._calls_matching(_COPIES_AND_WAITS)[self._copy_launches]
        return blocking | (self._closing_syncs >= 0)

    @cached_property
    def pageable_copies(self) -> Rows:
        """Large copies from or to pageable memory."""
        return where(self.host_copies, self._large & self._pageable)

    @cached_property
    def synchronous_copies(self) -> Rows:
        """The other large copies that the host waited for."""
        return where(self.host_copies, self._large & ~self._pageable & self._waited_for)

    @cached_property
    def waits(self) -> Rows:
        """Calls that wait for the GPU: syncs, and reads of a few bytes, as in `tensor.item()`.

        A read into pageable memory waits inside the copy call, whatever that is called. The sync
        that ends a large copy is left to the rules on copies.
        """
        waits = self._calls_matching(_SYNCHRONIZES)
        reads = is_any("memcpys", self.host_copies, "copy_kind", "dtoh") & ~self._large
        waits[self._copy_launches[reads & (self._pageable | self._waited_for)]] = True
        waits[self._closing_syncs[self._large]] = False
        launching = np.unique(self.calls_at(self.work_launches)["thread_id"])
        return where(self.calls, waits[:-1] & np.isin(self.calls["thread_id"], launching))

    @cached_property
    def allocations(self) -> Rows:
        """Calls that allocate or free without a pool, between two launches."""
        calls = where(self.calls, self._calls_matching(_ALLOCATES)[:-1])
        return where(calls, self.launches_before(calls) > 0)

    @cached_property
    def loading(self) -> Intervals:
        """When the driver loaded or compiled code."""
        overhead = timed(self.tables, "overhead")
        return Intervals.of(
            where(overhead, is_any("overhead", overhead, "overhead_kind", *_LOADING_OVERHEADS)),
            where(self.calls, self._calls_matching(_LOADS_CODE)[:-1]),
            timed(self.tables, "jit"),
        )

    @cached_property
    def stalls(self) -> Intervals:
        """When the host was held up by something that has a rule of its own."""
        copies = self.calls_at(self.launches(self.pageable_copies))
        loading = rows_of(start=self.loading.start, end=self.loading.end)
        return Intervals.of(self.waits, self.allocations, copies, loading)

    def main_scope(self, rows: Rows, weights: Column) -> str:
        """A phrase that names the scope with most of these rows' weight, if there is one."""
        if not len(self.calls):
            return ""
        names = attribution.innermost_names(self.tables, rows)
        heaviest = sums(names, weights, len(self.strings)).argmax()
        return f", most of all in scope {self.strings[heaviest]!r}" if heaviest else ""

    def tally(self, calls: Rows) -> str:
        """The commonest of these calls, counted."""
        counts = np.bincount(calls["name_id"])
        commonest = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), 3)]
        return ", ".join(f"{counted(counts[n], 'call')} to {self.strings[n]}" for n in commonest)
